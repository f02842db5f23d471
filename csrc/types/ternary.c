/* The types of one float16 scale d and at most four levels. They are rounded as ggml rounds them.
 *
 *     Q1_0    128 elements   d, qs[16]           value = bit ? d : -d        d = mean |x|
 *     Q2_0     64 elements   d, qs[16]           value = d * (code - 1)      d = max |x|
 *     TQ2_0   256 elements   qs[64], d           value = d * (code - 1)      d = max |x|
 *     TQ1_0   256 elements   qs[48], qh[4], d    value = d * (code - 1)      d = max |x|
 *
 * Q1_0 and Q2_0 keep their codes in order, from each byte's low bits up. A byte of TQ2_0 holds elements 32
 * apart. A byte of TQ1_0 is the fraction 0.abcde in base 3, times 256 and rounded up; its digits are elements
 * 32 apart in the first 32 bytes, 16 apart in the next 16, and 4 apart in qh, where the last digit is unused.
 */
#include "../kernels/unpack.h"
#include "../kernels/lanes.h"

INLINE size_t d_offset(apr_type type) {
    return length_of(type) == SUPER_BLOCK ? LAYOUTS[type].block_bytes - 2 : 0;
}
INLINE size_t qs_offset(apr_type type) { return d_offset(type) ? 0 : 2; }

static const uint8_t POWERS_OF_3[5] = {1, 3, 9, 27, 81};

/* The three parts of a TQ1_0 block. Digit n of a part's byte i is its element n * bytes + i. */
static const struct {
    int first_element, first_byte, bytes;
} TQ1_PARTS[3] = {{0, 0, 32}, {160, 32, 16}, {240, 48, 4}};

/* Decoding */

INLINE int level_at(apr_type type, const uint8_t *qs, int i) {
    if (type == APR_Q1_0) return 2 * bit_field(qs[i / 8], i % 8, 1) - 1;
    if (type == APR_Q2_0) return bit_field(qs[i / 4], i % 4 * 2, 2) - 1;
    if (type == APR_TQ2_0) return two_bit_field(qs, i) - 1;
    const int part = (i >= TQ1_PARTS[1].first_element) + (i >= TQ1_PARTS[2].first_element);
    const int at = i - TQ1_PARTS[part].first_element, bytes = TQ1_PARTS[part].bytes;
    const uint8_t fraction = (uint8_t)(qs[TQ1_PARTS[part].first_byte + at % bytes] * POWERS_OF_3[at / bytes]);
    return (fraction * 3 >> 8) - 1;
}

INLINE void decode_block(apr_type type, const void *bytes, float *y) {
    const uint8_t *block = bytes;
    const float d = read_scale(block + d_offset(type));
    for (int i = 0; i < (int)length_of(type); i++)
        y[i] = (float)level_at(type, block + qs_offset(type), i) * d;
}

#if LANES > 1
/* A slice of TQ1_0, with each element's digit moved to the front of its byte's fraction. */
INLINE vbytes leading_digits(const uint8_t *qs, int slice) {
    if (slice < 10) return read_bytes(qs + slice % 2 * SLICE) * POWERS_OF_3[slice / 2];
    if (slice < 15) return read_bytes(qs + 32) * POWERS_OF_3[slice - 10];
    return (vbytes)((vwords){0} + read_u32(qs + 48)) *
           (vbytes){1, 1, 1, 1, 3, 3, 3, 3, 9, 9, 9, 9, 27, 27, 27, 27};
}

/* As signed bytes. A comparison gives -1 where it holds. */
INLINE vbytes unpack_levels(apr_type type, const uint8_t *qs, int slice) {
    if (type == APR_TQ2_0) return two_bit_fields(qs, slice, 0) - 1;
    if (type == APR_Q1_0) return ~spread_bits(read_u32(qs + slice / 2 * 4), slice % 2) | 1;
    if (type == APR_TQ1_0) {
        const vbytes fractions = leading_digits(qs, slice);
        return (vbytes)(fractions <= 85) - (vbytes)(fractions >= 171);
    }
    const uint32_t word = read_u32(qs + 4 * slice);
    const vbytes by_position = (vbytes)(((vwords){0} + word) >> (vwords){0, 2, 4, 6}) & 3;
    return look_up(by_position, (vbytes){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}) - 1;
}

INLINE void unpack_scales(apr_type type, bool for_product, const void *bytes, block_scales *out) {
    out->scale[0] = unpack_f16(for_product, (const uint8_t *)bytes + d_offset(type));
}

INLINE vfloat unpack_vector(apr_type type, bool for_product, const void *bytes, const block_scales *scales,
                            int slice, int part) {
    return floats_of(unpack_levels(type, (const uint8_t *)bytes + qs_offset(type), slice), part) *
           scales->scale[0];
}

INLINE tiling tiling_of(apr_type type, int inputs) {
    return (tiling){length_of(type) == SUPER_BLOCK ? 1 : 2, .scale_sums = true};
}

INLINE code_format code_format_of(apr_type type) {
    return (code_format){.top = 3, .zero = 1, .group = (int)length_of(type)};
}

INLINE vcodes unpack_codes(apr_type type, const void *bytes, int at) {
    const uint8_t *qs = (const uint8_t *)bytes + qs_offset(type);
    if (type == APR_TQ2_0) return two_bit_codes(qs, at, 0);
    if (type == APR_Q1_0) return code_masks(read_u32(qs + at / 2 * 4), at) & 2;
    if (type == APR_TQ1_0) {
        /* Less 128, fractions compare as signed bytes, and tripling keeps that offset. */
        typedef int8_t signed_codes __attribute__((vector_size(CODES)));
        const vbytes middle = read_bytes(qs + 32);
        vcodes fractions = at < 10   ? read_codes(qs + at % 2 * SLICE)
                           : at < 14 ? joined(middle, middle + middle + middle)
                                     : joined(leading_digits(qs, at), leading_digits(qs, 15));
        fractions ^= 128;
        const int digits = at < 10 ? at / 2 : at < 14 ? at - 10 : 0;
        UNROLL for (int digit = 0; digit < digits; digit++) {
            vcodes twice = fractions + fractions;
            KEEP_IN_REGISTER(twice); /* or the sums would become products, which x86 lacks for bytes */
            fractions += twice;
        }
        return (vcodes)(-((signed_codes)fractions > 85 - 128) - ((signed_codes)fractions > 170 - 128));
    }
    /* Each word gets its slice's four bytes and keeps one field of each. Then they are put in order. */
    const vcodes place = places(at), eight = (vcodes)((vcode_longs){0} + read_u64(qs + at / 2 * 8));
    const vcode_words words = (vcode_words)look_up_codes(eight, (place & 3) | place >> 4 << 2);
    return look_up_codes((vcodes)(words >> (word_places(at) >> 1 & 6)) & 3,
                         (place & 3) << 2 | (place >> 2 & 3));
}
#endif

/* Encoding */

/* The last step of encoding: given 1 / d, the code of an element. Ties go away from zero. */
INLINE vuint nearest_code(apr_type type, vfloat inverse, vfloat x) {
    if (type == APR_Q1_0) return (vuint)truncated(pick(less(x, splat(0.0f)), splat(0.0f), splat(1.0f)));
    return (vuint)(truncated(clamp(x * inverse * 2.0f, -1.0f, 1.0f)) + 1);
}

/* The `count` codes of one byte, which are elements `step` apart. */
INLINE vuint byte_of_codes(apr_type type, vfloat inverse, const vfloat *x, int step, int count) {
    vuint byte = {0};
    UNROLL for (int n = 0; n < count; n++) {
        const vuint code = nearest_code(type, inverse, x[n * step]);
        byte += type == APR_TQ1_0 ? code * POWERS_OF_3[4 - n] : code << (8 / count * n);
    }
    /* ceil(byte * 256 / 243), by a product that is exact for every number of five digits. */
    return type == APR_TQ1_0 ? (byte * 69043 + 65300) >> 16 : byte;
}

INLINE vuint encode_byte(apr_type type, vfloat inverse, const vfloat *x, int i) {
    if (type == APR_Q1_0) return byte_of_codes(type, inverse, x + 8 * i, 1, 8);
    if (type == APR_Q2_0) return byte_of_codes(type, inverse, x + 4 * i, 1, 4);
    if (type == APR_TQ2_0) return byte_of_codes(type, inverse, x + i / 32 * 128 + i % 32, 32, 4);
    UNROLL for (int part = 0; part < 2; part++)
        if (i < TQ1_PARTS[part + 1].first_byte)
            return byte_of_codes(type, inverse,
                                 x + TQ1_PARTS[part].first_element + i - TQ1_PARTS[part].first_byte,
                                 TQ1_PARTS[part].bytes, 5);
    return byte_of_codes(type, inverse, x + TQ1_PARTS[2].first_element + i - TQ1_PARTS[2].first_byte,
                         TQ1_PARTS[2].bytes, 4);
}

INLINE bool encode_blocks(apr_type type, bool weighted, const vfloat *x, const vfloat *importance,
                          uintptr_t ahead, packed_blocks *out) {
    const size_t length = length_of(type), code_bytes = LAYOUTS[type].block_bytes - 2;
    vfloat d = splat(0.0f);
    if (type == APR_Q1_0) {
        for (size_t i = 0; i < length; i++) d += magnitude(x[i]);
        d /= (float)length;
    } else {
        d = greatest_magnitude(x, length);
    }
    if (!all_below(d, F16_LIMIT)) return false;
    pack_bytes(out, d_offset(type), f16_bits(d));
    const vfloat inverse = reciprocal(d);
    for (size_t i = 0; i < code_bytes; i++) {
        prefetch_pass(ahead, i * (length / code_bytes), length / code_bytes);
        pack_bytes(out, qs_offset(type) + i, encode_byte(type, inverse, x, (int)i));
    }
    return true;
}

LANE_ENCODER(encode_Q1_0, APR_Q1_0, false)
LANE_ENCODER(encode_Q2_0, APR_Q2_0, false)
LANE_ENCODER(encode_TQ1_0, APR_TQ1_0, false)
LANE_ENCODER(encode_TQ2_0, APR_TQ2_0, false)
UNPACKING_KERNELS(Q1_0, decode_block)
UNPACKING_KERNELS(Q2_0, decode_block)
UNPACKING_KERNELS(TQ1_0, decode_block)
UNPACKING_KERNELS(TQ2_0, decode_block)
INT8_KERNELS(Q1_0)
INT8_KERNELS(Q2_0)
INT8_KERNELS(TQ1_0)
INT8_KERNELS(TQ2_0)

const apr_kernels KERNELS(Q1_0) = {.decode = decode_Q1_0,
                                   .find_invalid = find_invalid_leading_scale,
                                   .encode = encode_Q1_0,
                                   .multiply = multiply_Q1_0,
                                   .int8 = INT8_OF(Q1_0)};
const apr_kernels KERNELS(Q2_0) = {.decode = decode_Q2_0,
                                   .find_invalid = find_invalid_leading_scale,
                                   .encode = encode_Q2_0,
                                   .multiply = multiply_Q2_0,
                                   .int8 = INT8_OF(Q2_0)};
const apr_kernels KERNELS(TQ1_0) = {.decode = decode_TQ1_0,
                                    .find_invalid = find_invalid_trailing_scale,
                                    .encode = encode_TQ1_0,
                                    .multiply = multiply_TQ1_0,
                                    .int8 = INT8_OF(TQ1_0)};
const apr_kernels KERNELS(TQ2_0) = {.decode = decode_TQ2_0,
                                    .find_invalid = find_invalid_trailing_scale,
                                    .encode = encode_TQ2_0,
                                    .multiply = multiply_TQ2_0,
                                    .int8 = INT8_OF(TQ2_0)};
