/* Error feedback for the types of encode.h. d and dmin come first. Each group's scale and minimum are chosen
 * only when its turn comes, from its elements as the earlier groups' errors have left them. */
#include "feedback.h"

/* The type's file defines this, usually by including even_levels.h. */
INLINE vfloat level_of_code(apr_type type, vfloat code);

INLINE void measure_again(apr_type type, group *g) {
    g->low = g->high = g->x[0];
    g->sum_xx = splat(0.0f);
    for (size_t i = 0; i < format_of(type).group_length; i++) {
        g->low = lesser(g->low, g->x[i]);
        g->high = greater(g->high, g->x[i]);
        g->sum_xx = fused(g->x[i], g->x[i], g->sum_xx);
    }
    if (is_super_block(type) && format_of(type).has_min)
        g->low =
            pick(less(splat(0.0f), g->min_sign), greater(g->low, splat(0.0f)), lesser(g->low, splat(0.0f)));
}

/* A group's weights, which go in `each`, and its best unrounded scale and minimum. */
INLINE best_fit search_unrounded(apr_type type, const group *g, vfloat *each, weights *w) {
    *w = weigh(type, true, g, square_root(g->sum_xx * (1.0f / (float)format_of(type).group_length)), each);
    return search_group(type, true, NULL, g, w);
}

INLINE super_scales fit_to_groups(apr_type type, const group *groups) {
    vfloat each[MAX_GROUP]; /* the fit needs only the weights' sums */
    weights w[MAX_GROUPS];
    best_fit unrounded[MAX_GROUPS];
    for (size_t j = 0; j < group_count(type); j++)
        unrounded[j] = search_unrounded(type, &groups[j], each, &w[j]);
    return fit_super_scales(type, w, unrounded);
}

INLINE scale_and_min choose_in_turn(apr_type type, const super_scales *super, group *g) {
    measure_again(type, g);
    if (!format_of(type).fits_super_scales) return choose_scale_and_min(type, true, super, g);
    vfloat each[MAX_GROUP];
    weights w;
    const best_fit unrounded = search_unrounded(type, g, each, &w);
    return search_storable(type, true, super, g, &w, &unrounded);
}

INLINE bool encode_with_feedback(apr_type type, const apr_feedback *feedback, vfloat *x,
                                 const vfloat *importance, packed_blocks *out) {
    const size_t length = format_of(type).group_length;
    group groups[MAX_GROUPS];
    vfloat least_d, least_dmin;
    measure_groups(type, x, importance, groups);
    if (!find_least_scales(type, groups, &least_d, &least_dmin)) return false;

    super_scales super = {0};
    if (is_super_block(type)) {
        super = format_of(type).fits_super_scales ? fit_to_groups(type, groups)
                                                  : span_groups(type, true, groups, least_d, least_dmin);
        pack_super_scales(type, out, &super);
    }
    for (size_t step = 0; step < length_of(type); step += length) {
        const size_t j = column_at(type, feedback, step) / length;
        const scale_and_min chosen = choose_in_turn(type, &super, &groups[j]), inverse = inverse_of(chosen);
        vfloat errors[MAX_GROUP] = {0};
        for (size_t k = 0; k < length; k++) {
            const size_t i = column_at(type, feedback, step + k) % length, column = j * length + i;
            const vfloat level = level_of_code(type, nearest_code(type, inverse, x[column]));
            errors[i] = x[column] - fused(level, chosen.scale, chosen.min);
            feed_group(type, feedback, length, column, errors[i], x);
        }
        /* A rounded element receives no more error, so this finds the same codes again. */
        pack_group(type, out, j, groups[j].x, &super, chosen);
        feed_later_groups(type, feedback, length, step, errors, x);
    }
    return true;
}
