/* A quicker search with importance, for a scale with no minimum and levels that are consecutive integers.
 *
 * Trial t maps the group's peak to the level k = lowest_level + inset. With y = x / peak, an element's level
 * is q = round(k * y) and its residual r = k * y - q. Sums of r * r and r * y then give those of q * q and
 * r * q as well. Summing residuals keeps a small error visible where importance differs a millionfold. */

typedef struct {
    vfloat rr, ry;
} residual_sums;

INLINE void sum_residuals(apr_type type, bool clamps, const vfloat *y, const weights *w, int first,
                          residual_sums *out) {
    const search_format format = format_of(type);
    const float rounder = 0x1.8p23f; /* a sum with this is an integer */
    residual_sums found[TRIALS_AT_ONCE] = {0};
    PRAGMA(GCC unroll 4)
    for (size_t i = 0; i < format.group_length; i++) {
        UNROLL for (int t = 0; t < TRIALS_AT_ONCE; t++) {
            const vfloat k = splat(format.lowest_level + peak_inset(type, first + t));
            vfloat level = fused(y[i], k, splat(rounder));
            if (clamps) level = clamp(level, rounder + format.lowest_level, rounder + format.highest_level);
            const vfloat r = fused(y[i], k, rounder - level), weighted = w->each[i] * r;
            found[t].rr = fused(weighted, r, found[t].rr);
            found[t].ry = fused(weighted, y[i], found[t].ry);
        }
    }
    UNROLL for (int t = 0; t < TRIALS_AT_ONCE; t++)
        out[first + t] = found[t];
}

/* The storable scale with the least error. `refit` must follow, since this leaves that error infinite. */
INLINE best_fit search_from_peak(apr_type type, const super_scales *super, const group *g, const weights *w) {
    const search_format format = format_of(type);
    const vfloat peak = group_peak(g), inverse_peak = reciprocal(peak);
    vfloat y[MAX_GROUP], yy = splat(0x1p-100f);
    for (size_t i = 0; i < format.group_length; i++) {
        y[i] = g->x[i] * inverse_peak;
        yy = fused(w->each[i] * y[i], y[i], yy);
    }

    /* From an inset of half a level on, no element can round to a level out of range. */
    const int clamped_trials = (int)((0.5f - format.first_inset) / format.inset_step) + 1;
    residual_sums found[MAX_TRIALS];
    int first = 0;
    for (; first < clamped_trials; first += TRIALS_AT_ONCE) sum_residuals(type, true, y, w, first, found);
    for (; first < format.weighted_trials; first += TRIALS_AT_ONCE)
        sum_residuals(type, false, y, w, first, found);

    best_fit best = no_fit();
    vfloat least_error = splat(INFINITY);
    PRAGMA(GCC unroll 16)
    for (int t = 0; t < format.weighted_trials; t++) {
        const float k = format.lowest_level + peak_inset(type, t);
        const vfloat rr = found[t].rr, rq = fused(splat(k), found[t].ry, -rr);
        const vfloat qq = fused(splat(k * k), yy, fused(splat(-2.0f), rq, -rr));
        /* If the important elements round to zero, qq is lost to cancellation and says nothing. */
        const vfloat ideal_change = rq / greater(qq, yy * 0.01f), start = peak * (1.0f / k);
        const vfloat scale = storable_scale(type, super, fused(ideal_change, start, start));
        const vfloat change = fused(scale, inverse_peak * k, splat(-1.0f));
        const vfloat error = fused(change, fused(change, qq, -2.0f * rq), rr) * (1.0f / (k * k));
        best.fit.scale = pick(less(error, least_error), scale, best.fit.scale);
        least_error = lesser(error, least_error);
    }
    return best;
}
