/* Writing vectors as F32, F16 or BF16, and noticing a finite value that becomes infinite. */

/* Orders finite magnitudes as they are ordered, and wraps infinity and NaN around to the bottom. */
INLINE vuint finite_rank(vfloat v) { return ((vuint)v << 1) + 0x01000000; }

/* `highest_rank` starts at zero, and is for finish_writing. */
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

/* False if a finite value overflowed. */
INLINE bool finish_writing(apr_type to, bool stream, vuint highest_rank) {
    if (stream) finish_streaming();
    const vint overflowed = highest_rank >= finite_rank(splat(to == APR_F16 ? F16_LIMIT : BF16_LIMIT));
    return all_below(to_float(overflowed), 1.0f);
}

/* An ordinary store first reads its cache line from memory, a waste if that will soon be evicted. */
INLINE bool should_stream(const apr_run *run) {
    return run->huge && run->to == APR_F32 && (uintptr_t)run->dst % 16 == 0;
}

/* kernel(to, from, stream, run) with `to` and `stream` as constants. */
#define WITH_OUTPUT(kernel, from, run)                     \
    (should_stream(run) ? kernel(APR_F32, from, true, run) \
                        : WITH_FLOAT_TYPE((run)->to, kernel, from, false, run))
