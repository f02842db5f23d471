/* Compiles the file SOURCE for any CPU, with "vectors" of one lane. */
#include "../backend.h"

#define BACKEND scalar
#include "../vector/portable.h"
#include "../kernels/common.h"
#include SOURCE
