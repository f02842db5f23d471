/* CRC32 by carry-less multiplication, included once for each width. Parameters:
 *
 *   KERNEL           the function to define
 *   WIDTH            a vector's size in bytes
 *   FOLD(v, by)      in each 16 bytes, the product of the low halves xor the product of the high halves
 *   FINISH           the kernel for what is left
 *
 * A fold moves bytes onto later ones without changing the CRC, until one vector stands for them all. */

uint32_t KERNEL(uint32_t state, const uint8_t *data, size_t size) {
    typedef uint64_t vector __attribute__((vector_size(WIDTH)));
    enum { STREAMS = 8, STEP = STREAMS * WIDTH }; /* enough to hide the multiplier's latency */
    enum { AHEAD = 8 << 10 };
    if (size < STEP + WIDTH) return FINISH(state, data, size);

    const size_t unaligned = -(uintptr_t)data % WIDTH;
    state = FINISH(state, data, unaligned);
    data += unaligned;
    size -= unaligned;

    vector far, near, next, streams[STREAMS];
    for (int i = 0; i < WIDTH / 8; i++) {
        far[i] = apr_crc32_folds[__builtin_ctz(STEP)][i % 2];
        near[i] = apr_crc32_folds[__builtin_ctz(WIDTH)][i % 2];
    }
    UNROLL for (int i = 0; i < STREAMS; i++)
        memcpy(&streams[i], data + i * WIDTH, WIDTH);
    streams[0] ^= (vector){state};
    for (data += STEP, size -= STEP; size >= STEP; data += STEP, size -= STEP) {
        UNROLL for (int i = 0; i < STREAMS; i++) {
            /* The CPU's own prefetching stops at each page. Reaching past the end is harmless. */
            if (i * WIDTH % 64 == 0)
                __builtin_prefetch((const void *)((uintptr_t)data + AHEAD + i * WIDTH), 0, 2);
            memcpy(&next, data + i * WIDTH, WIDTH);
            streams[i] = (vector)FOLD(streams[i], far) ^ next;
        }
    }
    vector all = streams[0];
    UNROLL for (int i = 1; i < STREAMS; i++)
        all = (vector)FOLD(all, near) ^ streams[i];
    for (; size >= WIDTH; data += WIDTH, size -= WIDTH) {
        memcpy(&next, data, WIDTH);
        all = (vector)FOLD(all, near) ^ next;
    }
    return FINISH(FINISH(0, (const uint8_t *)&all, WIDTH), data, size);
}

#undef KERNEL
#undef WIDTH
#undef FOLD
#undef FINISH
