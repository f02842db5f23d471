/* What every file that is compiled for each backend starts with: helpers on top of the vector operations. */

/* A type's apr_kernels on the backend that is being compiled, such as apr_avx2_Q4_K. */
#define KERNELS(type) JOIN(JOIN(apr_, BACKEND), _##type)
#define JOIN(a, b) JOIN_TOKENS(a, b)
#define JOIN_TOKENS(a, b) a##b

#define DECLARE_KERNELS(type, ...) \
    extern const apr_kernels KERNELS(type) __attribute__((visibility("hidden")));
APR_TYPES(DECLARE_KERNELS)

enum { ALL_LANES = (1 << LANES) - 1, READ_AHEAD = 12 << 10 };

/* Elements `index` onwards of an array of F32, F16 or BF16. */
INLINE vfloat read_elements(apr_type type, const void *array, size_t index) {
    const uint8_t *at = (const uint8_t *)array + bytes_of(type, index);
    return type == APR_F32 ? read_floats(at) : type == APR_F16 ? read_f16s(at) : read_bf16s(at);
}

/* The CPU's own prefetching stops at each page. Reaching past a buffer's end is harmless. */
INLINE void read_ahead(const uint8_t *src, size_t size) {
    UNROLL for (size_t at = 0; at < size; at += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)src + READ_AHEAD + at));
}

INLINE vfloat clamp(vfloat v, float low, float high) { return lesser(greater(v, splat(low)), splat(high)); }

/* Whether every magnitude is below the limit. False for NaN. */
INLINE bool all_below(vfloat v, float limit) {
    return mask_bits(less(magnitude(v), splat(limit))) == ALL_LANES;
}

/* Zero where the value is too small to invert. */
INLINE vfloat reciprocal(vfloat v) {
    vfloat inverse = 1.0f / v;
    return pick(less(magnitude(inverse), splat(INFINITY)), inverse, splat(0.0f));
}

INLINE void transpose_lanes(vfloat rows[LANES]) {
    UNROLL for (int level = __builtin_ctz(LANES) - 1; level >= 0; level--) {
        const int span = 1 << level;
        UNROLL for (int i = 0; i < LANES; i++)
            if (!(i & span)) exchange(&rows[i], &rows[i + span], span);
    }
}

/* kernel(type, ...) with the type, which is F32, F16 or BF16, as a constant. */
#define WITH_FLOAT_TYPE(type, kernel, ...)              \
    ((type) == APR_F32   ? kernel(APR_F32, __VA_ARGS__) \
     : (type) == APR_F16 ? kernel(APR_F16, __VA_ARGS__) \
                         : kernel(APR_BF16, __VA_ARGS__))
