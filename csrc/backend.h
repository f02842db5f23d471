/* The dispatch table. Each backend fills one, and all give the same bytes. */
#ifndef APR_BACKEND_H
#define APR_BACKEND_H

#include "blocks.h"
#include "linear.h"

/* False if the target cannot hold some element; what was written is then of no use. */
typedef bool apr_run_kernel(const apr_run *run);
typedef void apr_plane_kernel(const uint8_t *src, uint8_t *dst, size_t words, size_t width, bool rotate);
typedef void apr_transpose_kernel(const uint8_t *src, size_t src_stride, uint8_t *dst, size_t rows,
                                  size_t columns, size_t item_size);

typedef struct {
    const char *name;
    apr_run_kernel *quantize; /* F32, F16 or BF16 to a 32-element type, by plain rounding */
    apr_run_kernel *search;   /* the same to a K type, or to any 4- or 5-bit type with importance */
    apr_run_kernel *decode;   /* a block type, F32, F16 or BF16 to one of those three */
    apr_plane_kernel *split_planes, *join_planes;
    apr_transpose_kernel *transpose;
    apr_product_kernel *multiply; /* the one kernel whose last bits differ, with the order of summation */
} apr_backend;

extern const apr_backend apr_scalar, apr_avx2, apr_avx512, apr_neon;

const apr_backend *apr_active_backend(void);

/* The scalar reference. The other backends hand it what is too short to fill a vector. */
apr_run_kernel apr_scalar_quantize, apr_scalar_decode;
apr_plane_kernel apr_scalar_split_planes, apr_scalar_join_planes;
apr_transpose_kernel apr_scalar_transpose;

/* `count` elements of a run, from `start`. */
INLINE apr_run part_of(const apr_run *run, size_t start, size_t count) {
    apr_run part = *run;
    part.src = (const uint8_t *)run->src + bytes_of(run->from, start);
    part.dst = (uint8_t *)run->dst + bytes_of(run->to, start);
    part.count = count;
    if (part.importance.values)
        part.importance.first = (part.importance.first + start) % part.importance.columns;
    return part;
}

#endif
