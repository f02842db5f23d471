/* Q4_K and Q5_K: super-blocks of eight groups of 32, each with a 6-bit scale s and a 6-bit minimum m.
 *
 *     value = d * s * code - dmin * m
 *
 * A byte of qs holds the low four bits of two elements 32 apart. Bit j of qh[i] is the fifth bit of element i
 * of group j. */
#include "../kernels/unpack.h"
#include "../kernels/encode.h"
#include "../kernels/even_levels.h"
#include "insets.h"

typedef struct {
    uint8_t d[2], dmin[2], scales[12], qs[128];
} block_q4_k;
typedef struct {
    uint8_t d[2], dmin[2], scales[12], qh[32], qs[128];
} block_q5_k;
CHECK_LAYOUT(Q4_K, block_q4_k);
CHECK_LAYOUT(Q5_K, block_q5_k);

enum {
    DMIN = offsetof(block_q5_k, dmin),
    SCALES = offsetof(block_q5_k, scales),
    QH = offsetof(block_q5_k, qh)
};
INLINE size_t qs_offset(apr_type type) {
    return type == APR_Q5_K ? offsetof(block_q5_k, qs) : offsetof(block_q4_k, qs);
}

/* Decoding */

INLINE void decode_block(apr_type type, const void *bytes, float *y) {
    const uint8_t *block = bytes, *packed = block + SCALES, *qs = block + qs_offset(type);
    const float d = read_scale(block), dmin = read_scale(block + DMIN);
    for (int j = 0; j < 8; j++) {
        const int scale = j < 4 ? packed[j] & 63 : (packed[j + 4] & 15) + 16 * (packed[j - 4] >> 6);
        const int minimum = j < 4 ? packed[j + 4] & 63 : (packed[j + 4] >> 4) + 16 * (packed[j] >> 6);
        for (int i = 0; i < 32; i++) {
            int code = bit_field(qs[j / 2 * 32 + i], j % 2 * 4, 4);
            if (type == APR_Q5_K) code += 16 * bit_field(block[QH + i], j, 1);
            y[32 * j + i] = d * (float)scale * (float)code - dmin * (float)minimum;
        }
    }
}

static size_t find_invalid(apr_type type, const uint8_t *blocks, size_t count) {
    return find_invalid_f16(type, blocks, count, 0, 2);
}

#if LANES > 1
/* For a product: the eight scales and then the eight minimums, from one vector of bytes.
 */
INLINE void unpack_scales_together(const uint8_t *block, block_scales *out) {
    const vbytes head = read_bytes(block);
    const vwords low =
        (vwords)look_up(head, (vbytes){4, 5, 6, 7, 12, 13, 14, 15, 8, 9, 10, 11, 12, 13, 14, 15});
    const vwords high = (vwords)look_up(head, (vbytes){4, 5, 6, 7, 4, 5, 6, 7, 8, 9, 10, 11, 8, 9, 10, 11});
    const vwords factors =
        (low >> (vwords){0, 0, 0, 4} & (vwords){0x3F3F3F3F, 0x0F0F0F0F, 0x3F3F3F3F, 0x0F0F0F0F}) |
        (high >> 2 & (vwords){0, 0x30303030, 0, 0x30303030});
    const vfloat d = splat(apr_f16_values[read_u16(block)]),
                 minus_dmin = splat(apr_f16_values[read_u16(block + 2) ^ 0x8000]);
    UNROLL for (int i = 0; i < PER_HALF; i++) {
        vmask is_scale = less(
            to_float(widen((vbytes){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, i)), splat(8.0f));
        vfloat super_scale = LANES > 8 ? pick(is_scale, d, minus_dmin) : i * LANES < 8 ? d : minus_dmin;
        write_floats(out->scale + i * LANES, to_float(widen((vbytes)factors, i)) * super_scale);
    }
    memcpy(out->min, out->scale + 8, 8 * sizeof(float));
}

INLINE void unpack_scales(apr_type type, bool for_product, const void *bytes, block_scales *out) {
    const uint8_t *block = bytes;
    if (for_product) {
        unpack_scales_together(block, out);
        return;
    }
    const uint32_t SIX = 0x3F3F3F3F, FOUR = 0x0F0F0F0F, TWO = 0x30303030;
    const uint32_t scales = read_u32(block + SCALES), minimums = read_u32(block + SCALES + 4),
                   rest = read_u32(block + SCALES + 8);
    multiply_out((vbytes)(vwords){scales & SIX, (rest & FOUR) | (scales >> 2 & TWO)}, 8, read_f16(block),
                 out->scale);
    multiply_out((vbytes)(vwords){minimums & SIX, (rest >> 4 & FOUR) | (minimums >> 2 & TWO)}, 8,
                 -read_f16(block + DMIN), out->min);
}

INLINE vfloat unpack_vector(apr_type type, bool for_product, const void *bytes, const block_scales *scales,
                            int slice, int part) {
    const int j = slice / 2, half = slice % 2 * SLICE;
    const uint8_t *block = bytes, *qs = block + qs_offset(type) + j / 2 * 32 + half;
    if (for_product && type == APR_Q4_K)
        return scale_nibbles(qs, j % 2, part, 0, scales->scale[j], scales->scale[8 + j]);
    vbytes codes = bit_fields(qs, j % 2 * 4, 4, 0);
    if (type == APR_Q5_K) codes |= bit_fields(block + QH + half, j, 1, 4);
    return fused(floats_of(codes, part), splat(scales->scale[j]), splat(scales->min[j]));
}

INLINE tiling tiling_of(apr_type type, int inputs) {
    return (tiling){.outputs = type == APR_Q5_K ? 1 : inputs == 1 && LANES == 16 ? 4 : 2};
}

INLINE code_format code_format_of(apr_type type) {
    return (code_format){.top = type == APR_Q5_K ? 31 : 15, .group = 32, .has_min = true};
}

INLINE vcodes unpack_codes(apr_type type, const void *bytes, int at) {
    const uint8_t *half = (const uint8_t *)bytes + at % 2 * SLICE;
    const vcodes low = code_fields(half + qs_offset(type) + at / 4 * 32, at / 2 % 2 * 4, 4, 0);
    return type == APR_Q5_K ? low | code_fields(half + QH, at / 2, 1, 4) : low;
}
#endif

/* Encoding */

INLINE search_format format_of(apr_type type) {
    return (search_format){.group_length = 32,
                           .highest_level = type == APR_Q5_K ? 31 : 15,
                           .has_min = true,
                           .lowest_multiple = 1,
                           .highest_multiple = 63,
                           .headroom = 1.015f,
                           .sums_residuals = true,
                           .trials = 16,
                           .weighted_trials = 28};
}

INLINE scale_and_min start_of_trial(apr_type type, const group *g, int trial) {
    return trial_from_range(type, g, INSETS[type == APR_Q5_K][trial]);
}

INLINE vfloat error_weight(apr_type type, bool weighted, vfloat size, vfloat importance) {
    return weighted ? importance * (size + 1.25f) : size + 1.0f;
}

INLINE void pack_scales(apr_type type, packed_blocks *out, size_t j, vuint scale, vuint min) {
    const int shift = (int)(j % 4 * 8);
    if (j < 4) {
        pack_bytes(out, SCALES, scale << shift);
        pack_bytes(out, SCALES + 4, min << shift);
    } else {
        pack_bytes(out, SCALES, scale >> 4 << (shift + 6));
        pack_bytes(out, SCALES + 4, min >> 4 << (shift + 6));
        pack_bytes(out, SCALES + 8, ((scale & 15) | (min & 15) << 4) << shift);
    }
}

INLINE void pack_codes(apr_type type, packed_blocks *out, size_t j, size_t quad, vuint codes) {
    pack_bytes(out, qs_offset(type) + j / 2 * 32 + 4 * quad, (codes & 0x0F0F0F0F) << (int)(j % 2 * 4));
    if (type == APR_Q5_K) pack_bytes(out, QH + 4 * quad, (codes >> 4 & 0x01010101) << (int)j);
}

SEARCH_ENCODER(Q4_K)
SEARCH_ENCODER(Q5_K)
UNPACKING_KERNELS(Q4_K, decode_block)
UNPACKING_KERNELS(Q5_K, decode_block)
INT8_KERNELS(Q4_K)
INT8_KERNELS(Q5_K)

const apr_kernels KERNELS(Q4_K) = {.decode = decode_Q4_K,
                                   .find_invalid = find_invalid,
                                   .encode = encode_Q4_K,
                                   USES_IMPORTANCE,
                                   .multiply = multiply_Q4_K,
                                   .int8 = INT8_OF(Q4_K)};
const apr_kernels KERNELS(Q5_K) = {.decode = decode_Q5_K,
                                   .find_invalid = find_invalid,
                                   .encode = encode_Q5_K,
                                   USES_IMPORTANCE,
                                   .multiply = multiply_Q5_K,
                                   .int8 = INT8_OF(Q5_K)};
