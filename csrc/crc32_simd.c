/* CRC32 on the CPUs' own instructions. */
#include "crc32.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define BOTH_HALVES(multiply, type, v, by) \
    (multiply((type)v, (type)by, 0x00) ^ multiply((type)v, (type)by, 0x11))

BEGIN_TARGET("avx2,pclmul")
#define KERNEL apr_crc32_pclmul
#define WIDTH 16
#define FOLD(v, by) BOTH_HALVES(_mm_clmulepi64_si128, __m128i, v, by)
#define FINISH apr_crc32_tables
#include "kernels/fold.h"
END_TARGET

BEGIN_TARGET("avx2,pclmul,vpclmulqdq")
#define KERNEL apr_crc32_vpclmul256
#define WIDTH 32
#define FOLD(v, by) BOTH_HALVES(_mm256_clmulepi64_epi128, __m256i, v, by)
#define FINISH apr_crc32_pclmul
#include "kernels/fold.h"
END_TARGET

BEGIN_TARGET("avx512f,pclmul,vpclmulqdq")
#define KERNEL apr_crc32_vpclmul512
#define WIDTH 64
#define FOLD(v, by) BOTH_HALVES(_mm512_clmulepi64_epi128, __m512i, v, by)
#define FINISH apr_crc32_pclmul
#include "kernels/fold.h"
END_TARGET

#elif defined(__aarch64__)
#include <arm_neon.h>

/* Assembly, because compilers disagree on how a single function may enable these optional instructions. */
uint32_t apr_crc32_arm(uint32_t state, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8)
        __asm__(".arch_extension crc\n\tcrc32x %w0, %w0, %x1" : "+r"(state) : "r"(read_u64(data)));
    for (; size; data++, size--)
        __asm__(".arch_extension crc\n\tcrc32b %w0, %w0, %w1" : "+r"(state) : "r"((uint32_t)*data));
    return state;
}

INLINE uint64x2_t both_halves(uint64x2_t v, uint64x2_t by) {
    uint64x2_t low, high;
    __asm__(".arch_extension aes\n\tpmull %0.1q, %1.1d, %2.1d" : "=w"(low) : "w"(v), "w"(by));
    __asm__(".arch_extension aes\n\tpmull2 %0.1q, %1.2d, %2.2d" : "=w"(high) : "w"(v), "w"(by));
    return low ^ high;
}

#define KERNEL apr_crc32_pmull
#define WIDTH 16
#define FOLD(v, by) both_halves((uint64x2_t)v, (uint64x2_t)by)
#define FINISH apr_crc32_arm
#include "kernels/fold.h"
#endif
