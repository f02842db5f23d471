/* The scalar reference: each format's arithmetic, one element at a time. It is the other backends' oracle. */
#include "backend.h"

/* Zero where the scale is too small to invert, so that such a block decodes to zeros. */
static float reciprocal(float scale) {
    float inverse = 1.0f / scale;
    return isfinite(inverse) ? inverse : 0.0f;
}

static bool write_scale(uint8_t *field, float scale) {
    write_u16(field, narrow_f16(scale));
    return fabsf(scale) < F16_LIMIT;
}

/* The first element of the greatest magnitude, with its sign. */
static float peak_of(const float x[BLOCK]) {
    float peak = 0.0f;
    for (int i = 0; i < BLOCK; i++)
        if (fabsf(x[i]) > fabsf(peak)) peak = x[i];
    return peak;
}

static bool quantize_q8_0(const float x[BLOCK], block_q8_0 *block) {
    float scale = fabsf(peak_of(x)) / 127.0f, inverse = reciprocal(scale);
    for (int i = 0; i < BLOCK; i++) block->qs[i] = (int8_t)roundf(x[i] * inverse);
    return write_scale(block->d, scale);
}

static bool quantize_nibbles(apr_type type, const float x[BLOCK], uint8_t *block) {
    int top = top_code(type), codes[BLOCK];
    float scale, low = 0.0f, zero_code = 0.0f;
    if (has_minimum(type)) {
        float high = low = x[0];
        for (int i = 1; i < BLOCK; i++) {
            if (x[i] < low) low = x[i];
            if (x[i] > high) high = x[i];
        }
        scale = (high - low) / (float)top;
        if (!write_scale(block + 2, low)) return false;
    } else {
        zero_code = (float)(top + 1) / 2;
        scale = peak_of(x) / -zero_code;
    }
    if (!write_scale(block, scale)) return false;

    float inverse = reciprocal(scale);
    uint32_t fifth_bits = 0;
    for (int i = 0; i < BLOCK; i++) {
        int code = (int)((x[i] - low) * inverse + (zero_code + 0.5f));
        codes[i] = code < top ? code : top;
        fifth_bits |= (uint32_t)(codes[i] >> 4) << i;
    }
    if (has_fifth_bit(type)) write_u32(block + qh_offset(type), fifth_bits);
    uint8_t *qs = block + qs_offset(type);
    for (int i = 0; i < 16; i++) qs[i] = (uint8_t)((codes[i] & 15) | codes[i + 16] << 4);
    return true;
}

bool apr_scalar_quantize(const apr_run *run) {
    uint8_t *block = run->dst;
    for (size_t start = 0; start < run->count; start += BLOCK, block += LAYOUTS[run->to].block_bytes) {
        float x[BLOCK];
        for (size_t i = 0; i < BLOCK; i++) {
            x[i] = read_element(run->from, run->src, start + i);
            if (!isfinite(x[i])) return false;
        }
        bool fits =
            run->to == APR_Q8_0 ? quantize_q8_0(x, (block_q8_0 *)block) : quantize_nibbles(run->to, x, block);
        if (!fits) return false;
    }
    return true;
}

static int field(uint32_t word, int position, int width) {
    return (int)(word >> position) & ((1 << width) - 1);
}
static float read_scale(const uint8_t *half) { return widen_f16(read_u16(half)); }

static void decode_nibbles(apr_type type, const uint8_t *block, float y[BLOCK]) {
    float d = read_scale(block), m = has_minimum(type) ? read_scale(block + 2) : 0.0f;
    uint32_t fifth_bits = has_fifth_bit(type) ? read_u32(block + qh_offset(type)) : 0;
    const uint8_t *qs = block + qs_offset(type);
    for (int i = 0; i < BLOCK; i++) {
        int code = field(qs[i % 16], i / 16 * 4, 4) + 16 * field(fifth_bits, i, 1);
        if (type == APR_IQ4_NL) y[i] = d * IQ4_NL_LEVELS[code];
        else if (has_minimum(type)) y[i] = (float)code * d + m;
        else y[i] = (float)(code - (top_code(type) + 1) / 2) * d;
    }
}

static void decode_q8_0(const block_q8_0 *block, float y[BLOCK]) {
    float d = read_scale(block->d);
    for (int i = 0; i < BLOCK; i++) y[i] = block->qs[i] * d;
}

/* Element i of 256 two-bit fields in 64 bytes. */
static int two_bits(const uint8_t *bytes, int i) {
    return field(bytes[i / 128 * 32 + i % 32], i / 32 % 4 * 2, 2);
}

static void decode_q2_k(const block_q2_k *block, float y[SUPER_BLOCK]) {
    float d = read_scale(block->d), dmin = read_scale(block->dmin);
    for (int i = 0; i < SUPER_BLOCK; i++) {
        int scale = block->scales[i / 16] & 15, minimum = block->scales[i / 16] >> 4;
        y[i] = d * (float)scale * (float)two_bits(block->qs, i) - dmin * (float)minimum;
    }
}

static void decode_q3_k(const block_q3_k *block, float y[SUPER_BLOCK]) {
    float d = read_scale(block->d);
    for (int i = 0; i < SUPER_BLOCK; i++) {
        int group = i / 16;
        int scale = field(block->scales[group % 8], group / 8 * 4, 4) +
                    16 * field(block->scales[8 + group % 4], group / 4 * 2, 2) - 32;
        int code = two_bits(block->qs, i) + 4 * field(block->hmask[i % 32], i / 32, 1) - 4;
        y[i] = d * (float)scale * (float)code;
    }
}

/* Q4_K, and Q5_K, which begins alike and has `qh`. */
static void decode_q45_k(const block_q4_k *block, const uint8_t *qs, const uint8_t *qh,
                         float y[SUPER_BLOCK]) {
    float d = read_scale(block->d), dmin = read_scale(block->dmin);
    const uint8_t *packed = block->scales;
    for (int j = 0; j < 8; j++) {
        int scale = j < 4 ? packed[j] & 63 : (packed[j + 4] & 15) + 16 * (packed[j - 4] >> 6);
        int minimum = j < 4 ? packed[j + 4] & 63 : (packed[j + 4] >> 4) + 16 * (packed[j] >> 6);
        for (int i = 0; i < 32; i++) {
            int code = field(qs[j / 2 * 32 + i], j % 2 * 4, 4) + (qh ? 16 * field(qh[i], j, 1) : 0);
            y[32 * j + i] = d * (float)scale * (float)code - dmin * (float)minimum;
        }
    }
}

static void decode_q6_k(const block_q6_k *block, float y[SUPER_BLOCK]) {
    float d = read_scale(block->d);
    for (int i = 0; i < SUPER_BLOCK; i++) {
        int code =
            field(block->ql[i / 128 * 64 + i % 64], i / 64 % 2 * 4, 4) + 16 * two_bits(block->qh, i) - 32;
        y[i] = d * block->scales[i / 16] * (float)code;
    }
}

static void decode_block(apr_type type, const void *block, float *y) {
    const block_q4_k *q4_k = block;
    const block_q5_k *q5_k = block;
    switch (type) {
    case APR_F32:
    case APR_F16:
    case APR_BF16: y[0] = read_element(type, block, 0); break;
    case APR_Q8_0: decode_q8_0(block, y); break;
    case APR_Q2_K: decode_q2_k(block, y); break;
    case APR_Q3_K: decode_q3_k(block, y); break;
    case APR_Q4_K: decode_q45_k(block, q4_k->qs, NULL, y); break;
    case APR_Q5_K: decode_q45_k(block, q5_k->qs, q5_k->qh, y); break;
    case APR_Q6_K: decode_q6_k(block, y); break;
    default: decode_nibbles(type, block, y);
    }
}

/* False if a finite value became infinite. */
static bool write_element(apr_type type, uint8_t *at, float value) {
    if (type == APR_F32) {
        write_f32(at, value);
        return true;
    }
    write_u16(at, type == APR_F16 ? narrow_f16(value) : narrow_bf16(value));
    return !isfinite(value) || fabsf(value) < (type == APR_F16 ? F16_LIMIT : BF16_LIMIT);
}

bool apr_scalar_decode(const apr_run *run) {
    const apr_layout from = LAYOUTS[run->from], to = LAYOUTS[run->to];
    const uint8_t *block = run->src;
    uint8_t *out = run->dst;
    for (size_t start = 0; start < run->count; start += from.block_length, block += from.block_bytes) {
        float y[SUPER_BLOCK];
        decode_block(run->from, block, y);
        for (size_t i = 0; i < from.block_length; i++, out += to.block_bytes)
            if (!write_element(run->to, out, y[i])) return false;
    }
    return true;
}
