/* The vector operations on AVX2, FMA and F16C. */

#define LANES 8
#include "types.h"
#include "x86.h"
typedef __m256 vmask;

INLINE vfloat splat(float value) { return _mm256_set1_ps(value); }
INLINE vfloat read_f16s(const void *from) { return _mm256_cvtph_ps((__m128i)read_bytes(from)); }
INLINE vfloat read_bf16s(const void *from) {
    return (vfloat)((vuint)_mm256_cvtepu16_epi32((__m128i)read_bytes(from)) << 16);
}
INLINE void write_f16s(void *to, vfloat v) {
    write_bytes(to, (vbytes)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void write_top_halves(void *to, vuint v) {
    __m256i halves = (__m256i)(v >> 16);
    write_bytes(
        to, (vbytes)_mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}
INLINE void stream_floats(void *to, vfloat v) {
    _mm_stream_ps(to, _mm256_castps256_ps128(v));
    _mm_stream_ps((float *)to + 4, _mm256_extractf128_ps(v, 1));
}

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vfloat lesser(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }
INLINE vfloat greater(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
INLINE vuint greater_uints(vuint a, vuint b) { return (vuint)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE vfloat square_root(vfloat v) { return _mm256_sqrt_ps(v); }

INLINE vint truncated(vfloat v) { return (vint)_mm256_cvttps_epi32(v); }
INLINE vfloat nearest(vfloat v) { return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE vfloat nearest_f16(vfloat v) { return _mm256_cvtph_ps(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
INLINE vuint f16_bits(vfloat v) {
    return (vuint)_mm256_cvtepu16_epi32(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vmask less(vfloat a, vfloat b) { return _mm256_cmp_ps(a, b, _CMP_LT_OQ); }
INLINE vmask equal(vfloat a, vfloat b) { return _mm256_cmp_ps(a, b, _CMP_EQ_OQ); }
INLINE vfloat pick(vmask mask, vfloat if_set, vfloat otherwise) {
    return _mm256_blendv_ps(otherwise, if_set, mask);
}
INLINE unsigned mask_bits(vmask mask) { return (unsigned)_mm256_movemask_ps(mask); }

INLINE vfloat look_up_4(const float table[4], vuint index) {
    return _mm256_permutevar_ps(_mm256_set_m128(_mm_loadu_ps(table), _mm_loadu_ps(table)), (__m256i)index);
}
INLINE vfloat look_up_8(const float table[8], vuint index) {
    return _mm256_permutevar8x32_ps(read_floats(table), (__m256i)index);
}

INLINE void exchange(vfloat *a, vfloat *b, int span) {
    __m256 x = *a, y = *b;
    if (span == 4) {
        *a = _mm256_permute2f128_ps(x, y, 0x20);
        *b = _mm256_permute2f128_ps(x, y, 0x31);
    } else if (span == 2) {
        *a = _mm256_shuffle_ps(x, y, 0x44);
        *b = _mm256_shuffle_ps(x, y, 0xEE);
    } else {
        *a = _mm256_blend_ps(x, _mm256_moveldup_ps(y), 0xAA);
        *b = _mm256_blend_ps(_mm256_movehdup_ps(x), y, 0xAA);
    }
}

INLINE vint widen(vbytes v, int part) {
    return (vint)_mm256_cvtepi8_epi32(part ? _mm_unpackhi_epi64((__m128i)v, (__m128i)v) : (__m128i)v);
}

/* The index goes to each lane's top byte, where the looked-up level has its sign in place. */
INLINE vfloat look_up_level(const int8_t table[16], vuint index) {
    const __m256i both_halves = _mm256_broadcastsi128_si256((__m128i)read_bytes(table));
    return to_float((vint)_mm256_shuffle_epi8(both_halves, (__m256i)(index << 24)) >> 24);
}

INLINE vfloat scale_nibbles(const uint8_t *bytes, bool high, int part, int zero, float scale, float offset) {
    const vint pairs = (vint)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)read_u64(bytes + 8 * part)));
    const vfloat lowest = zero ? fused(splat((float)-zero), splat(scale), splat(offset)) : splat(offset);
    return fused(to_float(high ? pairs >> 4 : pairs & 15), splat(scale), lowest);
}

INLINE void narrow(const vint v[PER_BLOCK], vbytes *low, vbytes *high) {
    __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]),
                                        _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]));
    packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    *low = (vbytes)_mm256_castsi256_si128(packed);
    *high = (vbytes)_mm256_extracti128_si256(packed, 1);
}
