/* The vector operations on AVX-512 F, BW, DQ and VL. */

#define LANES 16
#include "types.h"
#include "x86.h"
typedef __mmask16 vmask;

INLINE vfloat splat(float value) { return _mm512_set1_ps(value); }
INLINE vfloat read_f16s(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vfloat read_bf16s(const void *from) {
    return (vfloat)((vuint)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}
INLINE __m256i to_f16(vfloat v) { return _mm512_maskz_cvtps_ph(0xFFFF, v, _MM_FROUND_TO_NEAREST_INT); }
INLINE void write_f16s(void *to, vfloat v) { _mm256_storeu_si256(to, to_f16(v)); }
INLINE void write_top_halves(void *to, vuint v) {
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)(v >> 16)));
}
INLINE void stream_floats(void *to, vfloat v) {
    _mm_stream_ps(to, _mm512_castps512_ps128(v));
    _mm_stream_ps((float *)to + 4, _mm512_extractf32x4_ps(v, 1));
    _mm_stream_ps((float *)to + 8, _mm512_extractf32x4_ps(v, 2));
    _mm_stream_ps((float *)to + 12, _mm512_extractf32x4_ps(v, 3));
}

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vfloat lesser(vfloat a, vfloat b) { return _mm512_min_ps(a, b); }
INLINE vfloat greater(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE vuint greater_uints(vuint a, vuint b) { return (vuint)_mm512_max_epu32((__m512i)a, (__m512i)b); }
INLINE vfloat square_root(vfloat v) { return _mm512_sqrt_ps(v); }

INLINE vint truncated(vfloat v) { return (vint)_mm512_cvttps_epi32(v); }
INLINE vfloat nearest(vfloat v) {
    return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
INLINE vfloat nearest_f16(vfloat v) { return _mm512_cvtph_ps(to_f16(v)); }
INLINE vuint f16_bits(vfloat v) { return (vuint)_mm512_cvtepu16_epi32(to_f16(v)); }

INLINE vmask less(vfloat a, vfloat b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
INLINE vmask equal(vfloat a, vfloat b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
INLINE vfloat pick(vmask mask, vfloat if_set, vfloat otherwise) {
    return _mm512_mask_blend_ps(mask, otherwise, if_set);
}
INLINE unsigned mask_bits(vmask mask) { return mask; }

INLINE vfloat look_up_4(const float table[4], vuint index) {
    return _mm512_permutevar_ps(_mm512_broadcast_f32x4(_mm_loadu_ps(table)), (__m512i)index);
}
INLINE vfloat look_up_8(const float table[8], vuint index) {
    return _mm512_permutexvar_ps((__m512i)index, _mm512_broadcast_f32x8(_mm256_loadu_ps(table)));
}

INLINE void exchange(vfloat *a, vfloat *b, int span) {
    __m512 x = *a, y = *b;
    if (span == 8) {
        *a = _mm512_shuffle_f32x4(x, y, 0x44);
        *b = _mm512_shuffle_f32x4(x, y, 0xEE);
    } else if (span == 4) {
        *a = _mm512_mask_shuffle_f32x4(x, 0xF0F0, y, y, 0xA0);
        *b = _mm512_mask_shuffle_f32x4(y, 0x0F0F, x, x, 0xF5);
    } else if (span == 2) {
        *a = _mm512_shuffle_ps(x, y, 0x44);
        *b = _mm512_shuffle_ps(x, y, 0xEE);
    } else {
        *a = _mm512_mask_moveldup_ps(x, 0xAAAA, y);
        *b = _mm512_mask_movehdup_ps(y, 0x5555, x);
    }
}

INLINE vint widen(vbytes v, int part) { return (void)part, (vint)_mm512_cvtepi8_epi32((__m128i)v); }

INLINE vfloat look_up_level(const int8_t table[16], vuint index) {
    return _mm512_permutexvar_ps((__m512i)index, to_float(widen(read_bytes(table), 0)));
}

/* Sixteen lanes hold every value that a nibble can stand for, and the permutation ignores higher bits. */
INLINE vfloat scale_nibbles(const uint8_t *bytes, bool high, int part, int zero, float scale, float offset) {
    const vfloat levels = (vfloat){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} - (float)zero;
    const vuint pairs = (vuint)_mm512_cvtepu8_epi32((__m128i)read_bytes(bytes + 16 * part));
    return _mm512_permutexvar_ps((__m512i)(high ? pairs >> 4 : pairs),
                                 fused(levels, splat(scale), splat(offset)));
}

INLINE void narrow(const vint v[PER_BLOCK], vbytes *low, vbytes *high) {
    *low = (vbytes)_mm512_cvtepi32_epi8((__m512i)v[0]);
    *high = (vbytes)_mm512_cvtepi32_epi8((__m512i)v[1]);
}
