/* One token's way through the layers of a Llama-like decoder. Values are float32, and of any alignment. */
#ifndef APR_DECODER_H
#define APR_DECODER_H

#include "apr.h"

/* The width of the model, of an MLP and of a head is a multiple of this, and so fills whole vectors. */
enum { APR_WIDTH_STEP = 16 };

typedef struct {
    apr_type type;
    const void *weights, *bias; /* the bias may be NULL */
} apr_matrix;

typedef struct {
    const void *weight; /* NULL for no norm at all */
    float epsilon;
} apr_norm;

enum { APR_QUERY, APR_KEY, APR_VALUE, APR_OUTPUT, APR_GATE, APR_UP, APR_DOWN, APR_MATRICES };
enum { APR_ATTENTION_NORM, APR_QUERY_NORM, APR_KEY_NORM, APR_MLP_NORM, APR_NORMS };

typedef struct {
    apr_matrix matrices[APR_MATRICES];
    apr_norm norms[APR_NORMS];
    bool rotates; /* whether its queries and keys get the rotary embedding */
} apr_layer;

typedef struct {
    const apr_layer *layers;
    size_t depth, width, inner, heads, groups, head_size; /* `groups` of keys and values divides `heads` */
    float attention_scale, residual_scale;
} apr_decoder;

typedef struct {
    void *hidden;          /* the token's embedding, and afterwards the last layer's output */
    const void *cos, *sin; /* for one head */
    void *cache;           /* [depth][keys, values][groups][capacity][head_size] */
    size_t position, capacity;
} apr_token;

/* Also stores the token's keys and values at its position. Products round their activations to 8 bits.
 * False if there is no memory. */
bool apr_decode_token(const apr_decoder *decoder, const apr_token *token, size_t threads, apr_team *team);

/* Each backend's kernels for it. */
typedef struct {
    /* y = weight * x / sqrt(mean(x * x) + epsilon). y may be x. */
    void (*normalize)(const apr_norm *norm, const uint8_t *x, uint8_t *y, size_t width);
    /* A head's rotary embedding, in place. Element i pairs with the one half a head later. */
    void (*rotate)(uint8_t *x, const uint8_t *cos, const uint8_t *sin, size_t size);
    /* One head's attention to `length` keys and values of a float type. y may not be the query.
     * Meanwhile it prefetches as many bytes as the keys have from `upcoming`, unless that is NULL. */
    void (*attend)(apr_type type, const uint8_t *query, const uint8_t *keys, const uint8_t *values,
                   uint8_t *y, size_t length, size_t size, float scale, const uint8_t *upcoming);
    void (*swiglu)(uint8_t *gate, const uint8_t *up, size_t width);        /* gate = silu(gate) * up */
    void (*add)(uint8_t *y, const uint8_t *x, float factor, size_t width); /* y += factor * x */
} apr_decoder_kernels;

#endif
