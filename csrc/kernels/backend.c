/* Every kernel, on whichever vector operations were included before. */
#include "common.h"
#include "quantize.h"
#include "unpack.h"
#include "decode.h"
#include "shuffle.h"
#include "multiply.h"
#include "search.h"
#include "pack.h"
#include "encode.h"

#define KERNELS                                                                             \
    .quantize = quantize, .search = search, .decode = decode, .split_planes = split_planes, \
    .join_planes = join_planes, .transpose = transpose, .multiply = multiply
