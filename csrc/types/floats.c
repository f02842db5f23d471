/* The types whose blocks hold one floating-point number. */
#include "../kernels/decode.h"

enum { FLOATS_AT_ONCE = 1024 };

/* False if a finite value became infinite. */
static bool write_element(apr_type type, uint8_t *at, float value) {
    if (type == APR_F32) {
        write_f32(at, value);
        return true;
    }
    write_u16(at, type == APR_F16 ? narrow_f16(value) : narrow_bf16(value));
    return !isfinite(value) || fabsf(value) < (type == APR_F16 ? F16_LIMIT : BF16_LIMIT);
}

/* Among F32, F16 and BF16. */
static bool cast_one_by_one(const apr_run *run) {
    uint8_t *out = run->dst;
    for (size_t i = 0; i < run->count; i++, out += LAYOUTS[run->to].block_bytes)
        if (!write_element(run->to, out, read_element(run->from, run->src, i))) return false;
    return true;
}

#if LANES > 1
#include "../kernels/store.h"

INLINE bool cast_as(apr_type to, apr_type from, bool stream, const apr_run *run) {
    const size_t whole = run->count - run->count % LANES;
    const uint8_t *src = run->src;
    uint8_t *dst = run->dst;
    vuint highest_rank = {0};
    for (size_t done = 0; done < whole;
         done += LANES, src += bytes_of(from, LANES), dst += bytes_of(to, LANES)) {
        if (stream) read_ahead(src, bytes_of(from, LANES));
        write_elements(to, dst, read_elements(from, src, 0), stream, &highest_rank);
    }
    const apr_run rest = part_of(run, whole, run->count - whole);
    return finish_writing(to, stream, highest_rank) && cast_one_by_one(&rest);
}

INLINE bool cast_from(apr_type from, const apr_run *run) { return WITH_OUTPUT(cast_as, from, run); }
static bool cast(const apr_run *run) { return WITH_FLOAT_TYPE(run->from, cast_from, run); }
#else
static bool cast(const apr_run *run) { return cast_one_by_one(run); }
#endif

/* An inexact result takes the odd neighbour, so that a second rounding, to fewer bits, is still correct. */
static float narrow_to_odd(double value) {
    float nearest = (float)value;
    if (isnan(value) || nearest == value || bits_of(nearest) & 1) return nearest;
    return float_of(fabs(nearest) > fabs(value) ? bits_of(nearest) - 1 : bits_of(nearest) + 1);
}

/* False if a finite value became infinite. */
static bool narrow_f64(const apr_run *run, float *values) {
    const uint8_t *src = run->src;
    bool twice = run->to != APR_F32, overflowed = false;
    for (size_t i = 0; i < run->count; i++) {
        double value = read_f64(src + 8 * i);
        values[i] = twice ? narrow_to_odd(value) : (float)value;
        overflowed |= isinf(values[i]) && isfinite(value);
    }
    return !overflowed;
}

static bool decode_f64(const apr_run *run) {
    for (size_t start = 0; start < run->count; start += FLOATS_AT_ONCE) {
        float values[FLOATS_AT_ONCE];
        apr_run part = part_of(run, start, min_size(FLOATS_AT_ONCE, run->count - start));
        const bool fits = narrow_f64(&part, values);
        part.from = APR_F32;
        part.src = values;
        if (!cast(&part) || !fits) return false;
    }
    return true;
}

/* E4M3 is the same in safetensors and in GGUF: a sign, four bits of exponent biased by 7, three of mantissa,
 * and no infinity. Its conversions select by masks, so that the compiler vectorises the loops around them. */
INLINE uint32_t select_bits(bool condition, uint32_t if_true, uint32_t otherwise) {
    return (if_true & -(uint32_t)condition) | (otherwise & ((uint32_t)condition - 1));
}

INLINE void widen_e4m3(apr_type type, const void *element, float *y) {
    const int32_t byte = *(const uint8_t *)element, size = byte & 0x7F;
    const uint32_t bits =
        select_bits(size < 8, bits_of((float)size * 0x1p-9f), (uint32_t)(size + (120 << 3)) << 20);
    *y = float_of(select_bits(size == 0x7F, bits_of(NAN), bits | (uint32_t)(byte & 0x80) << 24));
}

/* To nearest, ties to even. Floats just above 2^14 are as far apart as the subnormals, so a sum rounds those.
 */
INLINE uint8_t narrow_e4m3(float value) {
    const uint32_t size = bits_of(value) & 0x7FFFFFFF;
    const uint32_t subnormal = bits_of(float_of(size) + 0x1p14f) - bits_of(0x1p14f);
    const uint32_t normal = (size - (120u << 23) + 0x7FFFF + (size >> 20 & 1)) >> 20;
    return (uint8_t)(select_bits((int32_t)size < (int32_t)bits_of(0x1p-6f), subnormal, normal) |
                     (bits_of(value) >> 24 & 0x80));
}

/* Where ggml would clip a value to 448, this fails, unless the value rounds to that anyway. */
static bool encode_e4m3(const apr_run *run) {
    for (size_t start = 0; start < run->count; start += FLOATS_AT_ONCE) {
        float values[FLOATS_AT_ONCE];
        apr_run part = part_of(run, start, min_size(FLOATS_AT_ONCE, run->count - start));
        uint8_t *out = part.dst;
        const size_t count = part.count;
        if (run->from == APR_F64) {
            if (!narrow_f64(&part, values)) return false;
        } else {
            part.to = APR_F32;
            part.dst = values;
            cast(&part);
        }
        int32_t greatest = 0; /* as bits, which order NaN above every number */
        for (size_t i = 0; i < count; i++) {
            const int32_t size = (int32_t)(bits_of(values[i]) & 0x7FFFFFFF);
            greatest = size > greatest ? size : greatest;
            out[i] = narrow_e4m3(values[i]);
        }
        if (greatest > (int32_t)bits_of(464.0f)) return false;
    }
    return true;
}

/* An E5M2 is the upper half of a float16. */
INLINE void widen_e5m2(apr_type type, const void *element, float *y) {
    *y = widen_f16((uint16_t)(*(const uint8_t *)element << 8));
}

static bool decode_e4m3(const apr_run *run) { return decode_by_blocks(APR_F8_E4M3, widen_e4m3, run); }
static bool decode_e5m2(const apr_run *run) { return decode_by_blocks(APR_F8_E5M2, widen_e5m2, run); }

/* Defines a `find_invalid` kernel for words that are NaN or infinite when they have all the bits of `mask`.
 * The inner loop has no branch, so that the compiler vectorises it. */
#define FIND_NON_FINITE(name, word, mask)                                          \
    INLINE word name##_at(const uint8_t *data, size_t i) {                         \
        word bits;                                                                 \
        memcpy(&bits, data + i * sizeof bits, sizeof bits);                        \
        return (bits & mask) == mask;                                              \
    }                                                                              \
    static size_t name(apr_type type, const uint8_t *data, size_t count) {         \
        enum { STEP = 1024 / sizeof(word) };                                       \
        size_t start = 0;                                                          \
        for (; start + STEP <= count; start += STEP) {                             \
            word found = 0;                                                        \
            read_ahead(data + start * sizeof(word), STEP * sizeof(word));          \
            for (size_t i = 0; i < STEP; i++) found |= name##_at(data, start + i); \
            if (found) break;                                                      \
        }                                                                          \
        while (start < count && !name##_at(data, start)) start++;                  \
        return start;                                                              \
    }
FIND_NON_FINITE(invalid_f32, uint32_t, 0x7F800000)
FIND_NON_FINITE(invalid_f16, uint16_t, 0x7C00)
FIND_NON_FINITE(invalid_bf16, uint16_t, 0x7F80)
FIND_NON_FINITE(invalid_f64, uint64_t, 0x7FF0000000000000)
FIND_NON_FINITE(invalid_e4m3, uint8_t, 0x7F)
FIND_NON_FINITE(invalid_e5m2, uint8_t, 0x7C)

const apr_kernels KERNELS(F32) = {.decode = cast, .find_invalid = invalid_f32, .encode = cast};
const apr_kernels KERNELS(F16) = {.decode = cast, .find_invalid = invalid_f16, .encode = cast};
const apr_kernels KERNELS(BF16) = {.decode = cast, .find_invalid = invalid_bf16, .encode = cast};
const apr_kernels KERNELS(F64) = {.decode = decode_f64, .find_invalid = invalid_f64};
const apr_kernels KERNELS(F8_E4M3) = {
    .decode = decode_e4m3, .find_invalid = invalid_e4m3, .encode = encode_e4m3};
const apr_kernels KERNELS(F8_E5M2) = {.decode = decode_e5m2, .find_invalid = invalid_e5m2};
