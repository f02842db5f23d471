/* Error feedback for the types of codebook_encode.h. d comes first, each group's scale when its turn comes,
 * and then one codeword at a time. */
#include "feedback.h"

/* The columns of one codeword in the order of rounding, as places in their group. */
typedef struct {
    size_t first; /* the group's first column */
    size_t places[OCTET];
} codeword_turn;

/* Element `place` of a group, if its codeword has this pattern. */
INLINE vfloat decoded(apr_type type, size_t place, vuint pattern, vfloat signed_scale, vfloat shift) {
    const apr_codebook *book = &CODEBOOKS[type];
    const vfloat level = level_at(book, pattern, (int)place % book->dimension);
    return (format_of(type).shift == NO_SHIFT ? level : level + shift) * signed_scale;
}

/* What a codeword costs, given that its earlier elements' errors move its later ones. */
INLINE vfloat cost_with_feedback(apr_type type, const apr_feedback *feedback, const codeword_turn *turn,
                                 const vfloat *x, const vfloat *importance, const vfloat *signed_scales,
                                 vuint pattern, vfloat shift) {
    vfloat errors[OCTET], cost = splat(0.0f);
    UNROLL for (int k = 0; k < CODEBOOKS[type].dimension; k++) {
        const size_t column = turn->first + turn->places[k];
        errors[k] = x[column] - decoded(type, turn->places[k], pattern, signed_scales[k], shift);
        UNROLL for (int i = 0; i < k; i++)
            errors[k] =
                fused(errors[i], share_of(type, feedback, turn->first + turn->places[i], column), errors[k]);
        cost = fused(errors[k] * errors[k], importance[column], cost);
    }
    return cost;
}

/* Round the codeword whose columns come at `step`, at the scale in `codes`. This sets its pattern, shift,
 * signs and errors, and feeds those to its group. */
INLINE void round_codeword(apr_type type, const apr_feedback *feedback, size_t j, size_t step, vfloat *x,
                           const vfloat *importance, group_codes *codes, vuint *signs, vfloat *errors) {
    const codebook_format format = format_of(type);
    const apr_codebook *book = &CODEBOOKS[type];
    const size_t length = (size_t)format.group_length, dimension = (size_t)book->dimension;
    const size_t number = column_at(type, feedback, step) % length / dimension, start = number * dimension;
    const size_t octet = start / OCTET * OCTET;
    codeword_turn turn = {.first = j * length};

    /* With a parity, the signs of all eight are settled before the first is rounded. */
    vfloat unsigned_x[OCTET], signed_scales[OCTET];
    memcpy(unsigned_x, x + turn.first + octet, sizeof unsigned_x);
    if (format.signs == FREE_SIGNS || step % OCTET == 0) {
        const vuint fresh = take_signs(format.signs, unsigned_x, importance + turn.first + octet);
        const uint32_t open = step % OCTET == 0 ? 255 : ((1u << dimension) - 1) << start % OCTET;
        signs[octet / OCTET] = (signs[octet / OCTET] & ~open) | (fresh & open);
    } else {
        for (int i = 0; i < OCTET; i++)
            unsigned_x[i] = from_bits(float_bits(unsigned_x[i]) ^ signs[octet / OCTET] >> i << 31);
    }
    UNROLL for (size_t k = 0; k < dimension; k++) {
        turn.places[k] = start + column_at(type, feedback, step + k) % dimension;
        signed_scales[k] =
            from_bits(float_bits(codes->scale) ^ signs[octet / OCTET] >> (int)(turn.places[k] % OCTET) << 31);
    }

    int32_t starts[LANES];
    candidate list[MAX_LIST_LENGTH];
    const vint point =
        nearest_point(book, unsigned_x + start % OCTET, 1.0f / codes->scale) * book->list_length;
    memcpy(starts, &point, sizeof point);
    read_lists(apr_neighbours_of(type)->lists, starts, book->list_length, list);

    vfloat least = splat(INFINITY), best = from_bits(list[0].pattern), shift = codes->shifts[number];
    for (int side = 0; side <= (format.shift == CODEWORD_SHIFT); side++, shift = -shift)
        for (const candidate *c = list; c < list + book->list_length; c++) {
            const vfloat cost =
                cost_with_feedback(type, feedback, &turn, x, importance, signed_scales, c->pattern, shift);
            best = pick(less(cost, least), from_bits(c->pattern), best);
            codes->shifts[number] = pick(less(cost, least), shift, codes->shifts[number]);
            least = pick(less(cost, least), cost, least);
        }
    codes->patterns[number] = float_bits(best) & 0xFFFF;

    for (size_t k = 0; k < dimension; k++) {
        const size_t place = turn.places[k], column = turn.first + place;
        errors[place] = x[column] - decoded(type, place, codes->patterns[number], signed_scales[k],
                                            codes->shifts[number]);
        feed_group(type, feedback, length, column, errors[place], x);
    }
}

INLINE bool encode_with_feedback(apr_type type, const apr_feedback *feedback, vfloat *x,
                                 const vfloat *importance, packed_blocks *out) {
    const codebook_format format = format_of(type);
    const size_t length = (size_t)format.group_length;
    vfloat emphasis;
    if (!find_emphasis(type, x, &emphasis)) return false;

    weighted_group groups[MAX_GROUPS];
    vfloat unsigned_x[MAX_GROUP], w[MAX_GROUP], base = splat(0.0f);
    /* The first pass only finds d. One loop keeps a single copy of the search in the program. */
    for (int pass = 0; pass < 2; pass++) {
        if (pass) base = choose_base_scale(type, groups);
        for (size_t step = 0; step < SUPER_BLOCK; step += length) {
            const size_t j = (pass ? column_at(type, feedback, step) : step) / length;
            weighted_group *g = &groups[j];
            g->x = unsigned_x;
            g->w = w;
            weigh_group(type, x + j * length, importance + j * length, emphasis, g);
            find_scale(type, g);
            if (!pass) continue;

            group_codes codes;
            vfloat errors[MAX_GROUP] = {0};
            round_group(type, g, base, &codes);
            for (size_t k = 0; k < length; k += (size_t)CODEBOOKS[type].dimension)
                round_codeword(type, feedback, j, step + k, x, importance, &codes, g->signs, errors);
            store_group(type, out, j, g->signs, base, &codes);
            feed_later_groups(type, feedback, length, step, errors, x);
        }
    }
    pack_d(type, out, f16_bits(base * (1.0f / format.unit)));
    return true;
}
