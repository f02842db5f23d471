/* Compiles the file SOURCE for AVX2. */
#include "../backend.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define BACKEND avx2
BEGIN_TARGET("avx2,fma,f16c")
#include "../vector/avx2.h"
#include "../kernels/common.h"
#include SOURCE
END_TARGET
#endif
