/* The matrix product for any type: a few rows are decoded into the first-level cache, a part at a time. */
#include "tile.h"

enum { PART = 1024 }; /* columns; whole blocks of every type */

/* totals[i][o] = the dot product of the first `count` elements of x[i] and of rows[o]. */
INLINE void dot_tile(int inputs, const uint8_t *const x[TILE_INPUTS], float rows[TILE_OUTPUTS][PART],
                     size_t count, float totals[TILE_INPUTS][TILE_OUTPUTS]) {
    vfloat sums[TILE_INPUTS][TILE_OUTPUTS] = {0};
    const size_t whole = count - count % LANES;
    for (size_t column = 0; column < whole; column += LANES) UNROLL
        for (int i = 0; i < inputs; i++) {
            const vfloat input = read_elements(APR_F32, x[i], column);
            UNROLL for (int o = 0; o < TILE_OUTPUTS; o++) {
                const vfloat weights = read_floats(&rows[o][column]);
                sums[i][o] = LANES > 1 ? fused(weights, input, sums[i][o]) : weights * input + sums[i][o];
            }
        }
    UNROLL for (int i = 0; i < inputs; i++) {
#if LANES > 1
        const vfloat total = sum_across(sums[i]);
        memcpy(totals[i], &total, sizeof totals[i]);
#else
        memcpy(totals[i], sums[i], sizeof totals[i]);
#endif
        for (size_t column = whole; column < count; column++)
            for (int o = 0; o < TILE_OUTPUTS; o++)
                totals[i][o] += rows[o][column] * read_element(APR_F32, x[i], column);
    }
}

/* Add to y the products of `inputs` rows of x, from row `input` on, with the decoded part of some rows. */
INLINE void add_part(int inputs, const apr_product *product, size_t input, size_t output, size_t column,
                     float rows[TILE_OUTPUTS][PART]) {
    const uint8_t *x[TILE_INPUTS];
    float totals[TILE_INPUTS][TILE_OUTPUTS];
    for (int i = 0; i < inputs; i++) x[i] = input_row(product, input + i) + bytes_of(APR_F32, column);
    dot_tile(inputs, x, rows, min_size(PART, product->columns - column), totals);
    for (int i = 0; i < inputs; i++)
        for (size_t o = 0; o < min_size(TILE_OUTPUTS, product->outputs - output); o++) {
            uint8_t *y = result_at(product, input + i, output + o);
            write_f32(y, (column ? read_f32(y) : 0.0f) + totals[i][o]);
        }
}

static void multiply_decoded(const apr_product *product) {
    enum { INPUTS = LANES == 8 ? 3 : TILE_INPUTS }; /* AVX2 has only sixteen registers */
    const apr_type type = product->type;
    apr_run_kernel *decode = THIS_BACKEND.types[type]->decode;
    const size_t row_bytes = bytes_of(type, product->columns), part_bytes = bytes_of(type, PART);
    _Alignas(CACHE_LINE) float rows[TILE_OUTPUTS][PART];
    for (size_t output = 0; output < product->outputs; output += TILE_OUTPUTS)
        for (size_t column = 0; column < product->columns; column += PART) {
            apr_run run = {.from = type, .to = APR_F32, .count = min_size(PART, product->columns - column)};
            for (size_t o = 0; o < TILE_OUTPUTS; o++) {
                const size_t row = min_size(output + o, product->outputs - 1);
                run.src = (const uint8_t *)product->weights + row * row_bytes + column / PART * part_bytes;
                run.dst = rows[o];
                for (size_t at = 0; at < part_bytes; at += CACHE_LINE)
                    __builtin_prefetch((const void *)((uintptr_t)run.src + TILE_OUTPUTS * row_bytes + at));
                decode(&run);
            }
            size_t input = 0;
            for (; input + INPUTS <= product->inputs; input += INPUTS)
                add_part(INPUTS, product, input, output, column, rows);
            for (; input < product->inputs; input++) add_part(1, product, input, output, column, rows);
        }
}
