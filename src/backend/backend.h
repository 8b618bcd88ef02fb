/* The interface to a device: memory at fixed addresses, a weight layout, graphs, and sampling.
 *
 * Every back end fills in all of `struct backend`. One that runs on the host's threads, in the
 * host's memory, needs no more. One with memory and a queue of its own, as a GPU has, also provides
 * all of `accelerator_calls`.
 *
 * Addresses in a region belong to the device. Code outside the back end computes with them, and
 * reaches their bytes only through the calls here. */
#ifndef BERTH_BACKEND_BACKEND_H
#define BERTH_BACKEND_BACKEND_H

#include "backend/op.h"
#include "backend/sampling.h"
#include "base/link.h"
#include "base/pool.h"
#include "base/sizes.h"

/* A range of virtual addresses that is reserved once. Physical memory is committed to it and
 * released again, as in vLLM's sleep mode, so the addresses in a captured graph stay valid. */
typedef struct region {
    const char *name; /* for messages */
    char *base;
    size_t bytes;
    bool held;   /* its memory is committed */
    char *saved; /* a copy offloaded to the host's memory, or NULL */
} region;

/* Matrices are packed and unpacked in pieces that start at a multiple of this many rows. */
enum { PACK_ROWS = 16 };

typedef enum stored_part {
    PART_CODES,     /* a byte each: E4M3 bits, an int8_t, or 0 to 15 */
    PART_SCALES,    /* in the format's dtype */
    PART_ZEROS,     /* a byte each: an int8_t for CODES_INT8, a uint8_t for CODES_UINT4 */
    PART_ROW_SCALES /* of CODES_NVFP4: one column of float32 */
} stored_part;

/* How a checkpoint's own bytes, such as GPTQ's and AWQ's packed words, differ from those above.
 * Strides then count its elements. */
typedef struct stored_form {
    /* One of these is 3 if eight rows' or columns' codes share an element, which is a uint32_t. The
     * second is 1 if two columns' codes share a byte. */
    uint8_t row_shift, column_shift;
    bool interleaved;   /* such a word has its even codes first, as in AWQ */
    berth_dtype scales; /* the dtype of a slice of scales */
} stored_form;

/* A rectangle of one part of a quantized matrix, and how it lies in its source. For scales
 * and zeros, a column is a group. Strides count elements; one of 0 repeats a value. */
typedef struct quant_slice {
    stored_part part;
    size_t first_row, rows;
    size_t first_column, columns; /* codes start at a multiple of GROUP_MULTIPLE */
    size_t row_stride, column_stride;
} quant_slice;

/* A run of operations between two of the host's exchanges. An accelerator's graph has only one,
 * since OP_DISPATCH makes its own. */
typedef struct segment {
    const op *ops;
    size_t count;
} segment;

/* What a graph is captured from: on a GPU, a CUDA graph for each batch size. The graph keeps a copy
 * of the operations. */
typedef struct graph_source {
    const segment *segments;
    size_t segment_count;
    batch input;
    size_t max_rows, max_dispatch_rows, max_logits_rows;
    size_t max_positions, vocabulary;
    void *workspace, *lasting_workspace; /* with the bytes that size_graph asked for */
} graph_source;

typedef struct graph_bytes {
    size_t workspace; /* in scratch */
    size_t lasting;   /* among the tables, which no sleep releases */
} graph_bytes;

/* The shape of a strided gather: from each address, evenly spaced runs of bytes on the device,
 * which are copied side by side to the host. */
typedef struct strided_runs {
    size_t runs, run_bytes, stride;
    size_t room_bytes; /* on the host, from one address's runs to the next's */
} strided_runs;

/* How much the weight writer hands over at a time: as little as it can without the overhead of a
 * call showing. */
typedef struct staging_sizes {
    size_t source_bytes;              /* of a source tensor */
    size_t slice_rows, slice_columns; /* multiples of GROUP_MULTIPLE */
} staging_sizes;

typedef struct forward_graph forward_graph;
typedef struct backend backend;
typedef struct device_state device_state;

typedef struct accelerator_calls accelerator_calls;
typedef struct trainer_calls trainer_calls;

/* Calls take effect in the order in which they are made, but may return sooner. A call with no
 * status can still fail: then the device is lost, what is read from it means nothing, and `wait`
 * says why. The pool's threads may make calls at once, unless these write the same bytes. */
struct backend {
    berth_device kind;
    const char *kernels;
    const void *kernel_set;
    bool rounds_inputs; /* a CPU kernel set whose bits are not the portable ones */
    staging_sizes staging;

    const accelerator_calls *accelerator; /* NULL on the CPU, where the next three are unused */
    size_t ordinal,
        budget_bytes;      /* which of the host's devices, and how much of it this rank may take */
    device_state *state;   /* while it is open */
    const char *transport; /* between ranks, if `connect` has found a better one, such as NCCL */

    /* ---- Sizes. Any thread may ask, even before an accelerator is open ---- */

    /* The format that float weights are quantized to, for CODES_INT8 or CODES_UINT4. */
    weight_format (*quantized_format)(weight_codes codes);
    size_t (*matrix_bytes)(size_t rows, size_t columns, weight_format format);
    size_t (*kv_layer_bytes)(size_t heads, size_t head_size, berth_dtype dtype);
    /* What each of the pool's threads needs: for matrices of up to so many columns, and to sample
     * for sequences of up to so many tokens. */
    size_t (*workspace_bytes)(size_t columns);
    size_t (*sampling_bytes)(size_t vocabulary, size_t longest);

    /* ---- Regions ---- */

    size_t (*available_bytes)(const backend *self);
    berth_status (*reserve)(const backend *self, region *range, berth_error *error);
    /* New memory reads as zeros. A failure leaves the region released. */
    berth_status (*commit)(const backend *self, region *range, berth_error *error);
    void (*release)(const backend *self, region *range);
    void (*unreserve)(const backend *self, region *range);

    /* ---- Copies ---- */

    void (*upload)(const backend *self, void *address, const void *host, size_t bytes);
    /* Lets the host read the bytes at `address`: in place if it can, or else from a copy in `room`.
     * The pointer is good until the next replay or write. */
    const void *(*view)(const backend *self, const void *address, size_t bytes, void *room);
    /* Unlike the others, this does not wait for earlier replays. */
    void (*gather)(const backend *self, const char *const *addresses, size_t count,
                   strided_runs shape, char *to);
    void (*copy)(const backend *self, void *address, const void *from, size_t bytes);
    void (*swap)(const backend *self, void *address, void *other, size_t bytes);
    /* As link_exchange, for addresses in regions. Both ends know each length, and no send overlaps
     * a receive. */
    berth_status (*exchange)(const backend *self, const rank_link *link,
                             const berth_transfer *sends, size_t send_count,
                             berth_transfer *receives, size_t receive_count, berth_error *error);

    /* ---- Weights. Sources and results fit in a thread's workspace ---- */

    /* Rounds or quantizes row-major `source` into rows of the matrix at `address`, padding
     * included. False if a value is NaN or infinite in the matrix's format. */
    bool (*pack)(const backend *self, void *address, const matrix *shape, size_t first_row,
                 size_t rows, const void *source, berth_dtype source_dtype);
    void (*unpack)(const backend *self, const matrix *packed, size_t first_row, size_t rows,
                   void *to, berth_dtype to_dtype);
    /* As `pack`, for a norm or a bias: rounds it to `dtype`, and holds it as float32, with zeros up
     * to a multiple of WIDTH_MULTIPLE. */
    bool (*write_vector)(const backend *self, float *address, size_t count, berth_dtype dtype,
                         const void *source, berth_dtype source_dtype);
    /* Stores codes, scales or zeros exactly, in any order. False if one is NaN or infinite. Threads
     * may write different slices. Padding is left alone: it is zero, as in new memory. */
    bool (*write_slice)(const backend *self, void *address, const matrix *shape,
                        const quant_slice *where, const void *source);

    /* ---- The forward pass, and sampling ---- */

    berth_status (*capture)(const backend *self, const graph_source *source, pool *threads,
                            forward_graph **captured, berth_error *error);
    /* Runs one segment, and allocates nothing. `counts` are those that the batch holds. */
    void (*replay)(forward_graph *self, size_t index, batch_counts counts);
    /* Samples from the logits of the latest replay, and returns when the results are there. Of a
     * job's pointers, only `logits` and `next_input` are the device's. An accelerator may be given
     * the counts of a `next` batch: it then queues that step right behind the sampling, and
     * returns while it runs. Their `most_rows` must be within most_queued_rows. */
    void (*sample)(forward_graph *self, const sampling_job *jobs, size_t count,
                   const batch_counts *next);
    void (*discard)(forward_graph *self);
};

struct accelerator_calls {
    /* ---- The device's life ---- */

    /* The pool must outlive the device, which pins its workspaces. Close it even if this fails. */
    berth_status (*open)(backend *self, pool *threads, const rank_link *link, berth_error *error);
    void (*close)(backend *self);
    /* All ranks make this call together, before they capture their graphs. */
    berth_status (*connect)(backend *self, berth_error *error);
    /* The workspace that a graph needs, or why it can't be run. This is asked before the device is
     * open, so the addresses in `source` are made up. */
    berth_status (*size_graph)(const graph_source *source, graph_bytes *bytes, berth_error *error);
    /* Times a loop that is bound by one of the device's limits, for `berth bench`. */
    berth_status (*measure)(const backend *self, berth_limit limit, double *rate,
                            berth_error *error);

    /* ---- Its queue. Both give BERTH_RANK_LOST if any call has ever failed ---- */

    /* Synchronizes: waits until all calls have taken effect. */
    berth_status (*wait)(const backend *self, berth_error *error);
    /* Does not wait, so it knows only of the calls that have taken effect so far. */
    berth_status (*health)(const backend *self, berth_error *error);

    /* ---- Expert parallelism ---- */

    /* The largest `most_rows` of a step that `replay` only queues; the same on every rank. In a
     * larger step, the host sizes each layer's all-to-all, and waits for the other ranks. */
    size_t (*most_queued_rows)(const forward_graph *graph);
    /* Fills in `expert_rows` and `token_bytes_sent`. */
    void (*report_dispatches)(const forward_graph *graph, berth_rank_report *report);

    /* ---- Offloading, for a level 1 sleep ---- */

    /* Copies one region to the host. While the region is then released, the back end's calls reach
     * the copy at the region's own addresses. */
    berth_status (*save)(const backend *self, region *range, berth_error *error);
    /* Gives up the copy, after writing it back if the region is held. */
    void (*restore)(const backend *self, region *range);

    /* ---- Weights, without a detour through the host ---- */

    /* As write_slice, from codes or scales as a checkpoint holds them. */
    bool (*write_stored)(const backend *self, void *address, const matrix *shape,
                         const quant_slice *where, stored_form form, const void *source);
    /* Whether a caller's `data` is in a device's memory. If so this waits until it is ready; the
     * calls for weights take it as it is, and `fetch` brings it to the host. Any thread may call
     * these two. */
    bool (*holds)(const backend *self, const void *data);
    berth_status (*fetch)(const void *self, void *to, const void *data, size_t bytes,
                          berth_error *error);
    /* The checksum of checkpoint/source.h: of `count` values that it `holds`, from any thread, and
     * of one of its own matrices. */
    uint64_t (*checksum)(const backend *self, berth_dtype dtype, const void *data,
                         berth_dtype given_dtype, size_t count);
    uint64_t (*checksum_matrix)(const backend *self, berth_dtype dtype, const matrix *packed);

    const trainer_calls *trainer; /* backend/trainer_calls.h */
};

static inline bool has_own_memory(const backend *self) {
    return self->accelerator != NULL;
}

static inline berth_status backend_wait(const backend *self, berth_error *error) {
    return self->accelerator ? self->accelerator->wait(self, error) : BERTH_OK;
}

/* Whether a caller's `data` is in a device's memory. */
static inline bool backend_holds(const backend *self, const void *data) {
    return self->accelerator && self->accelerator->holds(self, data);
}

/* Also fills in those of the options whose defaults are the device's own. */
berth_status backend_choose(berth_options *options, const berth_ranks *peers, backend *chosen,
                            berth_error *error);

/* The fastest of the CPU's kernel sets that give the same bits on every processor. */
#define PORTABLE_KERNELS "portable"

bool kernels_are_auto(const char *name);

/* The CPU back end, on the kernel set of that name, or on its default. */
berth_status cpu_backend(const char *kernels, backend *chosen, berth_error *error);

#endif
