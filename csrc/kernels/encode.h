/* Encoding with a search: chooses a super-block's d and dmin, searches each group, and packs the result.
 * SEARCH_ENCODER(Q4_K) defines the kernel encode_Q4_K. */
#include "lanes.h"
#include "search.h"

/* The type's file defines these two, besides those of search.h. */
/* Store the scale and minimum of group j. In a super-block they are the integers s and m, else float16 bits.
 */
INLINE void pack_scales(apr_type type, packed_blocks *out, size_t j, vuint scale, vuint min);
/* Store elements 4 * quad onwards of group j. Each byte of `codes` is one code. */
INLINE void pack_codes(apr_type type, packed_blocks *out, size_t j, size_t quad, vuint codes);

INLINE group measure_group(apr_type type, const vfloat *x, const vfloat *importance) {
    /* The minimum of a super-block's group is never positive. */
    const bool from_zero = is_super_block(type) && format_of(type).has_min;
    group g = {x, importance, from_zero ? splat(0.0f) : x[0], x[0], splat(0.0f)};
    for (size_t i = 0; i < format_of(type).group_length; i++) {
        g.low = lesser(g.low, x[i]);
        g.high = greater(g.high, x[i]);
        g.sum_xx = fused(x[i], x[i], g.sum_xx);
    }
    return g;
}

/* The least scale with which the codes span a group. */
INLINE vfloat spanning_scale(apr_type type, const group *g) {
    const search_format format = format_of(type);
    if (!format.has_min) return greater(g->high, -g->low) * (-1.0f / format.lowest_level);
    return (g->high - g->low) * (1.0f / format.highest_level);
}

/* The best unrounded scale and minimum of the group whose error is likely to be greatest: the one with the
 * greatest sum of importance * spanning_scale^2. */
INLINE scale_and_min search_dominant_group(apr_type type, bool weighted, const group *groups) {
    const size_t length = format_of(type).group_length;
    vfloat x[MAX_GROUP] = {0}, importance[MAX_GROUP] = {0}, greatest_error = splat(-1.0f);
    group dominant = {x, importance, groups[0].low, groups[0].high, groups[0].sum_xx};
    for (const group *g = groups; g < groups + SUPER_BLOCK / length; g++) {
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
    return search_group(type, weighted, &dominant, NULL);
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

/* False if an element is not finite or a float16 would overflow. Only a super-block gets `super`. */
INLINE bool choose_super_scales(apr_type type, bool weighted, const group *groups, super_scales *super) {
    const search_format format = format_of(type);
    vfloat least_d = splat(0.0f), least_dmin = splat(0.0f), sum_xx = splat(0.0f);
    for (size_t j = 0; j < length_of(type) / format.group_length; j++) {
        least_d = greater(least_d, spanning_scale(type, &groups[j]));
        if (format.has_min) least_dmin = greater(least_dmin, magnitude(groups[j].low));
        sum_xx += groups[j].sum_xx;
    }
    const float highest_multiple = is_super_block(type) ? format.highest_multiple : 1.0f;
    least_d = magnitude(least_d) / highest_multiple;
    least_dmin /= highest_multiple;
    if (!all_below(sum_xx, INFINITY) || !all_below(greater(least_d, least_dmin), F16_LIMIT)) return false;
    if (!is_super_block(type)) return true;

    const scale_and_min dominant = search_dominant_group(type, weighted, groups);
    super->d = choose_super_scale(type, least_d, magnitude(dominant.scale), weighted ? 3 : 1);
    super->dmin = choose_super_scale(type, least_dmin, magnitude(dominant.min), weighted ? 3 : 1);
    super->inverse_d = reciprocal(super->d);
    super->inverse_dmin = reciprocal(super->dmin);
    return true;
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

INLINE bool encode_blocks(apr_type type, bool weighted, const vfloat *x, const vfloat *importance,
                          uintptr_t ahead, packed_blocks *out) {
    const search_format format = format_of(type);
    const size_t length = format.group_length, count = length_of(type) / length;
    group groups[SUPER_BLOCK / 16];
    super_scales super;
    for (size_t j = 0; j < count; j++)
        groups[j] = measure_group(type, x + j * length, importance + j * length);
    if (!choose_super_scales(type, weighted, groups, &super)) return false;
    if (is_super_block(type))
        pack_bytes(out, format.d_offset,
                   format.has_min ? f16_bits(super.d) | f16_bits(super.dmin) << 16 : f16_bits(super.d));
    for (size_t j = 0; j < count; j++) {
        prefetch_pass(ahead, j * length, length);
        pack_group(type, out, j, groups[j].x, &super, search_group(type, weighted, &groups[j], &super));
    }
    return true;
}

#define SEARCH_ENCODER(type)                                                      \
    LANE_ENCODER(plain_##type, APR_##type, false)                                 \
    LANE_ENCODER(weighted_##type, APR_##type, true)                               \
    static bool encode_##type(const apr_run *run) {                               \
        return run->importance.values ? weighted_##type(run) : plain_##type(run); \
    }
