/* The block layouts, and the scalar conversions that all backends share. */
#ifndef APR_BLOCKS_H
#define APR_BLOCKS_H

#include <math.h>
#include <string.h>

#include "apr.h"
#include "compiler.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "apr needs a little-endian CPU"
#endif

enum { BLOCK = 32, SUPER_BLOCK = 256 };

/* Every field is bytes, so a block may lie at any address. d, m and dmin are float16. */
typedef struct {
    uint8_t d[2], qs[16];
} block_q4_0; /* also IQ4_NL */
typedef struct {
    uint8_t d[2], m[2], qs[16];
} block_q4_1;
typedef struct {
    uint8_t d[2], qh[4], qs[16];
} block_q5_0;
typedef struct {
    uint8_t d[2], m[2], qh[4], qs[16];
} block_q5_1;
typedef struct {
    uint8_t d[2];
    int8_t qs[32];
} block_q8_0;
typedef struct {
    uint8_t scales[16], qs[64], d[2], dmin[2];
} block_q2_k;
typedef struct {
    uint8_t hmask[32], qs[64], scales[12], d[2];
} block_q3_k;
typedef struct {
    uint8_t d[2], dmin[2], scales[12], qs[128];
} block_q4_k;
typedef struct {
    uint8_t d[2], dmin[2], scales[12], qh[32], qs[128];
} block_q5_k;
typedef struct {
    uint8_t ql[128], qh[64];
    int8_t scales[16];
    uint8_t d[2];
} block_q6_k;

static const apr_layout LAYOUTS[APR_TYPE_COUNT] = {
    [APR_F32] = {"F32", 1, 4, true},
    [APR_F16] = {"F16", 1, 2, true},
    [APR_BF16] = {"BF16", 1, 2, true},
    [APR_F64] = {"F64", 1, 8, false},
    [APR_F8_E4M3] = {"F8_E4M3", 1, 1, false},
    [APR_F8_E5M2] = {"F8_E5M2", 1, 1, false},
    [APR_Q4_0] = {"Q4_0", BLOCK, sizeof(block_q4_0), true},
    [APR_Q4_1] = {"Q4_1", BLOCK, sizeof(block_q4_1), true},
    [APR_Q5_0] = {"Q5_0", BLOCK, sizeof(block_q5_0), true},
    [APR_Q5_1] = {"Q5_1", BLOCK, sizeof(block_q5_1), true},
    [APR_Q8_0] = {"Q8_0", BLOCK, sizeof(block_q8_0), true},
    [APR_Q4_K] = {"Q4_K", SUPER_BLOCK, sizeof(block_q4_k), true},
    [APR_Q5_K] = {"Q5_K", SUPER_BLOCK, sizeof(block_q5_k), true},
    [APR_Q6_K] = {"Q6_K", SUPER_BLOCK, sizeof(block_q6_k), true},
    [APR_IQ4_NL] = {"IQ4_NL", BLOCK, sizeof(block_q4_0), false},
    [APR_Q2_K] = {"Q2_K", SUPER_BLOCK, sizeof(block_q2_k), false},
    [APR_Q3_K] = {"Q3_K", SUPER_BLOCK, sizeof(block_q3_k), false},
};

static const int8_t IQ4_NL_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};

/* The least magnitudes that round to infinity. */
#define F16_LIMIT 65520.0f
#define BF16_LIMIT 0x1.ffp127f

INLINE size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t length_of(apr_type type) { return LAYOUTS[type].block_length; }
INLINE size_t bytes_of(apr_type type, size_t count) {
    return count / LAYOUTS[type].block_length * LAYOUTS[type].block_bytes;
}
INLINE bool is_kernel_float(apr_type type) { return type <= APR_BF16; }

/* The 32-element types differ in three ways. Their fields lie in the order d, m, qh, qs. */
INLINE bool has_minimum(apr_type type) { return type == APR_Q4_1 || type == APR_Q5_1; }
INLINE bool has_fifth_bit(apr_type type) { return type == APR_Q5_0 || type == APR_Q5_1 || type == APR_Q5_K; }
INLINE int top_code(apr_type type) { return type == APR_Q6_K ? 63 : has_fifth_bit(type) ? 31 : 15; }
INLINE size_t qh_offset(apr_type type) { return has_minimum(type) ? 4 : 2; }
INLINE size_t qs_offset(apr_type type) { return qh_offset(type) + (has_fifth_bit(type) ? 4 : 0); }

#define UNALIGNED_ACCESS(name, type)            \
    INLINE type read_##name(const void *from) { \
        type value;                             \
        memcpy(&value, from, sizeof value);     \
        return value;                           \
    }                                           \
    INLINE void write_##name(void *to, type value) { memcpy(to, &value, sizeof value); }
UNALIGNED_ACCESS(u16, uint16_t)
UNALIGNED_ACCESS(u32, uint32_t)
UNALIGNED_ACCESS(u64, uint64_t)
UNALIGNED_ACCESS(f32, float)
UNALIGNED_ACCESS(f64, double)

INLINE uint32_t bits_of(float value) { return read_u32(&value); }
INLINE float float_of(uint32_t bits) { return read_f32(&bits); }

/* These conversions treat NaN as the CPUs' instructions do: it turns quiet and keeps its top bits. */
INLINE float widen_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7FFF;
    if (magnitude > 0x7C00) return float_of(sign | 0x7FC00000 | magnitude << 13);
    if (magnitude == 0x7C00) return float_of(sign | 0x7F800000);
    if (magnitude < 0x400) return float_of(sign | bits_of((float)magnitude * 0x1p-24f));
    return float_of(sign | ((magnitude << 13) + (112u << 23)));
}

INLINE uint16_t narrow_f16(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7FFFFFFF, half;
    if (isnan(value)) half = 0x7E00 | (magnitude >> 13 & 0x3FF);
    else if (fabsf(value) >= F16_LIMIT) half = 0x7C00;
    /* Floats just above 0.5 are as far apart as float16's subnormals, so the sum does the rounding. */
    else if (fabsf(value) < 0x1p-14f) half = bits_of(fabsf(value) + 0.5f) - bits_of(0.5f);
    else half = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    return (uint16_t)(sign | half);
}

INLINE uint16_t narrow_bf16(float value) {
    uint32_t bits = bits_of(value);
    return (uint16_t)(isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* Element `index` of an array of F32, F16 or BF16. */
INLINE float read_element(apr_type type, const void *array, size_t index) {
    const uint8_t *at = (const uint8_t *)array + bytes_of(type, index);
    if (type == APR_F32) return read_f32(at);
    return type == APR_F16 ? widen_f16(read_u16(at)) : float_of((uint32_t)read_u16(at) << 16);
}

#endif
