/* A persistent pool of threads, cheap enough for calls that take microseconds. */
#ifndef APR_POOL_H
#define APR_POOL_H

#include "apr.h"

typedef void apr_task(void *context, size_t index);

/* Run task(context, i) for every i below `count` on at most `threads` threads, the caller's among them.
 * Tasks start in order. While another caller has the pool, this one works alone. Safe after fork. */
void apr_parallel(apr_task *task, void *context, size_t count, size_t threads);

/* Calls body(context) on this thread. Until it returns, the team's other threads are the pool's workers, and
 * this thread starts and wakes none of the pool's own. `team` may be NULL. */
void apr_with_team(apr_team *team, size_t threads, void (*body)(void *), void *context);

#endif
