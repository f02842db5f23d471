/* The vectors of the 8-bit product, given CODES: the weights of one row that are multiplied at once. */

typedef uint8_t vcodes __attribute__((vector_size(CODES)));
typedef uint32_t vcode_words __attribute__((vector_size(CODES)));
typedef uint64_t vcode_longs __attribute__((vector_size(CODES)));
/* These two have a lane for every four codes. */
typedef int32_t vdots __attribute__((vector_size(CODES)));
typedef float vsums __attribute__((vector_size(CODES)));

/* A vint as 16-bit sums. */
typedef int16_t vpairs __attribute__((vector_size(4 * LANES)));

UNALIGNED_ACCESS(codes, vcodes)
UNALIGNED_ACCESS(sums, vsums)
