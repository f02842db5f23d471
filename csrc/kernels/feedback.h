/* Encoding with error feedback, as in GPTQ: each element's rounding error moves the elements of its block
 * that are not rounded yet. Each lane holds the same block of another row. It goes on top of lanes.h, and
 * FEEDBACK_ENCODER(Q4_K) defines the run kernel feedback_Q4_K. */

/* Like encode_blocks with importance, but it changes x. */
INLINE bool encode_with_feedback(apr_type type, const apr_feedback *feedback, vfloat *x,
                                 const vfloat *importance, packed_blocks *out);

/* The column that is rounded at a step. Any order keeps it inside the block. */
INLINE size_t column_at(apr_type type, const apr_feedback *feedback, size_t step) {
    return feedback->order[step] % length_of(type);
}

/* The share of column `from`'s error that column `to` receives. */
INLINE vfloat share_of(apr_type type, const apr_feedback *feedback, size_t from, size_t to) {
    return splat(read_element(APR_F32, feedback->shares, from * length_of(type) + to));
}

/* Feed one column's error to the `length` columns of its own group. */
INLINE void feed_group(apr_type type, const apr_feedback *feedback, size_t length, size_t column,
                       vfloat error, vfloat *x) {
    const size_t first = column - column % length;
    for (size_t to = first; to < first + length; to++)
        x[to] = fused(error, share_of(type, feedback, column, to), x[to]);
}

/* Feed the errors of the group that started at `step` to all later groups. */
INLINE void feed_later_groups(apr_type type, const apr_feedback *feedback, size_t length, size_t step,
                              const vfloat *errors, vfloat *x) {
    enum { AT_ONCE = 8 }; /* sums that stay in registers */
    const size_t first = column_at(type, feedback, step) / length * length;
    for (step += length; step < length_of(type); step += AT_ONCE) {
        const size_t to = column_at(type, feedback, step) / AT_ONCE * AT_ONCE;
        vfloat moved[AT_ONCE];
        UNROLL for (size_t k = 0; k < AT_ONCE; k++)
            moved[k] = x[to + k];
        for (size_t i = 0; i < length; i++) UNROLL
            for (size_t k = 0; k < AT_ONCE; k++)
                moved[k] = fused(errors[i], share_of(type, feedback, first + i, to + k), moved[k]);
        UNROLL for (size_t k = 0; k < AT_ONCE; k++)
            x[to + k] = moved[k];
    }
}

INLINE bool feed_back_in_lanes(apr_type type, const apr_run *run) {
    const size_t length = length_of(type), blocks = run->count / length;
    vfloat x[SUPER_BLOCK], importance[SUPER_BLOCK];
    for (size_t i = 0; i < length; i++) importance[i] = splat(read_element(APR_F32, run->state, i));
    for (size_t done = 0; done < blocks; done += LANES) {
        const size_t used = min_size(LANES, blocks - done);
        const uint8_t *arrays[LANES];
        for (size_t lane = 0; lane < LANES; lane++)
            arrays[lane] =
                (const uint8_t *)run->src + bytes_of(run->from, (done + min_size(lane, used - 1)) * length);
        gather(run->from, arrays, length, x);

        packed_blocks encoded = {0};
        if (!encode_with_feedback(type, run->feedback, x, importance, &encoded)) return false;
        for (size_t lane = 0; lane < used; lane++)
            write_lane(type, (uint8_t *)run->dst + bytes_of(type, (done + lane) * length), &encoded, lane);
    }
    return true;
}

#define FEEDBACK_ENCODER(type) \
    OUT_OF_LINE bool feedback_##type(const apr_run *run) { return feed_back_in_lanes(APR_##type, run); }
