/* What the kernels offer to Python. Buffers may have any alignment and must not overlap. */
#ifndef APR_H
#define APR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "types/table.h"

#define APR_ENUMERATOR(name, ...) APR_##name,
typedef enum { APR_TYPES(APR_ENUMERATOR) APR_TYPE_COUNT } apr_type;

typedef struct {
    const char *name;
    int ggml_id;
    size_t block_length, block_bytes;
} apr_layout;

const apr_layout *apr_layout_of(apr_type type);
/* Whether a run can be converted to this type. Every type can be read. */
bool apr_is_writable(apr_type type);

/* Choose the best backend. Call it once, before anything below. */
void apr_init(void);
/* The backends that this CPU can run, slowest first; NULL past the last. */
const char *apr_backend_at(size_t index);
const char *apr_backend_name(void);
void apr_use_backend(size_t index);
/* Whether integer products may use VNNI or ARM's dot product, where the CPU has it. At first they may. */
void apr_allow_dot_instruction(bool allowed);

/* One weight for each column of a matrix, and the column at which a run of elements starts. */
typedef struct {
    const void *values; /* float32; NULL for no weights */
    size_t columns, first;
} apr_importance;

/* Error feedback within a block. It needs importance for exactly one block's columns. The types that use no
 * importance ignore it. */
typedef struct {
    /* The columns in the order of rounding. Those of each aligned run of 4, 8, 16 or 32 stay together. */
    const uint8_t *order;
    /* float32 [from][to]: the share of one column's error that is added to another. It is zero unless `to` is
     * rounded later. */
    const void *shares;
} apr_feedback;

/* `count` elements, in whole blocks of both types, to be converted from one type to the other. */
typedef struct {
    apr_type from, to;
    const void *src;
    void *dst;
    size_t count;
    apr_importance importance;
    const apr_feedback *feedback; /* or NULL */
    /* apr_recode sets these two for the kernels. */
    bool huge;         /* the output is too large to stay in the caches */
    const void *state; /* what the encoder's `prepare` made of the importance */
} apr_run;

/* An element that the target type cannot hold. */
typedef struct {
    size_t index;
    double value;
    bool out_of_memory; /* then no element is at fault */
} apr_fault;

/* Quantize, dequantize, cast or requantize. On failure, `fault` is the first one in the run. */
bool apr_recode(const apr_run *run, size_t threads, apr_fault *fault);
/* The index of the first of `count` blocks that holds NaN or infinity, as a value or a scale; else `count`.
 */
size_t apr_find_invalid(apr_type type, const void *blocks, size_t count);
/* Whether every weight is finite and not negative. */
bool apr_importance_is_valid(const apr_importance *importance);

/* y = x @ weights.T. x is `inputs` rows of float32 and the weights are `outputs` rows of blocks, all
 * `columns` long. y is float32, and its rows start `y_stride` elements apart. */
typedef struct {
    apr_type type;
    const void *x, *weights;
    void *y;
    size_t inputs, outputs, columns, y_stride;
    bool int8; /* x may be rounded to 8 bits, in blocks of 32 or 16 */
} apr_product;

/* Whether such a product does round x. It does not for float weights, nor on the scalar backend. */
bool apr_multiplies_integers(apr_type type);

/* Runs work(context) on each of several threads: GOMP_parallel, which OpenMP runtimes export. */
typedef void apr_team(void (*work)(void *), void *context, unsigned threads, unsigned flags);

/* Uses the team's threads if there is one, so that ours do not compete with them. y depends on neither. */
void apr_linear(const apr_product *product, size_t threads, apr_team *team);

/* A view of float32 values. The strides count elements. */
typedef struct {
    const void *values;
    size_t rows, columns, row_stride, column_stride;
} apr_view;

/* The most noise that a product may add to each matrix: about 0.014%, 0.7% or 3%. */
typedef enum { APR_FINE, APR_ROUGH, APR_COARSE } apr_precision;

/* y = a @ b.T, where a and b have the same number of columns and no count is zero. y is float32. */
typedef struct {
    apr_view a, b;
    void *y;
    size_t y_stride;
    apr_precision precision;
    bool accumulates; /* The product is added to y. */
    bool upper;       /* Only y's upper triangle is wanted, so what is below its diagonal is of no use. */
} apr_float_product;

/* Whether this backend has the rounded product. Only those of x86 do. */
bool apr_has_rounded_product(void);
/* Compute the product with both matrices rounded to integers; see rounded.h. The result does not depend on
 * the threads, and on the CPU only by whether it has VNNI. False if there is no such kernel, or no memory for
 * the rounded matrices. */
bool apr_multiply_rounded(const apr_float_product *product, size_t threads, apr_team *team);

enum { APR_LARGEST_HEAD = 256, APR_ATTENTION_STEP = 4 };

/* Causal attention in float32. Each group of heads shares its keys and values. No count is zero. */
typedef struct {
    const void *queries; /* [sequences][length][heads][key_size] */
    const void *keys;    /* [sequences][groups][length][key_size] */
    const void *values;  /* [sequences][groups][length][value_size] */
    void *results;       /* [sequences][length][heads][value_size] */
    size_t sequences, length, heads, groups, key_size, value_size;
    float scale;
} apr_attention;

/* Whether this backend has a kernel for these sizes. Only then may apr_attend be called. */
bool apr_can_attend(size_t length, size_t key_size, size_t value_size);
void apr_attend(const apr_attention *attention, size_t threads, apr_team *team);

/* The same for the last position alone, so that queries and results lack the axis of `length`. Keys and
 * values are BF16, and those of the groups start `capacity` positions apart. Both sizes are one multiple of
 * APR_WIDTH_STEP. */
void apr_attend_last(const apr_attention *attention, size_t capacity, size_t threads, apr_team *team);

uint32_t apr_crc32(uint32_t crc, const void *data, size_t size);
uint32_t apr_crc32_combine(uint32_t crc_a, uint32_t crc_b, uint64_t size_b);

/* Plane p is byte p of each of `words` words. `rotate` turns each word left by a bit; width 2 or 4 only. */
void apr_split_planes(const void *src, void *dst, size_t words, size_t width, bool rotate);
void apr_join_planes(const void *src, void *dst, size_t words, size_t width, bool rotate);

/* dst[c][r] = src[r][c] for a window of a matrix whose rows start `src_stride` bytes apart. */
void apr_transpose(const void *src, size_t src_stride, void *dst, size_t rows, size_t columns,
                   size_t item_size);

/* dst[rows][columns] += scale * left[rows][rank] * right[rank][columns], all float32 and of any alignment. */
void apr_add_product(void *dst, const void *left, const void *right, size_t rows, size_t rank, size_t columns,
                     float scale);

#endif
