#include "decoder.h"


#include "backend.h"
#include "pool.h"
#include "system.h"

typedef struct {
    const apr_decoder *decoder;
    const apr_token *token;
    const apr_decoder_kernels *kernels;
    size_t threads;
    uint8_t *scratch; /* a norm's result, and then what is added to the hidden state */
    uint8_t *queries, *keys, *values, *attended, *gate, *up;
    uint8_t *cache; /* of the current layer */
} token_job;

static void project(const token_job *job, const apr_matrix *matrix, const uint8_t *x, size_t columns,
                    uint8_t *y, size_t outputs) {
    apr_linear(&(apr_product){matrix->type, x, matrix->weights, y, 1, outputs, columns, outputs, true},
               job->threads, NULL);
    if (matrix->bias) job->kernels->add(y, matrix->bias, 1, outputs);
}

static size_t head_bytes(const token_job *job) { return job->decoder->head_size * sizeof(float); }

/* A group's keys. Its values are `groups` groups later. */
static uint8_t *cached(const token_job *job, size_t group) {
    return job->cache + group * job->token->capacity * head_bytes(job);
}

static void prepare_head(const token_job *job, const apr_layer *layer, int norm, uint8_t *head) {
    const size_t size = job->decoder->head_size;
    if (layer->norms[norm].weight) job->kernels->normalize(&layer->norms[norm], head, head, size);
    if (layer->rotates) job->kernels->rotate(head, job->token->cos, job->token->sin, size);
}

static void attend_task(void *context, size_t head) {
    const token_job *job = context;
    const apr_decoder *model = job->decoder;
    const size_t group = head / (model->heads / model->groups), at = head * head_bytes(job);
    job->kernels->attend(APR_F32, job->queries + at, cached(job, group), cached(job, model->groups + group),
                         job->attended + at, job->token->position + 1, model->head_size,
                         model->attention_scale, NULL);
}

static void add_attention(token_job *job, const apr_layer *layer) {
    const apr_decoder *model = job->decoder;
    const size_t width = model->width, size = head_bytes(job), place = job->token->position * size;
    const size_t queries = model->heads * model->head_size, keys = model->groups * model->head_size;
    job->kernels->normalize(&layer->norms[APR_ATTENTION_NORM], job->token->hidden, job->scratch, width);
    project(job, &layer->matrices[APR_QUERY], job->scratch, width, job->queries, queries);
    project(job, &layer->matrices[APR_KEY], job->scratch, width, job->keys, keys);
    project(job, &layer->matrices[APR_VALUE], job->scratch, width, job->values, keys);
    for (size_t head = 0; head < model->heads; head++)
        prepare_head(job, layer, APR_QUERY_NORM, job->queries + head * size);
    for (size_t group = 0; group < model->groups; group++) {
        prepare_head(job, layer, APR_KEY_NORM, job->keys + group * size);
        memcpy(cached(job, group) + place, job->keys + group * size, size);
        memcpy(cached(job, model->groups + group) + place, job->values + group * size, size);
    }
    apr_parallel(attend_task, job, model->heads, job->threads);
    project(job, &layer->matrices[APR_OUTPUT], job->attended, queries, job->scratch, width);
    job->kernels->add(job->token->hidden, job->scratch, model->residual_scale, width);
}

static void add_mlp(const token_job *job, const apr_layer *layer) {
    const size_t width = job->decoder->width, inner = job->decoder->inner;
    job->kernels->normalize(&layer->norms[APR_MLP_NORM], job->token->hidden, job->scratch, width);
    project(job, &layer->matrices[APR_GATE], job->scratch, width, job->gate, inner);
    project(job, &layer->matrices[APR_UP], job->scratch, width, job->up, inner);
    job->kernels->swiglu(job->gate, job->up, inner);
    project(job, &layer->matrices[APR_DOWN], job->gate, inner, job->scratch, width);
    job->kernels->add(job->token->hidden, job->scratch, job->decoder->residual_scale, width);
}

static void run_layers(void *context) {
    token_job *job = context;
    for (size_t index = 0; index < job->decoder->depth; index++) {
        add_attention(job, &job->decoder->layers[index]);
        add_mlp(job, &job->decoder->layers[index]);
        job->cache = cached(job, 2 * job->decoder->groups);
    }
}

bool apr_decode_token(const apr_decoder *decoder, const apr_token *token, size_t threads, apr_team *team) {
    token_job job = {decoder, token, apr_active_backend()->decoder, threads, .cache = token->cache};
    const size_t width = decoder->width * sizeof(float), inner = decoder->inner * sizeof(float);
    const size_t heads = decoder->heads * head_bytes(&job);
    if (!(job.scratch = apr_allocate(width + 4 * heads + 2 * inner))) return false;
    job.queries = job.scratch + width;
    job.keys = job.queries + heads;
    job.values = job.keys + heads;
    job.attended = job.values + heads;
    job.gate = job.attended + heads;
    job.up = job.gate + inner;
    apr_with_team(team, threads, run_layers, &job);
    apr_free(job.scratch);
    return true;
}
