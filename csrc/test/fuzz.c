/* A libFuzzer target: every backend against the scalar one, on any bytes. `make fuzz` builds and runs it. */
#include "compare.h"
#include "product.h"

enum { HEADER = 6, LONGEST = 20 * SUPER_BLOCK * 8 };

/* Short inputs are repeated, so that they too fill every lane of a pass. */
static void fuzz_recode(const uint8_t *header, const uint8_t *data, size_t size) {
    static uint8_t src[LONGEST];
    static float importance[SUPER_BLOCK];
    const apr_type from = header[2] % APR_TYPE_COUNT, to = header[3] % APR_TYPE_COUNT;
    if (!apr_is_writable(to) || !size) return;
    const size_t unit = length_of(from) > length_of(to) ? length_of(from) : length_of(to);
    apr_run run = {
        .from = from, .to = to, .src = src, .count = header[4] % (unit == SUPER_BLOCK ? 20 : 70) * unit};
    for (size_t i = 0; i < bytes_of(from, run.count); i++) src[i] = data[i % size];
    if (header[5] % 2) {
        for (size_t i = 0; i < SUPER_BLOCK; i++)
            importance[i] = float_of((uint32_t)(data[size - 1 - i % size] % 255) << 23);
        run.importance = (apr_importance){importance, SUPER_BLOCK, 0};
    }
    compare_recode(run, header[1] % 64, 1);
}

static void fuzz_product(const uint8_t *header, const uint8_t *data, size_t size) {
    static uint8_t bytes[LONGEST];
    if (!size) return;
    for (size_t i = 0; i < LONGEST; i++) bytes[i] = data[i % size];
    const apr_type type = header[2] % APR_TYPE_COUNT;
    const size_t columns = (1 + header[5] % 3) * length_of(type);
    compare_product((apr_product){type, bytes + 1, bytes, NULL, header[3] % 10, header[4] % 10, columns, 0,
                                  header[1] / 64 % 2},
                    header[1] % 64, 1, false);
}

int LLVMFuzzerTestOneInput(const uint8_t *header, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *header, size_t size) {
    apr_init();
    if (size < HEADER) return 0;
    const uint8_t *data = header + HEADER;
    const size_t skew = header[1] % 64, width = 2 + (size_t)header[2], item = 1 + header[3] % 8;
    size -= HEADER;
    switch (header[0] % 8) {
    case 0: compare_crc32(data, size, skew, read_u32(header + 2)); break;
    case 1:
        compare_planes(data, size / width, width, (width == 2 || width == 4) && header[3] % 2, skew);
        break;
    case 2: compare_transpose(data, size / item / (width - 1), width - 1, item, skew); break;
    case 3: fuzz_product(header, data, size); break;
    default: fuzz_recode(header, data, size);
    }
    return 0;
}
