/* For search.h: rounding to levels that are consecutive integers. */

INLINE vfloat trial_level(apr_type type, scale_and_min inverse, vfloat x) {
    const search_format format = format_of(type);
    const vfloat exact = format.has_min ? fused(x, inverse.scale, inverse.min) : x * inverse.scale;
    return nearest(clamp(exact, format.lowest_level, format.highest_level));
}

INLINE vfloat nearest_code(apr_type type, scale_and_min inverse, vfloat x) {
    return trial_level(type, inverse, x) - format_of(type).lowest_level;
}

INLINE vfloat level_of_code(apr_type type, vfloat code) { return code + format_of(type).lowest_level; }
