/* The parts of bench_kernels, by the file that has them. main.c says what the program does. */
#ifndef BERTH_BENCH_KERNELS_KERNELS_H
#define BERTH_BENCH_KERNELS_KERNELS_H

#include "backend/gpu/device.h"
#include "worker/worker.h"

/* ---- steps.c: the batches that are timed ---- */

/* So many sequences, each with `rows` new tokens after `depth` that are in the KV cache. */
typedef struct cohort {
    size_t sequences, rows, depth;
} cohort;

typedef struct step_shape {
    char name[64];
    cohort cohorts[4];
    size_t count;
    size_t sequences, rows, pages, longest; /* of all its cohorts */
} step_shape;

/* Reads "4096" as a prompt, "32@512" as 32 sequences that decode at depth 512, and "A+B" as both.
 */
berth_status step_parse(const char *text, size_t length, step_shape *shape, berth_error *error);

/* Lays the step out as the scheduler does, with random tokens and scattered pages. */
berth_status step_write(const engine_config *config, const step_shape *shape, const batch *host,
                        berth_error *error);

/* Stands in for a router: each row gets distinct experts, all equally likely. */
berth_status step_route(const worker *rank, const experts_op *job, size_t rows, berth_error *error);

/* Stands in for the prompts before the steps. A card draws less power on zeros, and runs faster. */
void fill_kv_cache(const worker *rank);

/* ---- trace.c: a step's launches, recorded instead of run ---- */

#define NO_LAYER SIZE_MAX

typedef struct traced_launch {
    gpu_launch launch; /* with its own copy of the argument */
    const char *operation;
    const op *source;    /* NULL for sampling */
    const op *fused;     /* the next operation, if this launch does that too */
    size_t following;    /* launches of the same operation */
    bool is_later_round; /* of sampling, whose first launch stands for all */
    size_t layer;        /* NO_LAYER for what runs once in a step */
} traced_launch;

typedef struct step_trace {
    graph_source forward_graph;
    traced_launch *launches;
    size_t count;
    bool out_of_memory;
} step_trace;

/* The device memory that a step's sampling needs. */
size_t sampler_memory_bytes(const engine_config *config);

/* Records the graph that the engine would replay for these counts, and then its sampling under a
 * few settings, whose results go to the start of `sampler_memory`. It must be empty at first. Free
 * it even if this fails, which empties it. */
berth_status trace_step(step_trace *self, const worker *rank, batch_counts counts,
                        char *sampler_memory, berth_error *error);
void trace_free(step_trace *self);

/* ---- costs.c: the least that a launch must do ---- */

typedef struct cost {
    size_t bytes;   /* each input read once, and each output written once */
    size_t flops;   /* of matmuls */
    size_t experts; /* that its rows were routed to, or 0 */
    size_t tasks;   /* of a matmul or of attention, each of which is a block's; otherwise 0 */
    size_t kv_tiles, most_kv_tiles; /* in all of attention's tasks, and in the largest */
} cost;

/* The launches before this one must have run, since an expert kernel's bytes follow the routing. */
berth_status cost_of(const traced_launch *traced, const worker *rank, const batch *host,
                     cost *found, berth_error *error);

/* ---- instruments.c: what the benchmark asks of the driver, and the engine does not ---- */

typedef struct instruments instruments;

/* Close them even if this fails. */
berth_status instruments_open(gpu *card, instruments **opened, berth_error *error);
void instruments_close(instruments *self);

const char *card_name(const instruments *self);
size_t kernel_registers(const instruments *self, size_t kernel);

/* Runs the graph between two events, and waits. The time is the device's own. */
double graph_seconds(const instruments *self, gpu_stream *stream, gpu_graph *graph);

#endif
