/* The product of float32 rows with rows of blocks, which are decoded in registers.
 *
 * A tile is a few outputs, which are rows of the weights, by a few inputs, which are rows of x. A decoded
 * vector serves every input, a vector of x every output, and no sum waits for another. A tile that reaches
 * past the last row repeats that row, so an element of y comes out the same wherever its tile starts. */

enum {
    TILE_INPUTS = 4,
    TILE_OUTPUTS = 4,
    /* Bytes past the tile. Left alone, the CPU's prefetcher does not follow its short, parallel rows. */
    PREFETCH_LEAD = 4096,
};

/* As many as the registers hold sums for. The other large blocks are bound by decoding, which a tile cannot
 * share. */
INLINE int tile_outputs(apr_type type, int inputs) {
    if (length_of(type) == SUPER_BLOCK)
        return type != APR_Q4_K ? 1 : inputs == 1 && LANES == 16 ? TILE_OUTPUTS : 2;
    return inputs == 1 || LANES == 16 ? TILE_OUTPUTS : 2;
}

/* A lone input spreads its products over several sums. */
INLINE int lone_sums(apr_type type) { return tile_outputs(type, 1) == 1 ? 4 : 2; }

/* With several vectors a block, it pays to scale their sum instead of each, unless scale_nibbles is free. */
INLINE bool scales_the_sum(apr_type type, int inputs) {
    return inputs == 1 && length_of(type) == BLOCK && !has_offset(type) && !(type == APR_Q4_0 && LANES > 4);
}

/* Q4_K's eight scales and then its eight offsets, all in `scale`, from one vector of bytes. */
INLINE void read_q4_k_scales(const uint8_t *block, block_scales *out) {
    const vbytes head = read_bytes(block);
    const vwords low =
        (vwords)look_up(head, (vbytes){4, 5, 6, 7, 12, 13, 14, 15, 8, 9, 10, 11, 12, 13, 14, 15});
    const vwords high = (vwords)look_up(head, (vbytes){4, 5, 6, 7, 4, 5, 6, 7, 8, 9, 10, 11, 8, 9, 10, 11});
    const vwords factors =
        (low >> (vwords){0, 0, 0, 4} & (vwords){0x3F3F3F3F, 0x0F0F0F0F, 0x3F3F3F3F, 0x0F0F0F0F}) |
        (high >> 2 & (vwords){0, 0x30303030, 0, 0x30303030});
    const vfloat d = splat(apr_f16_values[read_u16(block)]),
                 minus_dmin = splat(apr_f16_values[read_u16(block + 2) ^ 0x8000]);
    UNROLL for (int i = 0; i < PER_HALF; i++) {
        vmask is_scale = less(
            to_float(widen((vbytes){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, i)), splat(8.0f));
        vfloat unit = LANES > 8 ? pick(is_scale, d, minus_dmin) : i * LANES < 8 ? d : minus_dmin;
        write_floats(out->scale + i * LANES, to_float(widen((vbytes)factors, i)) * unit);
    }
}

INLINE void read_scales(apr_type type, const uint8_t *block, block_scales *out) {
    if (type == APR_Q4_K) {
        read_q4_k_scales(block, out);
    } else if (length_of(type) == SUPER_BLOCK) {
        unpack_scales(type, block, out);
    } else {
        out->scale[0] = apr_f16_values[read_u16(block)];
        if (has_minimum(type)) out->offset[0] = apr_f16_values[read_u16(block + 2)];
    }
}

/* Vector number `part` of a slice's values. */
INLINE vfloat value_vector(apr_type type, const uint8_t *block, const block_scales *scales, int slice,
                           int part) {
    const int group = group_of(type, slice);
    const float scale = scales->scale[group];
    if (type == APR_Q4_0) return scale_nibbles(block + qs_offset(type), slice, part, 8, scale, 0.0f);
    if (type == APR_Q4_1)
        return scale_nibbles(block + qs_offset(type), slice, part, 0, scale, scales->offset[0]);
    if (type == APR_Q4_K) {
        const uint8_t *codes = ((const block_q4_k *)block)->qs + group / 2 * 32 + slice % 2 * 16;
        return scale_nibbles(codes, group % 2, part, 0, scale, scales->scale[8 + group]);
    }
    vfloat values[PER_HALF];
    unpack_values(type, block, scales, slice, values);
    return values[part];
}

/* Add a block's product with each input, from `column` on, to that input's sum. */
INLINE void add_block(apr_type type, int inputs, const uint8_t *block, const block_scales *scales,
                      const uint8_t *const x[TILE_INPUTS], size_t column, vfloat sums[TILE_INPUTS]) {
    if (scales_the_sum(type, inputs)) {
        vfloat sum = {0};
        UNROLL for (int i = 0; i < PER_BLOCK; i++) {
            vfloat codes = to_float(widen(unpack_codes(type, block, i / PER_HALF), i % PER_HALF));
            vfloat input = read_elements(APR_F32, x[0], column + i * LANES);
            sum = i ? fused(codes, input, sum) : codes * input;
        }
        sums[0] = fused(sum, splat(scales->scale[0]), sums[0]);
        return;
    }
    UNROLL for (int slice = 0; slice < (int)length_of(type) / SLICE; slice++) UNROLL
        for (int part = 0; part < PER_HALF; part++) {
            const int index = slice * PER_HALF + part;
            const vfloat values = value_vector(type, block, scales, slice, part);
            UNROLL for (int i = 0; i < inputs; i++) {
                vfloat *sum = &sums[inputs == 1 ? index % lone_sums(type) : i];
                *sum = fused(values, read_elements(APR_F32, x[i], column + index * LANES), *sum);
            }
        }
}

INLINE void sum_tile(apr_type type, int inputs, int outputs, const uint8_t *const x[TILE_INPUTS],
                     const uint8_t *const rows[TILE_OUTPUTS], size_t columns,
                     vfloat sums[TILE_OUTPUTS][TILE_INPUTS]) {
    const size_t length = length_of(type), size = bytes_of(type, length);
    uintptr_t ahead = (uintptr_t)rows[0] + outputs * bytes_of(type, columns) + PREFETCH_LEAD;
    /* A large block's scales are unpacked one block early, into memory, where a load broadcasts them. */
    _Alignas(CACHE_LINE) block_scales early[2][TILE_OUTPUTS];
    if (length == SUPER_BLOCK) {
        UNROLL for (int o = 0; o < outputs; o++)
            read_scales(type, rows[o], &early[0][o]);
    }

    for (size_t column = 0, at = 0; column < columns; column += length, at += size, ahead += outputs * size) {
        const size_t turn = column / length % 2;
        UNROLL for (size_t line = 0; line < outputs * size; line += CACHE_LINE)
            __builtin_prefetch((const void *)(ahead + line));
        if (length == SUPER_BLOCK && column + length < columns) {
            UNROLL for (int o = 0; o < outputs; o++)
                read_scales(type, rows[o] + at + size, &early[!turn][o]);
        }
        UNROLL for (int o = 0; o < outputs; o++) {
            block_scales now;
            if (length == BLOCK) read_scales(type, rows[o] + at, &now);
            add_block(type, inputs, rows[o] + at, length == BLOCK ? &now : &early[turn][o], x, column,
                      sums[o]);
        }
    }
}

/* Lane i of the result is the sum of the lanes of v[i], for four vectors. */
INLINE vfloat sum_across(vfloat v[4]) {
    exchange(&v[0], &v[1], 1);
    exchange(&v[2], &v[3], 1);
    vfloat sum = v[0] + v[1], other = v[2] + v[3];
    UNROLL for (int level = 1; level < __builtin_ctz(LANES); level++) {
        exchange(&sum, &other, 1 << level);
        other = sum += other;
    }
    return sum;
}

/* Every output of `inputs` rows of x, from row `first` on. */
INLINE void multiply_rows(apr_type type, int inputs, const apr_product *product, size_t first) {
    const int outputs = tile_outputs(type, inputs);
    const size_t columns = product->columns;
    const uint8_t *x[TILE_INPUTS], *rows[TILE_OUTPUTS];
    UNROLL for (int i = 0; i < inputs; i++)
        x[i] = input_row(product, min_size(first + i, product->inputs - 1));

    for (size_t output = 0; output < product->outputs; output += outputs) {
        UNROLL for (int o = 0; o < outputs; o++)
            rows[o] = (const uint8_t *)product->weights +
                      min_size(output + o, product->outputs - 1) * bytes_of(type, columns);
        vfloat sums[TILE_OUTPUTS][TILE_INPUTS] = {0};
        sum_tile(type, inputs, outputs, x, rows, columns, sums);
        UNROLL for (int i = 0; i < inputs; i++) {
            vfloat own[TILE_OUTPUTS];
            UNROLL for (int o = 0; o < TILE_OUTPUTS; o++) {
                own[o] = sums[o][i];
                if (inputs == 1) own[o] += sums[o][1];
                if (inputs == 1 && lone_sums(type) == 4) own[o] += sums[o][2] + sums[o][3];
            }
            const vfloat y = sum_across(own);
            if (first + i >= product->inputs) break;
            if (output + outputs <= product->outputs)
                memcpy(result_at(product, first + i, output), &y, outputs * sizeof(float));
            else
                for (size_t o = output; o < product->outputs; o++)
                    write_f32(result_at(product, first + i, o), y[o - output]);
        }
    }
}

INLINE void multiply_as(apr_type type, const apr_product *product) {
    for (size_t first = 0; first < product->inputs; first += TILE_INPUTS) {
        if (product->inputs - first == 1) multiply_rows(type, 1, product, first);
        else if (product->inputs - first == 2 && tile_outputs(type, 2) > 1)
            multiply_rows(type, 2, product, first);
        else multiply_rows(type, TILE_INPUTS, product, first);
    }
}

/* A function for each type: joined into one, they are slow to compile. */
#define MULTIPLY(type) \
    static void multiply_##type(const apr_product *product) { multiply_as(APR_##type, product); }
// clang-format off
MULTIPLY(Q4_0) MULTIPLY(Q4_1) MULTIPLY(Q5_0) MULTIPLY(Q5_1) MULTIPLY(Q8_0) MULTIPLY(IQ4_NL)
MULTIPLY(Q2_K) MULTIPLY(Q3_K) MULTIPLY(Q4_K) MULTIPLY(Q5_K) MULTIPLY(Q6_K)
#undef MULTIPLY

static apr_product_kernel *const MULTIPLY_BY_TYPE[APR_TYPE_COUNT] = {
    [APR_Q4_0] = multiply_Q4_0, [APR_Q4_1] = multiply_Q4_1, [APR_Q5_0] = multiply_Q5_0,
    [APR_Q5_1] = multiply_Q5_1, [APR_Q8_0] = multiply_Q8_0, [APR_IQ4_NL] = multiply_IQ4_NL,
    [APR_Q2_K] = multiply_Q2_K, [APR_Q3_K] = multiply_Q3_K, [APR_Q4_K] = multiply_Q4_K,
    [APR_Q5_K] = multiply_Q5_K, [APR_Q6_K] = multiply_Q6_K,
};
// clang-format on

static void multiply(const apr_product *product) { MULTIPLY_BY_TYPE[product->type](product); }
