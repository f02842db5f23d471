/* Encoding a super-block of the IQ1, IQ2 or IQ3 types, where
 *
 *     value = d * unit * (2 * s + 1) * sign * (codeword's element + shift)
 *
 * with one float16 d, and a small integer s for each group. A first search finds each group's best scale,
 * unrounded. d is fitted to those, and a second search chooses s and the codewords together.
 * CODEBOOK_ENCODER(IQ2_S) defines encode_IQ2_S. */
#include "lanes.h"
#include "codebook_search.h"

typedef struct {
    int group_length;
    int highest_s;
    float unit;
    sign_rule signs;
    shift_rule shift;
    /* The first search tries scales that lie `scale_step` times apart, around the one that puts the highest
     * level at per_rms * (the group's weighted RMS) + per_peak * (its largest magnitude). */
    float per_rms, per_peak, scale_step;
} codebook_format;

/* What a block stores of one group. */
typedef struct {
    vuint s, indices[MAX_CODEWORDS];
    vuint signs[MAX_GROUP / OCTET]; /* eight bits, or with a shift, 1 if that is negative */
} stored_group;

/* The type's file defines these. */
INLINE codebook_format format_of(apr_type type);
INLINE void pack_group(apr_type type, packed_blocks *out, size_t j, const stored_group *group);
INLINE void pack_d(apr_type type, packed_blocks *out, vuint d);

enum {
    MAX_GROUPS = SUPER_BLOCK / 16,
    /* Each round of the first search has its own scales, and candidates that suit them. */
    FIRST_ROUNDS = 2,
    FIRST_SCALES = 6,
    FIRST_CANDIDATES = 8,
    D_TRIALS = 10,
    SECOND_SCALES = 3, /* the second search has one round, with every candidate of the list */
};

/* Both cost a little squared error. They are a compromise between the KL divergences of several models. */
#define EMPHASIS 0.25f     /* w = importance * sqrt(1 + EMPHASIS * x^2 / the block's mean square) */
#define COMPENSATION 0.25f /* least squares shrinks the weights; this share of that is given back */

typedef struct {
    vfloat *x, *w; /* the elements without their signs, and their weights in the error */
    vuint signs[MAX_GROUP / OCTET];
    vfloat peak, sum_w, sum_xx;
    vfloat scale, sum_qq; /* from the first search: missing this scale by e costs sum_qq * e^2 */
} weighted_group;

/* Fill in a group that has room for `x` and `w`. `importance` may be NULL. */
INLINE void weigh_group(apr_type type, const vfloat *x, const vfloat *importance, vfloat emphasis,
                        weighted_group *g) {
    const int length = format_of(type).group_length;
    vfloat peak = splat(0.0f), sum_w = splat(0.0f), sum_xx = splat(0.0f);
    for (int i = 0; i < length; i++) {
        g->x[i] = x[i];
        g->w[i] = square_root(fused(x[i] * x[i], emphasis, splat(1.0f)));
        if (importance) g->w[i] *= importance[i];
        peak = greater(peak, magnitude(x[i]));
        sum_w += g->w[i];
    }
    /* A weight far below its neighbours' would vanish in the sums, and leave its element to chance. */
    for (int i = 0; i < length; i++) {
        g->w[i] = fused(sum_w, splat(0x1p-19f), g->w[i]);
        sum_xx = fused(g->w[i] * x[i], x[i], sum_xx);
    }
    for (int i = 0; i < length; i += OCTET)
        g->signs[i / OCTET] = take_signs(format_of(type).signs, g->x + i, g->w + i);
    g->peak = peak;
    g->sum_w = sum_w;
    g->sum_xx = sum_xx;
}

INLINE float highest_level(apr_type type) { return CODEBOOKS[type].levels[CODEBOOKS[type].level_count - 1]; }

/* The least-squares scale, which is never negative, not even as a zero. */
INLINE vfloat fitted_scale(vfloat sum_xq, vfloat sum_qq) {
    return magnitude(greater(sum_xq, splat(0.0f))) * reciprocal(sum_qq);
}

/* The first search. It sets the group's `scale` and `sum_qq`. */
INLINE void find_scale(apr_type type, weighted_group *g) {
    const codebook_format format = format_of(type);
    const float step = format.scale_step;
    float lowest = sqrtf(step) / highest_level(type);
    for (int t = 0; t < FIRST_ROUNDS * FIRST_SCALES / 2; t++) lowest /= step;
    vfloat next = (square_root(g->sum_xx / g->sum_w) * format.per_rms + g->peak * format.per_peak) * lowest;

    vfloat most_explained = splat(-1.0f);
    g->scale = g->sum_qq = splat(0.0f);
    for (int round = 0; round < FIRST_ROUNDS; round++) {
        vfloat scales[FIRST_SCALES];
        UNROLL for (int t = 0; t < FIRST_SCALES; t++, next *= step)
            scales[t] = next;
        group_codes codes;
        choose_codewords(type, format.shift, g->x, g->w, format.group_length,
                         scales[FIRST_SCALES / 2] * (1.0f / sqrtf(step)), FIRST_CANDIDATES, scales,
                         FIRST_SCALES, &codes);
        /* The error at the fitted scale is sum_xx - explained. */
        const vfloat scale = fitted_scale(codes.sum_xq, codes.sum_qq), explained = scale * codes.sum_xq;
        g->scale = pick(less(most_explained, explained), scale, g->scale);
        g->sum_qq = pick(less(most_explained, explained), codes.sum_qq, g->sum_qq);
        most_explained = greater(most_explained, explained);
    }
}

/* The s from 0 to `highest` for which 2 * s + 1 is nearest to `multiple`. */
INLINE vfloat nearest_s(vfloat multiple, int highest) {
    return nearest(clamp(fused(multiple, splat(0.5f), splat(-0.5f)), 0.0f, (float)highest));
}
INLINE vfloat odd(vfloat s) { return fused(s, splat(2.0f), splat(1.0f)); }

/* Of some d * unit whose highest multiple is near the greatest scale, the one whose multiples cost least. */
INLINE vfloat choose_base_scale(apr_type type, const weighted_group *groups) {
    const codebook_format format = format_of(type);
    const int count = SUPER_BLOCK / format.group_length;
    vfloat greatest = splat(0.0f);
    for (int j = 0; j < count; j++) greatest = greater(greatest, groups[j].scale);
    const vfloat spanning_d = greatest * (1.0f / (format.unit * (float)(2 * format.highest_s + 1)));

    vfloat best = splat(1.0f), least_cost = splat(INFINITY);
    for (int trial = 0; trial < D_TRIALS; trial++) {
        const vfloat d = nearest_f16(clamp(spanning_d * (0.96f + 0.015f * (float)trial), 0x1p-24f, F16_MAX));
        const vfloat base = d * format.unit, inverse = 1.0f / base;
        vfloat cost = splat(0.0f);
        for (const weighted_group *g = groups; g < groups + count; g++) {
            const vfloat miss = fused(odd(nearest_s(g->scale * inverse, format.highest_s)), base, -g->scale);
            cost = fused(miss * miss, g->sum_qq, cost);
        }
        best = pick(less(cost, least_cost), base, best);
        least_cost = lesser(cost, least_cost);
    }
    return best;
}

/* The second search, among the multiples of `base` around the group's own scale. */
INLINE void round_group(apr_type type, const weighted_group *g, vfloat base, group_codes *codes) {
    const codebook_format format = format_of(type);
    const vfloat lowest_s =
        nearest_s(g->scale / base - (float)(SECOND_SCALES - 1), format.highest_s - (SECOND_SCALES - 1));
    vfloat scales[SECOND_SCALES];
    UNROLL for (int t = 0; t < SECOND_SCALES; t++)
        scales[t] = odd(lowest_s + (float)t) * base;
    choose_codewords(type, format.shift, g->x, g->w, format.group_length, greater(g->scale, base),
                     CODEBOOKS[type].list_length, scales, SECOND_SCALES, codes);
}

INLINE void store_group(apr_type type, packed_blocks *out, size_t j, const vuint *signs, vfloat base,
                        const group_codes *codes) {
    const codebook_format format = format_of(type);
    stored_group stored;
    stored.s = byte_of(nearest_s(codes->scale / base, format.highest_s));
    for (int i = 0; i < format.group_length / CODEBOOKS[type].dimension; i++)
        stored.indices[i] = index_of(type, codes->patterns[i]);
    for (int i = 0; i < format.group_length / OCTET; i++)
        stored.signs[i] = format.shift == NO_SHIFT ? signs[i] : float_bits(codes->shifts[i]) >> 31;
    pack_group(type, out, j, &stored);
}

/* The factor by which to correct d once the codes are fixed, from weighted sums of x and the decoded y. */
INLINE vfloat correction_of_d(vfloat sum_xx, vfloat sum_xy, vfloat sum_yy) {
    const vfloat fitted = fitted_scale(sum_xy, sum_yy);
    const vfloat shrinkage = clamp(1.0f - fitted * sum_xy * reciprocal(sum_xx), 0.0f, 0.25f);
    return fitted * fused(shrinkage, splat(COMPENSATION), splat(1.0f));
}

/* The factor of x^2 in an element's weight. False if the block cannot hold its values. */
INLINE bool find_emphasis(apr_type type, const vfloat *x, vfloat *emphasis) {
    const codebook_format format = format_of(type);
    vfloat sum_squares = splat(0.0f), peak = splat(0.0f);
    for (size_t i = 0; i < SUPER_BLOCK; i++) {
        sum_squares = fused(x[i], x[i], sum_squares);
        peak = greater(peak, magnitude(x[i]));
    }
    const float reach = format.unit * (float)(2 * format.highest_s + 1) * highest_level(type);
    *emphasis = reciprocal(sum_squares * (1.0f / (EMPHASIS * SUPER_BLOCK)));
    return all_below(sum_squares, INFINITY) && all_below(peak, F16_LIMIT * reach);
}

INLINE bool encode_blocks(apr_type type, bool weighted, const vfloat *x, const vfloat *importance,
                          uintptr_t ahead, packed_blocks *out) {
    const codebook_format format = format_of(type);
    const size_t length = (size_t)format.group_length, count = SUPER_BLOCK / length;
    vfloat emphasis;
    if (!find_emphasis(type, x, &emphasis)) return false;

    weighted_group groups[MAX_GROUPS];
    vfloat unsigned_x[SUPER_BLOCK], w[SUPER_BLOCK];
    for (size_t j = 0; j < count; j++) {
        groups[j].x = unsigned_x + j * length;
        groups[j].w = w + j * length;
        weigh_group(type, x + j * length, weighted ? importance + j * length : NULL, emphasis, &groups[j]);
        find_scale(type, &groups[j]);
    }
    const vfloat base = choose_base_scale(type, groups);

    vfloat sum_xx = splat(0.0f), sum_xy = splat(0.0f), sum_yy = splat(0.0f);
    for (size_t j = 0; j < count; j++) {
        prefetch_pass(ahead, j * length, length);
        group_codes codes;
        round_group(type, &groups[j], base, &codes);
        store_group(type, out, j, groups[j].signs, base, &codes);
        sum_xx += groups[j].sum_xx;
        sum_xy = fused(codes.sum_xq, codes.scale, sum_xy);
        sum_yy = fused(codes.sum_qq, codes.scale * codes.scale, sum_yy);
    }
    const vfloat d = base * (1.0f / format.unit) * correction_of_d(sum_xx, sum_xy, sum_yy);
    pack_d(type, out, f16_bits(lesser(d, splat(F16_MAX))));
    return true;
}

/* For the types with EVEN_SIGNS and groups of 32: four fields of seven sign bits, and then s. */
INLINE vuint signs_and_s(const stored_group *group) {
    vuint word = group->s << 28;
    for (int i = 0; i < 4; i++) word |= (group->signs[i] & 127) << 7 * i;
    return word;
}

/* The low bytes of `count` indices, at most four. */
INLINE vuint low_bytes(const vuint *indices, int count) {
    vuint word = {0};
    for (int i = 0; i < count; i++) word |= (indices[i] & 255) << 8 * i;
    return word;
}

/* The bits above those, in fields that are `width` bits apart. */
INLINE vuint high_bits(const vuint *indices, int count, int width) {
    vuint word = {0};
    for (int i = 0; i < count; i++) word |= indices[i] >> 8 << width * i;
    return word;
}

#include "codebook_feedback.h"

#define CODEBOOK_ENCODER(type)                                              \
    LANE_ENCODER(search_##type, APR_##type, run->importance.values != NULL) \
    FEEDBACK_ENCODER(type)                                                  \
    static bool encode_##type(const apr_run *run) {                         \
        return run->feedback ? feedback_##type(run) : search_##type(run);   \
    }
