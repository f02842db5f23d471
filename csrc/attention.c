/* Causal attention: shares the heads of all sequences out among threads. */
#include "backend.h"
#include "pool.h"

typedef struct {
    const apr_attention *all;
    apr_attention_kernel *attend;
    size_t threads, capacity;
} attention_job;

static void head_task(void *context, size_t index) {
    const attention_job *job = context;
    apr_attention head = *job->all;
    const size_t sequence = index / head.heads, group = index / (head.heads / head.groups);
    const size_t first_row = sequence * head.length * head.heads + index % head.heads;
    head.queries = (const uint8_t *)head.queries + first_row * head.key_size * sizeof(float);
    head.results = (uint8_t *)head.results + first_row * head.value_size * sizeof(float);
    head.keys = (const uint8_t *)head.keys + group * head.length * head.key_size * sizeof(float);
    head.values = (const uint8_t *)head.values + group * head.length * head.value_size * sizeof(float);
    job->attend(&head);
}

static void attend_all(void *context) {
    attention_job *job = context;
    apr_parallel(head_task, job, job->all->sequences * job->all->heads, job->threads);
}

bool apr_can_attend(size_t length, size_t key_size, size_t value_size) {
    return apr_active_backend()->attend && length % APR_ATTENTION_STEP == 0 &&
           value_size % APR_ATTENTION_STEP == 0 && key_size <= APR_LARGEST_HEAD &&
           value_size <= APR_LARGEST_HEAD;
}

void apr_attend(const apr_attention *attention, size_t threads, apr_team *team) {
    attention_job job = {attention, apr_active_backend()->attend, threads, attention->length};
    apr_with_team(team, threads, attend_all, &job);
}

/* One task takes all the heads of a group, so that its keys and values come from memory only once. While
 * its first two heads compute, they prefetch the next group's keys and values. */
static void last_group_task(void *context, size_t group) {
    const attention_job *job = context;
    const apr_attention *all = job->all;
    const size_t heads = all->heads / all->groups, row = all->key_size * sizeof(float);
    const size_t group_bytes = bytes_of(APR_BF16, job->capacity * all->key_size);
    const uint8_t *keys = (const uint8_t *)all->keys + group * group_bytes;
    const uint8_t *values = (const uint8_t *)all->values + group * group_bytes;
    for (size_t i = 0, at = group * heads * row; i < heads; i++, at += row) {
        const uint8_t *upcoming = i == 0 ? keys + group_bytes : i == 1 ? values + group_bytes : NULL;
        apr_active_backend()->decoder->attend(APR_BF16, (const uint8_t *)all->queries + at, keys, values,
                                              (uint8_t *)all->results + at, all->length, all->key_size,
                                              all->scale, upcoming);
    }
}

static void attend_all_last(void *context) {
    attention_job *job = context;
    apr_parallel(last_group_task, job, job->all->sequences * job->all->groups, job->threads);
}

void apr_attend_last(const apr_attention *attention, size_t capacity, size_t threads, apr_team *team) {
    attention_job job = {attention, NULL, threads, capacity};
    apr_with_team(team, threads, attend_all_last, &job);
}
