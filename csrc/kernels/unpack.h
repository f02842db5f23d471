/* Decoding a block into registers, sixteen elements at a time. In every type
 *
 *     value = code * scale + offset
 *
 * where the code is a small signed integer and sixteen neighbours, a slice, share the other two. The product
 * is exact, so one fused operation gives the same bits as the reference. Pass `type` and `slice` as
 * constants. */

enum { SLICE = 16, MAX_SLICES = SUPER_BLOCK / SLICE };

/* Indexed by group_of(type, slice). */
typedef struct {
    float scale[MAX_SLICES], offset[MAX_SLICES];
} block_scales;

INLINE bool has_offset(apr_type type) {
    return has_minimum(type) || type == APR_Q2_K || type == APR_Q4_K || type == APR_Q5_K;
}
INLINE int group_of(apr_type type, int slice) {
    return type == APR_Q2_K || type == APR_Q3_K || type == APR_Q6_K ? slice : slice / 2;
}

/* The `width` bits at `position` of each of sixteen bytes, moved to position `to`. */
INLINE vbytes bit_fields(const uint8_t *bytes, int position, int width, int to) {
    vwords words = (vwords)read_bytes(bytes);
    return (vbytes)(position > to ? words >> (position - to) : words << (to - position)) &
           (uint8_t)(((1 << width) - 1) << to);
}

/* A slice of 256 two-bit fields in 64 bytes. */
INLINE vbytes two_bits(const uint8_t *bytes, int slice, int to) {
    return bit_fields(bytes + slice / 8 * 32 + slice % 2 * 16, slice / 2 % 4 * 2, 2, to);
}

/* 16 in byte i where bit i of the slice's half of `bits` is set. */
INLINE vbytes fifth_bits(uint32_t bits, int slice) {
    const vbytes byte = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    const vbytes bit = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    vbytes spread = look_up((vbytes)((vwords){0} + bits), byte + (uint8_t)(2 * slice));
    return (vbytes)((spread & bit) == bit) & 16;
}

/* A slice's codes, as signed bytes. */
INLINE vbytes unpack_codes(apr_type type, const void *block, int slice) {
    const block_q2_k *q2 = block;
    const block_q3_k *q3 = block;
    const block_q4_k *q4 = block;
    const block_q5_k *q5 = block;
    const block_q6_k *q6 = block;
    const uint8_t *bytes = block;
    const int half = slice % 2 * 16, group = slice / 2;
    switch (type) {
    case APR_Q8_0: return read_bytes(bytes + qs_offset(type) + half);
    case APR_Q2_K: return two_bits(q2->qs, slice, 0);
    case APR_Q3_K: return (two_bits(q3->qs, slice, 0) | bit_fields(q3->hmask + half, group, 1, 2)) - 4;
    case APR_Q4_K: return bit_fields(q4->qs + group / 2 * 32 + half, group % 2 * 4, 4, 0);
    case APR_Q5_K:
        return bit_fields(q5->qs + group / 2 * 32 + half, group % 2 * 4, 4, 0) |
               bit_fields(q5->qh + half, group, 1, 4);
    case APR_Q6_K:
        return (bit_fields(q6->ql + slice / 8 * 64 + slice % 4 * 16, slice / 4 % 2 * 4, 4, 0) |
                two_bits(q6->qh, slice, 4)) -
               32;
    default: break;
    }
    vbytes codes = bit_fields(bytes + qs_offset(type), 4 * slice, 4, 0);
    if (type == APR_IQ4_NL) return look_up(read_bytes(IQ4_NL_LEVELS), codes);
    if (has_fifth_bit(type)) codes |= fifth_bits(read_u32(bytes + qh_offset(type)), slice);
    return has_minimum(type) ? codes : codes - (uint8_t)((top_code(type) + 1) / 2);
}

/* products[i] = factors[i] * unit, for the first `count` signed bytes at least. */
INLINE void multiply_out(vbytes factors, int count, float unit, float *products) {
    UNROLL for (int i = 0; i < count; i += LANES)
        write_floats(products + i, to_float(widen(factors, i / LANES)) * unit);
}

INLINE void unpack_scales(apr_type type, const void *block, block_scales *out) {
    if (type == APR_Q2_K) {
        const block_q2_k *q2 = block;
        multiply_out(bit_fields(q2->scales, 0, 4, 0), 16, read_f16(q2->d), out->scale);
        multiply_out(bit_fields(q2->scales, 4, 4, 0), 16, -read_f16(q2->dmin), out->offset);
    } else if (type == APR_Q3_K) {
        const block_q3_k *q3 = block;
        uint32_t a = read_u32(q3->scales), b = read_u32(q3->scales + 4), tops = read_u32(q3->scales + 8);
        vbytes low = (vbytes)(vwords){a, b, a >> 4, b >> 4},
               high = (vbytes)(vwords){tops << 4, tops << 2, tops, tops >> 2};
        multiply_out(((low & 15) | (high & 48)) - 32, 16, read_f16(q3->d), out->scale);
    } else if (type == APR_Q4_K || type == APR_Q5_K) {
        const block_q4_k *q4 = block;
        const uint32_t SIX = 0x3F3F3F3F, FOUR = 0x0F0F0F0F, TWO = 0x30303030;
        uint32_t scales = read_u32(q4->scales), minimums = read_u32(q4->scales + 4),
                 rest = read_u32(q4->scales + 8);
        multiply_out((vbytes)(vwords){scales & SIX, (rest & FOUR) | (scales >> 2 & TWO)}, 8, read_f16(q4->d),
                     out->scale);
        multiply_out((vbytes)(vwords){minimums & SIX, (rest >> 4 & FOUR) | (minimums >> 2 & TWO)}, 8,
                     -read_f16(q4->dmin), out->offset);
    } else if (type == APR_Q6_K) {
        const block_q6_k *q6 = block;
        multiply_out(read_bytes(q6->scales), 16, read_f16(q6->d), out->scale);
    } else {
        out->scale[0] = read_f16(block);
        if (has_minimum(type)) out->offset[0] = read_f16((const uint8_t *)block + 2);
    }
}

INLINE void unpack_values(apr_type type, const void *block, const block_scales *scales, int slice,
                          vfloat values[PER_HALF]) {
    const vbytes codes = unpack_codes(type, block, slice);
    const int group = group_of(type, slice);
    UNROLL for (int i = 0; i < PER_HALF; i++) {
        vfloat code = to_float(widen(codes, i)), scale = splat(scales->scale[group]);
        values[i] = has_offset(type) ? fused(code, scale, splat(scales->offset[group])) : code * scale;
    }
}
