/* Encoding super-blocks whose groups' scales have few bits, so that d and dmin matter to every group: search
 * each group with no rounding of its scale and minimum, fit d and dmin to those, and try the storable values
 * near them. */

enum { SUPER_SCALE_TRIALS = 12 };

/* The float16 d that minimises the sum over the groups of curvature * (d * multiple - wanted)^2, for integer
 * multiples from `lowest` to `highest`. Each trial rounds the multiples for one d, and refits d by least
 * squares. */
INLINE vfloat fit_super_scale(apr_type type, const vfloat *wanted, const vfloat *curvature, float lowest,
                              float highest) {
    vfloat peak = splat(0.0f);
    for (size_t j = 0; j < group_count(type); j++)
        peak = pick(less(magnitude(peak), magnitude(wanted[j])), wanted[j], peak);
    const float extreme = -lowest > highest ? lowest : highest;
    const vfloat sign = pick(less(peak * extreme, splat(0.0f)), splat(-1.0f), splat(1.0f));

    vfloat best = splat(0.0f), least_error = splat(INFINITY);
    for (int t = 0; t < SUPER_SCALE_TRIALS; t++) {
        /* Clipping the greatest scale a little pays only where there are few multiples. */
        const float stretch = highest < 16 ? 0.88f + 0.03f * (float)t : 0.97f + 0.0167f * (float)t;
        const vfloat start =
            sign * nearest_f16(clamp(magnitude(peak) * (stretch / fabsf(extreme)), 0x1p-24f, F16_MAX));
        const vfloat inverse = 1.0f / start;
        vfloat mm = splat(0x1p-100f), rm = splat(0.0f), rr = splat(0.0f);
        for (size_t j = 0; j < group_count(type); j++) {
            const vfloat m = nearest(clamp(wanted[j] * inverse, lowest, highest)),
                         r = fused(-start, m, wanted[j]);
            mm = fused(curvature[j] * m, m, mm);
            rm = fused(curvature[j] * m, r, rm);
            rr = fused(curvature[j] * r, r, rr);
        }
        /* One heavy group must not shrink d so far that the others are clipped. */
        const vfloat change = clamp(rm / mm * inverse, -0.1f, 0.1f);
        const vfloat d = nearest_f16(clamp(fused(start, change, start), -F16_MAX, F16_MAX)), a = d - start;
        const vfloat error = fused(a, fused(a, mm, -2.0f * rm), rr);
        best = pick(less(error, least_error), d, best);
        least_error = lesser(error, least_error);
    }
    return best;
}

/* For fixed levels q, a group's error rises from its best by var(q) * (scale - best scale)^2, and then by
 * sum of weights * (min - best min for that scale)^2. So d is fitted first, and dmin after it. */
INLINE super_scales fit_super_scales(apr_type type, const weights *w, const best_fit *unrounded) {
    const search_format format = format_of(type);
    vfloat wanted[MAX_GROUPS], curvature[MAX_GROUPS];
    for (size_t j = 0; j < group_count(type); j++) {
        const best_fit *own = &unrounded[j];
        wanted[j] = own->fit.scale;
        curvature[j] =
            format.has_min ? greater(own->qq - own->q * own->q * w[j].inverse_sum, splat(0.0f)) : own->qq;
    }
    const super_scales d_alone = super_scales_of(
        fit_super_scale(type, wanted, curvature, format.lowest_multiple, format.highest_multiple),
        splat(0.0f));
    if (!format.has_min) return d_alone;

    for (size_t j = 0; j < group_count(type); j++) {
        const best_fit *own = &unrounded[j];
        const vfloat lost = own->fit.scale - storable_scale(type, &d_alone, own->fit.scale);
        wanted[j] = -fused(lost, own->q * w[j].inverse_sum, own->fit.min);
        curvature[j] = w[j].sum;
    }
    return super_scales_of(d_alone.d, fit_super_scale(type, wanted, curvature, 0, format.highest_multiple));
}

/* Try the storable scales, and minimums, on both sides of the unrounded ones. */
INLINE scale_and_min search_storable(apr_type type, bool weighted, const super_scales *super, const group *g,
                                     const weights *w, const best_fit *unrounded) {
    const int trials = format_of(type).has_min ? 4 : 2;
    scale_and_min starts[4];
    UNROLL for (int t = 0; t < trials; t++) {
        const vfloat scale =
            storable_scale(type, super, fused(super->d, splat(t % 2 ? 0.5f : -0.5f), unrounded->fit.scale));
        const vfloat min =
            fused(unrounded->fit.scale - scale, unrounded->q * w->inverse_sum, unrounded->fit.min);
        starts[t] = (scale_and_min){scale, splat(0.0f)};
        if (format_of(type).has_min)
            starts[t].min =
                storable_min(type, super, g, fused(super->dmin, splat(t / 2 ? 0.5f : -0.5f), min));
    }
    best_fit best = no_fit();
    run_trials(type, weighted, super, g, w, starts, trials, &best);
    return best.fit;
}

INLINE void encode_fitted(apr_type type, bool weighted, const group *groups, uintptr_t ahead,
                          packed_blocks *out) {
    const size_t length = format_of(type).group_length;
    vfloat sum_xx = splat(0.0f);
    for (size_t j = 0; j < group_count(type); j++) sum_xx += groups[j].sum_xx;
    const vfloat typical = square_root(sum_xx * (1.0f / SUPER_BLOCK));

    vfloat each[SUPER_BLOCK];
    weights w[MAX_GROUPS];
    best_fit unrounded[MAX_GROUPS];
    for (size_t j = 0; j < group_count(type); j++) {
        prefetch_pass(ahead, j * length, length);
        w[j] = weigh(type, weighted, &groups[j], typical, each + j * length);
        unrounded[j] = search_group(type, weighted, NULL, &groups[j], &w[j]);
    }
    const super_scales super = fit_super_scales(type, w, unrounded);
    pack_super_scales(type, out, &super);
    for (size_t j = 0; j < group_count(type); j++)
        pack_group(type, out, j, groups[j].x, &super,
                   search_storable(type, weighted, &super, &groups[j], &w[j], &unrounded[j]));
}
