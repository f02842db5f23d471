#include "backend.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")
#include "vector/avx2.h"
#include "kernels/all.h"
END_TARGET

const apr_backend apr_avx2 = {.name = "avx2", KERNELS};
#endif
