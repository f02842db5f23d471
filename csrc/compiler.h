/* What the kernels ask of gcc and clang. */
#ifndef APR_COMPILER_H
#define APR_COMPILER_H

#define PRAGMA(text) _Pragma(#text)

/* A kernel takes its types as arguments; inlining it makes one specialised loop for each. */
#define INLINE static inline __attribute__((always_inline, unused))

/* UNROLL goes before a loop whose count is constant after inlining. The functions between
 * BEGIN_TARGET("avx2") and END_TARGET may use those instructions. */
#if defined(__clang__)
#define UNROLL PRAGMA(clang loop unroll(full))
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define UNROLL PRAGMA(GCC unroll 32)
#define BEGIN_TARGET(features) \
    PRAGMA(GCC push_options)   \
    PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

#endif
