/* What the kernels ask of gcc and clang. */
#ifndef APR_COMPILER_H
#define APR_COMPILER_H

#define PRAGMA(text) _Pragma(#text)

enum { CACHE_LINE = 64 };

/* The functions between BEGIN_TARGET("avx2") and END_TARGET may use those instructions. */
#if defined(__clang__)
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#define UNROLL_FULLY PRAGMA(clang loop unroll(full))
#if __has_feature(address_sanitizer) || __has_feature(undefined_behavior_sanitizer)
#define SANITIZED
#endif
#else
#define BEGIN_TARGET(features) \
    PRAGMA(GCC push_options)   \
    PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#define UNROLL_FULLY PRAGMA(GCC unroll 32)
#endif

/* A kernel takes its types as arguments, and inlining it makes one specialised loop for each. UNROLL goes
 * before a loop whose count is then constant. A sanitizer would take many minutes over all those copies. */
#if defined(SANITIZED) || defined(__SANITIZE_ADDRESS__)
#define INLINE static inline __attribute__((unused))
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLL UNROLL_FULLY
#endif

/* For what is compiled once in each file that uses it, and is too large to copy into each caller. */
#define OUT_OF_LINE static __attribute__((noinline, unused))

#endif
