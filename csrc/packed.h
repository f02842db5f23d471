/* The weights of checkpoints that other tools quantized: small codes, with their scales in other tensors. */
#ifndef APR_PACKED_H
#define APR_PACKED_H

#include "apr.h"

/* Where the codes of a matrix lie. Each row starts at a whole byte. */
typedef enum {
    APR_PACKED_E4M3,         /* a byte each, which needs no levels and must not be NaN */
    APR_PACKED_BYTES,        /* a byte each */
    APR_PACKED_NIBBLES,      /* two to a byte, the low one first */
    APR_PACKED_NIBBLES_HIGH, /* two to a byte, the high one first */
    /* In these, a 32-bit word holds one column of four or eight rows. */
    APR_PACKED_BYTES_DOWN,
    APR_PACKED_NIBBLES_DOWN,
    APR_PACKED_NIBBLES_AWQ, /* the even rows first, and then the odd ones */
    APR_PACKING_COUNT,
} apr_packing;

/* Some rows of a matrix whose elements are (levels[code] - zero) * scale + offset. */
typedef struct {
    apr_packing packing;
    const void *codes;
    size_t rows, columns;
    uint32_t increment; /* added to each word of the packings that have words */
    const void *levels; /* a float32 for each code */
    /* Each is `groups` float32 for every `block_rows` rows. The first of those blocks lacks `skipped` rows.
     */
    const void *scales, *zeros; /* `zeros` may be NULL, and must be for E4M3 */
    size_t groups, block_rows, skipped;
    /* A column's group is in `group_index`, as uint32, or if that is NULL it is column / group_length. */
    const void *group_index;
    size_t group_length;
    float offset;
} apr_packed;

/* Writes the rows as float32. False, with nothing written, if `group_index` names a group that is absent. */
bool apr_decode_packed(const apr_packed *matrix, void *dst);

/* Makes blocks of Q4_0, MXFP4 or NVFP4 from nibbles, the low one first, and from scales that are already in
 * the block's format. Each block's scales serve `repeat` blocks in a row. */
void apr_repack(apr_type type, const void *codes, const void *scales, size_t repeat, void *dst,
                size_t blocks);

typedef void apr_packed_kernel(const apr_packed *matrix, uint8_t *dst);

#endif
