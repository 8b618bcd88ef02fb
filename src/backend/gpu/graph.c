/* CUDA graphs: the forward pass is captured once for each batch-size bucket. The graphs hold only
 * addresses, which never change, so they stay valid through reloads, sleep and expert moves.
 *
 * With expert parallelism a graph holds NCCL's transfers too, so all ranks must launch the same
 * one: that of the rank with most rows. A step that is too large for messages of fixed size is
 * launched kernel by kernel, as is every step without NCCL. */
#include <stdlib.h>
#include <string.h>

#include "backend/gpu/all_to_all.h"
#include "backend/gpu/device.h"
#include "base/error.h"

struct forward_graph {
    device_state *state;
    graph_source source; /* with a copy of its operations */
    segment only;
    char *sampler_workspace;

    bool dispatches;
    all_to_all ranks;
    size_t most_queued_rows;
    uint64_t bytes_sent[MOST_BUCKETS]; /* by one launch of each graph */
    op ops[];
};

static size_t bucket_of(size_t rows) {
    size_t bucket = 0;
    while ((size_t)1 << bucket < rows)
        bucket++;
    return bucket;
}

gpu_bucket gpu_bucket_for(const graph_source *source, size_t rows) {
    size_t most = size_min((size_t)1 << bucket_of(rows), source->max_rows);
    return (gpu_bucket){.rows = (uint32_t)most,
                        .logits = (uint32_t)size_min(most, source->max_logits_rows)};
}

/* NULL if there is none. Those of all the layers have one shape, and so share their room. */
static const dispatch_op *find_dispatch(const graph_source *source) {
    const segment *only = source->segments;
    for (const op *step = only->ops; step < only->ops + only->count; step++)
        if (step->kind == OP_DISPATCH)
            return &step->dispatch;
    return NULL;
}

/* The kernels' own workspace comes first. */
typedef struct workspace_layout {
    size_t sampler, dispatch;
    graph_bytes bytes;
} workspace_layout;

static workspace_layout lay_out(const graph_source *source) {
    workspace_layout at = {0};
    size_t *used = &at.bytes.workspace;
    carve(used, gpu_graph_workspace_bytes(source));
    at.sampler =
        carve(used, gpu_sampler_workspace_bytes(source->max_logits_rows, source->vocabulary));
    const dispatch_op *job = find_dispatch(source);
    if (job) {
        graph_bytes room = lay_out_dispatch_room(job, source, NULL, NULL).bytes;
        at.dispatch = carve(used, room.workspace);
        at.bytes.lasting = room.lasting;
    }
    return at;
}

berth_status gpu_size_graph(const graph_source *source, graph_bytes *bytes, berth_error *error) {
    TRY(gpu_check_graph(source, error));
    *bytes = lay_out(source).bytes;
    return BERTH_OK;
}

/* A step may wait half-way, so each of its launches marks the main stream as busy again. */
static void launch_on_main(void *context, const gpu_launch *launch) {
    device_state *state = context;
    vendor_launch(state->card, main_stream(state)->handle, launch);
}

static void launch_step(forward_graph *self, size_t rows) {
    gpu_queue queue = self->state->main.queue;
    queue.launch = launch_on_main;
    queue.context = self->state;
    queue.all_to_all = &self->ranks.hook;
    gpu_launch_segment(&queue, &self->source, 0, gpu_bucket_for(&self->source, rows),
                       self->source.workspace);
}

static void capture_buckets(forward_graph *self) {
    device_state *state = self->state;
    size_t most = size_min(self->most_queued_rows, self->source.max_rows);
    self->ranks.is_fixed = true;
    for (size_t i = 0; most > 0 && i <= bucket_of(most); i++) {
        vendor_begin_graph(state->card, main_stream(state)->handle);
        launch_step(self, (size_t)1 << i);
        state->graphs[i] = vendor_end_graph(state->card, state->main.handle);
        self->bytes_sent[i] = self->ranks.bytes_sent;
        self->ranks.bytes_sent = 0;
    }
    self->ranks.is_fixed = false;
}

static berth_status prepare(forward_graph *self, const backend *device, berth_error *error) {
    const graph_source *source = &self->source;
    workspace_layout at = lay_out(source);
    const dispatch_op *job = find_dispatch(source);
    self->sampler_workspace = (char *)source->workspace + at.sampler;
    self->dispatches = job != NULL;
    self->most_queued_rows = SIZE_MAX;
    if (job) {
        dispatch_room room = lay_out_dispatch_room(
            job, source, (char *)source->workspace + at.dispatch, source->lasting_workspace);
        self->most_queued_rows = self->state->network ? room.fixed_rows : 0;
        TRY(all_to_all_create(&self->ranks, device, room, error));
    }
    TRY(gpu_wait(device, error));
    capture_buckets(self);
    return gpu_wait(device, error);
}

berth_status gpu_capture(const backend *self, const graph_source *source, pool *threads,
                         forward_graph **captured, berth_error *error) {
    (void)threads;
    size_t count = source->segments->count;
    forward_graph *made = calloc(1, sizeof *made + count * sizeof *made->ops);
    if (!made)
        return fail_memory(error, "a graph");
    made->state = self->state;
    made->only = (segment){memcpy(made->ops, source->segments->ops, count * sizeof(op)), count};
    made->source = *source;
    made->source.segments = &made->only;
    berth_status status = prepare(made, self, error);
    if (status == BERTH_OK)
        *captured = made;
    else
        gpu_discard(made);
    return status;
}

/* The graph that is about to run a step; NULL if it has no rows, or the GPU is lost. */
static gpu_graph *take_graph(forward_graph *self, batch_counts counts) {
    size_t rows = self->dispatches ? counts.most_rows : counts.rows;
    if (rows == 0)
        return NULL;
    self->ranks.bytes_sent += self->bytes_sent[bucket_of(rows)];
    return self->state->graphs[bucket_of(rows)];
}

void gpu_replay(forward_graph *self, size_t index, batch_counts counts) {
    (void)index;
    if (counts.most_rows > self->most_queued_rows) {
        launch_step(self, counts.rows); /* whose bucket has a row even if the rank has none */
        return;
    }
    gpu_graph *graph = take_graph(self, counts);
    if (graph)
        vendor_run_graph(self->state->card, main_stream(self->state)->handle, graph);
}

void gpu_sample(forward_graph *self, const sampling_job *jobs, size_t count,
                const batch_counts *next) {
    run_sampler(self->state, jobs, count, self->source.vocabulary, self->sampler_workspace,
                next ? take_graph(self, *next) : NULL);
}

size_t gpu_most_queued_rows(const forward_graph *self) {
    return self->most_queued_rows;
}

void gpu_report_dispatches(const forward_graph *self, berth_rank_report *report) {
    const all_to_all *ranks = &self->ranks;
    if (!self->dispatches)
        return;
    uint64_t rows = 0;
    report->expert_rows =
        *(const uint64_t *)gpu_view(ranks->device, ranks->room.expert_rows, sizeof rows, &rows);
    report->token_bytes_sent = ranks->bytes_sent;
}

void gpu_discard(forward_graph *self) {
    if (!self)
        return;
    main_shut_down(self->state);
    all_to_all_destroy(&self->ranks);
    free(self);
}
