/* Decodes and repacks random packed matrices, in buffers of exactly the sizes that the wrapper demands. */
#include "../packed.h"

static buffer random_buffer(size_t size) {
    buffer made = allocate(size, next_random() % 8, NULL);
    fill_bytes(made.data, size);
    return made;
}

static buffer random_floats(size_t count) {
    buffer made = allocate(4 * count, next_random() % 8, NULL);
    for (size_t i = 0; i < count; i++) write_f32(made.data + 4 * i, bell());
    return made;
}

static void compare_packed(apr_packing packing, size_t rows, size_t columns, bool indexed) {
    const bool bytes = packing <= APR_PACKED_BYTES || packing == APR_PACKED_BYTES_DOWN;
    if (packing >= APR_PACKED_BYTES_DOWN) rows *= bytes ? 4 : 8;
    apr_packed m = {.packing = packing, .rows = rows, .columns = columns, .increment = next_random()};
    m.group_length = 1 + next_random() % 70;
    m.groups = (columns + m.group_length - 1) / m.group_length;
    m.block_rows = 1 + next_random() % 3;
    m.skipped = next_random() % m.block_rows;
    m.offset = indexed ? 0.0f : bell();
    const size_t scale_count = (m.skipped + rows + m.block_rows - 1) / m.block_rows * m.groups;
    const size_t size = 4 * rows * columns, code_bytes = bytes ? rows * columns
                                                         : packing < APR_PACKED_BYTES_DOWN
                                                             ? rows * ((columns + 1) / 2)
                                                             : rows * columns / 2;
    buffer codes = random_buffer(code_bytes), levels = random_floats(bytes ? 256 : 16);
    buffer scales = random_floats(scale_count), zeros = random_floats(scale_count);
    buffer index = random_buffer(4 * columns), expected = random_buffer(size), found = random_buffer(size);
    for (size_t i = 0; i < columns; i++) write_u32(index.data + 4 * i, next_random() % (uint32_t)m.groups);
    m.codes = codes.data, m.levels = levels.data, m.scales = scales.data;
    m.zeros = packing == APR_PACKED_E4M3 ? NULL : zeros.data;
    m.group_index = indexed ? index.data : NULL;

    apr_scalar.decode_packed(&m, expected.data);
    for (size_t backend = 0; apr_backend_at(backend); backend++) {
        apr_use_backend(backend);
        memset(found.data, 0xA5, size);
        REQUIRE(apr_decode_packed(&m, found.data) && !memcmp(found.data, expected.data, size),
                "packing %d, %zu x %zu", (int)packing, rows, columns);
    }
    write_u32(index.data + 4 * (columns - 1), (uint32_t)m.groups);
    REQUIRE(apr_decode_packed(&m, found.data) == !indexed, "a group beyond the scales went unseen");
    const buffer all[] = {codes, levels, scales, zeros, index, expected, found};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) free(all[i].allocation);
}

static void check_repacking(apr_type type, size_t repeat) {
    const size_t blocks = 5 * repeat, code_bytes = length_of(type) / 2, size = LAYOUTS[type].block_bytes;
    const size_t scale_bytes = size - code_bytes, half = type == APR_NVFP4 ? 8 : 16;
    buffer codes = random_buffer(blocks * code_bytes), scales = random_buffer(5 * scale_bytes);
    buffer out = random_buffer(blocks * size);
    apr_repack(type, codes.data, scales.data, repeat, out.data, blocks);
    for (size_t i = 0; i < blocks * length_of(type); i++) {
        const size_t block = i / length_of(type), at = i % length_of(type);
        const uint8_t *made = out.data + block * size;
        const uint8_t pair = made[scale_bytes + at / (2 * half) * half + at % half];
        REQUIRE(bit_field(pair, (int)(at / half % 2 * 4), 4) ==
                        bit_field(codes.data[i / 2], (int)(i % 2 * 4), 4) &&
                    !memcmp(made, scales.data + block / repeat * scale_bytes, scale_bytes),
                "%s at %zu", LAYOUTS[type].name, i);
    }
    free(codes.allocation), free(scales.allocation), free(out.allocation);
}

static void check_packed(void) {
    for (apr_packing packing = 0; packing < APR_PACKING_COUNT; packing++)
        for (size_t columns = 1; columns < 150; columns += 7)
            for (int indexed = 0; indexed < 2; indexed++)
                compare_packed(packing, 1 + columns % 5, columns, indexed);
    for (size_t repeat = 1; repeat <= 4; repeat += 3) {
        check_repacking(APR_Q4_0, repeat);
        check_repacking(APR_MXFP4, repeat);
        check_repacking(APR_NVFP4, repeat);
    }
}
