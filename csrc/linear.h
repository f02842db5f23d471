/* What the kernels of the matrix product share with the code that calls them. */
#ifndef APR_LINEAR_H
#define APR_LINEAR_H

#include "blocks.h"

/* No count in the product is zero. */
typedef void apr_product_kernel(const apr_product *product);

/* Every float16, widened. A load from here broadcasts a block's scale with no work for the vector units. */
extern float apr_f16_values[1 << 16];

INLINE const uint8_t *input_row(const apr_product *product, size_t input) {
    return (const uint8_t *)product->x + input * product->columns * sizeof(float);
}

INLINE uint8_t *result_at(const apr_product *product, size_t input, size_t output) {
    return (uint8_t *)product->y + (input * product->y_stride + output) * sizeof(float);
}

#endif
