/* The operations that the search needs, on "vectors" of one lane. With these it runs on any CPU. */

#define LANES 1
typedef float vfloat;
typedef int32_t vint;
typedef uint32_t vuint;
typedef bool vmask;

INLINE vfloat splat(float value) { return value; }
INLINE vfloat read_floats(const void *from) { return read_f32(from); }
INLINE void write_floats(void *to, vfloat v) { write_f32(to, v); }
INLINE vfloat read_f16s(const void *from) { return read_element(APR_F16, from, 0); }
INLINE vfloat read_bf16s(const void *from) { return read_element(APR_BF16, from, 0); }

/* a * b + c, rounded once. */
INLINE vfloat fused(vfloat a, vfloat b, vfloat c) {
#ifndef __FP_FAST_FMAF
    /* The library's emulation is very slow. Going through double rounds twice, which can only matter when
     * the first result lies halfway between two floats, or among the subnormals. */
    double wide = (double)a * b + c;
    if ((read_u64(&wide) & 0x1FFFFFFF) != 0x10000000 && (fabs(wide) >= 0x1p-126 || wide == 0))
        return (float)wide;
#endif
    return fmaf(a, b, c);
}

/* ISAs disagree on which zero, and on what NaN, these two give. Stored bytes must depend on neither. */
INLINE vfloat lesser(vfloat a, vfloat b) { return a < b ? a : b; }
INLINE vfloat greater(vfloat a, vfloat b) { return a > b ? a : b; }
INLINE vfloat magnitude(vfloat v) { return fabsf(v); }
INLINE vfloat square_root(vfloat v) { return sqrtf(v); }

/* To the nearest integer, ties to even, for magnitudes below 2^22. */
INLINE vfloat nearest(vfloat v) { return (v + 0x1.8p23f) - 0x1.8p23f; }
INLINE vfloat nearest_f16(vfloat v) { return widen_f16(narrow_f16(v)); }
INLINE vuint f16_bits(vfloat v) { return narrow_f16(v); }
INLINE vfloat to_float(vint v) { return (float)v; }
INLINE vint truncated(vfloat v) { return (vint)v; }
INLINE vfloat from_bits(vuint v) { return float_of(v); }
INLINE vuint float_bits(vfloat v) { return bits_of(v); }

/* The table's entry for the low byte of `index`, which is below 16. */
INLINE vfloat look_up_level(const int8_t table[16], vuint index) { return table[index & 15]; }

INLINE vmask less(vfloat a, vfloat b) { return a < b; }
INLINE vfloat pick(vmask mask, vfloat if_set, vfloat otherwise) { return mask ? if_set : otherwise; }
/* Bit i is lane i of the mask. */
INLINE unsigned mask_bits(vmask mask) { return mask; }

/* The table's entry for the low two or three bits of `index`. */
INLINE vfloat look_up_4(const float table[4], vuint index) { return table[index & 3]; }
INLINE vfloat look_up_8(const float table[8], vuint index) { return table[index & 7]; }

/* Swap the lanes of `a` whose index has the bit `span` with the lanes of `b` whose index lacks it. */
INLINE void exchange(vfloat *a, vfloat *b, int span) { (void)a, (void)b, (void)span; }
