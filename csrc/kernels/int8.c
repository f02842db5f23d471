/* The product with 8-bit activations, where it is the same for every type: rounding x, and many rows of x.
 *
 * For many rows, a panel of the weights is unpacked and transposed, so that each lane holds four codes of one
 * output. Four codes of x are then broadcast to all lanes, and no sum across lanes is ever needed. */

#if LANES > 1
apr_rounding_kernel JOIN(apr_round_inputs_, BACKEND);
apr_panel_kernel JOIN(apr_multiply_panels_, BACKEND);

/* Rounding */

INLINE vfloat pair_sums(vfloat v) {
    vfloat other = v;
    exchange(&v, &other, 1);
    return v + other;
}

/* Compared as integers, magnitudes keep their order, and NaN is the greatest. */
INLINE vfloat greater_magnitude(vfloat a, vfloat b) {
    return from_bits(greater_uints(float_bits(a), float_bits(b)));
}

/* Lane i of the result is the greatest lane of v[i], or else the sum of its lanes. */
INLINE vfloat reduce_each(vfloat v[LANES], bool greatest) {
    UNROLL for (int level = 0; level < __builtin_ctz(LANES); level++) UNROLL
        for (int i = 0; i < LANES; i += 2 << level) {
            vfloat *a = &v[i], *b = &v[i + (1 << level)];
            exchange(a, b, 1 << level);
            *a = greatest ? greater_magnitude(*a, *b) : *a + *b;
        }
    return v[0];
}

/* Up to LANES runs of 32, each of one step or two. x86 sums each two products in 16 bits. For codes up to 255
 * that is exact only if the two activations add up to 128 at most, so with `limits_pairs` their sum counts as
 * a value. The squares of the values and of the scales are added to `energies`. */
INLINE void round_runs(const uint8_t *src, size_t runs, int steps, bool limits_pairs, float per_sum,
                       const rounded_inputs *out, vfloat energies[2]) {
    vfloat peaks[2][LANES], sums[2][LANES], scales[2], inverses[2];
    for (size_t run = 0; run < LANES; run++) {
        vfloat peak[2] = {0}, energy = {0};
        if (run < runs) {
            UNROLL for (int i = 0; i < PER_BLOCK; i++) {
                const vfloat x = read_elements(APR_F32, src, run * BLOCK + (size_t)i * LANES);
                vfloat *own = &peak[i / PER_HALF * (steps - 1)];
                *own = greater_magnitude(*own, magnitude(x));
                if (limits_pairs) *own = greater_magnitude(*own, magnitude(pair_sums(x)));
                energy = fused(x, x, energy);
            }
        }
        if (steps == 1) energies[0] += energy;
        UNROLL for (int step = 0; step < steps; step++)
            peaks[step][run] = peak[step], sums[step][run] = splat(0);
    }
    UNROLL for (int step = 0; step < steps; step++) {
        scales[step] = reduce_each(peaks[step], true) * (1.0f / 127);
        inverses[step] = reciprocal(scales[step]);
    }
    if (steps == 1) energies[1] += scales[0] * scales[0];
    int8_t *const bytes = out->codes;
    for (size_t run = 0; run < runs; run++) {
        vint codes[PER_BLOCK];
        UNROLL for (int i = 0; i < PER_BLOCK; i++) {
            const int step = i / PER_HALF * (steps - 1);
            const vfloat x = read_elements(APR_F32, src, run * BLOCK + (size_t)i * LANES);
            const vfloat rounded = nearest(x * inverses[step][run]);
            sums[step][run] += rounded;
            codes[i] = truncated(rounded);
        }
        vbytes low, high;
        narrow(codes, &low, &high);
        write_bytes(bytes + run * BLOCK, low);
        write_bytes(bytes + run * BLOCK + 16, high);
    }
    UNROLL for (size_t step = 0; step < (size_t)steps; step++) {
        const vfloat offsets = reduce_each(sums[step], false) * per_sum * scales[step];
        for (size_t run = 0; run < runs; run++) {
            out->scales[run * (size_t)steps + step] = scales[step][run];
            out->offsets[run * (size_t)steps + step] = offsets[run];
        }
    }
}

bool JOIN(apr_round_inputs_, BACKEND)(const uint8_t *src, size_t count, code_format format,
                                      const rounded_inputs *out) {
    const float per_sum = format.has_min ? 1.0f : (float)-format.zero, most_error = 0.0085f;
    vfloat energies[2] = {0};
    for (size_t at = 0; at < count; at += LANES * BLOCK, src += LANES * BLOCK * sizeof(float)) {
        const size_t runs = min_size(LANES, (count - at) / BLOCK);
        const rounded_inputs part = rounded_from(*out, at);
        if (out->step < BLOCK) round_runs(src, runs, 2, format.top > 128, per_sum, &part, energies);
        else if (format.top > 128) round_runs(src, runs, 1, true, per_sum, &part, energies);
        else round_runs(src, runs, 1, false, per_sum, &part, energies);
    }
    /* Rounding adds a twelfth of the squared scale to each element's squared error. */
    const vfloat margins = energies[0] * (most_error * most_error) - energies[1] * (BLOCK / 12.0f);
    float margin = 0;
    for (int lane = 0; lane < LANES; lane++) margin += margins[lane];
    return !(margin < 0);
}

/* Many rows */

enum {
    PART = 1024, /* columns of a panel; whole blocks of every type */
    INPUTS = 4,
    VECTORS = LANES == 4 ? 4 : 2,
    OUTPUTS = VECTORS * LANES,
    QUAD = 4
};

typedef struct {
    vfloat codes[PART / QUAD][VECTORS], scales[PART / 16][VECTORS], mins[PART / 16][VECTORS];
    int shift; /* from the number of a step of x to that of the weights' scale */
} panel;

/* to[i][vector] = word i of each of LANES rows, for at least `count` words. */
static void transpose_words(const float *rows, size_t stride, size_t count, vfloat (*to)[VECTORS],
                            int vector) {
    for (size_t first = 0; first < count; first += LANES) {
        vfloat words[LANES];
        UNROLL for (size_t i = 0; i < LANES; i++)
            words[i] = read_floats(rows + i * stride + first);
        transpose_lanes(words);
        UNROLL for (size_t i = 0; i < LANES; i++)
            to[first + i][vector] = words[i];
    }
}

static void fill_panel(const apr_product *product, const apr_int8_kernels *kernels, size_t output,
                       size_t column, panel *out) {
    const code_format format = kernels->format();
    const size_t count = min_size(PART, product->columns - column), steps = count / (size_t)step_of(format);
    const size_t row_bytes = bytes_of(product->type, product->columns), size = bytes_of(product->type, count);
    const uint8_t *start = (const uint8_t *)product->weights + bytes_of(product->type, column);
    _Alignas(CACHE_LINE) float codes[LANES][PART / QUAD], scales[LANES][PART / 16], mins[LANES][PART / 16];
    for (int vector = 0; vector < VECTORS; vector++) {
        for (size_t i = 0; i < LANES; i++, output++) {
            const uint8_t *row = start + min_size(output, product->outputs - 1) * row_bytes;
            for (size_t at = 0; at < size; at += CACHE_LINE)
                __builtin_prefetch((const void *)((uintptr_t)row + OUTPUTS * row_bytes + at), 0, 2);
            kernels->unpack(row, count, (uint8_t *)codes[i], scales[i], mins[i]);
        }
        transpose_words(codes[0], PART / QUAD, count / QUAD, out->codes, vector);
        transpose_words(scales[0], PART / 16, steps, out->scales, vector);
        if (format.has_min) transpose_words(mins[0], PART / 16, steps, out->mins, vector);
    }
}

/* The constants of one variant of the kernel. */
typedef struct {
    int step; /* columns that share a scale */
    bool has_min;
    int depth; /* sums of two products that 16 bits can hold; 0 to use the dot instruction */
} variant;

/* The products of `inputs` rows of x with the panel, over one step of columns. */
INLINE void dot_step(variant how, int inputs, const vfloat weights[][VECTORS], const int8_t *const x[INPUTS],
                     size_t column, vint dots[INPUTS][VECTORS]) {
    vpairs pairs[INPUTS][VECTORS] = {0};
    UNROLL for (int quad = 0; quad < how.step / QUAD; quad++) UNROLL
        for (int i = 0; i < inputs; i++) {
            const vint own = (vint)((vuint){0} + read_u32(x[i] + column + quad * QUAD));
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const vint codes = (vint)weights[quad][v];
                if (!how.depth) {
                    DOT_INSTRUCTION(dots[i][v], codes, own);
                } else if ((quad + 1) % how.depth) {
                    pairs[i][v] += multiply_pairs(codes, own);
                    KEEP_IN_REGISTER(pairs[i][v]);
                } else {
                    dots[i][v] += add_pairs(pairs[i][v] + multiply_pairs(codes, own));
                    pairs[i][v] = (vpairs){0};
                    KEEP_IN_REGISTER(dots[i][v]);
                }
            }
        }
}

INLINE void sum_tile(variant how, const panel *weights, const rounded_inputs x[INPUTS], size_t count,
                     vfloat sums[restrict INPUTS][VECTORS]) {
    /* AVX2 has too few registers for a whole tile's sums in both 16 and 32 bits. */
    const int inputs = LANES == 8 && how.depth > 1 && how.depth < how.step / QUAD ? INPUTS / 2 : INPUTS;
    for (int first = 0; first < INPUTS; first += inputs) {
        const int8_t *codes[INPUTS];
        const float *scales[INPUTS];
        const ptrdiff_t to_offsets = x->offsets - x->scales;
        UNROLL for (int i = 0; i < inputs; i++)
            codes[i] = x[first + i].codes, scales[i] = x[first + i].scales;
        for (size_t at = 0; at < count / (size_t)how.step; at++) {
            const size_t own_step = how.step == BLOCK ? at : at >> weights->shift;
            vint dots[INPUTS][VECTORS] = {0};
            dot_step(how, inputs, &weights->codes[at * (size_t)(how.step / QUAD)], codes,
                     at * (size_t)how.step, dots);
            UNROLL for (int i = 0; i < inputs; i++) {
                const vfloat scale = splat(scales[i][at]), offset = splat((scales[i] + to_offsets)[at]);
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    vfloat *sum = &sums[first + i][v];
                    const vfloat dot = to_float(dots[i][v]), own = weights->scales[own_step][v];
                    *sum = how.has_min
                               ? fused(dot * scale, own, fused(offset, weights->mins[own_step][v], *sum))
                               : fused(fused(dot, scale, offset), own, *sum);
                }
            }
            /* Keep the float sums in memory: AVX2 has no registers left for them. */
            if (LANES == 8) __asm__("" : "+m"(*(vfloat(*)[INPUTS][VECTORS])sums));
        }
    }
}

#define VARIANT(its_step, its_min, its_depth)                                       \
    if (how.step == its_step && how.has_min == its_min && how.depth >= its_depth) { \
        sum_tile((variant){its_step, its_min, its_depth}, weights, x, count, sums); \
        return;                                                                     \
    }

/* Takes the first variant that is exact. */
INLINE void sum_tile_by_pairs(variant how, const panel *weights, const rounded_inputs x[INPUTS], size_t count,
                              vfloat sums[INPUTS][VECTORS]) {
    VARIANT(32, false, 8)
    VARIANT(32, false, 4)
    VARIANT(32, false, 1)
    VARIANT(32, true, 8)
    VARIANT(32, true, 4)
    VARIANT(32, true, 1)
    VARIANT(16, false, 4)
    VARIANT(16, false, 2)
    VARIANT(16, false, 1)
    VARIANT(16, true, 4)
    VARIANT(16, true, 1)
}

OUT_OF_LINE void sum_any_tile(variant how, const panel *weights, const rounded_inputs x[INPUTS], size_t count,
                              vfloat sums[INPUTS][VECTORS]) {
    if (how.depth) {
        sum_tile_by_pairs(how, weights, x, count, sums);
        return;
    }
    VARIANT(32, false, 0)
    VARIANT(32, true, 0)
    VARIANT(16, false, 0)
    VARIANT(16, true, 0)
}

void JOIN(apr_multiply_panels_, BACKEND)(const apr_product *product, const rounded_inputs *all,
                                         const apr_int8_kernels *kernels) {
    const code_format format = kernels->format();
    const int depth = format.top > 128 ? 1 : INT16_MAX / (2 * 127 * format.top);
    const variant how = {all->step, format.has_min, all->has_dot_instruction ? 0 : depth};
    panel weights;
    weights.shift = all->step < step_of(format);
    for (size_t output = 0; output < product->outputs; output += OUTPUTS)
        for (size_t column = 0; column < product->columns; column += PART) {
            const size_t size = min_size(OUTPUTS, product->outputs - output) * sizeof(float);
            fill_panel(product, kernels, output, column, &weights);
            for (size_t input = 0; input < product->inputs; input += INPUTS) {
                const size_t inputs = min_size(INPUTS, product->inputs - input);
                rounded_inputs x[INPUTS];
                vfloat sums[INPUTS][VECTORS] = {0};
                for (size_t i = 0; i < INPUTS; i++) {
                    const size_t row = input + min_size(i, inputs - 1);
                    x[i] = rounded_from(*all, row * product->columns + column);
                    __builtin_prefetch(result_at(product, row, output), 1);
                }
                sum_any_tile(how, &weights, x, min_size(PART, product->columns - column), sums);
                for (size_t i = 0; i < inputs; i++) {
                    uint8_t *y = result_at(product, input + i, output);
                    vfloat before[VECTORS] = {0};
                    if (column)
                        size == sizeof before ? memcpy(before, y, sizeof before) : memcpy(before, y, size);
                    UNROLL for (int v = 0; v < VECTORS; v++)
                        before[v] += sums[i][v];
                    size == sizeof before ? memcpy(y, before, sizeof before) : memcpy(y, before, size);
                }
            }
        }
}
#else
typedef int no_kernels; /* The scalar backend keeps the activations as floats, and C allows no empty file. */
#endif
