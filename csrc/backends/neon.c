#include "backend.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#include "vector/neon.h"
#include "kernels/all.h"

const apr_backend apr_neon = {.name = "neon", KERNELS};
#endif
