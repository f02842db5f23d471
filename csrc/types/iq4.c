/* IQ4_NL: 32 four-bit indices into a table of unevenly spaced levels.
 *
 *     value = d * LEVELS[code]
 *
 * qs[i] holds the codes of elements i and i + 16. */
#include "../kernels/unpack.h"

typedef struct {
    uint8_t d[2], qs[16];
} block_iq4_nl;
CHECK_LAYOUT(IQ4_NL, block_iq4_nl);

static const int8_t LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

/* Decoding */

INLINE void decode_block(apr_type type, const void *bytes, float *y) {
    const block_iq4_nl *block = bytes;
    const float d = read_scale(block->d);
    for (int i = 0; i < BLOCK; i++) y[i] = d * LEVELS[bit_field(block->qs[i % 16], i / 16 * 4, 4)];
}

#if LANES > 1
INLINE void unpack_scales(apr_type type, bool for_product, const void *bytes, block_scales *out) {
    out->scale[0] = unpack_f16(for_product, bytes);
}

INLINE vfloat unpack_vector(apr_type type, bool for_product, const void *bytes, const block_scales *scales,
                            int slice, int part) {
    const block_iq4_nl *block = bytes;
    return floats_of(look_up(read_bytes(LEVELS), bit_fields(block->qs, 4 * slice, 4, 0)), part) *
           scales->scale[0];
}

INLINE tiling tiling_of(apr_type type, int inputs) {
    return (tiling){most_outputs(inputs), .scale_sums = true};
}
#endif

UNPACKING_KERNELS(IQ4_NL, decode_block)

const apr_kernels KERNELS(IQ4_NL) = {
    .decode = decode_IQ4_NL, .find_invalid = find_invalid_leading_scale, .multiply = multiply_IQ4_NL};
