/* Records a step's kernel launches instead of running them, and names the operation and layer of
 * each. */
#include <stdlib.h>
#include <string.h>

#include "backend/gpu/kernels/jobs.h"
#include "base/error.h"
#include "bench/kernels/kernels.h"
#include "model/forward.h"

/* Plain sampling, nucleus sampling, and what Qwen3's generation_config.json suggests. */
static const struct {
    const char *name;
    berth_sampling params;
} samplings[] = {
    {"sample", {.temperature = 1}},
    {"top-p", {.temperature = 1, .top_p = 0.95}},
    {"top-k, top-p", {.temperature = 0.6, .top_k = 20, .top_p = 0.95}},
};

static const char *const op_names[] = {
    [OP_EMBED] = "embed",           [OP_LINEAR] = "linear", [OP_ROPE] = "rope",
    [OP_ATTENTION] = "attention",   [OP_ROUTE] = "route",   [OP_EXPERTS] = "experts",
    [OP_COMBINE] = "combine",       [OP_CONV] = "conv",     [OP_DISCRETIZE] = "discretize",
    [OP_RECURRENCE] = "recurrence", [OP_GATE] = "gate",     [OP_ABSORB] = "absorb",
    [OP_LATENT_ROPE] = "rope",      [OP_PICK] = "indexer",  [OP_EXPAND] = "expand"};

/* From the last launch backwards. Those before them prepare the rows. */
static const char *const last_of_experts[] = {"experts down", "experts up"};

static void record(void *context, const gpu_launch *launch) {
    step_trace *self = context;
    traced_launch *grown = realloc(self->launches, (self->count + 1) * sizeof *grown);
    void *argument = grown ? malloc(launch->argument_bytes) : NULL;
    self->launches = grown ? grown : self->launches;
    self->out_of_memory |= !argument;
    if (!argument)
        return;
    grown[self->count] = (traced_launch){.launch = *launch, .layer = NO_LAYER};
    grown[self->count++].launch.argument =
        memcpy(argument, launch->argument, launch->argument_bytes);
}

static void count_launch(void *count, const gpu_launch *launch) {
    (void)launch;
    ++*(size_t *)count;
}

/* The engine's own queue, so that kernels and grids are chosen for the same card. */
static gpu_queue wrapped(const worker *rank, void (*launch)(void *, const gpu_launch *),
                         void *context) {
    gpu_queue queue = rank->device.state->main.queue;
    queue.launch = launch;
    queue.context = context;
    return queue;
}

/* Launches don't say which operation they serve, so this counts those of the first `ops`. */
static size_t launches_of(const worker *rank, graph_source cut, size_t ops, gpu_bucket bucket) {
    size_t count = 0;
    gpu_queue counter = wrapped(rank, count_launch, &count);
    cut.segments = &(segment){cut.segments[0].ops, ops};
    gpu_launch_segment(&counter, &cut, 0, bucket, cut.workspace);
    return count;
}

/* A linear operation is named for its first matrix, which also says what layer it is in. */
static const char *name_linear(const worker *rank, const matrix *weights, size_t *layer) {
    const layout *model = &rank->config->weights;
    const tensor_table *table = &model->config->tensors;
    for (tensor_key key = {0}; key.layer < table->layers; key.layer++)
        for (key.tensor = 0; key.tensor < table->count; key.tensor++)
            if (key.tensor != table->embedding && layout_find(model, key) &&
                rank->store.memory.base + layout_offset(model, key, 0) == weights->data) {
                *layer = key.tensor == table->head ? NO_LAYER : key.layer;
                return table->entries[key.tensor].spec->label;
            }
    return op_names[OP_LINEAR];
}

static void name_launches(step_trace *self, const worker *rank, gpu_bucket bucket) {
    const segment *all = self->forward_graph.segments;
    size_t named = 0, layer = NO_LAYER;
    for (size_t i = 0; i < all->count; i++) {
        const op *source = &all->ops[i];
        const char *operation = source->kind == OP_LINEAR
                                    ? name_linear(rank, source->linear.parts, &layer)
                                    : op_names[source->kind];
        size_t end = launches_of(rank, self->forward_graph, i + 1, bucket);
        if (named == end && named > 0)
            self->launches[named - 1].fused = source;
        for (; named < end; named++) {
            traced_launch *traced = &self->launches[named];
            traced->following = end - named - 1;
            traced->source = source;
            traced->operation = operation;
            if (source->kind == OP_EXPERTS && traced->following < COUNT_OF(last_of_experts))
                traced->operation = last_of_experts[traced->following];
            /* The first layer lists attention's tasks for them all. */
            traced->layer = traced->launch.kernel == KERNEL_tasks ? NO_LAYER : layer;
        }
    }
}

typedef struct sampler_layout {
    size_t results, draws, workspace, bytes;
} sampler_layout;

static sampler_layout lay_out_sampler(const engine_config *config) {
    size_t rows = config->limits.logits_rows;
    sampler_layout at = {0};
    at.results = carve(&at.bytes, rows * sizeof(sampling_result));
    at.draws = carve(&at.bytes, COUNT_OF(samplings) * rows * sizeof(sampling_job));
    at.workspace = carve(&at.bytes, gpu_sampler_workspace_bytes(rows, config->model.vocabulary));
    return at;
}

size_t sampler_memory_bytes(const engine_config *config) {
    return lay_out_sampler(config).bytes;
}

static void trace_sampling(step_trace *self, const worker *rank, size_t rows, char *room) {
    const engine_config *config = rank->config;
    sampler_layout at = lay_out_sampler(config);
    area logits = config->scratch.logits;
    gpu_queue recorder = wrapped(rank, record, self);
    for (size_t kind = 0; kind < COUNT_OF(samplings); kind++) {
        for (size_t row = 0; row < rows; row++)
            rank->sampling_jobs[row] = (sampling_job){
                .params = samplings[kind].params,
                .logits = (float *)(rank->scratch.base + logits.offset) + row * logits.stride,
                .sample_index = row,
                .given = -1,
                .result = (sampling_result *)(room + at.results) + row};
        sampling_job *draws = (sampling_job *)(room + at.draws) + kind * rows;
        rank->device.upload(&rank->device, draws, rank->sampling_jobs, rows * sizeof *draws);
        size_t first = self->count;
        gpu_launch_sampler(&recorder, draws, rank->sampling_jobs, rows, config->model.vocabulary,
                           room + at.workspace);
        for (size_t i = first; i < self->count; i++) {
            self->launches[i].operation = samplings[kind].name;
            self->launches[i].following = self->count - i - 1;
            self->launches[i].is_later_round = i > first;
        }
    }
}

berth_status trace_step(step_trace *self, const worker *rank, batch_counts counts,
                        char *sampler_memory, berth_error *error) {
    TRY(worker_list_graph(rank, &self->forward_graph, error));
    gpu_bucket bucket = gpu_bucket_for(&self->forward_graph, counts.rows);
    gpu_queue recorder = wrapped(rank, record, self);
    gpu_launch_segment(&recorder, &self->forward_graph, 0, bucket, self->forward_graph.workspace);
    trace_sampling(self, rank, counts.logits, sampler_memory);
    if (self->out_of_memory)
        return fail_memory(error, "a step's launches");
    name_launches(self, rank, bucket);
    return BERTH_OK;
}

void trace_free(step_trace *self) {
    for (size_t i = 0; i < self->count; i++)
        free((void *)self->launches[i].launch.argument);
    free(self->launches);
    forward_free(&self->forward_graph);
    *self = (step_trace){0};
}
