/* Checks and dispatches the decoding of packed weights, and repacks those that fit a block type. */
#include "packed.h"

#include "backend.h"

bool apr_decode_packed(const apr_packed *matrix, void *dst) {
    const uint8_t *index = matrix->group_index;
    for (size_t column = 0; index && column < matrix->columns; column++)
        if (read_u32(index + 4 * column) >= matrix->groups) return false;
    apr_active_backend()->decode_packed(matrix, dst);
    return true;
}

/* In a ggml block, byte i of a group holds the group's element i and the element half a group later. */
INLINE void pair_halves(const uint8_t *restrict codes, uint8_t *restrict out, size_t bytes) {
    for (size_t i = 0; i < bytes / 2; i++) {
        const uint8_t early = codes[i], late = codes[i + bytes / 2];
        out[2 * i] = (uint8_t)((early & 15) | late << 4);
        out[2 * i + 1] = (uint8_t)(early >> 4 | (late & 0xF0));
    }
}

INLINE void repack_as(apr_type type, const uint8_t *codes, const uint8_t *scales, size_t repeat, uint8_t *out,
                      size_t blocks) {
    const size_t code_bytes = length_of(type) / 2, scale_bytes = LAYOUTS[type].block_bytes - code_bytes;
    const size_t group_bytes = type == APR_NVFP4 ? 8 : 16;
    for (size_t block = 0, used = 0; block < blocks; block++) {
        memcpy(out, scales, scale_bytes);
        out += scale_bytes;
        for (size_t at = 0; at < code_bytes; at += group_bytes, codes += group_bytes, out += group_bytes)
            pair_halves(codes, out, group_bytes);
        if (++used == repeat) used = 0, scales += scale_bytes;
    }
}

void apr_repack(apr_type type, const void *codes, const void *scales, size_t repeat, void *dst,
                size_t blocks) {
    if (type == APR_Q4_0) repack_as(APR_Q4_0, codes, scales, repeat, dst, blocks);
    if (type == APR_MXFP4) repack_as(APR_MXFP4, codes, scales, repeat, dst, blocks);
    if (type == APR_NVFP4) repack_as(APR_NVFP4, codes, scales, repeat, dst, blocks);
}
