/* For encode.h: splitting blocks into groups before the search, and packing them after it. */
#include "lanes.h"
#include "search.h"

enum { MAX_GROUPS = SUPER_BLOCK / 16 };

/* The type's file defines these two, besides those of search.h. */
/* Store the scale and minimum of group j: in a super-block the integers s and m, else float16 bits. */
INLINE void pack_scales(apr_type type, packed_blocks *out, size_t j, vuint scale, vuint min);
/* Store elements 4 * quad onwards of group j. Each byte of `codes` is one code. */
INLINE void pack_codes(apr_type type, packed_blocks *out, size_t j, size_t quad, vuint codes);

INLINE size_t group_count(apr_type type) { return length_of(type) / format_of(type).group_length; }

INLINE void measure_groups(apr_type type, const vfloat *x, const vfloat *importance, group *groups) {
    const size_t length = format_of(type).group_length;
    vfloat low = x[0], high = x[0];
    for (size_t j = 0; j < group_count(type); j++, x += length) {
        group g = {x, importance + j * length, x[0], x[0], splat(0.0f), splat(-1.0f)};
        for (size_t i = 0; i < length; i++) {
            g.low = lesser(g.low, x[i]);
            g.high = greater(g.high, x[i]);
            g.sum_xx = fused(x[i], x[i], g.sum_xx);
        }
        low = lesser(low, g.low);
        high = greater(high, g.high);
        groups[j] = g;
    }
    if (!is_super_block(type) || !format_of(type).has_min) return;

    /* A super-block's minimums share the sign of -dmin. That is negative, and then each group's range must
     * reach down to zero, unless no value is negative and some are positive. */
    const vmask positive = less(splat(0.0f), pick(less(low, splat(0.0f)), low, high));
    for (group *g = groups; g < groups + group_count(type); g++) {
        g->min_sign = pick(positive, splat(1.0f), splat(-1.0f));
        g->low = pick(positive, g->low, lesser(g->low, splat(0.0f)));
    }
}

/* The least scale with which the codes span a group. */
INLINE vfloat spanning_scale(apr_type type, const group *g) {
    const search_format format = format_of(type);
    if (!format.has_min) return greater(g->high, -g->low) * (-1.0f / format.lowest_level);
    return (g->high - g->low) * (1.0f / format.highest_level);
}

/* The least d and |dmin| with which every group is spanned; in a block of one group, its scale and minimum.
 * False if they would overflow float16, or an element is not finite. */
INLINE bool find_least_scales(apr_type type, const group *groups, vfloat *d, vfloat *dmin) {
    const search_format format = format_of(type);
    vfloat scale = splat(0.0f), min = splat(0.0f), sum_xx = splat(0.0f);
    for (const group *g = groups; g < groups + group_count(type); g++) {
        scale = greater(scale, spanning_scale(type, g));
        /* A group's best minimum is up to half a step above its lowest element. */
        const vfloat inset = greater(g->min_sign, splat(0.0f)) * 0.5f * spanning_scale(type, g);
        if (format.has_min) min = greater(min, magnitude(g->low) + inset);
        sum_xx += g->sum_xx;
    }
    const float highest_multiple = is_super_block(type) ? format.highest_multiple : 1.0f;
    *d = magnitude(scale) / highest_multiple;
    *dmin = min / highest_multiple;
    return all_below(sum_xx, INFINITY) && all_below(greater(*d, *dmin), F16_LIMIT);
}

INLINE super_scales super_scales_of(vfloat d, vfloat dmin) {
    return (super_scales){d, dmin, reciprocal(d), reciprocal(dmin)};
}

INLINE void pack_super_scales(apr_type type, packed_blocks *out, const super_scales *super) {
    const vuint d = f16_bits(super->d);
    pack_bytes(out, format_of(type).d_offset, format_of(type).has_min ? d | f16_bits(super->dmin) << 16 : d);
}

/* Store group j, given its scale and minimum. */
INLINE void pack_group(apr_type type, packed_blocks *out, size_t j, const vfloat *x,
                       const super_scales *super, scale_and_min chosen) {
    const search_format format = format_of(type);
    if (is_super_block(type))
        pack_scales(type, out, j, byte_of(chosen.scale * super->inverse_d),
                    byte_of(-chosen.min * super->inverse_dmin));
    else pack_scales(type, out, j, f16_bits(chosen.scale + 0.0f), f16_bits(chosen.min + 0.0f)); /* never -0 */
    const scale_and_min inverse = inverse_of(chosen);
    UNROLL for (size_t quad = 0; quad < format.group_length / 4; quad++) {
        vuint codes = {0};
        UNROLL for (size_t i = 0; i < 4; i++)
            codes |= byte_of(nearest_code(type, inverse, x[4 * quad + i])) << (int)(8 * i);
        pack_codes(type, out, j, quad, codes);
    }
}
