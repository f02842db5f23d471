/* Encoding with a search. SEARCH_ENCODER(Q4_K) defines the kernel encode_Q4_K.
 *
 * The code here is for blocks of one group, and for super-blocks whose groups' scales have so many bits that
 * d and dmin matter only to the group with the greatest error. encode_fitted.h has the other super-blocks. */
#include "groups.h"
#include "encode_fitted.h"
#include "search_peak.h"

INLINE scale_and_min choose_scale_and_min(apr_type type, bool weighted, const super_scales *super,
                                          const group *g) {
    const size_t length = format_of(type).group_length;
    vfloat typical = splat(0.0f), each[MAX_GROUP];
    if (is_super_block(type)) {
        typical = square_root(g->sum_xx * (1.0f / (float)length));
    } else { /* the mean magnitude, which an outlier moves less than it does the RMS of so short a block */
        for (size_t i = 0; i < length; i++) typical += magnitude(g->x[i]);
        typical *= 1.0f / (float)length;
    }
    const weights w = weigh(type, weighted, g, typical, each);
    best_fit best = weighted && format_of(type).inset_step ? search_from_peak(type, super, g, &w)
                                                           : search_group(type, weighted, super, g, &w);
    if (weighted) refit(type, weighted, super, g, &w, &best);
    return best.fit;
}

/* The best unrounded scale and minimum of the group whose error is likely to be greatest: the one with the
 * greatest sum of importance * spanning_scale^2. */
INLINE scale_and_min search_dominant_group(apr_type type, bool weighted, const group *groups) {
    const size_t length = format_of(type).group_length;
    vfloat x[MAX_GROUP] = {0}, importance[MAX_GROUP] = {0}, greatest_error = splat(-1.0f);
    group dominant = {x, importance, groups[0].low, groups[0].high, groups[0].sum_xx, groups[0].min_sign};
    for (const group *g = groups; g < groups + group_count(type); g++) {
        vfloat likely_error = splat(weighted ? 0.0f : 1.0f);
        for (size_t i = 0; weighted && i < length; i++) likely_error += g->importance[i];
        likely_error *= spanning_scale(type, g) * spanning_scale(type, g);
        const vmask leads = less(greatest_error, likely_error);
        greatest_error = greater(greatest_error, likely_error);
        dominant.low = pick(leads, g->low, dominant.low);
        dominant.high = pick(leads, g->high, dominant.high);
        dominant.sum_xx = pick(leads, g->sum_xx, dominant.sum_xx);
        for (size_t i = 0; i < length; i++) {
            x[i] = pick(leads, g->x[i], x[i]);
            if (weighted) importance[i] = pick(leads, g->importance[i], importance[i]);
        }
    }
    return choose_scale_and_min(type, weighted, NULL, &dominant);
}

/* Choose a super-block's float16 scale d >= least, about least * headroom, so that `wanted` is close to an
 * integer multiple of d. Of `tries` multiples, take the one for which rounding d to float16 hurts least. */
INLINE vfloat choose_super_scale(apr_type type, vfloat least, vfloat wanted, int tries) {
    const vfloat roomy = least * format_of(type).headroom;
    vfloat multiple =
        nearest(lesser(wanted * reciprocal(roomy) - 0.5f, splat(format_of(type).highest_multiple)));
    vfloat d = nearest_f16(lesser(roomy, splat(F16_MAX))), least_miss = splat(INFINITY);
    for (int i = 0; i < tries; i++, multiple -= 1.0f) {
        const vfloat candidate = nearest_f16(lesser(wanted * reciprocal(multiple), splat(F16_MAX)));
        /* A small multiple would make d much larger than the other groups need. */
        const vfloat miss = pick(less(splat(12.0f), multiple), magnitude(fused(candidate, multiple, -wanted)),
                                 splat(INFINITY));
        d = pick(less(miss, least_miss), candidate, d);
        least_miss = lesser(miss, least_miss);
    }
    return d + pick(less(d, least), splat(0x1p-24f), splat(0.0f)); /* a subnormal may have lost much */
}

/* The d and dmin that span every group, and suit the dominant one. */
INLINE super_scales span_groups(apr_type type, bool weighted, const group *groups, vfloat least_d,
                                vfloat least_dmin) {
    const scale_and_min dominant = search_dominant_group(type, weighted, groups);
    const int tries = weighted ? 3 : 1;
    return super_scales_of(choose_super_scale(type, least_d, magnitude(dominant.scale), tries),
                           choose_super_scale(type, least_dmin, magnitude(dominant.min), tries) *
                               -groups[0].min_sign);
}

INLINE bool encode_blocks(apr_type type, bool weighted, const vfloat *x, const vfloat *importance,
                          uintptr_t ahead, packed_blocks *out) {
    const size_t length = format_of(type).group_length;
    group groups[MAX_GROUPS];
    vfloat least_d, least_dmin;
    measure_groups(type, x, importance, groups);
    if (!find_least_scales(type, groups, &least_d, &least_dmin)) return false;
    if (format_of(type).fits_super_scales) {
        encode_fitted(type, weighted, groups, ahead, out);
        return true;
    }

    super_scales super = {0};
    if (is_super_block(type)) {
        super = span_groups(type, weighted, groups, least_d, least_dmin);
        pack_super_scales(type, out, &super);
    }
    for (size_t j = 0; j < group_count(type); j++) {
        prefetch_pass(ahead, j * length, length);
        pack_group(type, out, j, groups[j].x, &super,
                   choose_scale_and_min(type, weighted, &super, &groups[j]));
    }
    return true;
}

#include "encode_feedback.h"

#define SEARCH_ENCODER(type)                                                      \
    LANE_ENCODER(plain_##type, APR_##type, false)                                 \
    LANE_ENCODER(weighted_##type, APR_##type, true)                               \
    FEEDBACK_ENCODER(type)                                                        \
    static bool encode_##type(const apr_run *run) {                               \
        if (run->feedback) return feedback_##type(run);                           \
        return run->importance.values ? weighted_##type(run) : plain_##type(run); \
    }
