/* Encoding LANES blocks at a time, one in each lane. No step looks across lanes, so the bytes do not depend
 * on their number. LANE_ENCODER(name, type, weighted) defines a run kernel on top of encode_blocks. */

/* The bytes of each lane's block, as little-endian words. They start as zeros. */
typedef struct {
    vuint words[SUPER_BLOCK / 4];
} packed_blocks;

/* encode.h, codebook_encode.h or the type's file defines this. x[i] is element i of each block, and
 * importance[i] its importance, in (0, 1], if `weighted`. `ahead` is the next pass's input, for
 * prefetch_pass. False if a block cannot hold its values. */
INLINE bool encode_blocks(apr_type type, bool weighted, const vfloat *x, const vfloat *importance,
                          uintptr_t ahead, packed_blocks *out);

/* OR up to four bytes into each block, from byte `offset` on. */
INLINE void pack_bytes(packed_blocks *out, size_t offset, vuint bytes) {
    const int shift = (int)(offset % 4 * 8);
    out->words[offset / 4] |= bytes << shift;
    if (shift) out->words[offset / 4 + 1] |= bytes >> (32 - shift);
}

/* The inverse of two_bit_field: store the low two bits of each byte as elements 16 * j + 4 * quad onwards. */
INLINE void pack_two_bit_fields(packed_blocks *out, size_t offset, size_t j, size_t quad, vuint bytes) {
    pack_bytes(out, offset + j / 8 * 32 + j % 2 * 16 + 4 * quad,
               (bytes & 0x03030303) << (int)(j / 2 % 4 * 2));
}

/* An integer of small magnitude, as a byte. */
INLINE vuint byte_of(vfloat integer) { return float_bits(integer + 0x1.8p23f) & 255; }

/* The lanes are too many streams for the CPU to foresee. Call this for each part of a block in turn. */
INLINE void prefetch_pass(uintptr_t ahead, size_t start, size_t count) {
    for (size_t at = 0; at < count * sizeof(vfloat); at += CACHE_LINE)
        __builtin_prefetch((const void *)(ahead + start * sizeof(vfloat) + at), 0, 2);
}

/* The greatest magnitude among `count` elements, or infinity if one of them is NaN. */
INLINE vfloat greatest_magnitude(const vfloat *x, size_t count) {
    /* Maxima may drop a NaN, but a sum of products with zero keeps it. */
    vfloat greatest[4] = {0}, zeros[4] = {0};
    for (size_t i = 0; i < count; i += 4) UNROLL
        for (size_t k = 0; k < 4; k++) {
            greatest[k] = greater(greatest[k], magnitude(x[i + k]));
            zeros[k] += x[i + k] * 0.0f;
        }
    const vmask finite = less((zeros[0] + zeros[1]) + (zeros[2] + zeros[3]), splat(1.0f));
    return pick(finite, greater(greater(greatest[0], greatest[1]), greater(greatest[2], greatest[3])),
                splat(INFINITY));
}

/* out[i] is element i of each lane's array. */
INLINE void read_lanes(apr_type type, const uint8_t *const arrays[LANES], size_t count, vfloat *out) {
    for (size_t i = 0; i < count; i += LANES) {
        vfloat tile[LANES];
        UNROLL for (size_t lane = 0; lane < LANES; lane++)
            tile[lane] = read_elements(type, arrays[lane], i);
        transpose_lanes(tile);
        UNROLL for (size_t row = 0; row < LANES; row++)
            out[i + row] = tile[row];
    }
}

OUT_OF_LINE void gather(apr_type type, const uint8_t *const arrays[LANES], size_t count, vfloat *out) {
    WITH_FLOAT_TYPE(type, read_lanes, arrays, count, out);
}

/* The state of an encoder that uses importance: each column's as a share of the greatest in its block, and
 * never quite zero, so that every fit has a solution. Put USES_IMPORTANCE among the type's kernels. */
#define USES_IMPORTANCE .state_size = size_of_importance, .prepare = normalize_importance

OUT_OF_LINE size_t size_of_importance(apr_type type, const apr_importance *importance) {
    return importance->values ? bytes_of(APR_F32, importance->columns) : 0;
}

OUT_OF_LINE void normalize_importance(apr_type type, const apr_importance *importance, void *state) {
    const size_t length = length_of(type);
    for (size_t start = 0; start < importance->columns; start += length) {
        int32_t greatest = 0; /* as bits, which have the same order and let the compiler vectorise */
        for (size_t i = start; i < start + length; i++) {
            const int32_t bits = (int32_t)bits_of(read_element(APR_F32, importance->values, i));
            greatest = bits > greatest ? bits : greatest;
        }
        const vfloat inverse = reciprocal(splat(float_of((uint32_t)greatest)));
        for (size_t i = start; i < start + length; i += LANES)
            write_floats((float *)state + i,
                         fused(read_elements(APR_F32, importance->values, i), inverse, splat(0x1p-40f)));
    }
}

INLINE void write_lane(apr_type type, uint8_t *dst, const packed_blocks *from, size_t lane) {
    const size_t size = LAYOUTS[type].block_bytes;
    PRAGMA(GCC unroll 16)
    for (size_t word = 0; word < size / 4; word++)
        memcpy(dst + 4 * word, (const uint8_t *)&from->words[word] + 4 * lane, 4);
    memcpy(dst + size / 4 * 4, (const uint8_t *)&from->words[size / 4] + 4 * lane, size % 4);
}

INLINE bool encode_in_lanes(apr_type type, bool weighted, const apr_run *run) {
    const size_t length = length_of(type), blocks = run->count / length, stride = bytes_of(run->from, length);
    size_t column = run->importance.first;
    uint8_t *dst = run->dst;
    for (size_t done = 0; done < blocks; done += LANES) {
        const size_t used = min_size(LANES, blocks - done); /* any other lanes repeat the last block */
        const uint8_t *arrays[LANES];
        vfloat x[SUPER_BLOCK], importance[SUPER_BLOCK];
        if (weighted) {
            for (size_t lane = 0; lane < LANES; lane++) {
                arrays[lane] = (const uint8_t *)run->state + bytes_of(APR_F32, column);
                column = column + length < run->importance.columns ? column + length : 0;
            }
            gather(APR_F32, arrays, length, importance);
        }
        for (size_t lane = 0; lane < LANES; lane++)
            arrays[lane] = (const uint8_t *)run->src + (done + min_size(lane, used - 1)) * stride;
        gather(run->from, arrays, length, x);

        packed_blocks encoded;
        memset(&encoded, 0, (LAYOUTS[type].block_bytes / 4 + 1) * sizeof(vuint));
        if (!encode_blocks(type, weighted, x, importance, (uintptr_t)arrays[LANES - 1] + stride, &encoded))
            return false;
        for (size_t lane = 0; lane < used; lane++, dst += bytes_of(type, length))
            write_lane(type, dst, &encoded, lane);
    }
    return true;
}

/* One function each, or their stack frames might add up. */
#define LANE_ENCODER(name, type, weighted) \
    OUT_OF_LINE bool name(const apr_run *run) { return encode_in_lanes(type, weighted, run); }
