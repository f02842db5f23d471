/* The kernels of decoder.h. */
#include "exponential.h"
#include "tile.h"

enum { POSITIONS = 256 }; /* whose scores exist at a time */

INLINE vfloat load(const uint8_t *floats, size_t index) {
    return read_floats(floats + index * sizeof(float));
}
INLINE void store(uint8_t *floats, size_t index, vfloat v) {
    write_floats(floats + index * sizeof(float), v);
}

INLINE float sum_lanes(vfloat v) {
    float lanes[LANES], sum = 0;
    write_floats(lanes, v);
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

static void normalize(const apr_norm *norm, const uint8_t *x, uint8_t *y, size_t width) {
    vfloat squares = splat(0);
    for (size_t i = 0; i < width; i += LANES) squares = multiply_add(load(x, i), load(x, i), squares);
    const float scale = 1 / sqrtf(sum_lanes(squares) / (float)width + norm->epsilon);
    for (size_t i = 0; i < width; i += LANES) store(y, i, load(x, i) * scale * load(norm->weight, i));
}

static void rotate(uint8_t *restrict x, const uint8_t *cos, const uint8_t *sin, size_t size) {
    const size_t half = size / 2 * sizeof(float);
    for (size_t at = 0; at < half; at += sizeof(float)) {
        const float early = read_f32(x + at), late = read_f32(x + half + at);
        write_f32(x + at, early * read_f32(cos + at) - late * read_f32(sin + at));
        write_f32(x + half + at, late * read_f32(cos + half + at) + early * read_f32(sin + half + at));
    }
}

static void swiglu(uint8_t *gate, const uint8_t *up, size_t width) {
    for (size_t i = 0; i < width; i += LANES) {
        const vfloat x = load(gate, i);
        store(gate, i, x / (1.0f + exponential(-x)) * load(up, i));
    }
}

/* y += the sum of factors[i] * rows[i] */
INLINE void add_rows(apr_type type, uint8_t *y, const float factors[4], const uint8_t *const rows[4],
                     size_t width) {
    const vfloat by[4] = {splat(factors[0]), splat(factors[1]), splat(factors[2]), splat(factors[3])};
    for (size_t at = 0; at < width; at += LANES) {
        vfloat sum = load(y, at);
        UNROLL for (int i = 0; i < 4; i++)
            sum = multiply_add(by[i], read_elements(type, rows[i], at), sum);
        store(y, at, sum);
    }
}

INLINE void dot_rows(apr_type type, float dots[4], const uint8_t *x, const uint8_t *const rows[4],
                     size_t width) {
    vfloat sums[4] = {0};
    for (size_t at = 0; at < width; at += LANES) UNROLL
        for (int i = 0; i < 4; i++)
            sums[i] = multiply_add(load(x, at), read_elements(type, rows[i], at), sums[i]);
#if LANES > 1
    sums[0] = sum_across(sums);
#endif
    memcpy(dots, sums, 4 * sizeof(float));
}

/* Four rows of a matrix from `first` on. Past its end, the last row is repeated. */
INLINE void four_rows(const uint8_t *rows[4], const uint8_t *matrix, size_t first, size_t count,
                      size_t bytes) {
    UNROLL for (size_t i = 0; i < 4; i++)
        rows[i] = matrix + min_size(first + i, count - 1) * bytes;
}

/* Move `size` bytes into the second-level cache, and return the address after them. 0 stays 0. */
INLINE uintptr_t fetch(uintptr_t address, size_t size) {
    if (!address) return 0;
    for (size_t at = 0; at < size; at += CACHE_LINE) __builtin_prefetch((const void *)(address + at), 0, 2);
    return address + size;
}

/* An online softmax: what has been summed is scaled down whenever a larger score turns up. */
INLINE void attend_as(apr_type type, const uint8_t *query, const uint8_t *keys, const uint8_t *values,
                      uint8_t *y, size_t length, size_t size, float scale, uintptr_t upcoming) {
    const size_t row_bytes = bytes_of(type, size);
    const uint8_t *rows[4];
    memset(y, 0, size * sizeof(float));
    float scores[POSITIONS], largest = -INFINITY;
    vfloat total = splat(0);
    for (size_t first = 0; first < length; first += POSITIONS) {
        const size_t count = min_size(POSITIONS, length - first);
        for (size_t i = 0; i < count; i += 4) {
            four_rows(rows, keys, first + i, length, row_bytes);
            dot_rows(type, &scores[i], query, rows, size);
            upcoming = fetch(upcoming, 2 * row_bytes);
        }
        const float former = largest;
        for (size_t i = 0; i < count; i++) {
            scores[i] *= scale;
            largest = scores[i] > largest ? scores[i] : largest;
        }
        const vfloat decay = exponential(splat(former - largest));
        total *= decay;
        for (size_t at = 0; at < size; at += LANES) store(y, at, load(y, at) * decay);

        size_t padded = count;
        while (padded % APR_WIDTH_STEP) scores[padded++] = -INFINITY;
        for (size_t i = 0; i < padded; i += LANES) {
            const vfloat weights = exponential(read_floats(&scores[i]) - largest);
            write_floats(&scores[i], weights);
            total += weights;
        }
        for (size_t i = 0; i < count; i += 4) {
            four_rows(rows, values, first + i, length, row_bytes);
            add_rows(type, y, &scores[i], rows, size);
            upcoming = fetch(upcoming, 2 * row_bytes);
        }
    }
    const float sum = sum_lanes(total);
    for (size_t at = 0; at < size; at += LANES) store(y, at, load(y, at) / sum);
}

static void attend(apr_type type, const uint8_t *query, const uint8_t *keys, const uint8_t *values,
                   uint8_t *y, size_t length, size_t size, float scale, const uint8_t *upcoming) {
    WITH_FLOAT_TYPE(type, attend_as, query, keys, values, y, length, size, scale, (uintptr_t)upcoming);
}

static void add(uint8_t *y, const uint8_t *x, float factor, size_t width) {
    for (size_t i = 0; i < width; i += LANES) store(y, i, load(y, i) + load(x, i) * factor);
}

const apr_decoder_kernels KERNELS(decoder) = {normalize, rotate, attend, swiglu, add};
