/* The types of simple.c, by plain rounding, which gives ggml's bytes:
 *
 *     Q8_0         d = max |x| / 127                       code = round(x / d), ties away from zero
 *     Q4_0, Q5_0   d = -peak / zero_code                   code = trunc(x / d + zero_code + 0.5)
 *     Q4_1, Q5_1   d = (max x - min x) / highest_code      code = trunc((x - min x) / d + 0.5)
 *
 * x / d stands for x times the reciprocal of d, before d is rounded to float16. */

/* Zero where the scale is too small to invert, so that such a block decodes to zeros. */
static float invert(float scale) {
    float inverse = 1.0f / scale;
    return isfinite(inverse) ? inverse : 0.0f;
}

static bool write_scale(uint8_t *field, float scale) {
    write_u16(field, narrow_f16(scale));
    return fabsf(scale) < F16_LIMIT;
}

/* The first element of the greatest magnitude, with its sign. */
static float peak_of(const float x[BLOCK]) {
    float peak = 0.0f;
    for (int i = 0; i < BLOCK; i++)
        if (fabsf(x[i]) > fabsf(peak)) peak = x[i];
    return peak;
}

static bool quantize_q8_0(const float x[BLOCK], uint8_t *block) {
    float scale = fabsf(peak_of(x)) / 127.0f, inverse = invert(scale);
    for (int i = 0; i < BLOCK; i++) block[2 + i] = (uint8_t)(int)roundf(x[i] * inverse);
    return write_scale(block, scale);
}

static bool quantize_nibbles(apr_type type, const float x[BLOCK], uint8_t *block) {
    int top = top_code(type), codes[BLOCK];
    float scale, low = 0.0f, zero_code = 0.0f;
    if (has_minimum(type)) {
        float high = low = x[0];
        for (int i = 1; i < BLOCK; i++) {
            if (x[i] < low) low = x[i];
            if (x[i] > high) high = x[i];
        }
        scale = (high - low) / (float)top;
        if (!write_scale(block + 2, low)) return false;
    } else {
        zero_code = (float)(top + 1) / 2;
        scale = peak_of(x) / -zero_code;
    }
    if (!write_scale(block, scale)) return false;

    float inverse = invert(scale);
    uint32_t fifth_bits = 0;
    for (int i = 0; i < BLOCK; i++) {
        int code = (int)((x[i] - low) * inverse + (zero_code + 0.5f));
        codes[i] = code < top ? code : top;
        fifth_bits |= (uint32_t)(codes[i] >> 4) << i;
    }
    if (has_fifth_bit(type)) write_u32(block + qh_offset(type), fifth_bits);
    uint8_t *qs = block + qs_offset(type);
    for (int i = 0; i < 16; i++) qs[i] = (uint8_t)((codes[i] & 15) | codes[i + 16] << 4);
    return true;
}

/* The oracle for the vector code below, which also hands it the last few blocks. */
static bool round_one_by_one(const apr_run *run) {
    uint8_t *block = run->dst;
    for (size_t start = 0; start < run->count; start += BLOCK, block += LAYOUTS[run->to].block_bytes) {
        float x[BLOCK];
        for (size_t i = 0; i < BLOCK; i++) {
            x[i] = read_element(run->from, run->src, start + i);
            if (!isfinite(x[i])) return false;
        }
        bool fits = run->to == APR_Q8_0 ? quantize_q8_0(x, block) : quantize_nibbles(run->to, x, block);
        if (!fits) return false;
    }
    return true;
}

#if LANES > 1
/* A pass takes LANES blocks, so that their reductions and their one division share vectors. */

/* Lane i of the result is the greatest, or the least, lane of v[i]. */
INLINE vfloat reduce_each(vfloat v[LANES], bool greatest) {
    UNROLL for (int level = __builtin_ctz(LANES) - 1; level >= 0; level--) {
        const int span = 1 << level;
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            if (i >= span) continue;
            exchange(&v[i], &v[i + span], span);
            v[i] = greatest ? greater(v[i], v[i + span]) : lesser(v[i], v[i + span]);
        }
    }
    return v[0];
}

/* Where +v and -v tie in a block, the one that comes first wins. `tied` marks such blocks. */
INLINE vfloat settle_signs(apr_type from, const uint8_t *src, vfloat values, unsigned tied) {
    if (__builtin_expect(!tied, 1)) return values;
    float lanes[LANES];
    write_floats(lanes, values);
    for (; tied; tied &= tied - 1) {
        size_t block = (size_t)__builtin_ctz(tied);
        vfloat wanted = splat(fabsf(lanes[block]));
        uint32_t matches = 1u << 31; /* in bounds, even if another thread is changing the input */
        UNROLL for (size_t i = 0; i < BLOCK; i += LANES)
            matches |= mask_bits(equal(magnitude(read_elements(from, src, block * BLOCK + i)), wanted)) << i;
        lanes[block] = read_element(from, src, block * BLOCK + (size_t)__builtin_ctz(matches));
    }
    return read_floats(lanes);
}

/* The scales and minimums of LANES blocks. False if an element is not finite or a field overflows. */
INLINE bool measure_blocks(apr_type from, apr_type to, const uint8_t *src, vfloat *scale, vfloat *minimum) {
    /* Maxima may drop a NaN, but a sum of products keeps it. Values that fit a block cannot overflow it. */
    vfloat highs[LANES], lows[LANES], products[2] = {splat(0.0f), splat(0.0f)};
    UNROLL for (size_t block = 0; block < LANES; block++) {
        UNROLL for (size_t i = 0; i < BLOCK; i += 2 * LANES) {
            vfloat a = read_elements(from, src, block * BLOCK + i),
                   b = read_elements(from, src, block * BLOCK + i + LANES);
            products[block % 2] = fused(a, b, products[block % 2]);
            highs[block] = i ? greater(highs[block], greater(a, b)) : greater(a, b);
            lows[block] = i ? lesser(lows[block], lesser(a, b)) : lesser(a, b);
        }
        if (to == APR_Q8_0) highs[block] = greater(highs[block], -lows[block]);
    }
    if (!all_below(products[0] + products[1], INFINITY)) return false;

    vfloat high = reduce_each(highs, true), zero = splat(0.0f);
    *minimum = zero;
    if (to == APR_Q8_0) {
        *scale = magnitude(high) / 127.0f;
    } else if (has_minimum(to)) {
        vfloat low = reduce_each(lows, false);
        *minimum = settle_signs(from, src, low, mask_bits(equal(low, zero)));
        *scale = magnitude(high - low) / (float)top_code(to);
    } else {
        vfloat low = reduce_each(lows, false), peak = pick(less(-low, high), high, low);
        peak = settle_signs(from, src, peak, mask_bits(equal(-low, high)) & mask_bits(less(zero, high)));
        *scale = (peak + 0.0f) * (-2.0f / (float)(top_code(to) + 1)); /* the sum turns -0 into +0 */
    }
    return all_below(greater(magnitude(*scale), magnitude(*minimum)), F16_LIMIT);
}

INLINE vint round_to_code(apr_type to, vfloat x, vfloat inverse, vfloat minimum) {
    if (has_minimum(to)) return truncated((x - minimum) * inverse + 0.5f);
    if (to != APR_Q8_0) return truncated(x * inverse + ((float)(top_code(to) + 1) / 2 + 0.5f));
    /* Adding the float just below a half rounds ties away from zero, and nothing else wrongly. */
    vfloat scaled = x * inverse;
    return truncated(scaled + (vfloat)(((vuint)scaled & 0x80000000) | bits_of(0x1.fffffep-2f)));
}

INLINE void write_rounded(apr_type to, uint8_t *block, const vint codes[PER_BLOCK]) {
    uint8_t *qs = block + qs_offset(to);
    vbytes low, high;
    narrow(codes, &low, &high);
    if (to == APR_Q8_0) {
        write_bytes(qs, low);
        write_bytes(qs + 16, high);
        return;
    }
    if (!has_minimum(to)) {
        vbytes top = (vbytes){0} + (uint8_t)top_code(to);
        low = lesser_bytes(low, top);
        high = lesser_bytes(high, top);
    }
    if (has_fifth_bit(to)) {
        write_u32(block + qh_offset(to), gather_bit(low, 4) | gather_bit(high, 4) << 16);
        low &= 15;
        high &= 15;
    }
    write_bytes(qs, low | (vbytes)((vwords)high << 4));
}

/* What rounding needs to know of LANES blocks. */
typedef struct {
    float inverse[LANES], minimum[LANES];
    uint32_t d_and_m[LANES];
} pass_scales;

INLINE bool scale_blocks(apr_type from, apr_type to, const uint8_t *src, pass_scales *out) {
    vfloat scale, minimum;
    if (!measure_blocks(from, to, src, &scale, &minimum)) return false;
    write_floats(out->inverse, reciprocal(scale));
    write_floats(out->minimum, minimum);
    write_floats(out->d_and_m,
                 (vfloat)(has_minimum(to) ? f16_bits(scale) | f16_bits(minimum) << 16 : f16_bits(scale)));
    return true;
}

INLINE void round_blocks(apr_type from, apr_type to, const uint8_t *src, const pass_scales *scales,
                         uint8_t *dst) {
    PRAGMA(GCC unroll 4)
    for (size_t block = 0; block < LANES; block++, src += bytes_of(from, BLOCK), dst += bytes_of(to, BLOCK)) {
        read_ahead(src, bytes_of(from, BLOCK));
        const vfloat inverse = splat(scales->inverse[block]), minimum = splat(scales->minimum[block]);
        vint codes[PER_BLOCK];
        UNROLL for (size_t i = 0; i < PER_BLOCK; i++)
            codes[i] = round_to_code(to, read_elements(from, src, i * LANES), inverse, minimum);
        memcpy(dst, &scales->d_and_m[block], qh_offset(to));
        write_rounded(to, dst, codes);
    }
}

/* Each pass is measured before the one ahead of it is rounded, which hides the latency of the division. */
INLINE bool quantize_as(apr_type from, apr_type to, const apr_run *run) {
    enum { PASS = LANES * BLOCK };
    const size_t passes = run->count / PASS;
    const uint8_t *src = run->src;
    uint8_t *dst = run->dst;
    pass_scales scales[2];
    /* Q8_0 writes so much that reading each cache line before storing to it shows. */
    enum { STAGED = LANES * (BLOCK + 2) / 16 };
    const bool stream = to == APR_Q8_0 && LANES % 8 == 0 && run->huge && (uintptr_t)dst % 16 == 0;
    vbytes staged[STAGED];
    for (size_t i = 0; i <= passes; i++) {
        if (i < passes && !scale_blocks(from, to, src + i * bytes_of(from, PASS), &scales[i % 2]))
            return false;
        if (!i) continue;
        uint8_t *place = dst + (i - 1) * bytes_of(to, PASS);
        round_blocks(from, to, src + (i - 1) * bytes_of(from, PASS), &scales[(i - 1) % 2],
                     stream ? (uint8_t *)staged : place);
        if (stream) UNROLL
            for (size_t at = 0; at < STAGED; at++) stream_bytes(place + 16 * at, staged[at]);
    }
    if (stream) finish_streaming();
    apr_run rest = part_of(run, passes * PASS, run->count % PASS);
    return round_one_by_one(&rest);
}

INLINE bool round_run(apr_type to, const apr_run *run) {
    return WITH_FLOAT_TYPE(run->from, quantize_as, to, run);
}
#else
INLINE bool round_run(apr_type to, const apr_run *run) { return round_one_by_one(run); }
#endif
