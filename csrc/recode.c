/* Converts a run between any two types: picks the kernel, shares the work out, and locates a fault. */
#include <float.h>
#include <stdatomic.h>

#include "backend.h"
#include "pool.h"

enum {
    TASK = 1 << 16,  /* elements that a thread takes at a time */
    STAGE = 1 << 12, /* elements that pass through float32 at a time; they stay in the first-level cache */
    HUGE_BYTES = 32 << 20,
};

static float widen_f8_e4m3(uint8_t byte) {
    if ((byte & 0x7F) == 0x7F) return NAN;
    /* Placed in a float16, whose exponent has one more bit, the value is 256 times too small. */
    return widen_f16((uint16_t)((byte & 0x80) << 8 | (byte & 0x7F) << 7)) * 256.0f;
}

/* An inexact result takes the odd neighbour, so that a second rounding, to 16 bits, is still correct. */
static float narrow_to_odd(double value) {
    float nearest = (float)value;
    if (isnan(value) || nearest == value || bits_of(nearest) & 1) return nearest;
    return float_of(fabs(nearest) > fabs(value) ? bits_of(nearest) - 1 : bits_of(nearest) + 1);
}

static bool narrow_f64(const apr_run *run, float *values) {
    const uint8_t *src = run->src;
    bool twice = run->to == APR_F16 || run->to == APR_BF16, overflowed = false;
    for (size_t i = 0; i < run->count; i++) {
        double value = read_f64(src + 8 * i);
        values[i] = twice ? narrow_to_odd(value) : (float)value;
        overflowed |= isinf(values[i]) && isfinite(value);
    }
    return !overflowed;
}

/* The source of a run of at most STAGE elements, as float32. False if a float64 is too large. */
static bool stage(const apr_backend *backend, const apr_run *run, float *values) {
    const uint8_t *src = run->src;
    switch (run->from) {
    case APR_F64: return narrow_f64(run, values);
    case APR_F8_E4M3:
        for (size_t i = 0; i < run->count; i++) values[i] = widen_f8_e4m3(src[i]);
        return true;
    case APR_F8_E5M2:
        for (size_t i = 0; i < run->count; i++) values[i] = widen_f16((uint16_t)(src[i] << 8));
        return true;
    default:
        return backend->decode(
            &(apr_run){.from = run->from, .to = APR_F32, .src = src, .dst = values, .count = run->count});
    }
}

/* NULL where the source has to pass through float32. */
static apr_run_kernel *kernel_for(const apr_backend *backend, const apr_run *run) {
    if (is_kernel_float(run->to))
        return is_kernel_float(run->from) || length_of(run->from) > 1 ? backend->decode : NULL;
    if (!is_kernel_float(run->from)) return NULL;
    bool weighted = run->importance.values && run->to != APR_Q8_0;
    return weighted || length_of(run->to) == SUPER_BLOCK ? backend->search : backend->quantize;
}

static bool convert(const apr_backend *backend, const apr_run *run) {
    if (run->from == run->to) {
        memcpy(run->dst, run->src, bytes_of(run->to, run->count));
        return true;
    }
    apr_run_kernel *kernel = kernel_for(backend, run);
    if (kernel) return kernel(run);
    for (size_t start = 0; start < run->count; start += STAGE) {
        _Alignas(64) float values[STAGE];
        apr_run part = part_of(run, start, min_size(STAGE, run->count - start));
        if (!stage(backend, &part, values)) return false;
        part.from = APR_F32;
        part.src = values;
        if (!convert(backend, &part)) return false;
    }
    return true;
}

/* The kernels only say that a run failed. Find its first bad block, and the element to blame in that. */
static apr_fault locate_fault(const apr_backend *backend, const apr_run *run, size_t start) {
    size_t block = length_of(run->to), unit = length_of(run->from) > block ? length_of(run->from) : block;
    apr_run part = part_of(run, start, unit);
    while (start + unit < run->count && convert(backend, &part)) part = part_of(run, start += unit, unit);

    float values[SUPER_BLOCK];
    stage(backend, &part, values);
    size_t first = 0;
    for (apr_run staged = {APR_F32, run->to, values, part.dst, unit, part.importance, false};
         first + block < unit; first += block) {
        apr_run one = part_of(&staged, first, block);
        if (!convert(backend, &one)) break;
    }
    apr_fault fault = {start + first, 0.0};
    for (size_t i = first; i < first + block && isfinite(fault.value); i++) {
        double value = run->from == APR_F64 ? read_f64((const uint8_t *)part.src + 8 * i) : values[i];
        if (!(fabs(value) <= fabs(fault.value))) fault = (apr_fault){start + i, value};
    }
    return fault;
}

typedef struct {
    const apr_backend *backend;
    apr_run run;
    atomic_size_t first_failure; /* where the earliest failed task starts */
} recode_job;

static void recode_task(void *context, size_t index) {
    recode_job *job = context;
    size_t start = index * TASK, failure = job->first_failure;
    if (start > failure) return;
    apr_run part = part_of(&job->run, start, min_size(TASK, job->run.count - start));
    if (convert(job->backend, &part)) return;
    while (start < failure && !atomic_compare_exchange_weak(&job->first_failure, &failure, start)) {}
}

bool apr_recode(const apr_run *run, size_t threads, apr_fault *fault) {
    recode_job job = {apr_active_backend(), *run, SIZE_MAX};
    job.run.huge = bytes_of(run->to, run->count) >= HUGE_BYTES;
    apr_parallel(recode_task, &job, (run->count + TASK - 1) / TASK, threads);
    if (job.first_failure == SIZE_MAX) return true;
    *fault = locate_fault(job.backend, run, job.first_failure);
    return false;
}

bool apr_importance_is_valid(const apr_importance *importance) {
    int valid = 1;
    for (size_t i = 0; i < importance->columns; i++) {
        float weight = read_element(APR_F32, importance->values, i);
        valid &= (weight >= 0.0f) & (weight <= FLT_MAX);
    }
    return valid;
}
