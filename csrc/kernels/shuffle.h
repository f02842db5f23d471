/* Byte planes and transposition. Both are rounds of the perfect shuffle on a few 16-byte vectors. */

INLINE void zip_rounds(vbytes *v, size_t count, size_t item_size) {
    UNROLL for (int round = 0; round < __builtin_ctzll(count); round++) {
        vbytes next[16];
        UNROLL for (size_t i = 0; i < count / 2; i++)
            zip(v[i], v[i + count / 2], item_size, &next[2 * i], &next[2 * i + 1]);
        UNROLL for (size_t i = 0; i < count; i++)
            v[i] = next[i];
    }
}

INLINE void unzip_rounds(vbytes *v, size_t count) {
    UNROLL for (int round = 0; round < __builtin_ctzll(count); round++) {
        vbytes next[16];
        UNROLL for (size_t i = 0; i < count / 2; i++)
            unzip(v[2 * i], v[2 * i + 1], &next[i], &next[i + count / 2]);
        UNROLL for (size_t i = 0; i < count; i++)
            v[i] = next[i];
    }
}

INLINE vbytes rotate_left(vbytes v, size_t width, int bits) {
    if (width == 2) return (vbytes)((vhalves)v << bits | (vhalves)v >> (16 - bits));
    return (vbytes)((vwords)v << bits | (vwords)v >> (32 - bits));
}

/* The last step overlaps the one before, so that no loop needs a tail. */
INLINE size_t step_start(size_t at, size_t step, size_t total) { return min_size(at, total - step); }

INLINE void move_planes_as(const uint8_t *src, uint8_t *dst, size_t words, size_t width, bool rotate,
                           bool split) {
    for (size_t next = 0; next < words; next += 16) {
        const size_t word = step_start(next, 16, words);
        vbytes v[8];
        UNROLL for (size_t i = 0; i < width; i++) {
            v[i] = read_bytes(split ? src + word * width + 16 * i : src + i * words + word);
            if (rotate && split) v[i] = rotate_left(v[i], width, 1);
        }
        if (split) unzip_rounds(v, width);
        else zip_rounds(v, width, 1);
        UNROLL for (size_t i = 0; i < width; i++) {
            if (rotate && !split) v[i] = rotate_left(v[i], width, 8 * (int)width - 1);
            write_bytes(split ? dst + i * words + word : dst + word * width + 16 * i, v[i]);
        }
    }
}

/* A band of source rows gives each output row one cache line, which is finished before the next is begun. */
INLINE void transpose_as(const uint8_t *src, size_t src_stride, uint8_t *dst, size_t rows, size_t columns,
                         size_t item_size) {
    const size_t side = 16 / item_size, band = CACHE_LINE / item_size, dst_stride = rows * item_size;
    for (size_t top = 0; top < rows; top += band) {
        for (size_t next_column = 0; next_column < columns; next_column += side) {
            const size_t column = step_start(next_column, side, columns);
            for (size_t next_row = top; next_row < min_size(top + band, rows); next_row += side) {
                const size_t row = step_start(next_row, side, rows);
                vbytes v[16];
                UNROLL for (size_t i = 0; i < side; i++)
                    v[i] = read_bytes(src + (row + i) * src_stride + column * item_size);
                zip_rounds(v, side, item_size);
                UNROLL for (size_t i = 0; i < side; i++)
                    write_bytes(dst + (column + i) * dst_stride + row * item_size, v[i]);
            }
        }
    }
}

static void transpose(const uint8_t *src, size_t src_stride, uint8_t *dst, size_t rows, size_t columns,
                      size_t item_size) {
    const bool fills_a_tile = min_size(rows, columns) * item_size >= 16;
    if (fills_a_tile && item_size == 1) transpose_as(src, src_stride, dst, rows, columns, 1);
    else if (fills_a_tile && item_size == 2) transpose_as(src, src_stride, dst, rows, columns, 2);
    else if (fills_a_tile && item_size == 4) transpose_as(src, src_stride, dst, rows, columns, 4);
    else apr_scalar_transpose(src, src_stride, dst, rows, columns, item_size);
}

INLINE void move_planes(const uint8_t *src, uint8_t *dst, size_t words, size_t width, bool rotate,
                        bool split) {
    if (words < 16)
        (split ? apr_scalar_split_planes : apr_scalar_join_planes)(src, dst, words, width, rotate);
    else if (width == 2) move_planes_as(src, dst, words, 2, rotate, split);
    else if (width == 4) move_planes_as(src, dst, words, 4, rotate, split);
    else if (width == 8) move_planes_as(src, dst, words, 8, false, split);
    else if (split) transpose(src, width, dst, words, width, 1);
    else transpose(src, words, dst, width, words, 1);
}

static void split_planes(const uint8_t *src, uint8_t *dst, size_t words, size_t width, bool rotate) {
    move_planes(src, dst, words, width, rotate, true);
}

static void join_planes(const uint8_t *src, uint8_t *dst, size_t words, size_t width, bool rotate) {
    move_planes(src, dst, words, width, rotate, false);
}
