/* A type's part in the product with 8-bit activations: the kernel for a few rows of x, which multiplies codes
 * as they are unpacked, and the unpacking of rows for the kernel for many (int8.c).
 *
 * INT8_KERNELS(Q4_K) defines what INT8_OF(Q4_K) points to. */

#if LANES == 1
#define INT8_KERNELS(type)
#define INT8_OF(type) NULL
#else
#define INT8_KERNELS(type)                                                                        \
    static code_format format_##type(void) { return code_format_of(APR_##type); }                 \
    static void multiply_int8_##type(const apr_product *product, const rounded_inputs *x) {       \
        multiply_any_codes(APR_##type, product, *x);                                              \
    }                                                                                             \
    static void unpack_##type(const uint8_t *blocks, size_t count, uint8_t *codes, float *scales, \
                              float *mins) {                                                      \
        unpack_row(APR_##type, blocks, count, codes, scales, mins);                               \
    }                                                                                             \
    static const apr_int8_kernels int8_##type = {format_##type, multiply_int8_##type, unpack_##type};
#define INT8_OF(type) &int8_##type

/* The type's file defines these. The codes are those from slice number `at` on, which is a constant. */
INLINE code_format code_format_of(apr_type type);
INLINE vcodes unpack_codes(apr_type type, const void *block, int at);

/* Helpers for unpack_codes */

/* The place of each code in its run of 32. */
INLINE vcodes places(int at) {
    const vbytes first = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#if CODES == 32
    return (void)first, (void)at, (vcodes){0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                           16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
#else
    return first + (uint8_t)(at % 2 * SLICE);
#endif
}

/* The place of each word's first code. */
INLINE vcode_words word_places(int at) { return (vcode_words)places(at) & 31; }

/* The `width` bits at `position` of each byte, moved to position `to`. */
INLINE vcodes code_fields(const uint8_t *bytes, int position, int width, int to) {
    const vcode_words words = (vcode_words)read_codes(bytes);
    return (vcodes)(position > to ? words >> (position - to) : words << (to - position)) &
           (uint8_t)(((1 << width) - 1) << to);
}

/* Of 256 two-bit fields in 64 bytes, where a byte holds elements 32 apart. */
INLINE vcodes two_bit_codes(const uint8_t *bytes, int at, int to) {
    return code_fields(bytes + at / 8 * 32 + at % 2 * SLICE, at / 2 % 4 * 2, 2, to);
}

/* Of a run of 32 that is the low nibbles of sixteen bytes, and then their high nibbles. */
INLINE vcodes nibble_codes(const uint8_t *bytes, int at) {
    return (vcodes)((vcode_words)repeated_bytes(read_bytes(bytes)) >> (word_places(at) >> 4 << 2)) & 15;
}

/* All ones where a run of 32 has its bit set. */
INLINE vcodes code_masks(uint32_t bits, int at) {
    const vcodes bit = (vcodes)((vcode_longs){0} + 0x8040201008040201);
    return (vcodes)((look_up_codes((vcodes)((vcode_words){0} + bits), places(at) >> 3) & bit) == bit);
}

/* levels[index] + zero, for indices below 16. */
INLINE vcodes look_up_levels(const int8_t levels[16], int zero, vcodes index) {
    return look_up_codes(repeated_bytes(read_bytes(levels) + (uint8_t)zero), index);
}

/* The kernels */

enum { CODES_LEAD = 4096, SUMS = CODES / 4 }; /* bytes that are prefetched past the tile; lanes */

INLINE void prefetch_codes(const uint8_t *at, size_t skipped, size_t size) {
    UNROLL for (size_t byte = 0; byte < size; byte += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)at + skipped + CODES_LEAD + byte));
}

INLINE vsums dot_codes(bool has_dot_instruction, vcodes codes, const int8_t *x) {
    vdots dots = {0};
    if (has_dot_instruction) DOT_INSTRUCTION(dots, codes, read_codes(x));
    else dots = dots_by_pairs(codes, read_codes(x));
    return __builtin_convertvector(dots, vsums);
}

/* The values for the steps from `first` on, where `steps` of them share one. */
INLINE vsums by_steps(const float *values, int first, int steps) {
    if (steps == 1) return read_sums(values + first);
    vsums spread = {0};
    UNROLL for (int lane = 0; lane < SUMS; lane++)
        spread[lane] = values[(first + lane) / steps];
    return spread;
}

/* For each step of a long block, its scale times that of x. */
typedef struct {
    vsums of[MAX_SLICES / SUMS];
} step_factors;

/* What the block's minimums or its zero contribute is added to `offsets`. */
INLINE step_factors factors_of(apr_type type, const uint8_t *block, rounded_inputs x, vsums *offsets) {
    const code_format format = code_format_of(type);
    block_scales own;
    unpack_scales(type, true, block, &own);
    step_factors factors = {0};
    UNROLL for (int i = 0; i < SUPER_BLOCK / x.step; i += SUMS) {
        const vsums scales = by_steps(own.scale, i, format.group / x.step);
        factors.of[i / SUMS] = scales * read_sums(x.scales + i);
        if (format.has_min || format.zero)
            *offsets = fused_sums(format.has_min ? by_steps(own.min, i, format.group / x.step) : scales,
                                  read_sums(x.offsets + i), *offsets);
    }
    return factors;
}

INLINE void add_long_block(apr_type type, const uint8_t *block, rounded_inputs x, const step_factors *factors,
                           vfloat sums[3]) {
    enum { AT_ONCE = 4 * LANES };
    UNROLL for (int i = 0; i < SUPER_BLOCK; i += AT_ONCE) {
        const vint codes = fill_vector(unpack_codes(type, block, i / SLICE),
                                       unpack_codes(type, block, (i + AT_ONCE - CODES) / SLICE));
        vint inputs, dots = {0};
        memcpy(&inputs, x.codes + i, sizeof inputs);
        if (x.has_dot_instruction) DOT_INSTRUCTION(dots, codes, inputs);
        else dots = add_pairs(multiply_pairs(codes, inputs));
        vfloat *sum = &sums[i / AT_ONCE % (LANES == 16 ? 2 : 3)];
        *sum = fused(to_float(dots), spread_factors(factors->of, i / x.step, x.step), *sum);
    }
}

/* Unpacking scales is a long chain of instructions, so it starts a block early. */
INLINE float dot_long_blocks(apr_type type, const uint8_t *block, rounded_inputs x, size_t count) {
    const size_t size = bytes_of(type, SUPER_BLOCK);
    vfloat sums[3] = {0};
    vsums offsets = {0};
    step_factors next = factors_of(type, block, x, &offsets);
    for (; count--; block += size, x = rounded_from(x, SUPER_BLOCK)) {
        prefetch_codes(block, 0, size);
        const step_factors factors = next;
        if (count) next = factors_of(type, block + size, rounded_from(x, SUPER_BLOCK), &offsets);
        add_long_block(type, block, x, &factors, sums);
    }
    return total_of(fold_sums(sums[0] + sums[1] + sums[2]) + offsets);
}

INLINE void add_short_block(apr_type type, const uint8_t *block, rounded_inputs x, vsums *sum) {
    const code_format format = code_format_of(type);
    const int step = x.step;
    block_scales own;
    unpack_scales(type, true, block, &own);
    UNROLL for (int i = 0; i < (int)length_of(type); i += CODES) {
        const vsums dots =
            dot_codes(x.has_dot_instruction, unpack_codes(type, block, i / SLICE), x.codes + i);
        const vsums scales = spread_floats(x.scales + i / step, step),
                    offsets = spread_floats(x.offsets + i / step, step) * (4.0f / (float)step),
                    own_scales = spread_floats(own.scale + i / format.group, format.group);
        if (format.has_min)
            *sum = fused_sums(dots * scales, own_scales,
                              fused_sums(offsets, spread_floats(own.min, CODES), *sum));
        else *sum = fused_sums(fused_sums(dots, scales, offsets), own_scales, *sum);
    }
}

INLINE float dot_short_blocks(apr_type type, const uint8_t *block, rounded_inputs x, size_t count) {
    const size_t length = length_of(type), size = bytes_of(type, length);
    vsums sums[4] = {0};
    for (; count >= 4; count -= 4) {
        prefetch_codes(block, 0, 4 * size);
        UNROLL for (int i = 0; i < 4; i++, block += size, x = rounded_from(x, length))
            add_short_block(type, block, x, &sums[i]);
    }
    for (; count--; block += size, x = rounded_from(x, length)) add_short_block(type, block, x, &sums[0]);
    return total_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* Four rows of short blocks, which share the loads of x. */
INLINE void multiply_four_rows(apr_type type, const apr_product *product, rounded_inputs x, size_t input,
                               size_t output) {
    const size_t length = length_of(type), size = bytes_of(type, length);
    const size_t row_bytes = bytes_of(type, product->columns);
    const uint8_t *rows[4];
    UNROLL for (size_t o = 0; o < 4; o++)
        rows[o] = (const uint8_t *)product->weights + min_size(output + o, product->outputs - 1) * row_bytes;
    vsums sums[4] = {0};
    for (size_t at = 0; at < row_bytes; at += size, x = rounded_from(x, length)) {
        prefetch_codes(rows[0], 4 * (row_bytes + at), 4 * size);
        UNROLL for (size_t o = 0; o < 4; o++)
            add_short_block(type, rows[o] + at, x, &sums[o]);
    }
    UNROLL for (size_t o = 0; o < 4; o++)
        if (output + o < product->outputs)
            write_f32(result_at(product, input, output + o), total_of(sums[o]));
}

/* The step and the choice of instruction in `all` are constants. Q8_0 is bound by memory, so it is read in
 * order: the CPU's own prefetcher cannot follow four rows at once. */
INLINE void multiply_codes(apr_type type, const apr_product *product, rounded_inputs all) {
    const size_t length = length_of(type), blocks = product->columns / length;
    const bool by_fours = length < SUPER_BLOCK && type != APR_Q8_0;
    for (size_t input = 0; input < product->inputs; input++) {
        const rounded_inputs x = rounded_from(all, input * product->columns);
        for (size_t output = 0; output < product->outputs; output += by_fours ? 4 : 1) {
            const uint8_t *row =
                (const uint8_t *)product->weights + output * bytes_of(type, product->columns);
            uint8_t *result = result_at(product, input, output);
            if (by_fours) multiply_four_rows(type, product, x, input, output);
            else if (length < SUPER_BLOCK) write_f32(result, dot_short_blocks(type, row, x, blocks));
            else write_f32(result, dot_long_blocks(type, row, x, blocks));
        }
    }
}

INLINE void multiply_any_codes(apr_type type, const apr_product *product, rounded_inputs x) {
    UNROLL for (int variant = 0; variant < 4; variant++) {
        const rounded_inputs known = {x.codes, x.scales, x.offsets, variant / 2 ? BLOCK : BLOCK / 2,
                                      variant % 2};
        if (known.step <= step_of(code_format_of(type)) && known.step == x.step &&
            known.has_dot_instruction == x.has_dot_instruction)
            multiply_codes(type, product, known);
    }
}

INLINE void unpack_row(apr_type type, const uint8_t *block, size_t count, uint8_t *restrict codes,
                       float *restrict scales, float *restrict mins) {
    const code_format format = code_format_of(type);
    const int length = (int)length_of(type), step = step_of(format);
    for (size_t done = 0; done < count; done += (size_t)length, block += LAYOUTS[type].block_bytes) {
        block_scales own;
        unpack_scales(type, true, block, &own);
        UNROLL for (int i = 0; i < length; i += step) {
            *scales++ = own.scale[i / format.group];
            if (format.has_min) *mins++ = own.min[i / format.group];
        }
        UNROLL for (int i = 0; i < length; i += CODES)
            write_codes(codes + done + i, unpack_codes(type, block, i / SLICE));
    }
}
#endif
