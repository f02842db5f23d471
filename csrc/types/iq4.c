/* IQ4_NL and IQ4_XS: four-bit indices into a table of unevenly spaced levels, in groups of 32.
 *
 *     IQ4_NL   one group                            value = d * LEVELS[code]
 *     IQ4_XS   eight groups, with 6-bit scales s    value = d * (s - 32) * LEVELS[code]
 *
 * A group's byte i holds the codes of its elements i and i + 16. */
#include "../kernels/unpack.h"
#include "../kernels/encode.h"

typedef struct {
    uint8_t d[2], qs[16];
} block_iq4_nl;
typedef struct {
    uint8_t d[2], scales_high[2], scales_low[4], qs[128];
} block_iq4_xs;
CHECK_LAYOUT(IQ4_NL, block_iq4_nl);
CHECK_LAYOUT(IQ4_XS, block_iq4_xs);

static const int8_t LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

INLINE size_t qs_offset(apr_type type, size_t j) {
    return type == APR_IQ4_NL ? offsetof(block_iq4_nl, qs) : offsetof(block_iq4_xs, qs) + 16 * j;
}

/* Decoding */

INLINE int group_scale(const block_iq4_xs *block, int j) {
    return bit_field(read_u32(block->scales_low), 4 * j, 4) +
           16 * bit_field(read_u16(block->scales_high), 2 * j, 2) - 32;
}

INLINE void decode_block(apr_type type, const void *bytes, float *y) {
    for (size_t j = 0; j < length_of(type) / BLOCK; j++) {
        const uint8_t *qs = (const uint8_t *)bytes + qs_offset(type, j);
        const float d = read_scale(bytes),
                    scale = type == APR_IQ4_NL ? d : d * (float)group_scale(bytes, (int)j);
        for (int i = 0; i < BLOCK; i++) *y++ = scale * LEVELS[bit_field(qs[i % 16], i / 16 * 4, 4)];
    }
}

#if LANES > 1
INLINE void unpack_scales(apr_type type, bool for_product, const void *bytes, block_scales *out) {
    const float d = unpack_f16(for_product, bytes);
    if (type == APR_IQ4_NL) {
        out->scale[0] = d;
        return;
    }
    /* Word k gets the scales of groups k and k + 4, in its bytes 0 and 2 (low bits) or 0 and 1 (high bits).
     */
    const block_iq4_xs *block = bytes;
    const vwords low = ((vwords){0} + read_u32(block->scales_low)) >> (vwords){0, 4, 8, 12};
    const vwords high = ((vwords){0} + ((uint32_t)read_u16(block->scales_high) << 4)) >> (vwords){0, 2, 4, 6};
    const vbytes scales = (look_up((vbytes)low, (vbytes){0, 4, 8, 12, 2, 6, 10, 14}) & 15) |
                          (look_up((vbytes)high, (vbytes){0, 4, 8, 12, 1, 5, 9, 13}) & 48);
    multiply_out(scales - 32, 8, d, out->scale);
}

INLINE vfloat unpack_vector(apr_type type, bool for_product, const void *bytes, const block_scales *scales,
                            int slice, int part) {
    const vbytes codes =
        bit_fields((const uint8_t *)bytes + qs_offset(type, (size_t)slice / 2), slice % 2 * 4, 4, 0);
    return floats_of(look_up(read_bytes(LEVELS), codes), part) * scales->scale[slice / 2];
}

INLINE tiling tiling_of(apr_type type, int inputs) {
    return type == APR_IQ4_NL ? (tiling){most_outputs(inputs), .scale_sums = true} : (tiling){.outputs = 1};
}

INLINE code_format code_format_of(apr_type type) {
    return (code_format){.top = 255, .zero = ZERO_OF_BYTES, .group = BLOCK};
}

INLINE vcodes unpack_codes(apr_type type, const void *bytes, int at) {
    const uint8_t *qs = (const uint8_t *)bytes + qs_offset(type, (size_t)at / 2);
    return look_up_levels(LEVELS, ZERO_OF_BYTES, nibble_codes(qs, at));
}
#endif

/* Encoding */

/* Where each trial puts the element of the greatest magnitude. Tuned on the weights of language models. */
enum { TRIALS = 14 };
static const float PEAK_LEVELS[TRIALS] = {-143, -136, -130, -125, -120, -111, -103,
                                          -88,  92,   105,  111,  116,  123,  133};

INLINE search_format format_of(apr_type type) {
    const bool is_xs = type == APR_IQ4_XS;
    return (search_format){.group_length = BLOCK,
                           .lowest_level = -127,
                           .highest_level = 113,
                           .lowest_multiple = is_xs ? -32 : 0,
                           .highest_multiple = is_xs ? 31 : 0,
                           .fits_super_scales = is_xs,
                           .trials = TRIALS,
                           .weighted_trials = TRIALS};
}

INLINE scale_and_min start_of_trial(apr_type type, const group *g, int trial) {
    return trial_from_peak(type, g, PEAK_LEVELS[trial] - LEVELS[0]);
}

INLINE vfloat error_weight(apr_type type, bool weighted, vfloat size, vfloat importance) {
    if (!weighted) return size * size + (type == APR_IQ4_NL ? 6.0f : 3.0f);
    return importance *
           (type == APR_IQ4_NL ? lesser(size, splat(4.0f)) + 3.0f : square_root(size * size + 3.0f));
}

/* A smooth curve from a level to its code, which errs by less than a tenth of a code midway between levels.
 */
INLINE vfloat approximate_code(vfloat level) {
    const vfloat y = clamp(level, -127, 113);
    return fused(y, fused(magnitude(y), splat(-0.00023f), splat(0.0897f)), splat(7.875f));
}

/* The level whose code is nearest to `code`. The sum leaves that integer in the low byte. */
INLINE vfloat level_near(vfloat code) { return look_up_level(LEVELS, float_bits(code + 0x1.8p23f)); }

INLINE vfloat level_of_code(apr_type type, vfloat code) { return level_near(code); }

INLINE vfloat trial_level(apr_type type, scale_and_min inverse, vfloat x) {
    return level_near(approximate_code(x * inverse.scale));
}

/* The nearest level is one of the two around the approximate code. */
INLINE vfloat nearest_code(apr_type type, scale_and_min inverse, vfloat x) {
    const vfloat level = x * inverse.scale, below = nearest(clamp(approximate_code(level) - 0.5f, 0, 14));
    const vfloat midpoint = (level_near(below) + level_near(below + 1.0f)) * 0.5f;
    return pick(less(level, midpoint), below, below + 1.0f);
}

INLINE void pack_scales(apr_type type, packed_blocks *out, size_t j, vuint scale, vuint min) {
    if (type == APR_IQ4_NL) {
        pack_bytes(out, offsetof(block_iq4_nl, d), scale);
        return;
    }
    const vuint stored = (scale + 32) & 63;
    pack_bytes(out, offsetof(block_iq4_xs, scales_high), stored >> 4 << (int)(2 * j));
    pack_bytes(out, offsetof(block_iq4_xs, scales_low), (stored & 15) << (int)(4 * j));
}

INLINE void pack_codes(apr_type type, packed_blocks *out, size_t j, size_t quad, vuint codes) {
    pack_bytes(out, qs_offset(type, j) + quad % 4 * 4, codes << (int)(quad / 4 * 4));
}

SEARCH_ENCODER(IQ4_NL)
SEARCH_ENCODER(IQ4_XS)
UNPACKING_KERNELS(IQ4_NL, decode_block)
UNPACKING_KERNELS(IQ4_XS, decode_block)
INT8_KERNELS(IQ4_NL)
INT8_KERNELS(IQ4_XS)

const apr_kernels KERNELS(IQ4_NL) = {.decode = decode_IQ4_NL,
                                     .find_invalid = find_invalid_leading_scale,
                                     .encode = encode_IQ4_NL,
                                     USES_IMPORTANCE,
                                     .multiply = multiply_IQ4_NL,
                                     .int8 = INT8_OF(IQ4_NL)};
const apr_kernels KERNELS(IQ4_XS) = {.decode = decode_IQ4_XS,
                                     .find_invalid = find_invalid_leading_scale,
                                     .encode = encode_IQ4_XS,
                                     USES_IMPORTANCE,
                                     .multiply = multiply_IQ4_XS,
                                     .int8 = INT8_OF(IQ4_XS)};
