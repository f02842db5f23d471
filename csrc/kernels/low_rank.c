/* Adding the product of two thin matrices, such as a LoRA update, to a float32 matrix.
 *
 * Every element takes the same fused steps in the same order, so the result depends on neither the backend
 * nor how a caller cuts the rows. */

enum { PRODUCT_ROWS = 4, PRODUCT_VECTORS = 2 };

/* `rows` is a constant in each call, so that the sums stay in registers. */
INLINE void add_to_rows(uint8_t *dst, const uint8_t *left, const uint8_t *right, size_t rows, size_t rank,
                        size_t columns, float scale) {
    size_t column = 0;
    for (; column + PRODUCT_VECTORS * LANES <= columns; column += PRODUCT_VECTORS * LANES) {
        vfloat sums[PRODUCT_ROWS][PRODUCT_VECTORS];
        for (size_t row = 0; row < rows; row++)
            for (size_t v = 0; v < PRODUCT_VECTORS; v++)
                sums[row][v] = splat(0);
        for (size_t k = 0; k < rank; k++)
            for (size_t row = 0; row < rows; row++)
                for (size_t v = 0; v < PRODUCT_VECTORS; v++)
                    sums[row][v] = fused(splat(read_f32(left + 4 * (row * rank + k))),
                                         read_floats(right + 4 * (k * columns + column + v * LANES)),
                                         sums[row][v]);
        for (size_t row = 0; row < rows; row++)
            for (size_t v = 0; v < PRODUCT_VECTORS; v++) {
                uint8_t *at = dst + 4 * (row * columns + column + v * LANES);
                write_floats(at, fused(splat(scale), sums[row][v], read_floats(at)));
            }
    }
    for (; column < columns; column++)
        for (size_t row = 0; row < rows; row++) {
            float sum = 0;
            for (size_t k = 0; k < rank; k++)
                sum = fmaf(read_f32(left + 4 * (row * rank + k)),
                           read_f32(right + 4 * (k * columns + column)), sum);
            uint8_t *at = dst + 4 * (row * columns + column);
            write_f32(at, fmaf(scale, sum, read_f32(at)));
        }
}

void JOIN(apr_add_product_, BACKEND)(uint8_t *dst, const uint8_t *left, const uint8_t *right, size_t rows,
                                     size_t rank, size_t columns, float scale) {
    size_t row = 0;
    for (; row + PRODUCT_ROWS <= rows; row += PRODUCT_ROWS)
        add_to_rows(dst + 4 * row * columns, left + 4 * row * rank, right, PRODUCT_ROWS, rank, columns, scale);
    for (; row < rows; row++)
        add_to_rows(dst + 4 * row * columns, left + 4 * row * rank, right, 1, rank, columns, scale);
}
