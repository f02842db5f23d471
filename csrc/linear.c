/* The matrix product: shares the rows of the weights out among threads. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "backend.h"
#include "pool.h"

enum {
    ROW_STEP = CACHE_LINE / sizeof(float), /* threads then seldom write to the same cache line of y */
    MIN_TASK = 1 << 16,                    /* multiplications that are worth handing to another thread */
    TASKS_PER_THREAD = 4,                  /* few, since each starts with nothing prefetched */
    PANEL_BYTES = 128 << 10, /* weights that stay in the second-level cache while all of x passes */
};

float apr_f16_values[1 << 16];

static void fill_f16_values(void) {
    for (uint32_t half = 0; half < 1 << 16; half++) apr_f16_values[half] = widen_f16((uint16_t)half);
}

typedef struct {
    apr_product product;
    apr_product_kernel *kernel;
    size_t task_rows, panel_rows, tasks;
    atomic_size_t next_task; /* for a team's threads; the pool keeps its own count */
} product_job;

static void product_task(void *context, size_t index) {
    const product_job *job = context;
    const apr_product *whole = &job->product;
    const size_t stop = min_size((index + 1) * job->task_rows, whole->outputs);
    for (size_t row = index * job->task_rows; row < stop; row += job->panel_rows) {
        apr_product panel = *whole;
        panel.weights = (const uint8_t *)whole->weights + row * bytes_of(whole->type, whole->columns);
        panel.y = result_at(whole, 0, row);
        panel.outputs = min_size(job->panel_rows, stop - row);
        job->kernel(&panel);
    }
}

static void take_tasks(void *context) {
    product_job *job = context;
    for (size_t index; (index = job->next_task++) < job->tasks;) product_task(job, index);
}

static size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
static size_t round_up(size_t value, size_t step) { return divide_up(value, step) * step; }

void apr_linear(const apr_product *product, size_t threads, apr_team *team) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!product->inputs || !product->outputs || !product->columns) return;
    pthread_once(&once, fill_f16_values);

    const size_t x_count = product->inputs * product->columns, worthwhile = divide_up(MIN_TASK, x_count);
    const size_t share =
        threads > 1 ? divide_up(product->outputs / threads, TASKS_PER_THREAD) : product->outputs;
    const apr_backend *backend = apr_active_backend();
    product_job job = {.product = *product, .kernel = backend->types[product->type]->multiply};
    if (!job.kernel) job.kernel = backend->multiply_decoded;
    job.task_rows = round_up(share > worthwhile ? share : worthwhile, ROW_STEP);
    job.panel_rows = round_up(divide_up(PANEL_BYTES, bytes_of(product->type, product->columns)), ROW_STEP);
    job.tasks = divide_up(product->outputs, job.task_rows);

    /* x is read once for each tile, and a load that straddles two cache lines costs double. */
    const size_t x_bytes = x_count * sizeof(float);
    void *aligned =
        (uintptr_t)product->x % CACHE_LINE ? aligned_alloc(CACHE_LINE, round_up(x_bytes, CACHE_LINE)) : NULL;
    if (aligned) job.product.x = memcpy(aligned, product->x, x_bytes);

    /* Asked for fewer than its full size, a team would end its spare threads and start them again. */
    if (team && threads > 1 && job.tasks > 1) team(take_tasks, &job, (unsigned)threads, 0);
    else apr_parallel(product_task, &job, job.tasks, threads);
    free(aligned);
}
