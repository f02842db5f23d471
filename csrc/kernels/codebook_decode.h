/* What the decoders of the IQ1, IQ2 and IQ3 types share. */
#include "../codebooks.h"
#include "decode.h"
#if LANES > 1
#include "slices.h"
#endif
#include "multiply_int8.h"

/* Sixteen signed bytes. */
typedef uint64_t slice __attribute__((vector_size(16)));
typedef int8_t slice_bytes __attribute__((vector_size(16)));

/* Negate the bytes whose mask is all ones. */
INLINE slice with_signs(slice magnitudes, slice masks) {
    return (slice)((slice_bytes)(magnitudes ^ masks) - (slice_bytes)masks);
}

/* The masks for two fields of eight sign bits, and for two fields of seven. */
INLINE slice sign_masks(const uint8_t *signs) {
    return (slice){apr_sign_masks[signs[0]], apr_sign_masks[signs[1]]};
}
INLINE slice even_sign_masks(uint32_t first, uint32_t second) {
    return (slice){apr_even_sign_masks[first & 127], apr_even_sign_masks[second & 127]};
}

INLINE float read_d(const void *f16) {
#if LANES > 1
    return read_f16(f16);
#else
    return read_scale(f16);
#endif
}

/* d * (2 * s + 1), for the s of `width` bits at `position`. */
INLINE float odd_multiple(float d, uint32_t word, int position, int width) {
    static const float ODD[16] = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return d * ODD[bit_field(word, position, width)];
}

/* y[i] = codes[i] * scale. Every such product is exact, so the order of its factors does not matter. */
INLINE void write_slice(float *y, slice codes, float scale) {
#if LANES > 1
    UNROLL for (int i = 0; i < PER_HALF; i++)
        write_floats(y + i * LANES, to_float(widen((vbytes)codes, i)) * scale);
#else
    for (int i = 0; i < 16; i++) y[i] = (float)((slice_bytes)codes)[i] * scale;
#endif
}

#if LANES > 1
/* For unpack_scales: d * (2 * s + 1), for the first `count` bytes. */
INLINE void odd_multiples(vbytes s, int count, float d, block_scales *out) {
    multiply_out(s + s + 1, count, d, out->scale);
}

/* The nibbles of eight bytes, in order. */
INLINE vbytes nibbles_in_order(uint64_t bytes) {
    const vbytes pairs = (vbytes)(slice){bytes};
    vbytes nibbles, unused;
    zip(pairs & 15, pairs >> 4, 1, &nibbles, &unused);
    return nibbles;
}

INLINE vbytes odd_bytes(vbytes a, vbytes b) {
    vbytes even, odd;
    unzip(a, b, &even, &odd);
    return odd;
}

/* For unpack_codes: zero + magnitude, or zero - magnitude where the mask is all ones. */
INLINE vcodes signed_codes(vcodes magnitudes, vcodes masks, int zero) {
    return (magnitudes ^ masks) - masks + (uint8_t)zero;
}

/* The masks for a run of 32 whose signs are the four fields of seven bits in `word`. */
INLINE vcodes even_code_masks(uint32_t word, int at) {
    const uint64_t *masks[CODES / 8];
    UNROLL for (int i = 0; i < CODES / 8; i++)
        masks[i] = &apr_even_sign_masks[bit_field(word, 7 * (at % 2 * 2 + i), 7)];
    return gather_eights(masks);
}
#endif

/* Defines decode_IQ2_S, for example. The backend's product for any type is built on it. */
#define CODEBOOK_DECODER(type, decode_block) \
    static bool decode_##type(const apr_run *run) { return decode_by_blocks(APR_##type, decode_block, run); }
