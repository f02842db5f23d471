/* Encoding with a search: the K types, and the 4- and 5-bit types under importance.
 * A pass takes LANES blocks, one in each lane, so that no step ever looks across lanes. */

/* out[i] is element i of each lane's array. */
INLINE void read_lanes(apr_type type, const uint8_t *const arrays[LANES], size_t count, vfloat *out) {
    for (size_t i = 0; i < count; i += LANES) {
        vfloat tile[LANES];
        UNROLL for (size_t lane = 0; lane < LANES; lane++)
            tile[lane] = read_elements(type, arrays[lane], i);
        transpose_lanes(tile);
        UNROLL for (size_t row = 0; row < LANES; row++)
            out[i + row] = tile[row];
    }
}

static void gather(apr_type type, const uint8_t *const arrays[LANES], size_t count, vfloat *out) {
    WITH_FLOAT_TYPE(type, read_lanes, arrays, count, out);
}

/* Importance as a share of the block's greatest, and never quite zero, so that every fit has a solution. */
INLINE void normalise(vfloat *importance, size_t count) {
    vfloat greatest = splat(0.0f);
    for (size_t i = 0; i < count; i++) greatest = greater(greatest, importance[i]);
    const vfloat inverse = reciprocal(greatest);
    for (size_t i = 0; i < count; i++) importance[i] = fused(importance[i], inverse, splat(0x1p-40f));
}

INLINE group measure_group(apr_type type, const vfloat *x, const vfloat *importance) {
    /* The offsets of Q4_K and Q5_K are never positive. */
    group g = {x, importance, type == APR_Q4_K || type == APR_Q5_K ? splat(0.0f) : x[0], x[0], splat(0.0f)};
    for (size_t i = 0; i < group_length(type); i++) {
        g.low = lesser(g.low, x[i]);
        g.high = greater(g.high, x[i]);
        g.sum_xx = fused(x[i], x[i], g.sum_xx);
    }
    return g;
}

/* The scale that just spans a group. */
INLINE vfloat span_of(apr_type type, const group *g) {
    if (is_symmetric(type)) return greater(g->high, -g->low) * (-1.0f / lowest_code(type));
    return (g->high - g->low) * (1.0f / (float)top_code(type));
}

/* The best line, on no grid, for the group in which the most error is at stake. */
INLINE line search_leading_group(apr_type type, bool weighted, const group *groups) {
    const size_t length = group_length(type);
    vfloat x[MAX_GROUP] = {0}, importance[MAX_GROUP] = {0}, highest_stake = splat(-1.0f);
    group lead = {x, importance, groups[0].low, groups[0].high, groups[0].sum_xx};
    for (const group *g = groups; g < groups + SUPER_BLOCK / length; g++) {
        vfloat stake = splat(weighted ? 0.0f : 1.0f);
        for (size_t i = 0; weighted && i < length; i++) stake += g->importance[i];
        stake *= span_of(type, g) * span_of(type, g);
        const vmask leads = less(highest_stake, stake);
        highest_stake = greater(highest_stake, stake);
        lead.low = pick(leads, g->low, lead.low);
        lead.high = pick(leads, g->high, lead.high);
        lead.sum_xx = pick(leads, g->sum_xx, lead.sum_xx);
        for (size_t i = 0; i < length; i++) {
            x[i] = pick(leads, g->x[i], x[i]);
            if (weighted) importance[i] = pick(leads, g->importance[i], importance[i]);
        }
    }
    return search_group(type, weighted, &lead, NULL);
}

/* A float16 a little above `least`, of which `wanted` is very nearly a whole multiple if that costs little.
 * An important element can feel even the float16's rounding, so there may be several `tries` for a kind one.
 */
INLINE vfloat choose_unit(vfloat least, float headroom, vfloat wanted, float most_multiples, int tries) {
    const vfloat roomy = least * headroom;
    vfloat multiples = nearest(lesser(wanted * reciprocal(roomy) - 0.5f, splat(most_multiples)));
    vfloat unit = nearest_f16(lesser(roomy, splat(F16_MAX))), least_miss = splat(INFINITY);
    for (int i = 0; i < tries; i++, multiples -= 1.0f) {
        const vfloat candidate = nearest_f16(lesser(wanted * reciprocal(multiples), splat(F16_MAX)));
        const vfloat miss = pick(less(splat(12.0f), multiples),
                                 magnitude(fused(candidate, multiples, -wanted)), splat(INFINITY));
        unit = pick(less(miss, least_miss), candidate, unit);
        least_miss = lesser(miss, least_miss);
    }
    return unit + pick(less(unit, least), splat(0x1p-24f), splat(0.0f)); /* a subnormal may have lost much */
}

/* False if a field of the block would overflow. Only a K type has units. */
INLINE bool choose_units(apr_type type, bool weighted, const group *groups, units *u) {
    vfloat span = splat(0.0f), depth = splat(0.0f), sum_xx = splat(0.0f);
    for (size_t j = 0; j < length_of(type) / group_length(type); j++) {
        span = greater(span, span_of(type, &groups[j]));
        if (!is_symmetric(type)) depth = greater(depth, magnitude(groups[j].low));
        sum_xx += groups[j].sum_xx;
    }
    const float most_multiples = !is_k(type) ? 1.0f : type == APR_Q6_K ? 127.0f : 63.0f;
    span = magnitude(span) / most_multiples;
    depth /= most_multiples;
    if (!all_below(sum_xx, INFINITY) || !all_below(greater(span, depth), F16_LIMIT)) return false;
    if (!is_k(type)) return true;

    const line lead = search_leading_group(type, weighted, groups);
    const float headroom = type == APR_Q6_K ? 1.03f : 1.015f; /* the best line may be steeper than the span */
    u->d = choose_unit(span, headroom, magnitude(lead.scale), most_multiples, weighted ? 3 : 1);
    u->dmin = choose_unit(depth, headroom, magnitude(lead.offset), most_multiples, weighted ? 3 : 1);
    u->inverse_d = reciprocal(u->d);
    u->inverse_dmin = reciprocal(u->dmin);
    return true;
}

/* `ahead` is the next pass's input: its lanes are too many streams for the CPU to foresee. */
INLINE bool encode_blocks(apr_type type, bool weighted, const vfloat *x, const vfloat *importance,
                          uintptr_t ahead, fields *out) {
    const size_t length = group_length(type), count = length_of(type) / length;
    group groups[SUPER_BLOCK / 16];
    units u;
    for (size_t j = 0; j < count; j++)
        groups[j] = measure_group(type, x + j * length, importance + j * length);
    if (!choose_units(type, weighted, groups, &u)) return false;
    *out = (fields){0};
    if (is_k(type)) out->d_and_min = f16_bits(u.d) | f16_bits(u.dmin) << 16;
    for (size_t j = 0; j < count; j++) {
        for (size_t at = 0; at < length * sizeof(vfloat); at += CACHE_LINE)
            __builtin_prefetch((const void *)(ahead + j * length * sizeof(vfloat) + at), 0, 2);
        place_group(type, out, j, groups[j].x, &u, search_group(type, weighted, &groups[j], &u));
    }
    return true;
}

INLINE bool search_as(apr_type type, bool weighted, const apr_run *run) {
    const size_t length = length_of(type), blocks = run->count / length, stride = bytes_of(run->from, length);
    size_t column = run->importance.first;
    uint8_t *dst = run->dst;
    for (size_t done = 0; done < blocks; done += LANES) {
        const size_t used = min_size(LANES, blocks - done); /* any other lanes repeat the last block */
        const uint8_t *arrays[LANES];
        vfloat x[SUPER_BLOCK], importance[SUPER_BLOCK];
        if (weighted) {
            for (size_t lane = 0; lane < LANES; lane++) {
                arrays[lane] = (const uint8_t *)run->importance.values + bytes_of(APR_F32, column);
                column = column + length < run->importance.columns ? column + length : 0;
            }
            gather(APR_F32, arrays, length, importance);
            normalise(importance, length);
        }
        for (size_t lane = 0; lane < LANES; lane++)
            arrays[lane] = (const uint8_t *)run->src + (done + min_size(lane, used - 1)) * stride;
        gather(run->from, arrays, length, x);

        fields encoded;
        if (!encode_blocks(type, weighted, x, importance, (uintptr_t)arrays[LANES - 1] + stride, &encoded))
            return false;
        for (size_t lane = 0; lane < used; lane++) dst = write_block(type, dst, &encoded, lane);
    }
    return true;
}

/* One function each, or their stack frames might add up. */
#define SEARCH(name, type, weighted) \
    static __attribute__((noinline)) bool name(const apr_run *run) { return search_as(type, weighted, run); }
SEARCH(plain_q4_k, APR_Q4_K, false)
SEARCH(plain_q5_k, APR_Q5_K, false)
SEARCH(plain_q6_k, APR_Q6_K, false)
SEARCH(weighted_q4_k, APR_Q4_K, true)
SEARCH(weighted_q5_k, APR_Q5_K, true)
SEARCH(weighted_q6_k, APR_Q6_K, true)
SEARCH(weighted_q4_0, APR_Q4_0, true)
SEARCH(weighted_q4_1, APR_Q4_1, true)
SEARCH(weighted_q5_0, APR_Q5_0, true)
SEARCH(weighted_q5_1, APR_Q5_1, true)

static bool search(const apr_run *run) {
    const bool weighted = run->importance.values;
    switch (run->to) {
    case APR_Q4_K: return weighted ? weighted_q4_k(run) : plain_q4_k(run);
    case APR_Q5_K: return weighted ? weighted_q5_k(run) : plain_q5_k(run);
    case APR_Q6_K: return weighted ? weighted_q6_k(run) : plain_q6_k(run);
    case APR_Q4_0: return weighted_q4_0(run);
    case APR_Q4_1: return weighted_q4_1(run);
    case APR_Q5_0: return weighted_q5_0(run);
    default: return weighted_q5_1(run);
    }
}
