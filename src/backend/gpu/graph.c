/* CUDA graphs: one is captured for each segment of the forward pass and each batch-size bucket.
 * They hold only addresses, which never change, so they stay valid through reloads, sleep and
 * expert moves. */
#include <stdlib.h>

#include "backend/gpu/device.h"
#include "base/error.h"

enum { MOST_BUCKETS = 33 };

/* Bucket i takes up to 2^i rows. */
typedef struct segment_graphs {
    bool counts_dispatched;
    gpu_graph *buckets[MOST_BUCKETS];
} segment_graphs;

struct forward_graph {
    device_state *state;
    size_t vocabulary;
    char *sampler_workspace;
    size_t segment_count;
    segment_graphs segments[];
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

static size_t sampler_offset(const graph_source *source) {
    return round_up(gpu_graph_workspace_bytes(source), 64);
}

berth_status gpu_size_graph(const graph_source *source, graph_bytes *bytes, berth_error *error) {
    TRY(gpu_check_graph(source, error));
    bytes->workspace =
        size_add(sampler_offset(source),
                 gpu_sampler_workspace_bytes(source->max_logits_rows, source->vocabulary));
    return BERTH_OK;
}

static void capture_segment(forward_graph *self, const graph_source *source, size_t index) {
    gpu *card = self->state->card;
    segment_graphs *graphs = &self->segments[index];
    graphs->counts_dispatched = source->segments[index].ops[0].rows == ROWS_DISPATCHED;
    size_t most = graphs->counts_dispatched ? source->max_dispatch_rows : source->max_rows;
    staged_stream *stream = main_stream(self->state);
    for (size_t i = 0; i <= bucket_of(most); i++) {
        uint32_t rows = (uint32_t)size_min((size_t)1 << i, most);
        gpu_bucket bucket = graphs->counts_dispatched ? (gpu_bucket){.dispatched = rows}
                                                      : gpu_bucket_for(source, rows);
        vendor_begin_graph(card, stream->handle);
        gpu_launch_segment(&stream->queue, source, index, bucket, source->workspace);
        graphs->buckets[i] = vendor_end_graph(card, stream->handle);
    }
}

berth_status gpu_capture(const backend *self, const graph_source *source, pool *threads,
                         forward_graph **captured, berth_error *error) {
    (void)threads;
    forward_graph *made = calloc(1, sizeof *made + source->segment_count * sizeof *made->segments);
    if (!made)
        return fail_memory(error, "a graph");
    made->state = self->state;
    made->vocabulary = source->vocabulary;
    made->sampler_workspace = (char *)source->workspace + sampler_offset(source);
    made->segment_count = source->segment_count;
    berth_status status = gpu_wait(self, error);
    for (size_t i = 0; i < source->segment_count && status == BERTH_OK; i++) {
        capture_segment(made, source, i);
        status = gpu_wait(self, error);
    }
    if (status == BERTH_OK)
        *captured = made;
    else
        gpu_discard(made);
    return status;
}

/* NULL if there are no rows. */
static gpu_graph *graph_for(const segment_graphs *graphs, batch_counts counts) {
    size_t rows = graphs->counts_dispatched ? counts.dispatched : counts.rows;
    return rows > 0 ? graphs->buckets[bucket_of(rows)] : NULL;
}

void gpu_replay(forward_graph *self, size_t index, batch_counts counts) {
    gpu_graph *graph = graph_for(&self->segments[index], counts);
    if (graph)
        vendor_run_graph(self->state->card, main_stream(self->state)->handle, graph);
}

void gpu_sample(forward_graph *self, const sampling_job *jobs, size_t count,
                const batch_counts *next) {
    run_sampler(self->state, jobs, count, self->vocabulary, self->sampler_workspace,
                next ? graph_for(self->segments, *next) : NULL);
}

void gpu_discard(forward_graph *self) {
    if (!self)
        return;
    main_drain(self->state);
    for (size_t i = 0; i < self->segment_count; i++)
        for (size_t bucket = 0; bucket < MOST_BUCKETS; bucket++)
            vendor_destroy_graph(self->state->card, self->segments[i].buckets[bucket]);
    free(self);
}
