/* Decoding blocks in registers, a slice of sixteen elements at a time, for dequantizing and for multiplying:
 *
 *     value = code * scale + min
 *
 * The product is exact, so one fused operation gives the same bits as the type's scalar decoder.
 * UNPACKING_KERNELS(Q4_K, decode_block) defines decode_Q4_K and multiply_Q4_K. The scalar backend uses
 * decode_block for both, and the others use the three functions that are declared below. */
#include "decode.h"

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

enum { SLICE = 16, MAX_SLICES = SUPER_BLOCK / SLICE };

typedef struct {
    float scale[MAX_SLICES], min[MAX_SLICES];
} block_scales;

/* How the product goes through a type's weights. */
typedef struct {
    int outputs;     /* rows of weights in a tile: 1, 2 or 4 */
    bool scale_sums; /* the block has one scale and no minimum: scale its sum of products, not each weight */
} tiling;

/* The type's file defines these. `type`, `for_product`, `slice`, `part` and `inputs` are constants.
 * A product may use apr_f16_values, and need not keep the sign of a zero. */
INLINE void unpack_scales(apr_type type, bool for_product, const void *block, block_scales *out);
/* Vector number `part` of a slice's values. */
INLINE vfloat unpack_vector(apr_type type, bool for_product, const void *block, const block_scales *scales,
                            int slice, int part);
INLINE tiling tiling_of(apr_type type, int inputs);

/* The `width` bits at `position` of each of sixteen bytes, moved to position `to`. */
INLINE vbytes bit_fields(const uint8_t *bytes, int position, int width, int to) {
    vwords words = (vwords)read_bytes(bytes);
    return (vbytes)(position > to ? words >> (position - to) : words << (to - position)) &
           (uint8_t)(((1 << width) - 1) << to);
}

/* A slice of 256 two-bit fields in 64 bytes, where a byte holds elements 32 apart. */
INLINE vbytes two_bit_fields(const uint8_t *bytes, int slice, int to) {
    return bit_fields(bytes + slice / 8 * 32 + slice % 2 * 16, slice / 2 % 4 * 2, 2, to);
}

/* All ones in byte i where bit 16 * half + i of `bits` is set. */
INLINE vbytes spread_bits(uint32_t bits, int half) {
    const vbytes byte = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    const vbytes bit = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    const vbytes spread = look_up((vbytes)((vwords){0} + bits), byte + (uint8_t)(2 * half));
    return (vbytes)((spread & bit) == bit);
}

/* Vector number `part` of sixteen signed bytes. */
INLINE vfloat floats_of(vbytes codes, int part) { return to_float(widen(codes, part)); }

INLINE float unpack_f16(bool for_product, const uint8_t *f16) {
    return for_product ? apr_f16_values[read_u16(f16)] : read_f16(f16);
}

/* products[i] = factors[i] * d, for the first `count` signed bytes at least. */
INLINE void multiply_out(vbytes factors, int count, float d, float *products) {
    UNROLL for (int i = 0; i < count; i += LANES)
        write_floats(products + i, floats_of(factors, i / LANES) * d);
}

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
