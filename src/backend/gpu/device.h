/* The GPU runtime's state, and the calls of backend.h by the file that has them.
 *
 * Steps, and what they upload, are queued on the main CUDA stream and nobody waits for them. All
 * else goes by one of the copy streams: it starts when the main stream has drained, and has ended
 * when its call returns. So calls take effect in order, and threads overlap their copies with one
 * another's. The side stream is only for a step's transfers, and is joined to the main one. */
#ifndef BERTH_BACKEND_GPU_DEVICE_H
#define BERTH_BACKEND_GPU_DEVICE_H

#include <pthread.h>

#include "backend/gpu/vendor/host.h"

enum { MOST_COPY_STREAMS = 16, MOST_BUCKETS = 33 };

/* A CUDA stream with two staging buffers, one in pinned host memory and one on the device. */
typedef struct staged_stream {
    device_state *owner;
    gpu_stream *handle;
    gpu_queue queue;     /* of launches onto the stream */
    char *host, *device; /* of staging_bytes each */
    uint32_t *nonfinite; /* kernels set it on NaN or infinity, for the host to read */
    struct staged_stream *next_idle;
} staged_stream;

struct device_state {
    gpu *card;
    gpu_properties properties;
    pool *threads;
    void *pinned_workspaces;
    const rank_link *link;
    const region *saved; /* the one that has a copy on the host, or NULL */

    size_t staging_bytes;
    char *host_buffers;
    region device_buffers;
    staged_stream copy_streams[MOST_COPY_STREAMS];

    /* For the all-to-all, and other transfers between ranks. */
    gpu_network *network;  /* NCCL, or NULL */
    gpu_stream *side;      /* for those that overlap with a step's kernels */
    char *exchange_buffer; /* pinned, for transfers without NCCL */
    berth_transfer *pieces;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t stream_returned;
    staged_stream *idle;
    staged_stream main; /* it has no device buffer */
    gpu_event *event;   /* in its stream */
    size_t uploaded;    /* bytes of its host buffer that queued copies have yet to read */
    bool busy;
    gpu_graph *graphs[MOST_BUCKETS]; /* of the forward pass; graph i takes up to 2^i rows */
};

/* ---- streams.c ---- */

/* The first also sizes `device_buffers`, which the caller commits before the second. */
berth_status main_stream_create(const backend *self, berth_error *error);
berth_status copy_streams_create(const backend *self, berth_error *error);
void streams_destroy(const backend *self);

/* The main stream, for the worker's own thread to queue work on. */
staged_stream *main_stream(device_state *self);
void main_drain(device_state *self);
/* Waits for all that is queued on the main stream. If `behind` is not NULL, that graph is launched
 * first and not waited for, so the GPU has the next step to run meanwhile. */
void main_catch_up(device_state *self, gpu_graph *behind);

/* Has each of the main and the side stream wait for what is queued on the other. */
void main_join_side(device_state *self);
/* Destroys the graphs and leaves the network, so that nothing queued waits for another rank, and
 * then drains. The waits above do this by themselves when they give up on a rank. */
void main_shut_down(device_state *self);

/* Takes an idle copy stream, waiting if there is none. Give it back with stream_return. */
staged_stream *stream_borrow(device_state *self);
/* The same, after the main stream has drained. */
staged_stream *stream_take(device_state *self);
void stream_wait(staged_stream *self);
void stream_return(staged_stream *self);

/* Copies of at most staging_bytes. The first is only queued; the second waits for the stream. */
void stream_send(staged_stream *self, void *address, const void *source, size_t bytes);
void stream_receive(staged_stream *self, void *host, const void *address, size_t bytes);

void gpu_upload(const backend *self, void *address, const void *host, size_t bytes);
berth_status gpu_wait(const backend *self, berth_error *error);
berth_status gpu_health(const backend *self, berth_error *error);

/* ---- memory.c ---- */

/* In sleep level 1, where an offloaded address's bytes are on the host; otherwise NULL. */
char *saved_bytes(const device_state *self, const void *address);

berth_status gpu_reserve(const backend *self, region *range, berth_error *error);
berth_status gpu_commit(const backend *self, region *range, berth_error *error);
void gpu_release(const backend *self, region *range);
void gpu_unreserve(const backend *self, region *range);
berth_status gpu_save(const backend *self, region *range, berth_error *error);
void gpu_restore(const backend *self, region *range);

/* ---- transfers.c ---- */

const void *gpu_view(const backend *self, const void *address, size_t bytes, void *room);
void gpu_gather(const backend *self, const char *const *addresses, size_t count, strided_runs shape,
                char *to);
void gpu_copy(const backend *self, void *address, const void *from, size_t bytes);
void gpu_swap(const backend *self, void *address, void *other, size_t bytes);
bool gpu_pack(const backend *self, void *address, const matrix *shape, size_t first_row,
              size_t rows, const void *source, berth_dtype source_dtype);
void gpu_unpack(const backend *self, const matrix *packed, size_t first_row, size_t rows, void *to,
                berth_dtype to_dtype);
bool gpu_write_vector(const backend *self, float *address, size_t count, berth_dtype dtype,
                      const void *source, berth_dtype source_dtype);
bool gpu_write_slice(const backend *self, void *address, const matrix *shape,
                     const quant_slice *where, const void *source);
bool gpu_write_stored(const backend *self, void *address, const matrix *shape,
                      const quant_slice *where, stored_form form, const void *source);
uint64_t gpu_checksum(const backend *self, berth_dtype dtype, const void *data,
                      berth_dtype given_dtype, size_t count);
uint64_t gpu_checksum_matrix(const backend *self, berth_dtype dtype, const matrix *packed);
size_t gpu_workspace_bytes(size_t columns);

/* ---- graph.c ---- */

/* The bucket whose graph runs a batch of so many rows. */
gpu_bucket gpu_bucket_for(const graph_source *source, size_t rows);

berth_status gpu_size_graph(const graph_source *source, graph_bytes *bytes, berth_error *error);
berth_status gpu_capture(const backend *self, const graph_source *source, pool *threads,
                         forward_graph **captured, berth_error *error);
void gpu_replay(forward_graph *self, size_t index, batch_counts counts);
void gpu_discard(forward_graph *self);
void gpu_sample(forward_graph *self, const sampling_job *jobs, size_t count,
                const batch_counts *next);
size_t gpu_most_queued_rows(const forward_graph *self);
void gpu_report_dispatches(const forward_graph *self, berth_rank_report *report);

/* ---- sampler.c ---- */

void run_sampler(device_state *self, const sampling_job *jobs, size_t count, size_t vocabulary,
                 void *workspace, gpu_graph *behind);

/* ---- exchange.c ---- */

berth_status gpu_exchange_create(device_state *self, berth_error *error);
void gpu_exchange_destroy(device_state *self);
berth_status gpu_connect(backend *self, berth_error *error);
/* By the host's link. `all` has `bytes` for each rank, and this rank's are there already. */
berth_status gpu_all_gather(device_state *self, const rank_link *link, void *all, size_t bytes,
                            berth_error *error);
berth_status gpu_exchange(const backend *self, const rank_link *link, const berth_transfer *sends,
                          size_t send_count, berth_transfer *receives, size_t receive_count,
                          berth_error *error);

/* ---- trainer.c ---- */

extern const trainer_calls gpu_trainer_calls;

/* ---- limits.c ---- */

berth_status gpu_measure(const backend *self, berth_limit kind, double *rate, berth_error *error);

#endif
