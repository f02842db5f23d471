/* The product of float32 rows with rows of blocks, which are decoded in registers. A decoded vector serves
 * every input of a tile, a vector of x every output, and no sum waits for another. */
#include "tile.h"

/* Bytes past the tile. Left alone, the CPU's prefetcher does not follow its short, parallel rows. */
enum { PREFETCH_LEAD = 4096 };

/* For short blocks: as many outputs as the registers hold sums for. Most long blocks are bound by decoding,
 * which a tile cannot share, and do best with one. */
INLINE int most_outputs(int inputs) { return inputs == 1 || LANES == 16 ? TILE_OUTPUTS : 2; }

/* A lone input spreads its products over several sums. */
INLINE int lone_sums(apr_type type) { return tiling_of(type, 1).outputs == 1 ? 4 : 2; }

/* Add a block's product with each input, from `column` on, to that input's sum. */
INLINE void add_block(apr_type type, int inputs, const uint8_t *block, const block_scales *scales,
                      const uint8_t *const x[TILE_INPUTS], size_t column, vfloat sums[TILE_INPUTS]) {
    if (inputs == 1 && tiling_of(type, inputs).scale_sums) {
        static const block_scales unscaled = {.scale = {1.0f}};
        vfloat sum = {0};
        UNROLL for (int i = 0; i < (int)length_of(type) / LANES; i++) {
            vfloat codes = unpack_vector(type, true, block, &unscaled, i / PER_HALF, i % PER_HALF);
            vfloat input = read_elements(APR_F32, x[0], column + i * LANES);
            sum = i ? fused(codes, input, sum) : codes * input;
        }
        sums[0] = fused(sum, splat(scales->scale[0]), sums[0]);
        return;
    }
    UNROLL for (int slice = 0; slice < (int)length_of(type) / SLICE; slice++) UNROLL
        for (int part = 0; part < PER_HALF; part++) {
            const int index = slice * PER_HALF + part;
            const vfloat values = unpack_vector(type, true, block, scales, slice, part);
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
    /* A long block's scales are unpacked one block early, into memory, where a load broadcasts them. */
    const bool is_long = length > BLOCK && !tiling_of(type, inputs).scale_sums;
    _Alignas(CACHE_LINE) block_scales early[2][TILE_OUTPUTS];
    if (is_long) {
        UNROLL for (int o = 0; o < outputs; o++)
            unpack_scales(type, true, rows[o], &early[0][o]);
    }

    for (size_t column = 0, at = 0; column < columns; column += length, at += size, ahead += outputs * size) {
        const size_t turn = column / length % 2;
        UNROLL for (size_t byte = 0; byte < outputs * size; byte += CACHE_LINE)
            __builtin_prefetch((const void *)(ahead + byte));
        if (is_long && column + length < columns) {
            UNROLL for (int o = 0; o < outputs; o++)
                unpack_scales(type, true, rows[o] + at + size, &early[!turn][o]);
        }
        UNROLL for (int o = 0; o < outputs; o++) {
            block_scales now;
            if (!is_long) unpack_scales(type, true, rows[o] + at, &now);
            add_block(type, inputs, rows[o] + at, is_long ? &early[turn][o] : &now, x, column, sums[o]);
        }
    }
}

/* Every output of `inputs` rows of x, from row `first` on. */
INLINE void multiply_rows(apr_type type, int inputs, const apr_product *product, size_t first) {
    const int outputs = tiling_of(type, inputs).outputs;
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
        else if (product->inputs - first == 2 && tiling_of(type, 2).outputs > 1)
            multiply_rows(type, 2, product, first);
        else multiply_rows(type, TILE_INPUTS, product, first);
    }
}
