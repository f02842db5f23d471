/* Reading a type with little code of its own: a function that decodes one block, and where its scales lie. */

typedef void block_decoder(apr_type type, const void *block, float *y);

/* Element i of 256 two-bit fields in 64 bytes, where a byte holds elements 32 apart. */
INLINE int two_bit_field(const uint8_t *bytes, int i) {
    return bit_field(bytes[i / 128 * 32 + i % 32], i / 32 % 4 * 2, 2);
}

/* A `decode` kernel. Pass `type` and `decode_block` as constants. */
INLINE bool decode_by_blocks(apr_type type, block_decoder *decode_block, const apr_run *run) {
    enum { STAGE = 4096 };
    _Alignas(CACHE_LINE) float staged[STAGE];
    const bool direct = run->to == APR_F32 && !run->huge && (uintptr_t)run->dst % sizeof(float) == 0;
    const uint8_t *block = run->src;
    for (size_t start = 0; start < run->count; start += STAGE) {
        apr_run cast = part_of(run, start, min_size(STAGE, run->count - start));
        float *y = direct ? cast.dst : staged;
        for (size_t i = 0; i < cast.count; i += length_of(type), block += LAYOUTS[type].block_bytes)
            decode_block(type, block, y + i);
        cast.from = APR_F32;
        cast.src = staged;
        if (!direct && !KERNELS(F32).decode(&cast)) return false;
    }
    return true;
}

/* The first block in which one of `scales` float16 numbers, from byte `offset` on, is not finite. */
INLINE size_t find_invalid_f16(apr_type type, const uint8_t *blocks, size_t count, size_t offset,
                               int scales) {
    const size_t size = LAYOUTS[type].block_bytes;
    for (size_t i = 0; i < count; i++, blocks += size) {
        read_ahead(blocks + offset, 1);
        for (int s = 0; s < scales; s++)
            if ((read_u16(blocks + offset + 2 * s) & 0x7C00) == 0x7C00) return i;
    }
    return count;
}

/* `find_invalid` kernels for blocks that start, or end, with their one float16 scale. */
OUT_OF_LINE size_t find_invalid_leading_scale(apr_type type, const uint8_t *blocks, size_t count) {
    return find_invalid_f16(type, blocks, count, 0, 1);
}
OUT_OF_LINE size_t find_invalid_trailing_scale(apr_type type, const uint8_t *blocks, size_t count) {
    return find_invalid_f16(type, blocks, count, LAYOUTS[type].block_bytes - 2, 1);
}
