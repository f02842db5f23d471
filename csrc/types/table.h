/* The one table of types. It gives the enum apr_type, the layouts, and each backend's list of kernels.
 *
 * A row's kernels are the `KERNELS(name)` that a file of this folder defines; without them the library does
 * not link. apr/dtypes.py has the same rows, and a test compares the two. */

/*      name, ggml's id or -1, elements in a block, bytes in a block */
#define APR_TYPES(ROW)        \
    ROW(F32, 0, 1, 4)         \
    ROW(F16, 1, 1, 2)         \
    ROW(BF16, 30, 1, 2)       \
    ROW(F64, 28, 1, 8)        \
    ROW(F8_E4M3, 43, 1, 1)    \
    ROW(F8_E5M2, -1, 1, 1)    \
    ROW(Q4_0, 2, 32, 18)      \
    ROW(Q4_1, 3, 32, 20)      \
    ROW(Q5_0, 6, 32, 22)      \
    ROW(Q5_1, 7, 32, 24)      \
    ROW(Q8_0, 8, 32, 34)      \
    ROW(Q4_K, 12, 256, 144)   \
    ROW(Q5_K, 13, 256, 176)   \
    ROW(Q6_K, 14, 256, 210)   \
    ROW(IQ4_NL, 20, 32, 18)   \
    ROW(Q2_K, 10, 256, 84)    \
    ROW(Q3_K, 11, 256, 110)   \
    ROW(IQ1_S, 19, 256, 50)   \
    ROW(IQ1_M, 29, 256, 56)   \
    ROW(IQ2_XXS, 16, 256, 66) \
    ROW(IQ2_XS, 17, 256, 74)  \
    ROW(IQ2_S, 22, 256, 82)   \
    ROW(IQ3_XXS, 18, 256, 98) \
    ROW(IQ3_S, 21, 256, 110)  \
    ROW(IQ4_XS, 23, 256, 136) \
    ROW(TQ1_0, 34, 256, 54)   \
    ROW(TQ2_0, 35, 256, 66)   \
    ROW(Q1_0, 41, 128, 18)    \
    ROW(Q2_0, 42, 64, 18)     \
    ROW(MXFP4, 39, 32, 17)    \
    ROW(NVFP4, 40, 64, 36)
