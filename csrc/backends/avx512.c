/* Compiles the file SOURCE for AVX-512. */
#include "../backend.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define BACKEND avx512
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#include "../vector/avx512.h"
#include "../kernels/common.h"
#include SOURCE
END_TARGET
#endif
