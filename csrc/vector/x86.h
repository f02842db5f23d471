/* The operations on sixteen bytes, which AVX2 and AVX-512 share. */

INLINE vbytes lesser_bytes(vbytes a, vbytes b) { return (vbytes)_mm_min_epu8((__m128i)a, (__m128i)b); }
INLINE vbytes look_up(vbytes table, vbytes index) {
    return (vbytes)_mm_shuffle_epi8((__m128i)table, (__m128i)index);
}
INLINE uint32_t gather_bit(vbytes v, int bit) {
    return (uint32_t)_mm_movemask_epi8(_mm_slli_epi16((__m128i)v, 7 - bit));
}
INLINE float read_f16(const void *from) {
    return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(read_u16(from))));
}

INLINE void zip(vbytes a, vbytes b, size_t item_size, vbytes *low, vbytes *high) {
    __m128i x = (__m128i)a, y = (__m128i)b;
    *low = (vbytes)(item_size == 1   ? _mm_unpacklo_epi8(x, y)
                    : item_size == 2 ? _mm_unpacklo_epi16(x, y)
                                     : _mm_unpacklo_epi32(x, y));
    *high = (vbytes)(item_size == 1   ? _mm_unpackhi_epi8(x, y)
                     : item_size == 2 ? _mm_unpackhi_epi16(x, y)
                                      : _mm_unpackhi_epi32(x, y));
}

INLINE void unzip(vbytes a, vbytes b, vbytes *even, vbytes *odd) {
    __m128i x = (__m128i)a, y = (__m128i)b, low = _mm_set1_epi16(0xFF);
    *even = (vbytes)_mm_packus_epi16(x & low, y & low);
    *odd = (vbytes)_mm_packus_epi16(_mm_srli_epi16(x, 8), _mm_srli_epi16(y, 8));
}

INLINE void stream_bytes(void *to, vbytes v) { _mm_stream_si128(to, (__m128i)v); }
INLINE void finish_streaming(void) { _mm_sfence(); }

#include "x86_integers.h"
