/* Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0: 32 elements with a float16 scale d.
 *
 *     Q4_0   d, qs[16]              value = d * (code - 8)
 *     Q4_1   d, m, qs[16]           value = d * code + m
 *     Q5_0   d, qh[4], qs[16]       value = d * (code - 16)
 *     Q5_1   d, m, qh[4], qs[16]    value = d * code + m
 *     Q8_0   d, qs[32]              value = d * code, for a signed byte
 *
 * qs[i] holds the low four bits of elements i and i + 16, and bit i of qh the fifth bit of element i. */
#include "../kernels/unpack.h"
#include "../kernels/encode.h"
#include "../kernels/even_levels.h"
#include "insets.h"

INLINE bool has_minimum(apr_type type) { return type == APR_Q4_1 || type == APR_Q5_1; }
INLINE bool has_fifth_bit(apr_type type) { return type == APR_Q5_0 || type == APR_Q5_1; }
INLINE int top_code(apr_type type) { return has_fifth_bit(type) ? 31 : 15; }
INLINE int code_of_zero(apr_type type) { return has_minimum(type) ? 0 : (top_code(type) + 1) / 2; }
INLINE size_t qh_offset(apr_type type) { return has_minimum(type) ? 4 : 2; }
INLINE size_t qs_offset(apr_type type) { return qh_offset(type) + (has_fifth_bit(type) ? 4 : 0); }

/* Decoding */

INLINE void decode_block(apr_type type, const void *bytes, float *y) {
    const uint8_t *block = bytes, *qs = block + qs_offset(type);
    const float d = read_scale(block), m = has_minimum(type) ? read_scale(block + 2) : 0.0f;
    const uint32_t fifth_bits = has_fifth_bit(type) ? read_u32(block + qh_offset(type)) : 0;
    for (int i = 0; i < BLOCK; i++) {
        const int code = bit_field(qs[i % 16], i / 16 * 4, 4) + 16 * bit_field(fifth_bits, i, 1);
        if (type == APR_Q8_0) y[i] = (int8_t)qs[i] * d;
        else if (has_minimum(type)) y[i] = (float)code * d + m;
        else y[i] = (float)(code - code_of_zero(type)) * d;
    }
}

static size_t find_invalid(apr_type type, const uint8_t *blocks, size_t count) {
    return find_invalid_f16(type, blocks, count, 0, has_minimum(type) ? 2 : 1);
}

#if LANES > 1
/* Whether a product gets its values from scale_nibbles, which is then quicker than scaling the sum. */
INLINE bool scales_nibbles(apr_type type) { return type == APR_Q4_1 || (type == APR_Q4_0 && LANES > 4); }

INLINE void unpack_scales(apr_type type, bool for_product, const void *block, block_scales *out) {
    out->scale[0] = unpack_f16(for_product, block);
    out->min[0] = has_minimum(type) ? unpack_f16(for_product, (const uint8_t *)block + 2) : 0.0f;
}

INLINE vfloat unpack_vector(apr_type type, bool for_product, const void *bytes, const block_scales *scales,
                            int slice, int part) {
    const uint8_t *block = bytes, *qs = block + qs_offset(type);
    const float scale = scales->scale[0], min = scales->min[0];
    if (type == APR_Q8_0) return floats_of(read_bytes(qs + SLICE * slice), part) * scale;
    if (for_product && scales_nibbles(type))
        return scale_nibbles(qs, slice, part, code_of_zero(type), scale, min);
    vbytes codes = bit_fields(qs, 4 * slice, 4, 0);
    if (has_fifth_bit(type)) codes |= spread_bits(read_u32(block + qh_offset(type)), slice) & 16;
    if (has_minimum(type)) return fused(floats_of(codes, part), splat(scale), splat(min));
    return floats_of(codes - (uint8_t)code_of_zero(type), part) * scale;
}

INLINE tiling tiling_of(apr_type type, int inputs) {
    return (tiling){most_outputs(inputs), .scale_sums = !has_minimum(type) && !scales_nibbles(type)};
}

INLINE code_format code_format_of(apr_type type) {
    if (type == APR_Q8_0) return (code_format){.top = 255, .zero = ZERO_OF_BYTES, .group = BLOCK};
    return (code_format){top_code(type), code_of_zero(type), BLOCK, has_minimum(type)};
}

INLINE vcodes unpack_codes(apr_type type, const void *bytes, int at) {
    const uint8_t *block = bytes, *qs = block + qs_offset(type);
    if (type == APR_Q8_0) return read_codes(qs + SLICE * at) ^ (uint8_t)ZERO_OF_BYTES;
    const vcodes low = nibble_codes(qs, at);
    return has_fifth_bit(type) ? low | (code_masks(read_u32(block + qh_offset(type)), at) & 16) : low;
}
#endif

/* Encoding: plain rounding, or with importance a search */

#include "simple_rounding.h"

INLINE search_format format_of(apr_type type) {
    return (search_format){.group_length = BLOCK,
                           .lowest_level = (float)-code_of_zero(type),
                           .highest_level = (float)(top_code(type) - code_of_zero(type)),
                           .has_min = has_minimum(type),
                           .sums_residuals = true,
                           .weighted_trials = has_minimum(type) ? 28 : 16,
                           .first_inset = -1.0f,
                           .inset_step = has_minimum(type)     ? 0.0f
                                         : has_fifth_bit(type) ? 0.25f
                                                               : 0.2f};
}

INLINE scale_and_min start_of_trial(apr_type type, const group *g, int trial) {
    if (has_minimum(type)) return trial_from_range(type, g, INSETS[has_fifth_bit(type)][trial]);
    return trial_from_peak(type, g, peak_inset(type, trial));
}

INLINE vfloat error_weight(apr_type type, bool weighted, vfloat size, vfloat importance) {
    return importance * (size + 1.25f);
}

INLINE void pack_scales(apr_type type, packed_blocks *out, size_t j, vuint scale, vuint min) {
    pack_bytes(out, 0, has_minimum(type) ? scale | min << 16 : scale);
}

INLINE void pack_codes(apr_type type, packed_blocks *out, size_t j, size_t quad, vuint codes) {
    pack_bytes(out, qs_offset(type) + quad % 4 * 4, (codes & 0x0F0F0F0F) << (int)(quad / 4 * 4));
    /* The product gathers the low bit of each byte in the top four bits. */
    if (has_fifth_bit(type))
        pack_bytes(out, qh_offset(type), ((codes >> 4 & 0x01010101) * 0x10204080) >> 28 << (int)(4 * quad));
}

#define NIBBLE_ENCODER(type)                                                             \
    LANE_ENCODER(search_##type, APR_##type, true)                                        \
    FEEDBACK_ENCODER(type)                                                               \
    static bool encode_##type(const apr_run *run) {                                      \
        if (run->feedback) return feedback_##type(run);                                  \
        return run->importance.values ? search_##type(run) : round_run(APR_##type, run); \
    }

NIBBLE_ENCODER(Q4_0)
NIBBLE_ENCODER(Q4_1)
NIBBLE_ENCODER(Q5_0)
NIBBLE_ENCODER(Q5_1)
static bool encode_Q8_0(const apr_run *run) { return round_run(APR_Q8_0, run); }

UNPACKING_KERNELS(Q4_0, decode_block)
UNPACKING_KERNELS(Q4_1, decode_block)
UNPACKING_KERNELS(Q5_0, decode_block)
UNPACKING_KERNELS(Q5_1, decode_block)
UNPACKING_KERNELS(Q8_0, decode_block)
INT8_KERNELS(Q4_0)
INT8_KERNELS(Q4_1)
INT8_KERNELS(Q5_0)
INT8_KERNELS(Q5_1)
INT8_KERNELS(Q8_0)

const apr_kernels KERNELS(Q4_0) = {.decode = decode_Q4_0,
                                   .find_invalid = find_invalid,
                                   .encode = encode_Q4_0,
                                   USES_IMPORTANCE,
                                   .multiply = multiply_Q4_0,
                                   .int8 = INT8_OF(Q4_0)};
const apr_kernels KERNELS(Q4_1) = {.decode = decode_Q4_1,
                                   .find_invalid = find_invalid,
                                   .encode = encode_Q4_1,
                                   USES_IMPORTANCE,
                                   .multiply = multiply_Q4_1,
                                   .int8 = INT8_OF(Q4_1)};
const apr_kernels KERNELS(Q5_0) = {.decode = decode_Q5_0,
                                   .find_invalid = find_invalid,
                                   .encode = encode_Q5_0,
                                   USES_IMPORTANCE,
                                   .multiply = multiply_Q5_0,
                                   .int8 = INT8_OF(Q5_0)};
const apr_kernels KERNELS(Q5_1) = {.decode = decode_Q5_1,
                                   .find_invalid = find_invalid,
                                   .encode = encode_Q5_1,
                                   USES_IMPORTANCE,
                                   .multiply = multiply_Q5_1,
                                   .int8 = INT8_OF(Q5_1)};
const apr_kernels KERNELS(Q8_0) = {.decode = decode_Q8_0,
                                   .find_invalid = find_invalid,
                                   .encode = encode_Q8_0,
                                   .multiply = multiply_Q8_0,
                                   .int8 = INT8_OF(Q8_0)};
