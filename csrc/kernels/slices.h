/* Taking a block apart in vectors: its scales, and slices of sixteen codes. Not for the scalar backend. */

enum { SLICE = 16, MAX_SLICES = SUPER_BLOCK / SLICE };

typedef struct {
    float scale[MAX_SLICES], min[MAX_SLICES];
} block_scales;

/* The type's file defines this. A product may use apr_f16_values, and need not keep the sign of a zero. */
INLINE void unpack_scales(apr_type type, bool for_product, const void *block, block_scales *out);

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
