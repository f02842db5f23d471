/* A quicker search with importance, for a scale with no minimum and levels that are consecutive integers.
 *
 * Trial t maps the group's peak to the level k = lowest_level + inset. With y = x / peak, an element's level
 * is q = round(k * y) and its residual r = k * y - q. Sums of r * r and r * y then give those of q * q and
 * r * q as well. Summing residuals keeps a small error visible where importance differs a millionfold. */

typedef struct {
    vfloat rr, ry;
} residual_sums;

enum { PEAK_TRIALS_AT_ONCE = 4 }; /* weighted_trials is a multiple of this */

/* Within the range of levels, r is the fraction of k * y, which 32-bit fixed point keeps by wrapping around.
 * So one integer sum leads from each trial to the next. */
typedef struct {
    vfloat y;
    vuint fraction, step;
} scaled_element;

INLINE scaled_element scale_element(apr_type type, vfloat y) {
    const search_format format = format_of(type);
    const vint position = truncated(y * ((format.lowest_level + format.first_inset) * 0x1p24f));
    return (scaled_element){y, (vuint)position << 8, (vuint)truncated(y * (format.inset_step * 0x1p32f))};
}

/* The trials from `first` on, which is where the elements' fractions stand. */
INLINE void sum_residuals(apr_type type, scaled_element *elements, const weights *w, int first,
                          residual_sums *out) {
    const search_format format = format_of(type);
    const float one = 0x1p32f;
    residual_sums found[PEAK_TRIALS_AT_ONCE] = {0};
    PRAGMA(GCC unroll 2)
    for (size_t i = 0; i < format.group_length; i++) {
        scaled_element e = elements[i];
        UNROLL for (int t = 0; t < PEAK_TRIALS_AT_ONCE; t++, e.fraction += e.step) {
            const float inset = peak_inset(type, first + t);
            const vfloat k = splat((format.lowest_level + inset) * one);
            vfloat r = to_float((vint)e.fraction);
            /* Only with these insets can an element lie beyond the highest level, or the lowest. */
            if (inset < 0.501f) r = greater(r, fused(e.y, k, splat(-format.highest_level * one)));
            if (inset < -0.499f) r = lesser(r, fused(e.y, k, splat(-format.lowest_level * one)));
            found[t].rr = fused(w->each[i] * r, r, found[t].rr);
            found[t].ry = fused(w->each[i] * r, e.y, found[t].ry);
        }
        elements[i].fraction = e.fraction;
    }
    UNROLL for (int t = 0; t < PEAK_TRIALS_AT_ONCE; t++)
        out[first + t] = (residual_sums){found[t].rr * (1.0f / (one * one)), found[t].ry * (1.0f / one)};
}

/* The storable scale with the least error. `refit` must follow, since this leaves that error infinite. */
INLINE best_fit search_from_peak(apr_type type, const super_scales *super, const group *g, const weights *w) {
    const search_format format = format_of(type);
    const vfloat peak = group_peak(g), inverse_peak = reciprocal(peak);
    scaled_element elements[MAX_GROUP];
    vfloat yy = splat(0x1p-100f);
    for (size_t i = 0; i < format.group_length; i++) {
        const vfloat y = clamp(g->x[i] * inverse_peak, -1.0f, 1.0f); /* feedback may have overflowed */
        elements[i] = scale_element(type, y);
        yy = fused(w->each[i] * y, y, yy);
    }

    residual_sums found[MAX_TRIALS];
    UNROLL for (int first = 0; first < format.weighted_trials; first += PEAK_TRIALS_AT_ONCE)
        sum_residuals(type, elements, w, first, found);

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
