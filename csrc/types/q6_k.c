/* Q6_K: super-blocks of sixteen groups of 16, each with a signed 8-bit scale s.
 *
 *     value = d * s * (code - 32)
 *
 * A byte of ql holds the low four bits of two elements 64 apart, and qh holds the two high bits. */
#include "../kernels/unpack.h"
#include "../kernels/encode.h"
#include "../kernels/even_levels.h"

typedef struct {
    uint8_t ql[128], qh[64];
    int8_t scales[16];
    uint8_t d[2];
} block_q6_k;
CHECK_LAYOUT(Q6_K, block_q6_k);

/* Decoding */

INLINE void decode_block(apr_type type, const void *bytes, float *y) {
    const block_q6_k *block = bytes;
    const float d = read_scale(block->d);
    for (int i = 0; i < SUPER_BLOCK; i++) {
        const int code =
            bit_field(block->ql[i / 128 * 64 + i % 64], i / 64 % 2 * 4, 4) + 16 * two_bit_field(block->qh, i);
        y[i] = d * block->scales[i / 16] * (float)(code - 32);
    }
}

#if LANES > 1
INLINE void unpack_scales(apr_type type, bool for_product, const void *bytes, block_scales *out) {
    const block_q6_k *block = bytes;
    multiply_out(read_bytes(block->scales), 16, read_f16(block->d), out->scale);
}

INLINE vfloat unpack_vector(apr_type type, bool for_product, const void *bytes, const block_scales *scales,
                            int slice, int part) {
    const block_q6_k *block = bytes;
    const vbytes low = bit_fields(block->ql + slice / 8 * 64 + slice % 4 * 16, slice / 4 % 2 * 4, 4, 0);
    return floats_of((low | two_bit_fields(block->qh, slice, 4)) - 32, part) * scales->scale[slice];
}

INLINE tiling tiling_of(apr_type type, int inputs) { return (tiling){.outputs = 1}; }

INLINE code_format code_format_of(apr_type type) { return (code_format){.top = 63, .zero = 32, .group = 16}; }

INLINE vcodes unpack_codes(apr_type type, const void *bytes, int at) {
    const block_q6_k *block = bytes;
    return code_fields(block->ql + at / 8 * 64 + at % 4 * 16, at / 4 % 2 * 4, 4, 0) |
           two_bit_codes(block->qh, at, 4);
}
#endif

/* Encoding */

INLINE search_format format_of(apr_type type) {
    return (search_format){.group_length = 16,
                           .lowest_level = -32,
                           .highest_level = 31,
                           .lowest_multiple = -128,
                           .highest_multiple = 127,
                           .headroom = 1.03f,
                           .d_offset = offsetof(block_q6_k, d),
                           .sums_residuals = true,
                           .trials = 16,
                           .weighted_trials = 16,
                           .first_inset = -1.125f,
                           .inset_step = 0.375f};
}

INLINE scale_and_min start_of_trial(apr_type type, const group *g, int trial) {
    return trial_from_peak(type, g, peak_inset(type, trial));
}

INLINE vfloat error_weight(apr_type type, bool weighted, vfloat size, vfloat importance) {
    return weighted ? importance : size * size + 1.0f;
}

INLINE void pack_scales(apr_type type, packed_blocks *out, size_t j, vuint scale, vuint min) {
    pack_bytes(out, offsetof(block_q6_k, scales) + j / 4 * 4, scale << (int)(j % 4 * 8));
}

INLINE void pack_codes(apr_type type, packed_blocks *out, size_t j, size_t quad, vuint codes) {
    pack_bytes(out, offsetof(block_q6_k, ql) + j / 8 * 64 + j % 4 * 16 + 4 * quad,
               (codes & 0x0F0F0F0F) << (int)(j / 4 % 2 * 4));
    pack_two_bit_fields(out, offsetof(block_q6_k, qh), j, quad, codes >> 4);
}

SEARCH_ENCODER(Q6_K)
UNPACKING_KERNELS(Q6_K, decode_block)
INT8_KERNELS(Q6_K)

const apr_kernels KERNELS(Q6_K) = {.decode = decode_Q6_K,
                                   .find_invalid = find_invalid_trailing_scale,
                                   .encode = encode_Q6_K,
                                   USES_IMPORTANCE,
                                   .multiply = multiply_Q6_K,
                                   .int8 = INT8_OF(Q6_K)};
