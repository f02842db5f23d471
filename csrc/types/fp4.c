/* MXFP4 and NVFP4: four-bit floats (E2M1) times a one-byte scale. They are rounded as ggml rounds them.
 *
 *     MXFP4   e, qs[16]      one group of 32      scale = 2^(e - 127)     e = floor(log2 max |x|) - 2 + 127
 *     NVFP4   s[4], qs[32]   four groups of 16    scale = s, an E4M3      s = max |x| / 6
 *
 * A group's byte i holds its element i, and the element half a group later. The levels here are doubled, to
 * make them integers, and so the scales are halved. */
#include "../kernels/unpack.h"
#include "../kernels/lanes.h"

static const int8_t LEVELS[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

INLINE int group_length(apr_type type) { return type == APR_MXFP4 ? 32 : 16; }
INLINE int groups(apr_type type) { return (int)length_of(type) / group_length(type); }
INLINE int qs_offset(apr_type type, int j) { return groups(type) + j * group_length(type) / 2; }

/* Decoding */

/* An E4M3 as a float16 that is 256 times too small. Like ggml, this ignores the sign and takes 0x7F for zero.
 */
INLINE uint16_t scale_as_f16(uint8_t byte) { return byte == 0x7F ? 0 : (uint16_t)((byte & 0x7F) << 7); }

INLINE float half_of_e8m0(uint8_t e) { return float_of(e < 2 ? 0x200000u << e : (uint32_t)(e - 1) << 23); }

INLINE void decode_block(apr_type type, const void *bytes, float *y) {
    const uint8_t *block = bytes;
    const int half = group_length(type) / 2;
    for (int j = 0; j < groups(type); j++) {
        const float scale =
            type == APR_MXFP4 ? half_of_e8m0(block[0]) : widen_f16(scale_as_f16(block[j])) * 128.0f;
        for (int i = 0; i < 2 * half; i++)
            *y++ = LEVELS[bit_field(block[qs_offset(type, j) + i % half], i / half * 4, 4)] * scale;
    }
}

/* Both kinds of scale have a code for NaN, and none for infinity. */
static size_t find_invalid(apr_type type, const uint8_t *blocks, size_t count) {
    const uint8_t sign = type == APR_MXFP4 ? 0 : 0x80;
    for (size_t i = 0; i < count; i++, blocks += LAYOUTS[type].block_bytes) {
        read_ahead(blocks, 1);
        for (int j = 0; j < groups(type); j++)
            if ((blocks[j] | sign) == 0xFF) return i;
    }
    return count;
}

#if LANES > 1
/* The low nibbles of eight bytes, and then their high nibbles. */
INLINE vbytes nibbles_of_eight(const uint8_t *bytes) {
    typedef uint64_t vlongs __attribute__((vector_size(16)));
    return (vbytes)((vwords)((vlongs){0} + read_u64(bytes)) >> (vwords){0, 0, 4, 4}) & 15;
}

INLINE void unpack_scales(apr_type type, bool for_product, const void *bytes, block_scales *out) {
    const uint8_t *block = bytes;
    UNROLL for (int j = 0; j < groups(type); j++) {
        const uint16_t f16 = scale_as_f16(block[j]);
        out->scale[j] = type == APR_MXFP4 ? half_of_e8m0(block[0])
                                          : unpack_f16(for_product, (const uint8_t *)&f16) * 128.0f;
    }
}

INLINE vfloat unpack_vector(apr_type type, bool for_product, const void *bytes, const block_scales *scales,
                            int slice, int part) {
    const int j = slice * SLICE / group_length(type);
    const uint8_t *qs = (const uint8_t *)bytes + qs_offset(type, j);
    const vbytes codes = type == APR_MXFP4 ? bit_fields(qs, 4 * slice, 4, 0) : nibbles_of_eight(qs);
    return floats_of(look_up(read_bytes(LEVELS), codes), part) * scales->scale[j];
}

INLINE tiling tiling_of(apr_type type, int inputs) {
    return type == APR_MXFP4 ? (tiling){most_outputs(inputs), .scale_sums = true} : (tiling){.outputs = 2};
}

INLINE code_format code_format_of(apr_type type) {
    return (code_format){.top = 24, .zero = 12, .group = group_length(type)};
}

INLINE vcodes unpack_codes(apr_type type, const void *bytes, int at) {
    const uint8_t *qs = (const uint8_t *)bytes + groups(type) + at / 2 * 16;
    if (type == APR_MXFP4) return look_up_levels(LEVELS, 12, nibble_codes(qs, at));
    const vcodes pairs =
        look_up_codes(repeated_bytes(read_bytes(qs)), (places(at) & 7) | places(at) >> 4 << 3);
    return look_up_levels(LEVELS, 12, (vcodes)((vcode_words)pairs >> (word_places(at) >> 1 & 4)) & 15);
}
#endif

/* Encoding */

/* MXFP4's exponent byte, and the halved scale that it stands for. */
INLINE vuint choose_e8m0(vfloat greatest, vfloat *scale) {
    /* ggml takes the floor of a float32 logarithm, which just below a power of two rounds up to the integer.
     * There, log2(2^k * (1 - t)) = k - t / ln 2. */
    const vuint bits = float_bits(greatest);
    const vfloat k = to_float((vint)(bits >> 23) - 126),
                 minus_t = from_bits((bits & 0x7FFFFF) | 0x3F000000) - 1.0f;
    const vfloat exponent = pick(less(fused(minus_t, splat(1.442695f), k), k), k - 1.0f, k);
    const vuint e = (vuint)truncated(clamp(exponent + 125.0f, 0, 252)); /* the greatest level stays finite */
    *scale = from_bits((e + 1) << 23) * 0.25f;
    return e;
}

/* NVFP4's scale byte, and the halved scale that it stands for. Ties round up, a subnormal never rounds up to
 * a normal number, and all from 256 up become 448. */
INLINE vuint choose_e4m3(vfloat greatest, vfloat *scale) {
    const vfloat wanted = greatest / 6.0f;
    const vfloat subnormal = lesser(to_float(truncated(wanted * 512.0f + 0.5f)), splat(7.0f));
    vfloat normal = from_bits((float_bits(wanted) + 0x80000) & 0xFFF00000);
    normal = pick(less(normal, splat(256.0f)), normal, splat(448.0f));
    const vfloat stored = pick(less(wanted, splat(0x1p-6f)), subnormal * 0x1p-9f, normal);
    *scale = stored * 0.5f;
    return f16_bits(stored * 0x1p-8f) >> 7;
}

/* The last step of encoding: given the halved scale, an element's nearest code. Ties go towards zero. */
INLINE vuint nearest_code(vfloat scale, vfloat x) {
    const vfloat size = pick(less(splat(0.0f), scale), magnitude(x), splat(0.0f));
    vfloat code = splat(0.0f);
    UNROLL for (int k = 1; k < 8; k++)
        code = pick(less(scale * (0.5f * (float)(LEVELS[k - 1] + LEVELS[k])), size), splat((float)k), code);
    const vuint magnitude_code = (vuint)truncated(code);
    return magnitude_code | (float_bits(x) >> 28 & (magnitude_code + 7) & 8); /* zero has no sign */
}

INLINE bool encode_blocks(apr_type type, bool weighted, const vfloat *x, const vfloat *importance,
                          uintptr_t ahead, packed_blocks *out) {
    const int length = group_length(type);
    for (int j = 0; j < groups(type); j++, x += length) {
        prefetch_pass(ahead, (size_t)(j * length), (size_t)length);
        const vfloat greatest = greatest_magnitude(x, (size_t)length);
        /* Beyond 464, NVFP4's scale would round past its greatest value, 448. */
        if (!all_below(greatest, type == APR_MXFP4 ? INFINITY : 6 * 464.0f)) return false;
        vfloat scale;
        pack_bytes(out, (size_t)j,
                   type == APR_MXFP4 ? choose_e8m0(greatest, &scale) : choose_e4m3(greatest, &scale));
        for (int i = 0; i < length / 2; i++)
            pack_bytes(out, (size_t)(qs_offset(type, j) + i),
                       nearest_code(scale, x[i]) | nearest_code(scale, x[i + length / 2]) << 4);
    }
    return true;
}

LANE_ENCODER(encode_MXFP4, APR_MXFP4, false)
LANE_ENCODER(encode_NVFP4, APR_NVFP4, false)
UNPACKING_KERNELS(MXFP4, decode_block)
UNPACKING_KERNELS(NVFP4, decode_block)
INT8_KERNELS(MXFP4)
INT8_KERNELS(NVFP4)

const apr_kernels KERNELS(MXFP4) = {.decode = decode_MXFP4,
                                    .find_invalid = find_invalid,
                                    .encode = encode_MXFP4,
                                    .multiply = multiply_MXFP4,
                                    .int8 = INT8_OF(MXFP4)};
const apr_kernels KERNELS(NVFP4) = {.decode = decode_NVFP4,
                                    .find_invalid = find_invalid,
                                    .encode = encode_NVFP4,
                                    .multiply = multiply_NVFP4,
                                    .int8 = INT8_OF(NVFP4)};
