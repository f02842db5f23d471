/* Q3_K: super-blocks of sixteen groups of 16, each with a 6-bit scale s.
 *
 *     value = d * (s - 32) * (code - 4)
 *
 * qs holds the low two bits of each code. Bit j of hmask[i] is the high bit of element 32 * j + i. */
#include "../kernels/unpack.h"
#include "../kernels/encode.h"
#include "../kernels/even_levels.h"

typedef struct {
    uint8_t hmask[32], qs[64], scales[12], d[2];
} block_q3_k;
CHECK_LAYOUT(Q3_K, block_q3_k);

/* Decoding */

INLINE void decode_block(apr_type type, const void *bytes, float *y) {
    const block_q3_k *block = bytes;
    const float d = read_scale(block->d);
    for (int i = 0; i < SUPER_BLOCK; i++) {
        const int j = i / 16;
        const int scale = bit_field(block->scales[j % 8], j / 8 * 4, 4) +
                          16 * bit_field(block->scales[8 + j % 4], j / 4 * 2, 2);
        const int code = two_bit_field(block->qs, i) + 4 * bit_field(block->hmask[i % 32], i / 32, 1);
        y[i] = d * (float)(scale - 32) * (float)(code - 4);
    }
}

#if LANES > 1
INLINE void unpack_scales(apr_type type, bool for_product, const void *bytes, block_scales *out) {
    const block_q3_k *block = bytes;
    const uint32_t a = read_u32(block->scales), b = read_u32(block->scales + 4),
                   tops = read_u32(block->scales + 8);
    const vbytes low = (vbytes)(vwords){a, b, a >> 4, b >> 4},
                 high = (vbytes)(vwords){tops << 4, tops << 2, tops, tops >> 2};
    multiply_out(((low & 15) | (high & 48)) - 32, 16, read_f16(block->d), out->scale);
}

INLINE vfloat unpack_vector(apr_type type, bool for_product, const void *bytes, const block_scales *scales,
                            int slice, int part) {
    const block_q3_k *block = bytes;
    const vbytes high = bit_fields(block->hmask + slice % 2 * SLICE, slice / 2, 1, 2);
    return floats_of((two_bit_fields(block->qs, slice, 0) | high) - 4, part) * scales->scale[slice];
}

INLINE tiling tiling_of(apr_type type, int inputs) { return (tiling){.outputs = 1}; }

INLINE code_format code_format_of(apr_type type) { return (code_format){.top = 7, .zero = 4, .group = 16}; }

INLINE vcodes unpack_codes(apr_type type, const void *bytes, int at) {
    const block_q3_k *block = bytes;
    return two_bit_codes(block->qs, at, 0) | code_fields(block->hmask + at % 2 * SLICE, at / 2, 1, 2);
}
#endif

/* Encoding */

/* For trial_from_peak, tuned on the weights of language models. From 6 on, the peak lands near level 3, not
 * -4. */
enum { TRIALS = 24 };
static const float INSETS[TRIALS] = {-2.94f, -1.83f, -1.26f, -0.99f, -0.80f, -0.62f, -0.44f, -0.23f,
                                     -0.01f, 0.20f,  0.39f,  0.56f,  0.72f,  0.86f,  1.10f,  1.38f,
                                     6.08f,  6.39f,  6.65f,  6.85f,  7.03f,  7.26f,  7.88f,  8.62f};

INLINE search_format format_of(apr_type type) {
    return (search_format){.group_length = 16,
                           .lowest_level = -4,
                           .highest_level = 3,
                           .lowest_multiple = -32,
                           .highest_multiple = 31,

                           .d_offset = offsetof(block_q3_k, d),
                           .fits_super_scales = true,
                           .trials = TRIALS,
                           .weighted_trials = TRIALS};
}

INLINE scale_and_min start_of_trial(apr_type type, const group *g, int trial) {
    return trial_from_peak(type, g, INSETS[trial]);
}

INLINE vfloat error_weight(apr_type type, bool weighted, vfloat size, vfloat importance) {
    return weighted ? importance * square_root(size * size + 2.5f) : size * size + 2.0f;
}

INLINE void pack_scales(apr_type type, packed_blocks *out, size_t j, vuint scale, vuint min) {
    const vuint stored = (scale + 32) & 63;
    pack_bytes(out, offsetof(block_q3_k, scales) + j % 8, (stored & 15) << (int)(j / 8 * 4));
    pack_bytes(out, offsetof(block_q3_k, scales) + 8 + j % 4, stored >> 4 << (int)(j / 4 * 2));
}

INLINE void pack_codes(apr_type type, packed_blocks *out, size_t j, size_t quad, vuint codes) {
    pack_two_bit_fields(out, offsetof(block_q3_k, qs), j, quad, codes);
    pack_bytes(out, offsetof(block_q3_k, hmask) + j % 2 * 16 + 4 * quad,
               (codes >> 2 & 0x01010101) << (int)(j / 2));
}

SEARCH_ENCODER(Q3_K)
UNPACKING_KERNELS(Q3_K, decode_block)
INT8_KERNELS(Q3_K)

const apr_kernels KERNELS(Q3_K) = {.decode = decode_Q3_K,
                                   .find_invalid = find_invalid_trailing_scale,
                                   .encode = encode_Q3_K,
                                   USES_IMPORTANCE,
                                   .multiply = multiply_Q3_K,
                                   .int8 = INT8_OF(Q3_K)};
