#include "backend.h"

void apr_transpose(const void *src, size_t src_stride, void *dst, size_t dst_stride, size_t rows,
                   size_t columns, size_t item_size) {
    for (size_t r = 0; r < rows; r++)
        for (size_t c = 0; c < columns; c++)
            memcpy((uint8_t *)dst + c * dst_stride + r * item_size,
                   (const uint8_t *)src + r * src_stride + c * item_size, item_size);
}

void apr_split_planes(const void *src, void *dst, size_t words, size_t width, bool rotate) {
    const uint8_t *in = src;
    uint8_t *out = dst;
    for (size_t i = 0; i < words; i++, in += width)
        for (size_t p = 0; p < width; p++)
            out[p * words + i] = rotate ? (uint8_t)(in[p] << 1 | in[(p - 1) & (width - 1)] >> 7) : in[p];
}

void apr_join_planes(const void *src, void *dst, size_t words, size_t width, bool rotate) {
    const uint8_t *in = src;
    uint8_t *out = dst;
    for (size_t i = 0; i < words; i++, in++)
        for (size_t p = 0; p < width; p++)
            *out++ = rotate ? (uint8_t)(in[p * words] >> 1 | in[((p + 1) & (width - 1)) * words] << 7) : in[p * words];
}
