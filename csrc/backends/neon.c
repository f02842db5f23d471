/* Compiles the file SOURCE for NEON. */
#include "../backend.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define BACKEND neon
#include "../vector/neon.h"
#include "../kernels/common.h"
#include SOURCE
#endif
