/* From the lines that the search found to the bytes of blocks, still one block in each lane. */

/* A block's fields as 32-bit words, before they leave their lanes. */
typedef struct {
    vuint d_and_min, scales[4], qh[16], qs[32];
} fields;

/* An integer of small magnitude, as a byte. */
INLINE vuint byte_of(vfloat integer) { return float_bits(integer + 0x1.8p23f) & 255; }

/* `codes` holds four codes, one a byte: those of elements 4 * quad onwards of group j. */
INLINE void place_codes(apr_type type, fields *out, size_t j, size_t quad, vuint codes) {
    const vuint nibbles = codes & 0x0F0F0F0F, tops = codes >> 4 & 0x03030303;
    if (type == APR_Q6_K) {
        out->qs[j / 8 * 16 + j % 4 * 4 + quad] |= nibbles << (int)(j / 4 % 2 * 4);
        out->qh[j / 8 * 8 + j % 2 * 4 + quad] |= tops << (int)(j / 2 % 4 * 2);
    } else if (is_k(type)) {
        out->qs[j / 2 * 8 + quad] |= nibbles << (int)(j % 2 * 4);
        if (has_fifth_bit(type)) out->qh[quad] |= tops << (int)j;
    } else {
        out->qs[quad % 4] |= nibbles << (int)(quad / 4 * 4);
        /* The product gathers the low bit of each byte in the top four bits. */
        if (has_fifth_bit(type)) out->qh[0] |= (tops * 0x10204080) >> 28 << (int)(4 * quad);
    }
}

INLINE void place_scales(apr_type type, fields *out, size_t j, const units *u, line best) {
    if (!is_k(type)) {
        out->d_and_min = f16_bits(best.scale + 0.0f) | f16_bits(best.offset + 0.0f) << 16; /* never -0 */
        return;
    }
    const vuint scale = byte_of(best.scale * u->inverse_d), minimum = byte_of(-best.offset * u->inverse_dmin);
    const int shift = (int)(j % 4 * 8);
    if (type == APR_Q6_K) {
        out->scales[j / 4] |= scale << shift;
    } else if (j < 4) {
        out->scales[0] |= scale << shift;
        out->scales[1] |= minimum << shift;
    } else {
        out->scales[0] |= scale >> 4 << (shift + 6);
        out->scales[1] |= minimum >> 4 << (shift + 6);
        out->scales[2] |= ((scale & 15) | (minimum & 15) << 4) << shift;
    }
}

INLINE void place_group(apr_type type, fields *out, size_t j, const vfloat *x, const units *u, line best) {
    const line inverse = inverse_of(best);
    place_scales(type, out, j, u, best);
    UNROLL for (size_t quad = 0; quad < group_length(type) / 4; quad++) {
        vuint codes = {0};
        UNROLL for (size_t i = 0; i < 4; i++)
            codes |= byte_of(code_of(type, inverse, x[4 * quad + i]) - lowest_code(type)) << (int)(8 * i);
        place_codes(type, out, j, quad, codes);
    }
}

/* Write the first `size` bytes of one lane's words, and return their end. */
INLINE uint8_t *write_field(uint8_t *dst, const vuint *words, size_t lane, size_t size) {
    UNROLL for (size_t at = 0; at < size; at += 4)
        memcpy(dst + at, (const uint8_t *)&words[at / 4] + 4 * lane, min_size(4, size - at));
    return dst + size;
}

INLINE uint8_t *write_block(apr_type type, uint8_t *dst, const fields *from, size_t lane) {
    if (type == APR_Q6_K) {
        dst = write_field(dst, from->qs, lane, 128);
        dst = write_field(dst, from->qh, lane, 64);
        dst = write_field(dst, from->scales, lane, 16);
        return write_field(dst, &from->d_and_min, lane, 2);
    }
    dst = write_field(dst, &from->d_and_min, lane, is_symmetric(type) ? 2 : 4);
    if (is_k(type)) dst = write_field(dst, from->scales, lane, 12);
    if (has_fifth_bit(type)) dst = write_field(dst, from->qh, lane, length_of(type) / 8);
    return write_field(dst, from->qs, lane, length_of(type) / 2);
}
