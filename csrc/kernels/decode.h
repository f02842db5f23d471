/* Dequantizing and casting. */

/* Orders finite magnitudes as they are ordered, and wraps infinity and NaN around to the bottom. */
INLINE vuint finite_rank(vfloat v) { return ((vuint)v << 1) + 0x01000000; }

INLINE void write_elements(apr_type to, uint8_t *dst, vfloat v, bool stream, vuint *highest_rank) {
    if (to == APR_F32) {
        if (stream) stream_floats(dst, v);
        else write_floats(dst, v);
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

INLINE bool decode_as(apr_type to, apr_type from, bool stream, const apr_run *run) {
    const size_t step = is_kernel_float(from) ? LANES : length_of(from),
                 whole = run->count - run->count % step;
    const uint8_t *src = run->src;
    uint8_t *dst = run->dst;
    vuint highest_rank = {0};
    for (size_t done = 0; done < whole;
         done += step, src += bytes_of(from, step), dst += bytes_of(to, step)) {
        if (stream) read_ahead(src, bytes_of(from, step));
        if (is_kernel_float(from)) {
            write_elements(to, dst, read_elements(from, src, 0), stream, &highest_rank);
            continue;
        }
        block_scales scales;
        unpack_scales(from, src, &scales);
        UNROLL for (size_t start = 0; start < step; start += SLICE) {
            vfloat values[PER_HALF];
            unpack_values(from, src, &scales, (int)(start / SLICE), values);
            UNROLL for (size_t i = 0; i < PER_HALF; i++)
                write_elements(to, dst + bytes_of(to, start + i * LANES), values[i], stream, &highest_rank);
        }
    }
    if (stream) finish_streaming();
    vint overflowed = highest_rank >= finite_rank(splat(to == APR_F16 ? F16_LIMIT : BF16_LIMIT));
    apr_run rest = part_of(run, whole, run->count - whole);
    return all_below(to_float(overflowed), 1.0f) && apr_scalar_decode(&rest);
}

static bool decode(const apr_run *run) {
    /* An ordinary store first reads its line from memory, a waste if the line will soon be evicted. */
    const bool stream = run->huge && run->to == APR_F32 && (uintptr_t)run->dst % 16 == 0;
    switch (run->from) {
#define DECODE(type)                                        \
    case type:                                              \
        return stream ? decode_as(APR_F32, type, true, run) \
                      : WITH_FLOAT_TYPE(run->to, decode_as, type, false, run)
        DECODE(APR_F32);
        DECODE(APR_F16);
        DECODE(APR_BF16);
        DECODE(APR_Q4_0);
        DECODE(APR_Q4_1);
        DECODE(APR_Q5_0);
        DECODE(APR_Q5_1);
        DECODE(APR_Q8_0);
        DECODE(APR_IQ4_NL);
        DECODE(APR_Q2_K);
        DECODE(APR_Q3_K);
        DECODE(APR_Q4_K);
        DECODE(APR_Q5_K);
        DECODE(APR_Q6_K);
#undef DECODE
    default: return false;
    }
}
