#include "backend.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#include "vector/avx512.h"
#include "kernels/all.h"
END_TARGET

const apr_backend apr_avx512 = {.name = "avx512", KERNELS};
#endif
