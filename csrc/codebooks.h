/* The codebooks of the IQ1, IQ2 and IQ3 types, and the lists through which the encoders search them. */
#ifndef APR_CODEBOOKS_H
#define APR_CODEBOOKS_H

#include "blocks.h"

#pragma GCC visibility push(hidden)

/* Each entry is a codeword of eight or four signed bytes. IQ1_M uses IQ1_S's codebook, which is in eighths:
 * -8, 0 and 8 stand for -1, 0 and 1. */
extern const uint64_t apr_iq1_s_codebook[2048], apr_iq2_xxs_codebook[256], apr_iq2_xs_codebook[512],
    apr_iq2_s_codebook[1024];
extern const uint32_t apr_iq3_xxs_codebook[256], apr_iq3_s_codebook[512];

/* Byte i of an entry is all ones if bit i of its index is set. In the second table, the eighth bit is the one
 * that makes the number of set bits even. */
extern const uint64_t apr_sign_masks[256], apr_even_sign_masks[128];

typedef struct {
    const void *codewords;
    int size;        /* codewords */
    int dimension;   /* elements in each: 8 or 4 */
    int level_count; /* values that an element may have: 3 or 8 */
    float levels[8]; /* those values, rising and almost evenly spaced */
    int list_length; /* in apr_neighbours */
} apr_codebook;

enum { MAX_LIST_LENGTH = 32 };

static const apr_codebook CODEBOOKS[APR_TYPE_COUNT] = {
    [APR_IQ1_S] = {apr_iq1_s_codebook, 2048, 8, 3, {-8, 0, 8}, 32},
    [APR_IQ1_M] = {apr_iq1_s_codebook, 2048, 8, 3, {-8, 0, 8}, 32},
    [APR_IQ2_XXS] = {apr_iq2_xxs_codebook, 256, 8, 3, {8, 25, 43}, 16},
    [APR_IQ2_XS] = {apr_iq2_xs_codebook, 512, 8, 3, {8, 25, 43}, 16},
    [APR_IQ2_S] = {apr_iq2_s_codebook, 1024, 8, 3, {8, 25, 43}, 16},
    [APR_IQ3_XXS] = {apr_iq3_xxs_codebook, 256, 4, 8, {4, 12, 20, 28, 36, 44, 52, 62}, 16},
    [APR_IQ3_S] = {apr_iq3_s_codebook, 512, 4, 8, {1, 3, 5, 7, 9, 11, 13, 15}, 16},
};

/* Rounding each element of a vector to a level gives a lattice point, which is usually not a codeword. A
 * point is numbered by its levels' numbers, as digits in base level_count, with the first element's lowest.
 * A pattern is a codeword in 16 bits: its levels' numbers, in 16 / dimension bits each. */
enum { MAX_POINTS = 6561 };
typedef struct {
    /* For each point, the patterns of the list_length nearest codewords, nearest first. Reading a whole
     * vector from any list stays inside the array. */
    _Alignas(CACHE_LINE) uint16_t lists[MAX_POINTS * MAX_LIST_LENGTH];
    uint16_t index_of_pattern[1 << 16];
} apr_neighbours;

/* Computed at the first call for each codebook. Any thread may call it. */
const apr_neighbours *apr_neighbours_of(apr_type type);

#pragma GCC visibility pop

#endif
