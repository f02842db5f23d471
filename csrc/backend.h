/* The dispatch table. Each backend fills one, and all give the same bytes. */
#ifndef APR_BACKEND_H
#define APR_BACKEND_H

#include "blocks.h"

/* False if the target cannot hold some element; what was written is then of no use. */
typedef bool apr_run_kernel(const apr_run *run);
typedef void apr_plane_kernel(const uint8_t *src, uint8_t *dst, size_t words, size_t width, bool rotate);
/* Takes and returns the CRC's register, which is the checksum inverted. */
typedef uint32_t apr_crc_kernel(uint32_t state, const uint8_t *data, size_t size);

typedef struct {
    const char *name;
    apr_run_kernel *quantize; /* F32, F16 or BF16 to a 32-element type, by plain rounding */
    apr_run_kernel *search;   /* the same to a K type, or to any 4- or 5-bit type with importance */
    apr_run_kernel *decode;   /* a block type, F32, F16 or BF16 to one of those three */
} apr_backend;

extern const apr_backend apr_scalar, apr_avx2, apr_avx512, apr_neon;

const apr_backend *apr_active_backend(void);

/* The scalar reference. The other backends hand it what is too short to fill a vector. */
apr_run_kernel apr_scalar_quantize, apr_scalar_search, apr_scalar_decode;
apr_crc_kernel apr_crc32_tables;
void apr_crc32_init(void);

/* `count` elements of a run, from `start`. */
INLINE apr_run part_of(const apr_run *run, size_t start, size_t count) {
    apr_run part = *run;
    part.src = (const uint8_t *)run->src + bytes_of(run->from, start);
    part.dst = (uint8_t *)run->dst + bytes_of(run->to, start);
    part.count = count;
    if (part.importance.values) part.importance.first = (part.importance.first + start) % part.importance.columns;
    return part;
}

#endif
