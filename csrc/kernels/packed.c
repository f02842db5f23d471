/* Decodes the rows of a packed matrix: first each code's level, and then its group's zero and scale. */
#include "../packed.h"

INLINE float float_at(const void *array, size_t i) { return read_f32((const uint8_t *)array + 4 * i); }

/* An E4M3 as a float16 that is 256 times too small, subnormals included. */
INLINE uint16_t e4m3_as_f16(uint8_t byte) { return (uint16_t)((uint16_t)(int8_t)byte << 7) & 0xBF80; }

static void scale_e4m3(const uint8_t *codes, size_t count, float scale, uint8_t *out) {
    size_t done = 0;
    for (; done + BLOCK <= count; done += BLOCK) {
        uint16_t halves[BLOCK];
        for (size_t i = 0; i < BLOCK; i++) halves[i] = e4m3_as_f16(codes[done + i]);
        UNROLL for (size_t i = 0; i < BLOCK; i += LANES)
            write_floats(out + 4 * (done + i), read_f16s(halves + i) * 256.0f * scale);
    }
    for (; done < count; done++)
        write_f32(out + 4 * done, widen_f16(e4m3_as_f16(codes[done])) * 256.0f * scale);
}

static void look_up_nibbles(const apr_packed *m, size_t row, uint8_t *out) {
    const uint8_t *codes = (const uint8_t *)m->codes + row * ((m->columns + 1) / 2);
    const int first = m->packing == APR_PACKED_NIBBLES_HIGH ? 4 : 0;
    for (size_t i = 0; i < m->columns / 2; i++, out += 8) {
        const uint8_t pair = codes[i];
        write_f32(out, float_at(m->levels, pair >> first & 15));
        write_f32(out + 4, float_at(m->levels, pair >> (4 - first) & 15));
    }
    if (m->columns % 2) write_f32(out, float_at(m->levels, codes[m->columns / 2] >> first & 15));
}

static void look_up_in_words(const apr_packed *m, size_t row, uint8_t *out) {
    const size_t bits = m->packing == APR_PACKED_BYTES_DOWN ? 8 : 4, within = row % (32 / bits);
    const size_t field = m->packing == APR_PACKED_NIBBLES_AWQ ? within / 2 + within % 2 * 4 : within;
    const uint8_t *words = (const uint8_t *)m->codes + row / (32 / bits) * 4 * m->columns;
    for (size_t i = 0; i < m->columns; i++) {
        const uint32_t word = read_u32(words + 4 * i) + m->increment;
        write_f32(out + 4 * i, float_at(m->levels, word >> field * bits & ((1u << bits) - 1)));
    }
}

static void look_up_row(const apr_packed *m, size_t row, uint8_t *out) {
    if (m->packing == APR_PACKED_BYTES) {
        const uint8_t *codes = (const uint8_t *)m->codes + row * m->columns;
        for (size_t i = 0; i < m->columns; i++) write_f32(out + 4 * i, float_at(m->levels, codes[i]));
    } else if (m->packing < APR_PACKED_BYTES_DOWN) look_up_nibbles(m, row, out);
    else look_up_in_words(m, row, out);
}

/* `first_group` is the place of the row's first scale and zero. */
static void decode_row(const apr_packed *m, size_t row, size_t first_group, uint8_t *out) {
    const uint8_t *index = m->group_index;
    const size_t length = index ? 1 : m->group_length;
    if (m->packing != APR_PACKED_E4M3) look_up_row(m, row, out);
    for (size_t start = 0, next = 0; start < m->columns; start += length, next++) {
        const size_t group = first_group + (index ? read_u32(index + 4 * start) : next);
        const size_t count = min_size(length, m->columns - start);
        const float scale = float_at(m->scales, group), zero = m->zeros ? float_at(m->zeros, group) : 0.0f;
        if (m->packing == APR_PACKED_E4M3)
            scale_e4m3((const uint8_t *)m->codes + row * m->columns + start, count, scale, out + 4 * start);
        else
            for (size_t i = start; i < start + count; i++)
                write_f32(out + 4 * i, (float_at(out, i) - zero) * scale);
    }
    if (m->offset != 0.0f)
        for (size_t i = 0; i < m->columns; i++) write_f32(out + 4 * i, float_at(out, i) + m->offset);
}

void KERNELS(decode_packed)(const apr_packed *matrix, uint8_t *dst) {
    const apr_packed m = *matrix; /* a copy, which the stores cannot alias */
    for (size_t row = 0; row < m.rows; row++)
        decode_row(&m, row, (m.skipped + row) / m.block_rows * m.groups, dst + 4 * row * m.columns);
}
