/* Choosing the signs and codewords of a group of the IQ1, IQ2 or IQ3 types, given its scale or a few scales
 * to choose from. Each lane holds another group.
 *
 * With weights w, the error of a codeword q at the scale s is
 *
 *     sum w (x - s q)^2 = sum w x^2 + s (s * norm + cross),    norm = sum w q^2,    cross = -2 sum w x q
 *
 * so two sums for each candidate serve every scale. The candidates are the codewords nearest to x / s rounded
 * to the lattice, which a table lists. */
#include "../codebooks.h"

enum {
    OCTET = 8,
    MAX_GROUP = 32,
    MAX_CODEWORDS = MAX_GROUP / 4,
    MAX_CANDIDATES = 128, /* for all the codewords of a group */
    MAX_SCALES = 6,
};

typedef enum {
    FREE_SIGNS, /* each element has a sign bit */
    EVEN_SIGNS, /* the same, but an even number of each eight are set */
    NO_SIGNS,   /* the codewords are signed themselves */
} sign_rule;

/* Which elements share a shift, that adds 1 or -1 to each of their levels. */
typedef enum { NO_SHIFT, CODEWORD_SHIFT, GROUP_SHIFT } shift_rule;

typedef struct {
    vfloat scale;
    vuint patterns[MAX_CODEWORDS];
    vfloat shifts[MAX_CODEWORDS]; /* 1, -1, or 0 with NO_SHIFT */
    vfloat sum_xq, sum_qq;        /* weighted; their ratio is the least-squares scale */
} group_codes;

/* A candidate's side 0 has the shift 1, or none, and its side 1 has the shift -1. */
typedef struct {
    vuint pattern;
    vfloat cross, norms[2];
} candidate;

/* The candidates for one codeword. What a shift adds to the sums of all of them alike is kept apart. */
typedef struct {
    candidate *list;
    vfloat shift_cross, shift_norm;
} candidates;

/* Return the sign bits of eight elements, and divide the signs out of x. Where the format cannot store their
 * parity, the element for which it costs least takes the wrong sign, and so ends up negative. */
INLINE vuint take_signs(sign_rule rule, vfloat x[OCTET], const vfloat w[OCTET]) {
    vuint signs = {0}, parity = {0};
    if (rule == NO_SIGNS) return signs;
    vfloat least_cost = splat(INFINITY), cheapest_bit = splat(0.0f);
    UNROLL for (int i = 0; i < OCTET; i++) {
        signs |= float_bits(x[i]) >> 31 << i;
        parity ^= float_bits(x[i]) >> 31;
        const vfloat cost = w[i] * magnitude(x[i]);
        cheapest_bit = pick(less(cost, least_cost), splat((float)(1 << i)), cheapest_bit);
        least_cost = lesser(cost, least_cost);
    }
    if (rule == EVEN_SIGNS) signs ^= (vuint)truncated(cheapest_bit) & -parity;
    UNROLL for (int i = 0; i < OCTET; i++)
        x[i] = from_bits(float_bits(x[i]) ^ signs >> i << 31);
    return signs;
}

/* Element i of a pattern's codeword. */
INLINE vfloat level_at(const apr_codebook *book, vuint pattern, int i) {
    const vuint number = pattern >> 16 / book->dimension * i;
    return book->level_count <= 4 ? look_up_4(book->levels, number) : look_up_8(book->levels, number);
}

/* The number of the lattice point nearest to x / scale. */
INLINE vint nearest_point(const apr_codebook *book, const vfloat *x, vfloat inverse_scale) {
    const float last = (float)(book->level_count - 1), lowest = book->levels[0];
    const float per_step = last / (book->levels[book->level_count - 1] - lowest);
    const vfloat slope = inverse_scale * per_step;
    vfloat point = splat(0.0f);
    UNROLL for (int i = book->dimension - 1; i >= 0; i--) {
        const vfloat level = nearest(clamp(fused(x[i], slope, splat(-lowest * per_step)), 0.0f, last));
        point = fused(point, splat(last + 1.0f), level);
    }
    return truncated(point);
}

/* Set the pattern of list[k] to entry k of each lane's list. */
INLINE void read_lists(const uint16_t *lists, const int32_t starts[LANES], int count, candidate *list) {
    for (int first = 0; first < count; first += 2 * LANES) {
        vfloat pairs[LANES];
        UNROLL for (int lane = 0; lane < LANES; lane++)
            pairs[lane] = read_floats(lists + starts[lane] + first);
        transpose_lanes(pairs);
        UNROLL for (int k = 0; k < (count < 2 * LANES ? count : 2 * LANES); k++)
            list[first + k].pattern =
                float_bits(pairs[k / 2]) >> k % 2 * 16; /* level_at ignores higher bits */
    }
}

INLINE void measure_candidates(const apr_codebook *book, bool shifted, const vfloat *x, const vfloat *w,
                               int count, candidates *c) {
    vfloat wx[OCTET];
    c->shift_cross = c->shift_norm = splat(0.0f);
    UNROLL for (int i = 0; i < book->dimension; i++) {
        wx[i] = w[i] * x[i] * -2.0f;
        if (shifted) c->shift_cross += wx[i], c->shift_norm += w[i];
    }
    for (int k = 0; k < count; k++) {
        vfloat cross = splat(0.0f), norm = splat(0.0f), sum_wq = splat(0.0f);
        UNROLL for (int i = 0; i < book->dimension; i++) {
            const vfloat q = level_at(book, c->list[k].pattern, i);
            cross = fused(q, wx[i], cross);
            norm = fused(q * q, w[i], norm);
            if (shifted) sum_wq = fused(q, w[i], sum_wq);
        }
        c->list[k].cross = cross;
        c->list[k].norms[0] = shifted ? fused(sum_wq, splat(2.0f), norm) : norm;
        if (shifted) c->list[k].norms[1] = fused(sum_wq, splat(-2.0f), norm);
    }
}

/* A score is s * norm + cross. This is the part of it that comes from the shift alone. */
INLINE vfloat shift_score(const candidates *c, int side, vfloat scale) {
    return fused(scale, c->shift_norm, side ? -c->shift_cross : c->shift_cross);
}

/* Add the best candidate's score at each scale to totals[side][scale's number]. Only GROUP_SHIFT uses side 1.
 */
INLINE void add_best_scores(shift_rule shift, const candidates *c, int count, const vfloat *scales,
                            int scale_count, vfloat totals[2][MAX_SCALES]) {
    vfloat best[2][MAX_SCALES];
    UNROLL for (int side = 0; side <= (shift != NO_SHIFT); side++) {
        UNROLL for (int t = 0; t < scale_count; t++)
            best[side][t] = splat(INFINITY);
        for (int k = 0; k < count; k++) UNROLL
            for (int t = 0; t < scale_count; t++)
                best[side][t] =
                    lesser(best[side][t], fused(scales[t], c->list[k].norms[side], c->list[k].cross));
        UNROLL for (int t = 0; t < scale_count; t++)
            if (shift != NO_SHIFT) best[side][t] += shift_score(c, side, scales[t]);
    }
    UNROLL for (int t = 0; t < scale_count; t++) {
        totals[0][t] += shift == CODEWORD_SHIFT ? lesser(best[0][t], best[1][t]) : best[0][t];
        if (shift == GROUP_SHIFT) totals[1][t] += best[1][t];
    }
}

/* The best candidate's pattern. With CODEWORD_SHIFT this sets `*shift`, and with GROUP_SHIFT it obeys it. */
INLINE vuint best_candidate(shift_rule rule, const candidates *c, int count, vfloat scale, vfloat *shift) {
    vfloat least[2], patterns[2];
    UNROLL for (int side = 0; side <= (rule == CODEWORD_SHIFT); side++) {
        least[side] = splat(INFINITY);
        patterns[side] = from_bits(c->list[0].pattern);
        for (int k = 0; k < count; k++) {
            const vfloat norm = rule == GROUP_SHIFT ? pick(less(*shift, splat(0.0f)), c->list[k].norms[1],
                                                           c->list[k].norms[0])
                                                    : c->list[k].norms[side];
            const vfloat score = fused(scale, norm, c->list[k].cross);
            patterns[side] = pick(less(score, least[side]), from_bits(c->list[k].pattern), patterns[side]);
            least[side] = lesser(score, least[side]);
        }
    }
    if (rule != CODEWORD_SHIFT) return float_bits(patterns[0]) & 0xFFFF;
    const vmask down = less(least[1] + shift_score(c, 1, scale), least[0] + shift_score(c, 0, scale));
    *shift = pick(down, splat(-1.0f), splat(1.0f));
    return float_bits(pick(down, patterns[1], patterns[0])) & 0xFFFF;
}

/* The one of `scales`, and the codewords, with the least weighted error on `length` elements whose signs were
 * taken. Each codeword is chosen among the `count` that are nearest at the scale `typical`. */
INLINE void choose_codewords(apr_type type, shift_rule shift, const vfloat *x, const vfloat *w, int length,
                             vfloat typical, int count, const vfloat *scales, int scale_count,
                             group_codes *out) {
    const apr_codebook *book = &CODEBOOKS[type];
    const uint16_t *lists = apr_neighbours_of(type)->lists;
    const int dimension = book->dimension, codewords = length / dimension;

    int32_t starts[MAX_CODEWORDS][LANES];
    const vfloat inverse = reciprocal(typical);
    for (int j = 0; j < codewords; j++) {
        const vint start = nearest_point(book, x + j * dimension, inverse) * book->list_length;
        memcpy(starts[j], &start, sizeof start);
    }

    candidate storage[MAX_CANDIDATES];
    candidates found[MAX_CODEWORDS];
    vfloat totals[2][MAX_SCALES] = {0};
    for (int j = 0; j < codewords; j++) {
        found[j].list = storage + j * count;
        read_lists(lists, starts[j], count, found[j].list);
    }
    for (int j = 0; j < codewords; j++) {
        measure_candidates(book, shift != NO_SHIFT, x + j * dimension, w + j * dimension, count, &found[j]);
        add_best_scores(shift, &found[j], count, scales, scale_count, totals);
    }

    vfloat least = splat(INFINITY), scale = scales[0], group_shift = splat(0.0f);
    UNROLL for (int side = 0; side <= (shift == GROUP_SHIFT); side++) UNROLL
        for (int t = 0; t < scale_count; t++) {
            const vfloat error = totals[side][t] * scales[t];
            scale = pick(less(error, least), scales[t], scale);
            if (shift == GROUP_SHIFT)
                group_shift = pick(less(error, least), splat(side ? -1.0f : 1.0f), group_shift);
            least = lesser(error, least);
        }

    vfloat sum_xq = splat(0.0f), sum_qq = splat(0.0f);
    for (int j = 0; j < codewords; j++) {
        out->shifts[j] = group_shift;
        out->patterns[j] = best_candidate(shift, &found[j], count, scale, &out->shifts[j]);
        UNROLL for (int i = 0; i < dimension; i++) {
            vfloat q = level_at(book, out->patterns[j], i);
            if (shift != NO_SHIFT) q += out->shifts[j];
            const vfloat wq = w[j * dimension + i] * q;
            sum_xq = fused(wq, x[j * dimension + i], sum_xq);
            sum_qq = fused(wq, q, sum_qq);
        }
    }
    out->scale = scale;
    out->sum_xq = sum_xq;
    out->sum_qq = sum_qq;
}

/* Where each lane's pattern stands in the codebook. */
INLINE vuint index_of(apr_type type, vuint pattern) {
    const uint16_t *table = apr_neighbours_of(type)->index_of_pattern;
    uint32_t lanes[LANES];
    memcpy(lanes, &pattern, sizeof lanes);
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = table[lanes[lane]];
    return float_bits(read_floats(lanes));
}
