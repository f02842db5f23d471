#define _POSIX_C_SOURCE 200809L
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

enum { MAX_WORKERS = 255, SPINS_BEFORE_SLEEP = 4000, SPINS_BEFORE_YIELD = 1000 };
enum { LONG_WAIT = 500, PAUSE = 200000 }; /* microseconds */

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

static _Thread_local bool has_team;
static _Thread_local int64_t stalled; /* microseconds spent waiting for workers that had lost their core */

static int64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* A long wait may be for a thread that needs this very core. */
static void back_off(size_t spins) {
    if (spins < SPINS_BEFORE_YIELD) relax();
    else sched_yield();
}

static void run_tasks(void) {
    for (size_t index; (index = pool.next++) < pool.count;) pool.task(pool.context, index);
}

/* False if no seat was free. */
static bool help_with_job(void) {
    size_t seats = pool.seats;
    if (!seats || !atomic_compare_exchange_strong(&pool.seats, &seats, seats - 1)) return false;
    run_tasks();
    pool.finished++;
    return true;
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
        if (help_with_job()) {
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
    if (pool.workers < seats && !has_team) start_workers(seats);
    pool.task = task;
    pool.context = context;
    pool.count = count;
    pool.next = 0;
    pool.finished = 0;
    pool.seats = seats;
    if (pool.sleepers && !has_team) {
        pthread_mutex_lock(&pool.lock);
        for (size_t i = 0; i < seats; i++) pthread_cond_signal(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    const int64_t start = microseconds();
    run_tasks();
    const int64_t own = microseconds() - start;
    size_t seated = seats - atomic_exchange(&pool.seats, 0);
    for (size_t spins = 0; pool.finished != seated; spins++) back_off(spins);
    pool.taken = false;
    const int64_t wait = microseconds() - start - own;
    if (wait > LONG_WAIT && wait > own) stalled += wait;
}

typedef struct {
    void (*body)(void *);
    void *context;
    pthread_t caller;
    int64_t busy; /* how long the body took */
    atomic_bool done;
} team_job;

static void join_pool(void *context) {
    team_job *job = context;
    if (pthread_equal(pthread_self(), job->caller)) {
        has_team = true;
        const int64_t start = microseconds();
        job->body(job->context);
        job->busy = microseconds() - start;
        has_team = false;
        job->done = true;
    }
    for (size_t spins = 0; !job->done; spins++) {
        if (help_with_job()) spins = 0;
        else back_off(spins);
    }
}

/* Waiting for a thread takes milliseconds if another process has its core. When that keeps happening, the
 * caller is quicker without the team. */
void apr_with_team(apr_team *team, size_t threads, void (*body)(void *), void *context) {
    static _Thread_local int64_t paused_until;
    static _Thread_local unsigned slow_calls; /* in a row */
    if (!team || threads < 2 || has_team) {
        body(context);
        return;
    }
    team_job job = {.body = body, .context = context, .caller = pthread_self()};
    const int64_t start = microseconds();
    if (start < paused_until) {
        join_pool(&job);
        return;
    }
    stalled = 0;
    /* All the threads, however few the tasks: OpenMP would end the spare ones, and later start them again. */
    team(join_pool, &job, (unsigned)threads, 0);
    const int64_t end = microseconds(), lost = end - start - job.busy + stalled;
    const bool was_slow = lost > 2 * LONG_WAIT && 3 * lost > end - start;
    slow_calls = was_slow ? slow_calls + 1 : 0;
    if (slow_calls > 1) paused_until = end + PAUSE;
}
