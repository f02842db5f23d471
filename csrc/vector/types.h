/* The vector types, given LANES. C's operators work on them lane by lane, and a cast keeps the bits.
 *
 * avx2.h, avx512.h and neon.h define the same operations on them. portable.h has those that the search needs
 * and says what they mean; neon.h explains the others. */

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vuint __attribute__((vector_size(4 * LANES)));

/* Sixteen bytes on every ISA, such as the codes of half a block, and two wider views of them. */
typedef uint8_t vbytes __attribute__((vector_size(16)));
typedef uint16_t vhalves __attribute__((vector_size(16)));
typedef uint32_t vwords __attribute__((vector_size(16)));

/* How many vectors 16 elements fill, and how many a block of 32. */
enum { PER_HALF = 16 / LANES, PER_BLOCK = BLOCK / LANES };

UNALIGNED_ACCESS(floats, vfloat)
UNALIGNED_ACCESS(bytes, vbytes)

INLINE vfloat magnitude(vfloat v) { return (vfloat)((vuint)v & 0x7FFFFFFF); }
INLINE vfloat to_float(vint v) { return __builtin_convertvector(v, vfloat); }
INLINE vfloat from_bits(vuint v) { return (vfloat)v; }
INLINE vuint float_bits(vfloat v) { return (vuint)v; }
