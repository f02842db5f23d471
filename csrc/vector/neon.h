/* The vector operations on NEON, which every 64-bit ARM CPU has. */

#define LANES 4
#include "types.h"
typedef uint32x4_t vmask;

INLINE vfloat splat(float value) { return vdupq_n_f32(value); }
INLINE vfloat read_f16s(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE vfloat read_bf16s(const void *from) {
    return (vfloat)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16);
}
INLINE float read_f16(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(read_u16(from))))[0];
}
INLINE void write_f16s(void *to, vfloat v) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(v))); }
/* The upper 16 bits of each lane. */
INLINE void write_top_halves(void *to, vuint v) { vst1_u8(to, vreinterpret_u8_u16(vshrn_n_u32(v, 16))); }
/* Write past the caches, to a multiple of 16. ARM cores do that unasked when they see whole lines written. */
INLINE void stream_floats(void *to, vfloat v) { write_floats(to, v); }
INLINE void stream_bytes(void *to, vbytes v) { memcpy(to, &v, sizeof v); }
INLINE void finish_streaming(void) {}

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
INLINE vfloat lesser(vfloat a, vfloat b) { return vminq_f32(a, b); }
INLINE vfloat greater(vfloat a, vfloat b) { return vmaxq_f32(a, b); }
INLINE vuint greater_uints(vuint a, vuint b) { return vmaxq_u32(a, b); }
INLINE vfloat square_root(vfloat v) { return vsqrtq_f32(v); }

INLINE vint truncated(vfloat v) { return vcvtq_s32_f32(v); }
INLINE vfloat nearest(vfloat v) { return vrndnq_f32(v); }
INLINE vfloat nearest_f16(vfloat v) { return vcvt_f32_f16(vcvt_f16_f32(v)); }
INLINE vuint f16_bits(vfloat v) { return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(v))); }

INLINE vmask less(vfloat a, vfloat b) { return vcltq_f32(a, b); }
INLINE vmask equal(vfloat a, vfloat b) { return vceqq_f32(a, b); }
INLINE vfloat pick(vmask mask, vfloat if_set, vfloat otherwise) { return vbslq_f32(mask, if_set, otherwise); }
INLINE unsigned mask_bits(vmask mask) { return vaddvq_u32(mask & (vmask){1, 2, 4, 8}); }

/* The numbers of the four bytes of each lane's entry in a table of floats. */
INLINE vbytes entry_bytes(vuint index) { return (vbytes)(index * 0x04040404 + 0x03020100); }
INLINE vfloat look_up_4(const float table[4], vuint index) {
    return (vfloat)vqtbl1q_u8(read_bytes(table), entry_bytes(index & 3));
}
INLINE vfloat look_up_8(const float table[8], vuint index) {
    const uint8x16x2_t bytes = {{read_bytes(table), read_bytes(table + 4)}};
    return (vfloat)vqtbl2q_u8(bytes, entry_bytes(index & 7));
}

INLINE void exchange(vfloat *a, vfloat *b, int span) {
    vfloat x = *a, y = *b;
    *a = span == 2 ? (vfloat)vtrn1q_f64((float64x2_t)x, (float64x2_t)y) : (vfloat)vtrn1q_f32(x, y);
    *b = span == 2 ? (vfloat)vtrn2q_f64((float64x2_t)x, (float64x2_t)y) : (vfloat)vtrn2q_f32(x, y);
}

/* Vector number `part` of sixteen signed bytes. */
INLINE vint widen(vbytes v, int part) {
    int16x8_t half = part < 2 ? vmovl_s8(vget_low_s8((int8x16_t)v)) : vmovl_high_s8((int8x16_t)v);
    return part % 2 ? vmovl_high_s16(half) : vmovl_s16(vget_low_s16(half));
}

INLINE vfloat look_up_level(const int8_t table[16], vuint index) {
    return to_float((vint)vqtbl1q_u8(read_bytes(table), (vbytes)(index << 24)) >> 24);
}

/* Vector number `part` of (nibble - zero) * scale + offset, for the low or high nibbles of 16 bytes. */
INLINE vfloat scale_nibbles(const uint8_t *bytes, bool high, int part, int zero, float scale, float offset) {
    const vbytes codes = (high ? read_bytes(bytes) >> 4 : read_bytes(bytes) & 15) - (uint8_t)zero;
    return fused(to_float(widen(codes, part)), splat(scale), splat(offset));
}

INLINE vbytes narrow_half(const vint v[PER_HALF]) {
    return vuzp1q_u8((vbytes)vuzp1q_u16((uint16x8_t)v[0], (uint16x8_t)v[1]),
                     (vbytes)vuzp1q_u16((uint16x8_t)v[2], (uint16x8_t)v[3]));
}

/* A block's codes, each of which fits a signed byte, as bytes. */
INLINE void narrow(const vint v[PER_BLOCK], vbytes *low, vbytes *high) {
    *low = narrow_half(v);
    *high = narrow_half(v + PER_HALF);
}

INLINE vbytes lesser_bytes(vbytes a, vbytes b) { return vminq_u8(a, b); }
/* Each index is below 16. */
INLINE vbytes look_up(vbytes table, vbytes index) { return vqtbl1q_u8(table, index); }

/* Bit i of the result is bit `bit` of byte i. */
INLINE uint32_t gather_bit(vbytes v, int bit) {
    vbytes bits = vtstq_u8(v, vdupq_n_u8((uint8_t)(1 << bit))) &
                  (vbytes){1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    return vaddvq_u16((uint16x8_t)vzip1q_u8(bits, vextq_u8(bits, bits, 8)));
}

/* Interleave items of 1, 2 or 4 bytes: a0 b0 a1 b1 ... fill `low`, then `high`. */
INLINE void zip(vbytes a, vbytes b, size_t item_size, vbytes *low, vbytes *high) {
    if (item_size == 1) {
        *low = vzip1q_u8(a, b);
        *high = vzip2q_u8(a, b);
    } else if (item_size == 2) {
        *low = (vbytes)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b);
        *high = (vbytes)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b);
    } else {
        *low = (vbytes)vzip1q_u32((vuint)a, (vuint)b);
        *high = (vbytes)vzip2q_u32((vuint)a, (vuint)b);
    }
}

/* Undo the zip of single bytes. */
INLINE void unzip(vbytes a, vbytes b, vbytes *even, vbytes *odd) {
    *even = vuzp1q_u8(a, b);
    *odd = vuzp2q_u8(a, b);
}

#include "neon_integers.h"
