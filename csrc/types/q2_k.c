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

INLINE code_format code_format_of(apr_type type) {
    return (code_format){.top = 3, .group = 16, .has_min = true};
}

INLINE vcodes unpack_codes(apr_type type, const void *bytes, int at) {
    return two_bit_codes(((const block_q2_k *)bytes)->qs, at, 0);
}
#endif

/* Encoding */

/* For trial_from_range, tuned on the weights of language models. */
enum { TRIALS = 20 };
static const float INSETS[TRIALS][2] = {{-0.38f, -0.20f}, {-0.20f, 0.06f}, {-0.30f, 0.13f}, {-0.09f, 0.57f},
                                        {-0.44f, 0.63f},  {0.03f, -0.29f}, {0.25f, 0.04f},  {0.14f, 0.20f},
                                        {0.08f, 0.45f},   {0.10f, 0.93f},  {0.44f, -0.52f}, {0.44f, -0.01f},
                                        {0.38f, 0.24f},   {0.35f, 0.45f},  {0.24f, 0.80f},  {0.70f, -0.09f},
                                        {0.61f, -0.72f},  {0.70f, 0.20f},  {0.70f, 0.51f},  {0.59f, 0.73f}};

INLINE search_format format_of(apr_type type) {
    return (search_format){.group_length = 16,
                           .highest_level = 3,
                           .has_min = true,
                           .highest_multiple = 15,

                           .d_offset = offsetof(block_q2_k, d),
                           .sums_residuals = true,
                           .fits_super_scales = true,
                           .trials = TRIALS,
                           .weighted_trials = TRIALS};
}

INLINE scale_and_min start_of_trial(apr_type type, const group *g, int trial) {
    return trial_from_range(type, g, INSETS[trial]);
}

INLINE vfloat error_weight(apr_type type, bool weighted, vfloat size, vfloat importance) {
    return weighted ? importance * square_root(size * size + 1.5f) : size + 0.3f;
}

INLINE void pack_scales(apr_type type, packed_blocks *out, size_t j, vuint scale, vuint min) {
    pack_bytes(out, offsetof(block_q2_k, scales) + j, scale | min << 4);
}

INLINE void pack_codes(apr_type type, packed_blocks *out, size_t j, size_t quad, vuint codes) {
    pack_two_bit_fields(out, offsetof(block_q2_k, qs), j, quad, codes);
}

SEARCH_ENCODER(Q2_K)
UNPACKING_KERNELS(Q2_K, decode_block)
INT8_KERNELS(Q2_K)

const apr_kernels KERNELS(Q2_K) = {.decode = decode_Q2_K,
                                   .find_invalid = find_invalid,
                                   .encode = encode_Q2_K,
                                   USES_IMPORTANCE,
                                   .multiply = multiply_Q2_K,
                                   .int8 = INT8_OF(Q2_K)};
