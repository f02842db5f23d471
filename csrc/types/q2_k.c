/* Q2_K: super-blocks of sixteen groups of 16. A byte of `scales` holds a group's 4-bit scale s and minimum m.
 *
 *     value = d * s * code - dmin * m
 */
#include "../kernels/unpack.h"
#include "../kernels/encode.h"
#include "../kernels/even_levels.h"

typedef struct {
    uint8_t scales[16], qs[64], d[2], dmin[2];
} block_q2_k;
CHECK_LAYOUT(Q2_K, block_q2_k);

/* Decoding */

INLINE void decode_block(apr_type type, const void *bytes, float *y) {
    const block_q2_k *block = bytes;
    const float d = read_scale(block->d), dmin = read_scale(block->dmin);
    for (int i = 0; i < SUPER_BLOCK; i++) {
        const int scale = block->scales[i / 16] & 15, minimum = block->scales[i / 16] >> 4;
        y[i] = d * (float)scale * (float)two_bit_field(block->qs, i) - dmin * (float)minimum;
    }
}

static size_t find_invalid(apr_type type, const uint8_t *blocks, size_t count) {
    return find_invalid_f16(type, blocks, count, offsetof(block_q2_k, d), 2);
}

#if LANES > 1
INLINE void unpack_scales(apr_type type, bool for_product, const void *bytes, block_scales *out) {
    const block_q2_k *block = bytes;
    multiply_out(bit_fields(block->scales, 0, 4, 0), 16, read_f16(block->d), out->scale);
    multiply_out(bit_fields(block->scales, 4, 4, 0), 16, -read_f16(block->dmin), out->min);
}

INLINE vfloat unpack_vector(apr_type type, bool for_product, const void *bytes, const block_scales *scales,
                            int slice, int part) {
    const block_q2_k *block = bytes;
    const vfloat codes = floats_of(two_bit_fields(block->qs, slice, 0), part);
    return fused(codes, splat(scales->scale[slice]), splat(scales->min[slice]));
}

INLINE tiling tiling_of(apr_type type, int inputs) { return (tiling){.outputs = 1}; }
#endif

/* Encoding */

INLINE search_format format_of(apr_type type) {
    return (search_format){.group_length = 16,
                           .highest_level = 3,
                           .has_min = true,
                           .lowest_multiple = 1,
                           .highest_multiple = 15,
                           .headroom = 1.0f,
                           .d_offset = offsetof(block_q2_k, d),
                           .trials = 16,
                           .weighted_trials = 16};
}

INLINE scale_and_min start_of_trial(apr_type type, const group *g, int trial) {
    const float inset[2] = {0.25f * (float)(trial / 4) - 0.25f, 0.25f * (float)(trial % 4) - 0.25f};
    return trial_from_range(type, g, inset);
}

INLINE vfloat error_weight(apr_type type, bool weighted, vfloat size, vfloat importance) {
    return weighted ? importance * (size + 1.25f) : size + 1.0f;
}

INLINE void pack_scales(apr_type type, packed_blocks *out, size_t j, vuint scale, vuint min) {
    pack_bytes(out, offsetof(block_q2_k, scales) + j, scale | min << 4);
}

INLINE void pack_codes(apr_type type, packed_blocks *out, size_t j, size_t quad, vuint codes) {
    pack_two_bit_fields(out, offsetof(block_q2_k, qs), j, quad, codes);
}

SEARCH_ENCODER(Q2_K)
UNPACKING_KERNELS(Q2_K, decode_block)

const apr_kernels KERNELS(Q2_K) = {
    .decode = decode_Q2_K, .find_invalid = find_invalid, .encode = encode_Q2_K, .multiply = multiply_Q2_K};
