#define _POSIX_C_SOURCE 200809L
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { MAX_WORKERS = 255, SPINS_BEFORE_SLEEP = 4000, SPINS_BEFORE_YIELD = 1000 };

/* A job offers seats. A worker that takes one may read the job until it has counted itself finished. */
static struct {
    apr_task *task;
    void *context;
    size_t count, workers;
    atomic_size_t next, seats, finished, sleepers;
    atomic_bool taken;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void run_tasks(void) {
    for (size_t index; (index = pool.next++) < pool.count;) pool.task(pool.context, index);
}

static bool take_seat(void) {
    size_t seats = pool.seats;
    return seats && atomic_compare_exchange_strong(&pool.seats, &seats, seats - 1);
}

static void sleep_until_needed(void) {
    pthread_mutex_lock(&pool.lock);
    pool.sleepers++;
    if (!pool.seats) pthread_cond_wait(&pool.wake, &pool.lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.lock);
}

static void *work(void *unused) {
    for (unsigned spins = 0;; spins++) {
        if (take_seat()) {
            run_tasks();
            pool.finished++;
            spins = 0;
        } else if (spins < SPINS_BEFORE_SLEEP) {
            relax();
        } else {
            sleep_until_needed();
            spins = 0;
        }
    }
    return unused;
}

/* A forked child has none of the workers, and may have been copied in the middle of a job. */
static void forget_workers(void) {
    pool.workers = 0;
    pool.seats = 0;
    pool.sleepers = 0;
    pool.taken = false;
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.wake, NULL);
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

/* If the system refuses a thread, the job runs on fewer. */
static void start_workers(size_t wanted) {
    sigset_t blocked, before;
    sigfillset(&blocked); /* Ctrl-C must reach the interpreter's own threads */
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    for (pthread_t thread; pool.workers < wanted && !pthread_create(&thread, NULL, work, NULL);
         pool.workers++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static bool take_pool(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    return !atomic_exchange(&pool.taken, true);
}

void apr_parallel(apr_task *task, void *context, size_t count, size_t threads) {
    if (threads > count) threads = count;
    if (threads < 2 || !take_pool()) {
        for (size_t index = 0; index < count; index++) task(context, index);
        return;
    }
    size_t seats = threads - 1 < MAX_WORKERS ? threads - 1 : MAX_WORKERS;
    if (pool.workers < seats) start_workers(seats);
    pool.task = task;
    pool.context = context;
    pool.count = count;
    pool.next = 0;
    pool.finished = 0;
    pool.seats = seats;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.lock);
        for (size_t i = 0; i < seats; i++) pthread_cond_signal(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    run_tasks();
    size_t seated = seats - atomic_exchange(&pool.seats, 0);
    for (size_t spins = 0; pool.finished != seated; spins++) {
        if (spins < SPINS_BEFORE_YIELD) relax();
        else sched_yield();
    }
    pool.taken = false;
}
