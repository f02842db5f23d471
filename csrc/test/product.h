/* The matrix product on every backend, against sums in double of the scalar decoder's values. Needs
 * compare.h. */
#include <float.h>

/* The most that rounding to 8 bits moves an element of x: half a step, for a sum of two of its block's. */
static double rounding_error(const uint8_t *x, size_t index) {
    double peak = 0;
    for (size_t i = 0; i < BLOCK; i++) {
        const double size = fabs(read_element(APR_F32, x, index / BLOCK * BLOCK + i));
        peak = size < 1e30 ? fmax(peak, size) : INFINITY;
    }
    return peak / 127 + 1e-35;
}

/* The inputs are any bytes, and `product.y` is ignored. Sums that could overflow are not compared. */
static void compare_product(apr_product product, size_t skew, size_t threads, bool is_whole) {
    const size_t columns = product.columns, count = product.outputs * columns,
                 size = 4 * product.inputs * product.outputs;
    buffer weights = allocate(bytes_of(product.type, count), skew, product.weights),
           values = allocate(4 * count, 0, NULL);
    buffer x = allocate(4 * product.inputs * columns, skew, product.x), alone = allocate(size, 0, NULL);
    apr_fault fault;
    apr_use_backend(0);
    apr_recode(
        &(apr_run){
            .from = product.type, .to = APR_F32, .src = weights.data, .dst = values.data, .count = count},
        1, &fault);
    product.weights = weights.data;
    product.x = x.data;
    product.y_stride = product.outputs;

    for (size_t backend = 0; apr_backend_at(backend); backend++) {
        buffer y = allocate(size, skew, NULL);
        apr_use_backend(backend);
        const bool rounds = product.int8 && apr_multiplies_integers(product.type);
        product.y = alone.data;
        apr_linear(&product, 1, NULL);
        product.y = y.data;
        apr_linear(&product, threads, NULL);
        for (size_t at = 0; at < size / 4; at++) {
            const size_t row = at / product.outputs * columns;
            double sum = 0, bound = 0, rounding = 0, step = 0;
            for (size_t i = 0; i < columns; i++) {
                const double input = read_element(APR_F32, x.data, row + i),
                             weight = read_element(APR_F32, values.data, at % product.outputs * columns + i);
                if (rounds && i % BLOCK == 0) step = rounding_error(x.data, row + i);
                sum += input * weight;
                bound += fabs(input) < 1e30 ? fabs(input * weight) : INFINITY;
                rounding += step * fabs(weight);
            }
            const float found = read_element(APR_F32, y.data, at);
            if (!(bound + 1e4 * rounding < 1e30)) continue;
            /* Where the activations are whole numbers of steps, rounding changes nothing. */
            const double allowed = 64 * FLT_EPSILON * bound + rounding * (is_whole ? 0.002 : 1.01) + 1e-30;
            REQUIRE(fabs(found - sum) <= allowed && found == read_element(APR_F32, alone.data, at),
                    "%s, %zu x %zu x %zu: %g, not %g, at %zu", LAYOUTS[product.type].name, product.inputs,
                    product.outputs, columns, found, sum, at);
        }
        free(y.allocation);
    }
    free(weights.allocation);
    free(values.allocation);
    free(x.allocation);
    free(alone.allocation);
}
