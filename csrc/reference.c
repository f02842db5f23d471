/* Byte planes and transposition, one byte or item at a time: the oracle for the vector kernels. */
#include "backend.h"

/* A rotation hands the top bit of each byte to the next, and the last byte's to the first. */
void apr_scalar_split_planes(const uint8_t *src, uint8_t *dst, size_t words, size_t width, bool rotate) {
    for (size_t plane = 0; plane < width; plane++) {
        const uint8_t *own = src + plane, *previous = src + (plane + width - 1) % width;
        for (size_t i = 0; i < words; i++)
            *dst++ = rotate ? (uint8_t)(own[i * width] << 1 | previous[i * width] >> 7) : own[i * width];
    }
}

void apr_scalar_join_planes(const uint8_t *src, uint8_t *dst, size_t words, size_t width, bool rotate) {
    for (size_t plane = 0; plane < width; plane++) {
        const uint8_t *own = src + plane * words, *next = src + (plane + 1) % width * words;
        for (size_t i = 0; i < words; i++)
            dst[i * width + plane] = rotate ? (uint8_t)(own[i] >> 1 | next[i] << 7) : own[i];
    }
}

INLINE void transpose_items(const uint8_t *src, size_t src_stride, uint8_t *dst, size_t rows, size_t columns,
                            size_t item_size) {
    enum { BAND = 32 }; /* source rows, whose bytes stay in the cache from one column to the next */
    for (size_t top = 0; top < rows; top += BAND)
        for (size_t column = 0; column < columns; column++)
            for (size_t row = top; row < min_size(top + BAND, rows); row++)
                memcpy(dst + (column * rows + row) * item_size, src + row * src_stride + column * item_size,
                       item_size);
}

void apr_scalar_transpose(const uint8_t *src, size_t src_stride, uint8_t *dst, size_t rows, size_t columns,
                          size_t item_size) {
    switch (item_size) {
    case 1: transpose_items(src, src_stride, dst, rows, columns, 1); break;
    case 2: transpose_items(src, src_stride, dst, rows, columns, 2); break;
    case 4: transpose_items(src, src_stride, dst, rows, columns, 4); break;
    case 8: transpose_items(src, src_stride, dst, rows, columns, 8); break;
    default: transpose_items(src, src_stride, dst, rows, columns, item_size);
    }
}
