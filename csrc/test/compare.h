/* Runs a call on every backend, and aborts unless each does what the scalar one does.
 * Buffers end exactly where their data does and start at odd addresses, for the sanitizers' sake. */
#include <stdio.h>
#include <stdlib.h>

#include "../blocks.h"

#define REQUIRE(condition, ...)                                      \
    do {                                                             \
        if (condition) break;                                        \
        fprintf(stderr, "%s: %s: ", apr_backend_name(), #condition); \
        fprintf(stderr, __VA_ARGS__);                                \
        fprintf(stderr, "\n");                                       \
        abort();                                                     \
    } while (0)

typedef struct {
    uint8_t *allocation, *data;
} buffer;

static buffer allocate(size_t size, size_t skew, const void *content) {
    uint8_t *allocation = malloc(size + skew ? size + skew : 1);
    REQUIRE(allocation, "out of memory");
    if (content) memcpy(allocation + skew, content, size);
    else memset(allocation + skew, 0xA5, size);
    return (buffer){allocation, allocation + skew};
}

/* Arithmetic on a block's infinite or NaN scale may give any NaN. */
static bool same_values(const apr_run *run, const uint8_t *a, const uint8_t *b) {
    if (!memcmp(a, b, bytes_of(run->to, run->count))) return true;
    if (is_kernel_float(run->from) || !is_kernel_float(run->to)) return false;
    for (size_t i = 0; i < run->count; i++) {
        float x = read_element(run->to, a, i), y = read_element(run->to, b, i);
        if (bits_of(x) != bits_of(y) && !(isnan(x) && isnan(y))) return false;
    }
    return true;
}

static void require_finite(const apr_run *run, const uint8_t *blocks) {
    buffer values = allocate(4 * run->count, 0, NULL);
    apr_run back = {.from = run->to, .to = APR_F32, .src = blocks, .dst = values.data, .count = run->count};
    apr_fault fault;
    REQUIRE(apr_recode(&back, 1, &fault), "%s does not decode", LAYOUTS[run->to].name);
    for (size_t i = 0; i < run->count; i++)
        REQUIRE(isfinite(read_element(APR_F32, values.data, i)), "%s at %zu", LAYOUTS[run->to].name, i);
    free(values.allocation);
}

static bool has_narrow_range(apr_type type) { return type == APR_F8_E4M3 || type == APR_NVFP4; }

/* `run.dst` is ignored. Returns whether the run could be converted. */
static bool compare_recode(apr_run run, size_t skew, size_t threads) {
    const size_t size = bytes_of(run.to, run.count);
    const char *from = LAYOUTS[run.from].name, *to = LAYOUTS[run.to].name;
    buffer src = allocate(bytes_of(run.from, run.count), skew, run.src), expected = allocate(size, 0, NULL);
    buffer importance = allocate(4 * run.importance.columns, skew, run.importance.values);
    if (run.importance.values) run.importance.values = importance.data;
    run.src = src.data;
    run.dst = expected.data;

    apr_fault expected_fault = {0}, fault = {0};
    apr_use_backend(0);
    const bool fits = apr_recode(&run, 1, &expected_fault);
    if (fits && !is_kernel_float(run.to) && run.from != run.to) require_finite(&run, expected.data);
    REQUIRE(fits || (expected_fault.index < run.count &&
                     !(fabs(expected_fault.value) < (has_narrow_range(run.to) ? 448 : 32768))),
            "%s to %s blames %g at %zu", from, to, expected_fault.value, expected_fault.index);
    for (size_t backend = 1; apr_backend_at(backend); backend++) {
        buffer found = allocate(size, skew, NULL);
        run.dst = found.data;
        apr_use_backend(backend);
        REQUIRE(apr_recode(&run, threads, &fault) == fits, "%s to %s", from, to);
        if (fits)
            REQUIRE(same_values(&run, expected.data, found.data), "%zu of %s to %s", run.count, from, to);
        else REQUIRE(fault.index == expected_fault.index, "%s to %s", from, to);
        free(found.allocation);
    }
    free(src.allocation);
    free(expected.allocation);
    free(importance.allocation);
    return fits;
}

static void compare_crc32(const uint8_t *data, size_t size, size_t skew, uint32_t start) {
    buffer src = allocate(size, skew, data);
    apr_use_backend(0);
    const uint32_t expected = apr_crc32(start, src.data, size);
    const size_t head = size / 3, tail = size - head;
    for (size_t backend = 0; apr_backend_at(backend); backend++) {
        apr_use_backend(backend);
        REQUIRE(apr_crc32(start, src.data, size) == expected, "%zu bytes", size);
        uint32_t first = apr_crc32(start, src.data, head), second = apr_crc32(0, src.data + head, tail);
        REQUIRE(apr_crc32_combine(first, second, tail) == expected, "%zu bytes", size);
    }
    free(src.allocation);
}

static void compare_planes(const uint8_t *data, size_t words, size_t width, bool rotate, size_t skew) {
    const size_t size = words * width;
    buffer src = allocate(size, skew, data), expected = allocate(size, 0, NULL);
    apr_use_backend(0);
    apr_split_planes(src.data, expected.data, words, width, rotate);
    for (size_t backend = 0; apr_backend_at(backend); backend++) {
        buffer planes = allocate(size, skew, NULL), joined = allocate(size, skew, NULL);
        apr_use_backend(backend);
        apr_split_planes(src.data, planes.data, words, width, rotate);
        apr_join_planes(planes.data, joined.data, words, width, rotate);
        REQUIRE(!memcmp(planes.data, expected.data, size), "%zu words of %zu", words, width);
        REQUIRE(!memcmp(joined.data, data, size), "%zu words of %zu", words, width);
        free(planes.allocation);
        free(joined.allocation);
    }
    free(src.allocation);
    free(expected.allocation);
}

static void compare_transpose(const uint8_t *data, size_t rows, size_t columns, size_t item, size_t skew) {
    buffer src = allocate(rows * columns * item, skew, data);
    for (size_t backend = 0; apr_backend_at(backend); backend++) {
        buffer dst = allocate(rows * columns * item, skew, NULL);
        apr_use_backend(backend);
        apr_transpose(src.data, columns * item, dst.data, rows, columns, item);
        for (size_t i = 0; i < rows * columns; i++)
            REQUIRE(!memcmp(dst.data + (i % columns * rows + i / columns) * item, data + i * item, item),
                    "%zu x %zu of %zu", rows, columns, item);
        free(dst.allocation);
    }
    free(src.allocation);
}
