/* The search for one group's scale and offset, such that element = code * scale + offset has the least
 * weighted squared error. Each lane holds another group and sums in the same order, so every backend finds
 * the same answer. docs/kernels.md describes the method. */

enum { MAX_GROUP = 32, TRIALS_AT_ONCE = 2 /* independent sums, to hide the latency of each */ };

#define F16_MAX 65504.0f

INLINE bool is_k(apr_type type) { return length_of(type) == SUPER_BLOCK; }
INLINE bool is_symmetric(apr_type type) { return type == APR_Q4_0 || type == APR_Q5_0 || type == APR_Q6_K; }
INLINE size_t group_length(apr_type type) { return type == APR_Q6_K ? 16 : 32; }
INLINE float lowest_code(apr_type type) {
    return is_symmetric(type) ? -(float)(top_code(type) + 1) / 2 : 0.0f;
}

typedef struct {
    const vfloat *x, *importance;
    vfloat low, high, sum_xx;
} group;

typedef struct {
    vfloat each[MAX_GROUP], sum, inverse_sum, sum_wx;
} weights;

/* In a K type, a group's scale is a whole multiple of d, and its offset of -dmin. */
typedef struct {
    vfloat d, dmin, inverse_d, inverse_dmin;
} units;

typedef struct {
    vfloat scale, offset;
} line;

/* Weighted sums over a trial's codes q, and over the residuals r from a reference line. They give the error
 * of those codes on any other line without a further pass. */
typedef struct {
    line reference;
    vfloat q, qq, r, rq, rr;
} sums;

/* How many steps inside the group's lowest and highest element a trial puts the first and the last code. The
 * points were tuned on the weights of language models. Importance favours bolder ones, so it tries them all.
 */
enum { TRIALS = 16, MOST_TRIALS = 28 };
static const float INSETS[2][MOST_TRIALS][2] = {
    {/* 4 bits */
     {-1.10f, 0.10f}, {0.40f, -0.10f}, {-0.75f, 0.00f},  {-0.30f, 0.50f}, {-0.95f, -1.05f}, {-0.20f, -0.10f},
     {-0.20f, 0.35f}, {0.10f, -0.15f}, {-0.25f, -0.85f}, {0.15f, -1.25f}, {0.20f, 0.20f},   {0.15f, 0.50f},
     {0.25f, -0.70f}, {0.50f, -0.25f}, {-0.05f, 0.20f},  {0.40f, 0.15f},  {-1.15f, -2.25f}, {-1.35f, -1.00f},
     {-1.25f, 1.20f}, {0.40f, -1.30f}, {0.25f, -0.25f},  {0.40f, 0.50f},  {-0.35f, -0.75f}, {-0.55f, 0.45f},
     {0.05f, 1.00f},  {0.80f, 0.30f},  {0.95f, -0.10f},  {0.75f, 0.95f}},
    {/* 5 bits */
     {-1.15f, -0.80f}, {-0.85f, -0.15f}, {-1.95f, -0.85f}, {-1.35f, 0.15f},  {0.00f, -2.10f},
     {-0.15f, 0.10f},  {-0.90f, -1.15f}, {-0.90f, 0.10f},  {0.15f, -1.10f},  {0.45f, -0.20f},
     {0.25f, 0.30f},   {-0.30f, 0.30f},  {-0.10f, -0.25f}, {-0.10f, -0.90f}, {0.30f, 0.00f},
     {0.30f, 0.65f},   {-0.95f, -3.40f}, {-2.00f, -0.15f}, {-2.45f, 0.00f},  {0.45f, -1.10f},
     {0.15f, -0.85f},  {0.05f, 1.00f},   {-1.10f, -2.35f}, {0.75f, 0.75f},   {-0.05f, 0.65f},
     {-0.10f, -3.25f}, {0.80f, -0.05f},  {1.30f, 1.95f}},
};

/* The element of the greatest magnitude, with its sign. */
INLINE vfloat peak_of(vfloat low, vfloat high) { return pick(less(-low, high), high, low); }

INLINE line trial_line(apr_type type, const group *g, int trial) {
    if (is_symmetric(type)) {
        /* The peak goes a little beyond the lowest code at first, and then ever further inside it. */
        const float spacing = type == APR_Q4_0 ? 0.2f : type == APR_Q5_0 ? 0.25f : 0.375f;
        const float inset = spacing * (float)(trial - (type == APR_Q4_0 ? 5 : type == APR_Q5_0 ? 4 : 3));
        return (line){peak_of(g->low, g->high) * (1.0f / (lowest_code(type) + inset)), splat(0.0f)};
    }
    const float *inset = INSETS[has_fifth_bit(type)][trial], per_code = 1.0f / (float)top_code(type);
    const vfloat step = (g->high - g->low) * per_code;
    return (line){step * (1.0f - (inset[0] + inset[1]) * per_code), g->low + step * inset[0]};
}

/* Large elements matter more to a model than their share of the plain error. These weights lie between plain
 * error and the measure that llama.cpp minimises, so that both come out lower than its own. */
INLINE void weigh(apr_type type, bool weighted, const group *g, weights *w) {
    vfloat typical = splat(0.0f);
    if (is_k(type)) {
        typical = square_root(g->sum_xx * (1.0f / (float)group_length(type)));
    } else { /* llama.cpp takes the whole row's size here, which an outlier in the block hardly moves */
        for (size_t i = 0; i < BLOCK; i++) typical += magnitude(g->x[i]);
        typical *= 1.0f / BLOCK;
    }
    const vfloat inverse = reciprocal(typical);
    w->sum = w->sum_wx = splat(0.0f);
    for (size_t i = 0; i < group_length(type); i++) {
        vfloat size = magnitude(g->x[i]) * inverse, weight;
        if (type == APR_Q6_K) weight = weighted ? g->importance[i] : size * size + 1.0f;
        else weight = weighted ? g->importance[i] * (size + 1.25f) : size + 1.0f;
        w->each[i] = weight;
        w->sum += weight;
        w->sum_wx = fused(weight, g->x[i], w->sum_wx);
    }
    w->inverse_sum = 1.0f / w->sum;
}

/* The nearest values that the block can store. A K type whose units are not chosen yet can store any. */
INLINE vfloat storable_scale(apr_type type, const units *u, vfloat scale) {
    if (!is_k(type)) return nearest_f16(clamp(scale, -F16_MAX, F16_MAX));
    if (!u) return scale;
    return u->d * nearest(type == APR_Q6_K ? clamp(scale * u->inverse_d, -128, 127)
                                           : clamp(scale * u->inverse_d, 1, 63));
}

INLINE vfloat storable_offset(apr_type type, const units *u, vfloat offset) {
    if (!is_k(type)) return nearest_f16(clamp(offset, -F16_MAX, F16_MAX));
    if (!u) return lesser(offset, splat(0.0f));
    return u->dmin * nearest(clamp(offset * u->inverse_dmin, -63, 0));
}

/* The line that leads from an element back to its code. */
INLINE line inverse_of(line l) {
    const vfloat inverse = reciprocal(l.scale);
    return (line){inverse, -l.offset * inverse};
}

INLINE vfloat code_of(apr_type type, line inverse, vfloat x) {
    const vfloat exact = is_symmetric(type) ? x * inverse.scale : fused(x, inverse.scale, inverse.offset);
    return nearest(clamp(exact, lowest_code(type), lowest_code(type) + (float)top_code(type)));
}

/* Round the group onto each line. Without importance the reference is zero, which saves a third of the work.
 * Importance can differ a millionfold within a group, and only small residuals then keep enough digits. */
INLINE void sum_trials(apr_type type, bool weighted, const group *g, const weights *w, const line *lines,
                       sums *out, int count) {
    const vfloat zero = splat(0.0f);
    line inverses[TRIALS_AT_ONCE];
    UNROLL for (int t = 0; t < count; t++) {
        inverses[t] = inverse_of(lines[t]);
        out[t] = (sums){
            weighted ? lines[t] : (line){zero, zero}, zero, zero, weighted ? zero : w->sum_wx, zero, zero};
    }
    PRAGMA(GCC unroll 2)
    for (size_t i = 0; i < group_length(type); i++) {
        const vfloat x = g->x[i], weight = w->each[i];
        UNROLL for (int t = 0; t < count; t++) {
            sums *s = &out[t];
            vfloat q = code_of(type, inverses[t], x), wq = weight * q, r = x;
            if (weighted) {
                r = fused(-s->reference.scale, q, is_symmetric(type) ? x : x - s->reference.offset);
                s->r += weight * r;
                s->rr = fused(weight * r, r, s->rr);
            }
            s->q += wq;
            s->qq = fused(wq, q, s->qq);
            s->rq = fused(wq, r, s->rq);
        }
    }
}

/* The storable line that fits a trial's codes best, by least squares, and its error up to a constant. */
INLINE line fit_line(apr_type type, const units *u, const weights *w, line tried, const sums *s,
                     vfloat *error) {
    const line from = s->reference;
    const vfloat mean_q = s->q * w->inverse_sum;
    const vfloat variance = is_symmetric(type) ? s->qq : s->qq - mean_q * s->q;
    const vfloat covariance = is_symmetric(type) ? s->rq : s->rq - mean_q * s->r;
    /* Codes that are all alike say nothing about the scale. */
    vfloat scale = pick(less(s->qq * 1e-6f, variance), from.scale + covariance / variance, tried.scale);
    if (is_k(type) && !is_symmetric(type)) {
        /* Where the block cannot store the offset that goes with it, the scale must make up for that. */
        const vfloat ideal = fused(from.scale - scale, mean_q, fused(s->r, w->inverse_sum, from.offset));
        const vfloat held = lesser(u ? greater(ideal, u->dmin * -63.0f) : ideal, splat(0.0f));
        scale = fused(ideal - held, s->q / greater(s->qq, splat(0x1p-100f)), scale);
    }

    line fitted = {storable_scale(type, u, scale), splat(0.0f)};
    const vfloat a = fitted.scale - from.scale;
    *error = fused(a, fused(a, s->qq, -2.0f * s->rq), s->rr);
    if (is_symmetric(type)) return fitted;

    const vfloat rest = fused(-a, s->q, s->r);
    fitted.offset = storable_offset(type, u, fused(rest, w->inverse_sum, from.offset));
    const vfloat b = fitted.offset - from.offset;
    *error = fused(b, fused(b, w->sum, -2.0f * rest), *error);
    return fitted;
}

INLINE void keep_best(apr_type type, const units *u, const weights *w, line tried, const sums *s, line *best,
                      vfloat *least_error) {
    vfloat error;
    const line fitted = fit_line(type, u, w, tried, s, &error);
    const vmask better = less(error, *least_error);
    *best = (line){pick(better, fitted.scale, best->scale), pick(better, fitted.offset, best->offset)};
    *least_error = pick(better, error, *least_error);
}

INLINE line search_group(apr_type type, bool weighted, const group *g, const units *u) {
    const int trials = weighted && !is_symmetric(type) ? MOST_TRIALS : TRIALS;
    weights w;
    weigh(type, weighted, g, &w);

    /* Apart, the loops have no long chain of dependent steps, and the CPU overlaps their turns. */
    line lines[MOST_TRIALS], best = {splat(0.0f), splat(0.0f)};
    sums results[MOST_TRIALS];
    vfloat least_error = splat(INFINITY);
    for (int t = 0; t < trials; t++) lines[t] = trial_line(type, g, t);
    for (int t = 0; t < trials; t += TRIALS_AT_ONCE) {
        sums batch[TRIALS_AT_ONCE];
        sum_trials(type, weighted, g, &w, lines + t, batch, TRIALS_AT_ONCE);
        UNROLL for (int i = 0; i < TRIALS_AT_ONCE; i++)
            results[t + i] = batch[i];
    }
    for (int t = 0; t < trials; t++) keep_best(type, u, &w, lines[t], &results[t], &best, &least_error);

    if (weighted) { /* the winner's own codes may differ from those that it was fitted to */
        sums last;
        sum_trials(type, weighted, g, &w, &best, &last, 1);
        keep_best(type, u, &w, best, &last, &best, &least_error);
    }
    return best;
}
