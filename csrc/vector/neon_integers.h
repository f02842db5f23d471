/* The operations of the 8-bit product on NEON. */

#define CODES 16
#include "integer_types.h"

enum { ZERO_OF_BYTES = 0 }; /* Both factors are signed. */

/* The compiler must not regroup the sums that lead to this value, which would take more registers. */
#define KEEP_IN_REGISTER(vector) __asm__("" : "+w"(vector))

/* A vector of one slice of sixteen codes takes only the first of two. */
INLINE vcodes repeated_bytes(vbytes v) { return v; }
INLINE vcodes joined(vbytes first, vbytes second) { return (void)second, first; }
/* Each index is below 16, and picks a byte of its own slice of the table. */
INLINE vcodes look_up_codes(vcodes table, vcodes index) { return vqtbl1q_u8(table, index); }

/* Runs of eight or of four codes, each from an address of its own. */
INLINE vcodes gather_eights(const uint64_t *const from[2]) {
    return (vcodes)(uint64x2_t){*from[0], *from[1]};
}
INLINE vcodes gather_fours(const uint32_t *const from[4]) {
    return (vcodes)(uint32x4_t){*from[0], *from[1], *from[2], *from[3]};
}

/* In each lane, the value for its four codes, where `group` codes share one. */
INLINE vsums spread_floats(const float *values, int group) { return (void)group, vdupq_n_f32(*values); }
INLINE vsums fused_sums(vsums a, vsums b, vsums c) { return vfmaq_f32(c, a, b); }
INLINE float total_of(vsums v) { return vaddvq_f32(v); }

/* A vint holds two vcodes on AVX-512, and elsewhere one, which is then given twice. */
INLINE vint fill_vector(vcodes first, vcodes last) { return (void)last, (vint)first; }
/* As spread_floats, for a whole vfloat, from value number `first` of those in registers. */
INLINE vfloat spread_factors(const vsums *factors, int first, int group) {
    return (void)group, vdupq_n_f32(factors[first / 4][first % 4]);
}
INLINE vsums fold_sums(vfloat v) { return v; }

/* Add to each lane the products of its four codes. This is sdot as machine code, so that the rest of a kernel
 * can be compiled for CPUs without it: clang 14 has no way to allow one instruction alone. */
__asm__(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
        ".set .Lnumber_of_v\\n, \\n\n"
        ".endr");
#define DOT_INSTRUCTION(sums, codes, x)                                                          \
    __asm__(".inst 0x4e809400 | .Lnumber_of_%0 | (.Lnumber_of_%1 << 5) | (.Lnumber_of_%2 << 16)" \
            : "+w"(sums)                                                                         \
            : "w"(codes), "w"(x))

/* The same in two steps: sums of two products in 16 bits, and sums of two of those in 32. */
INLINE vpairs multiply_pairs(vint codes, vint x) {
    const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)x;
    return (vpairs)vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
}
INLINE vint add_pairs(vpairs v) { return vpaddlq_s16((int16x8_t)v); }
INLINE vdots dots_by_pairs(vcodes codes, vcodes x) { return add_pairs(multiply_pairs((vint)codes, (vint)x)); }
