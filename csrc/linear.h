/* What the kernels of the matrix product share with the code that calls them. */
#ifndef APR_LINEAR_H
#define APR_LINEAR_H

#include "blocks.h"

/* No count in the product is zero. */
typedef void apr_product_kernel(const apr_product *product);

/* Every float16, widened. A load from here broadcasts a block's scale with no work for the vector units. */
extern float apr_f16_values[1 << 16];

/* A type as the 8-bit product sees it: value = scale * (code - zero) + min. */
typedef struct {
    int top;   /* no code is greater; 255 for codes that take all eight bits */
    int zero;  /* 0 if it has a minimum */
    int group; /* elements that share a scale: 16, or a multiple of 32 */
    bool has_min;
} code_format;

/* Rows of x in 8 bits, one after another. */
typedef struct {
    int8_t *codes;
    /* For each step of elements: the scale, and the values' sum times -zero, or times 1 with a minimum. */
    float *scales, *offsets;
    int step;                 /* 16 or 32, and no longer than the weights' */
    bool has_dot_instruction; /* VNNI, or ARM's dot product */
} rounded_inputs;

INLINE int step_of(code_format format) { return format.group < BLOCK ? format.group : BLOCK; }

INLINE rounded_inputs rounded_from(rounded_inputs x, size_t element) {
    const size_t steps = x.step == BLOCK ? element / BLOCK : element / (BLOCK / 2);
    return (rounded_inputs){x.codes + element, x.scales + steps, x.offsets + steps, x.step,
                            x.has_dot_instruction};
}

/* One type's kernels for that product. */
typedef struct {
    code_format (*format)(void);
    void (*multiply)(const apr_product *product, const rounded_inputs *x);
    /* A byte for each of `count` elements, and a scale and perhaps a minimum for each step of them. */
    void (*unpack)(const uint8_t *blocks, size_t count, uint8_t *codes, float *scales, float *mins);
} apr_int8_kernels;

/* False if outliers make steps of 32 too coarse. */
typedef bool apr_rounding_kernel(const uint8_t *x, size_t count, code_format format,
                                 const rounded_inputs *out);
typedef void apr_panel_kernel(const apr_product *product, const rounded_inputs *x,
                              const apr_int8_kernels *kernels);

INLINE const uint8_t *input_row(const apr_product *product, size_t input) {
    return (const uint8_t *)product->x + input * product->columns * sizeof(float);
}

INLINE uint8_t *result_at(const apr_product *product, size_t input, size_t output) {
    return (uint8_t *)product->y + (input * product->y_stride + output) * sizeof(float);
}

#endif
