/* Dequantizing and casting. */

/* Orders finite magnitudes as they are ordered, and wraps infinity and NaN around to the bottom. */
INLINE vuint finite_rank(vfloat v) { return ((vuint)v << 1) + 0x01000000; }

INLINE void write_elements(apr_type to, uint8_t *dst, vfloat v, vuint *highest_rank) {
    if (to == APR_F32) {
        write_floats(dst, v);
        return;
    }
    *highest_rank = greater_uints(*highest_rank, finite_rank(v));
    if (to == APR_F16) {
        write_f16s(dst, v);
        return;
    }
    vuint bits = (vuint)v, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    write_top_halves(dst, (vuint)pick(equal(v, v), (vfloat)rounded, (vfloat)(bits | 0x400000)));
}

INLINE bool decode_as(apr_type to, apr_type from, const apr_run *run) {
    const size_t step = is_kernel_float(from) ? LANES : length_of(from), whole = run->count - run->count % step;
    const uint8_t *src = run->src;
    uint8_t *dst = run->dst;
    vuint highest_rank = {0};
    for (size_t done = 0; done < whole; done += step, src += bytes_of(from, step), dst += bytes_of(to, step)) {
        if (is_kernel_float(from)) {
            write_elements(to, dst, read_elements(from, src, 0), &highest_rank);
            continue;
        }
        block_scales scales;
        unpack_scales(from, src, &scales);
        UNROLL for (size_t start = 0; start < step; start += SLICE) {
            vfloat values[PER_HALF];
            unpack_values(from, src, &scales, (int)(start / SLICE), values);
            UNROLL for (size_t i = 0; i < PER_HALF; i++)
                write_elements(to, dst + bytes_of(to, start + i * LANES), values[i], &highest_rank);
        }
    }
    vint overflowed = highest_rank >= finite_rank(splat(to == APR_F16 ? F16_LIMIT : BF16_LIMIT));
    apr_run rest = part_of(run, whole, run->count - whole);
    return all_below(to_float(overflowed), 1.0f) && apr_scalar_decode(&rest);
}

static bool decode(const apr_run *run) {
    switch (run->from) {
#define DECODE(type) case type: return WITH_FLOAT_TYPE(run->to, decode_as, type, run)
    DECODE(APR_F32); DECODE(APR_F16); DECODE(APR_BF16);
    DECODE(APR_Q4_0); DECODE(APR_Q4_1); DECODE(APR_Q5_0); DECODE(APR_Q5_1); DECODE(APR_Q8_0); DECODE(APR_IQ4_NL);
    DECODE(APR_Q2_K); DECODE(APR_Q3_K); DECODE(APR_Q4_K); DECODE(APR_Q5_K); DECODE(APR_Q6_K);
#undef DECODE
    default: return false;
    }
}

/* Decode into an output that is too large for the caches. Ordinary stores would first read each line of it
 * from memory. Streaming stores need whole aligned lines, so the values wait in a buffer that lies as the
 * output does within its lines. */
static bool decode_streaming(const apr_run *run) {
    enum { PIECE = 256 };
    _Alignas(CACHE_LINE) uint8_t buffer[4 * PIECE + 2 * CACHE_LINE];
    const size_t skew = (uintptr_t)run->dst % CACHE_LINE, size = bytes_of(run->to, PIECE);
    const size_t whole = run->count - run->count % PIECE, src_size = bytes_of(run->from, PIECE);
    apr_run piece = {.from = run->from, .to = run->to, .src = run->src, .dst = buffer + skew, .count = PIECE};
    uint8_t *dst = run->dst;
    bool fits = true;
    for (size_t done = 0; done < whole; done += PIECE, dst += size, piece.src = (const uint8_t *)piece.src + src_size) {
        fits &= decode(&piece);
        if (!done) memcpy(dst, buffer + skew, CACHE_LINE - skew);
        for (size_t at = done ? 0 : CACHE_LINE; at < size; at += sizeof(vfloat))
            stream_floats(dst + at - skew, read_floats(buffer + at));
        memcpy(buffer, buffer + size, CACHE_LINE); /* the start of the next line */
    }
    if (whole) memcpy(dst - skew, buffer, skew);
    finish_streaming();
    apr_run rest = part_of(run, whole, run->count - whole);
    return fits && decode(&rest);
}
