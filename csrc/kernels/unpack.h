/* Decoding blocks in registers, a slice of sixteen elements at a time, for dequantizing and for multiplying:
 *
 *     value = code * scale + min
 *
 * The product is exact, so one fused operation gives the same bits as the type's scalar decoder.
 * UNPACKING_KERNELS(Q4_K, decode_block) defines decode_Q4_K and multiply_Q4_K. The scalar backend uses
 * decode_block for both, and the others use unpack_scales and the two functions that are declared below. */
#include "decode.h"
#if LANES > 1
#include "slices.h"
#endif
#include "multiply_int8.h"

#if LANES == 1
#define UNPACKING_KERNELS(type, decode_block)                   \
    static bool decode_##type(const apr_run *run) {             \
        return decode_by_blocks(APR_##type, decode_block, run); \
    }                                                           \
    static void multiply_##type(const apr_product *product) { apr_scalar.multiply_decoded(product); }
#else
#define UNPACKING_KERNELS(type, decode_block)                               \
    static bool decode_##type(const apr_run *run) {                         \
        return (void)decode_block, WITH_OUTPUT(decode_as, APR_##type, run); \
    }                                                                       \
    static void multiply_##type(const apr_product *product) { multiply_as(APR_##type, product); }

#include "store.h"

/* How the product goes through a type's weights. */
typedef struct {
    int outputs;     /* rows of weights in a tile: 1, 2 or 4 */
    bool scale_sums; /* the block has one scale and no minimum: scale its sum of products, not each weight */
} tiling;

/* The type's file defines these. `type`, `for_product`, `slice`, `part` and `inputs` are constants. */
/* Vector number `part` of a slice's values. */
INLINE vfloat unpack_vector(apr_type type, bool for_product, const void *block, const block_scales *scales,
                            int slice, int part);
INLINE tiling tiling_of(apr_type type, int inputs);

INLINE bool decode_as(apr_type to, apr_type from, bool stream, const apr_run *run) {
    const size_t length = length_of(from), count = run->count;
    const uint8_t *src = run->src;
    uint8_t *dst = run->dst;
    vuint highest_rank = {0};
    for (size_t done = 0; done < count;
         done += length, src += bytes_of(from, length), dst += bytes_of(to, length)) {
        if (stream) read_ahead(src, bytes_of(from, length));
        block_scales scales;
        unpack_scales(from, false, src, &scales);
        UNROLL for (size_t start = 0; start < length; start += SLICE) {
            vfloat values[PER_HALF];
            UNROLL for (int i = 0; i < PER_HALF; i++)
                values[i] = unpack_vector(from, false, src, &scales, (int)(start / SLICE), i);
            UNROLL for (size_t i = 0; i < PER_HALF; i++)
                write_elements(to, dst + bytes_of(to, start + i * LANES), values[i], stream, &highest_rank);
        }
    }
    return finish_writing(to, stream, highest_rank);
}

#include "multiply.h"
#endif
