/* The search for one group's scale and minimum, which minimise
 *
 *     sum of weight[i] * (level[i] * scale + min - x[i])^2
 *
 * Each lane holds another group and sums in the same order, so every backend finds the same answer.
 * docs/kernels.md describes the method. */

enum {
    MAX_GROUP = 32,
    MAX_TRIALS = 28,
    TRIALS_AT_ONCE = 2 /* independent sums, to hide the latency of each */
};

/* What the search needs to know of a type. */
typedef struct {
    size_t group_length; /* elements that share a scale */
    float lowest_level, highest_level;
    bool has_min;
    /* In a super-block, scale = d * s and min = -dmin * m, for integers s in this range and m from 0 to
     * highest_multiple. In a block of one group, both are float16 and these are zero. */
    float lowest_multiple, highest_multiple;
    size_t d_offset; /* of a super-block's d, in bytes; dmin follows it */
    /* Either d and dmin are fitted to all groups, or they are `headroom` times what spans every group. */
    bool fits_super_scales;
    float headroom;
    /* With importance, sum residuals and not the elements. That takes half as long again. But importance can
     * differ a millionfold within a group, and a small error is then lost beside the sum of squares. */
    bool sums_residuals;
    int trials, weighted_trials; /* even numbers, up to MAX_TRIALS */
    /* Set where the trials are trial_from_peak with evenly spaced insets, which search_peak.h does faster. */
    float first_inset, inset_step;
} search_format;

typedef struct {
    const vfloat *x, *importance;
    vfloat low, high, sum_xx;
    vfloat min_sign; /* in a super-block, -1 or 1: the sign of every group's minimum */
} group;

typedef struct {
    vfloat scale, min;
} scale_and_min;

/* The type's file defines these, the last two usually by including even_levels.h. */
INLINE search_format format_of(apr_type type);
/* The scale and minimum with which trial number `trial` rounds the group. */
INLINE scale_and_min start_of_trial(apr_type type, const group *g, int trial);
/* An element's weight in the error. `size` is its magnitude over the typical one. Large elements
 * matter more to a model than their share of the plain error, so the weight lies between plain error and the
 * measure that llama.cpp minimises: both then come out lower than llama.cpp's. */
INLINE vfloat error_weight(apr_type type, bool weighted, vfloat size, vfloat importance);
/* The level that a trial gives an element, such that x is about level * scale + min. See inverse_of. */
INLINE vfloat trial_level(apr_type type, scale_and_min inverse, vfloat x);
/* The last step of encoding: given the inverse of the stored scale and minimum, an element's stored code. */
INLINE vfloat nearest_code(apr_type type, scale_and_min inverse, vfloat x);

typedef struct {
    const vfloat *each;
    vfloat sum, inverse_sum, sum_wx;
} weights;

/* A super-block's two float16 scales. */
typedef struct {
    vfloat d, dmin, inverse_d, inverse_dmin;
} super_scales;

/* Weighted sums over a trial's levels q and residuals r = x - (q * reference.scale + reference.min). They
 * give the error of those levels under any other scale and minimum, without a further pass. */
typedef struct {
    scale_and_min reference;
    vfloat q, qq, r, rq, rr;
} sums;

INLINE bool is_super_block(apr_type type) { return format_of(type).highest_multiple > 0; }

/* The element of the greatest magnitude. */
INLINE vfloat group_peak(const group *g) { return pick(less(-g->low, g->high), g->high, g->low); }

INLINE float peak_inset(apr_type type, int trial) {
    return format_of(type).first_inset + format_of(type).inset_step * (float)trial;
}

/* A trial that puts the peak `inset` steps inside the lowest level. */
INLINE scale_and_min trial_from_peak(apr_type type, const group *g, float inset) {
    return (scale_and_min){group_peak(g) * (1.0f / (format_of(type).lowest_level + inset)), splat(0.0f)};
}

/* A trial that puts the first and the last level `inset` steps inside the lowest and the highest element. */
INLINE scale_and_min trial_from_range(apr_type type, const group *g, const float inset[2]) {
    const float per_level = 1.0f / format_of(type).highest_level;
    const vfloat step = (g->high - g->low) * per_level;
    return (scale_and_min){step * (1.0f - (inset[0] + inset[1]) * per_level), g->low + step * inset[0]};
}

/* Fills `each`. The elements' sizes are measured against `typical`. */
INLINE weights weigh(apr_type type, bool weighted, const group *g, vfloat typical, vfloat *each) {
    const vfloat inverse = reciprocal(typical);
    weights w = {each, splat(0.0f), splat(0.0f), splat(0.0f)};
    for (size_t i = 0; i < format_of(type).group_length; i++) {
        each[i] = error_weight(type, weighted, magnitude(g->x[i]) * inverse,
                               weighted ? g->importance[i] : splat(1.0f));
        w.sum += each[i];
        w.sum_wx = fused(each[i], g->x[i], w.sum_wx);
    }
    w.inverse_sum = 1.0f / w.sum;
    return w;
}

/* The nearest values that the block can store. A super-block with no `super` yet can store any. */
INLINE vfloat storable_scale(apr_type type, const super_scales *super, vfloat scale) {
    const search_format format = format_of(type);
    if (!is_super_block(type)) return nearest_f16(clamp(scale, -F16_MAX, F16_MAX));
    if (!super) return scale;
    return super->d *
           nearest(clamp(scale * super->inverse_d, format.lowest_multiple, format.highest_multiple));
}

/* The nearest minimum in the range that a super-block's group can store. */
INLINE vfloat bound_min(apr_type type, const super_scales *super, const group *g, vfloat min) {
    const vfloat farthest =
        g->min_sign * (super ? magnitude(super->dmin) * format_of(type).highest_multiple : splat(INFINITY));
    return lesser(greater(min, lesser(farthest, splat(0.0f))), greater(farthest, splat(0.0f)));
}

INLINE vfloat storable_min(apr_type type, const super_scales *super, const group *g, vfloat min) {
    if (!is_super_block(type)) return nearest_f16(clamp(min, -F16_MAX, F16_MAX));
    if (!super) return bound_min(type, super, g, min);
    return super->dmin * nearest(clamp(min * super->inverse_dmin, -format_of(type).highest_multiple, 0));
}

/* The map from an element back to its level: level = x * inverse.scale + inverse.min. */
INLINE scale_and_min inverse_of(scale_and_min forward) {
    const vfloat inverse = reciprocal(forward.scale);
    return (scale_and_min){inverse, -forward.min * inverse};
}

/* Round the group for each of `count` trials. The reference is the trial's start for residuals, else zero. */
INLINE void sum_trials(apr_type type, bool weighted, const group *g, const weights *w,
                       const scale_and_min *starts, sums *out, int count) {
    const bool residuals = weighted && format_of(type).sums_residuals;
    const vfloat zero = splat(0.0f);
    scale_and_min inverses[TRIALS_AT_ONCE];
    UNROLL for (int t = 0; t < count; t++) {
        inverses[t] = inverse_of(starts[t]);
        out[t] = (sums){residuals ? starts[t] : (scale_and_min){zero, zero},
                        zero,
                        zero,
                        residuals ? zero : w->sum_wx,
                        zero,
                        zero};
    }
    const size_t length = format_of(type).group_length;
    PRAGMA(GCC unroll 2)
    for (size_t i = 0; i < length; i++) {
        const vfloat x = g->x[i], weight = w->each[i];
        UNROLL for (int t = 0; t < count; t++) {
            sums *s = &out[t];
            vfloat q = trial_level(type, inverses[t], x), wq = weight * q, r = x;
            if (residuals) {
                r = fused(-s->reference.scale, q, format_of(type).has_min ? x - s->reference.min : x);
                s->r += weight * r;
                s->rr = fused(weight * r, r, s->rr);
            }
            s->q += wq;
            s->qq = fused(wq, q, s->qq);
            s->rq = fused(wq, r, s->rq);
        }
    }
}

/* The storable scale and minimum that fit a trial's codes best, by least squares: scale = cov(q, x) / var(q),
 * and then min = mean(x - q * scale). `error` is their weighted squared error, up to a constant. */
INLINE scale_and_min fit_trial(apr_type type, const super_scales *super, const group *g, const weights *w,
                               scale_and_min start, const sums *s, vfloat *error) {
    const search_format format = format_of(type);
    const scale_and_min from = s->reference;
    const vfloat mean_q = s->q * w->inverse_sum;
    const vfloat variance = format.has_min ? s->qq - mean_q * s->q : s->qq;
    const vfloat covariance = format.has_min ? s->rq - mean_q * s->r : s->rq;
    /* Codes that are all alike say nothing about the scale. */
    vfloat scale = pick(less(s->qq * 1e-6f, variance), from.scale + covariance / variance, start.scale);
    if (is_super_block(type) && format.has_min) {
        /* Where the block cannot store the minimum that goes with it, the scale must make up for that. */
        const vfloat ideal = fused(from.scale - scale, mean_q, fused(s->r, w->inverse_sum, from.min));
        const vfloat held = bound_min(type, super, g, ideal);
        scale = fused(ideal - held, s->q / greater(s->qq, splat(0x1p-100f)), scale);
    }

    scale_and_min fitted = {storable_scale(type, super, scale), splat(0.0f)};
    const vfloat a = fitted.scale - from.scale;
    *error = fused(a, fused(a, s->qq, -2.0f * s->rq), s->rr);
    if (!format.has_min) return fitted;

    const vfloat rest = fused(-a, s->q, s->r);
    fitted.min = storable_min(type, super, g, fused(rest, w->inverse_sum, from.min));
    const vfloat b = fitted.min - from.min;
    *error = fused(b, fused(b, w->sum, -2.0f * rest), *error);
    return fitted;
}

/* The best fit so far, and two sums of the trial that it was fitted to. */
typedef struct {
    scale_and_min fit;
    vfloat error, q, qq;
} best_fit;

INLINE best_fit no_fit(void) { return (best_fit){.error = splat(INFINITY)}; }

INLINE scale_and_min pick_both(vmask mask, scale_and_min if_set, scale_and_min otherwise) {
    return (scale_and_min){pick(mask, if_set.scale, otherwise.scale), pick(mask, if_set.min, otherwise.min)};
}

INLINE void keep_best(apr_type type, const super_scales *super, const group *g, const weights *w,
                      scale_and_min start, const sums *s, best_fit *best) {
    vfloat error;
    const scale_and_min fitted = fit_trial(type, super, g, w, start, s, &error);
    const vmask better = less(error, best->error);
    best->fit = pick_both(better, fitted, best->fit);
    best->error = pick(better, error, best->error);
    best->q = pick(better, s->q, best->q);
    best->qq = pick(better, s->qq, best->qq);
}

/* Improve `best` by an even number of trials. */
INLINE void run_trials(apr_type type, bool weighted, const super_scales *super, const group *g,
                       const weights *w, const scale_and_min *starts, int trials, best_fit *best) {
    /* As separate loops, these have no long chain of dependent steps, and the CPU overlaps their iterations.
     */
    sums results[MAX_TRIALS];
    /* Two trials' sums of residuals do not fit AVX2's sixteen registers. */
    const int at_once = LANES == 8 && weighted && format_of(type).sums_residuals ? 1 : TRIALS_AT_ONCE;
    for (int t = 0; t < trials; t += at_once) {
        sums batch[TRIALS_AT_ONCE];
        sum_trials(type, weighted, g, w, starts + t, batch, at_once);
        UNROLL for (int i = 0; i < at_once; i++)
            results[t + i] = batch[i];
    }
    for (int t = 0; t < trials; t++) keep_best(type, super, g, w, starts[t], &results[t], best);
}

/* Where minimums must be positive, raise a trial's negative minimum to zero, and shrink its scale so that its
 * highest level stays in place. */
INLINE void keep_trials_positive(apr_type type, const group *g, scale_and_min *starts, int trials) {
    const vmask positive = less(splat(0.0f), g->min_sign);
    for (int t = 0; mask_bits(positive) && t < trials; t++) {
        const vfloat below = pick(positive, lesser(starts[t].min, splat(0.0f)), splat(0.0f));
        starts[t].scale += below * (1.0f / format_of(type).highest_level);
        starts[t].min -= below;
    }
}

/* The best of the type's own trials. */
INLINE best_fit search_group(apr_type type, bool weighted, const super_scales *super, const group *g,
                             const weights *w) {
    const int trials = weighted ? format_of(type).weighted_trials : format_of(type).trials;
    scale_and_min starts[MAX_TRIALS];
    best_fit best = no_fit();
    for (int t = 0; t < trials; t++) starts[t] = start_of_trial(type, g, t);
    if (is_super_block(type) && format_of(type).has_min) keep_trials_positive(type, g, starts, trials);
    run_trials(type, weighted, super, g, w, starts, trials, &best);
    return best;
}

/* One more trial, from the best fit, whose own levels may differ from those that it was fitted to. */
INLINE void refit(apr_type type, bool weighted, const super_scales *super, const group *g, const weights *w,
                  best_fit *best) {
    const scale_and_min start = best->fit;
    sums last;
    sum_trials(type, weighted, g, w, &start, &last, 1);
    keep_best(type, super, g, w, start, &last, best);
}
