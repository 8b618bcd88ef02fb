/* Times each kernel of a step on a GPU, and counts the bytes and FLOPs that bound its time.
 *
 *     build/bench_kernels MODEL [--steps 1@512,32@512,256@512,4096]
 *
 * It opens an engine on MODEL's config.json, with seeded weights, and records the launches of the
 * graph that the engine would replay. It prints a line of JSON for the card, and one for each step;
 * bench/gpu.py makes tables of them.
 *
 * A kernel is timed in a graph of its own that launches it once for each layer, on that layer's
 * weights and KV, after the step has run up to it and the L2 cache has been flushed. So it has real
 * activations and routing, reads nothing twice but activations, and shares the cost of two events
 * with its other launches. Its time includes the gap between two launches of a graph. The layers
 * are then timed as one graph, in which a kernel may start while the one before it ends.
 *
 * --dry loads no weights, and runs only the two kernels that divide the work, on seeded routing. So
 * even the stand-in driver can count a real model's launches. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "app/common/flags.h"
#include "app/common/output.h"
#include "backend/gpu/kernels/jobs.h"
#include "base/error.h"
#include "bench/kernels/kernels.h"
#include "engine/core.h"
#include "engine/engine.h"

enum { MOST_STEPS = 16, MOST_REPEATS = 101 };

/* Attention's workspace follows the longest sequence that the engine allows, so the KV cache
 * is never cut down to a few short steps. */
enum { LEAST_KV_TOKENS = 65536 };

typedef struct settings {
    const char *steps;
    size_t repeats, flush_mib;
    bool is_dry;
    berth_options engine;
} settings;

typedef struct bench {
    const settings *asked;
    const worker *rank; /* the engine has no requests, so its own thread leaves this alone */
    instruments *tools;
    region flush, draws;
    char *batch_memory;

    /* Of the step in hand. */
    batch host;
    step_trace trace;
} bench;

/* The last layer is left out, since its experts run only on the rows that want logits. */
static size_t timed_layers(const bench *self) {
    return size_max(self->rank->config->model.layers - 1, 1);
}

static bool is_in_timed_layer(const bench *self, const traced_launch *traced) {
    return traced->layer < timed_layers(self);
}

/* Whether two launches do the same work, each for its own layer. */
static bool are_alike(const bench *self, const traced_launch *one, const traced_launch *other) {
    return is_in_timed_layer(self, one) && is_in_timed_layer(self, other) &&
           one->operation == other->operation && one->launch.kernel == other->launch.kernel &&
           one->launch.blocks == other->launch.blocks && one->following == other->following &&
           (!one->source || !other->source || one->source->kind != OP_ATTENTION ||
            one->source->attention.window == other->source->attention.window);
}

static void queue_launch(const bench *self, gpu_launch launch, bool may_overlap) {
    const gpu_queue *queue = &main_stream(self->rank->device.state)->queue;
    launch.overlaps &= may_overlap;
    queue->launch(queue->context, &launch);
}

static int compare(const void *left, const void *right) {
    double one = *(const double *)left, other = *(const double *)right;
    return (one > other) - (one < other);
}

static void begin_graph(const bench *self) {
    device_state *state = self->rank->device.state;
    vendor_begin_graph(state->card, main_stream(state)->handle);
}

/* Ends the graph, and gives its median time where the step's launch `first` would run. */
static double time_graph(const bench *self, const traced_launch *first) {
    device_state *state = self->rank->device.state;
    staged_stream *stream = main_stream(state);
    gpu_graph *graph = vendor_end_graph(state->card, stream->handle);
    double seconds[MOST_REPEATS];
    for (size_t i = 0; i < self->asked->repeats; i++) {
        for (const traced_launch *before = self->trace.launches; before < first; before++)
            queue_launch(self, before->launch, true);
        /* Reading leaves no dirty line behind. It also gives the host time to queue the graph. */
        gpu_launch_read_loop(&stream->queue, self->flush.base, self->flush.bytes, self->flush.base);
        seconds[i] = graph_seconds(self->tools, stream->handle, graph);
    }
    vendor_destroy_graph(state->card, graph);
    qsort(seconds, self->asked->repeats, sizeof *seconds, compare);
    return seconds[self->asked->repeats / 2];
}

static size_t later_rounds(const traced_launch *traced) {
    return traced->source ? 0 : traced->following;
}

/* What a step runs only once is launched as often as the rest, for the events' sake. */
static double time_kernel(const bench *self, const traced_launch *first) {
    const traced_launch *end = self->trace.launches + self->trace.count;
    size_t launches = 0;
    begin_graph(self);
    for (const traced_launch *each = first; each < end; each++)
        if (are_alike(self, first, each)) {
            queue_launch(self, each->launch, false);
            launches++;
        }
    for (; first->layer == NO_LAYER && launches < timed_layers(self); launches++)
        for (size_t i = 0; i <= later_rounds(first); i++)
            queue_launch(self, first[i].launch, i > 0);
    return time_graph(self, first) / (double)launches;
}

static double time_layer(const bench *self) {
    const traced_launch *first = self->trace.launches, *end = first + self->trace.count;
    while (!is_in_timed_layer(self, first))
        first++;
    begin_graph(self);
    /* The list of attention's tasks is the one launch among theirs that is left out. The step
     * leaves it made. */
    for (const traced_launch *each = first; each < end; each++)
        if (is_in_timed_layer(self, each))
            queue_launch(self, each->launch, each > first);
    return time_graph(self, first) / (double)timed_layers(self);
}

/* How many launches this one stands for, or 0 if an earlier one stands for it. */
static size_t launches_like(const bench *self, const traced_launch *traced) {
    size_t count = traced->layer == NO_LAYER && !traced->is_later_round;
    for (size_t i = 0; i < self->trace.count; i++) {
        const traced_launch *other = &self->trace.launches[i];
        if (are_alike(self, traced, other) && other < traced)
            return 0;
        count += are_alike(self, traced, other);
    }
    return count;
}

static berth_status describe_kernel(const bench *self, const traced_launch *traced,
                                    json_object *row, berth_error *error) {
    const gpu_launch *launch = &traced->launch;
    cost least;
    TRY(cost_of(traced, self->rank, &self->host, &least, error));
    put_text(row, "operation", traced->operation);
    put_text(row, "kernel", gpu_kernel_name(launch->kernel) + strlen("kernel_"));
    put_size(row, "layers", traced->layer == NO_LAYER ? 0 : launches_like(self, traced));
    put_size(row, "launches", 1 + later_rounds(traced));
    put_size(row, "blocks", launch->blocks);
    put_size(row, "threads", launch->threads);
    put_size(row, "shared_bytes", launch->shared_bytes);
    put_size(row, "registers", kernel_registers(self->tools, launch->kernel));
    put_size(row, "bytes", least.bytes);
    put_size(row, "flops", least.flops);
    put_size(row, "experts", least.experts);
    put_size(row, "tasks", least.tasks);
    put_size(row, "kv_tiles", least.kv_tiles);
    put_size(row, "most_kv_tiles", least.most_kv_tiles);
    return BERTH_OK;
}

/* A step on NaNs would route every row alike, and its times would mean nothing. */
static berth_status check_results(const bench *self, berth_error *error) {
    const backend *device = &self->rank->device;
    for (size_t row = 0; row < self->host.counts->logits; row++) {
        sampling_result result;
        device->view(device, (sampling_result *)self->draws.base + row, sizeof result, &result);
        TRY(backend_wait(device, error));
        if (!result.valid)
            return fail(error, BERTH_CONFLICT, "the logits of row %zu are not finite", row);
    }
    return BERTH_OK;
}

/* Runs the step once, and lists its kernels as it goes. */
static berth_status describe_step(const bench *self, json_object *rows, berth_error *error) {
    for (size_t i = 0; i < self->trace.count; i++) {
        const traced_launch *traced = &self->trace.launches[i];
        size_t kernel = traced->launch.kernel;
        bool is_dry = self->asked->is_dry;
        if (is_dry && traced->source && traced->source->kind == OP_EXPERTS)
            TRY(step_route(self->rank, &traced->source->experts, self->host.counts->rows, error));
        if (launches_like(self, traced) > 0)
            TRY(describe_kernel(self, traced, put_object(rows, NULL), error));
        if (!is_dry || kernel == KERNEL_tasks || kernel == KERNEL_group)
            queue_launch(self, traced->launch, false);
        /* Waiting for each kernel pins a fault on the one that made it. */
        if (backend_wait(&self->rank->device, error) != BERTH_OK) {
            error_prefix(error, "%s, for %s", gpu_kernel_name(traced->launch.kernel),
                         traced->operation);
            return BERTH_RANK_LOST;
        }
    }
    return self->asked->is_dry ? BERTH_OK : check_results(self, error);
}

static void time_step(const bench *self, json_object *reply, json_object *rows) {
    for (size_t i = 0, listed = 0; i < self->trace.count; i++)
        if (launches_like(self, &self->trace.launches[i]) > 0)
            put_real(json_object_array_get_idx(rows, listed++), "seconds",
                     time_kernel(self, &self->trace.launches[i]));
    put_real(reply, "layer_seconds", time_layer(self));
}

static berth_status print_line(json_object *reply, berth_error *error) {
    puts(json_object_to_json_string_ext(reply, JSON_C_TO_STRING_PLAIN));
    return output_flush(error);
}

static berth_status report_step(bench *self, const step_shape *shape, json_object *reply,
                                berth_error *error) {
    const worker *rank = self->rank;
    TRY(step_write(rank->config, shape, &self->host, error));
    rank->device.upload(&rank->device, rank->scratch.base, self->batch_memory,
                        rank->config->scratch.batch_bytes);
    TRY(trace_step(&self->trace, rank, *self->host.counts, self->draws.base, error));
    put_text(reply, "step", shape->name);
    put_size(reply, "rows", shape->rows);
    json_object *rows = put_list(reply, "kernels");
    TRY(describe_step(self, rows, error));
    if (self->asked->repeats > 0)
        time_step(self, reply, rows);
    TRY(backend_wait(&rank->device, error));
    return print_line(reply, error);
}

static berth_status report_card(const bench *self, berth_engine *engine, json_object *reply,
                                berth_error *error) {
    put_text(reply, "card", card_name(self->tools));
    put_size(reply, "processors", self->rank->device.state->properties.sm_count);
    put_size(reply, "layers", timed_layers(self));
    if (self->asked->repeats > 0) {
        double bandwidth = 0, peak = 0;
        TRY(berth_measure_gpu(engine, BERTH_READ_BANDWIDTH, &bandwidth, error));
        TRY(berth_measure_gpu(engine, BERTH_MATRIX_PEAK, &peak, error));
        put_real(reply, "read_bandwidth", bandwidth);
        put_real(reply, "matrix_peak", peak);
    }
    return print_line(reply, error);
}

static berth_status prepare(bench *self, berth_error *error) {
    const engine_config *config = self->rank->config;
    const backend *device = &self->rank->device;
    TRY(instruments_open(device->state->card, &self->tools, error));
    self->flush = (region){.name = "flushing the cache", .bytes = self->asked->flush_mib * MIB};
    self->draws = (region){.name = "the draws", .bytes = sampler_memory_bytes(config)};
    TRY(device->reserve(device, &self->flush, error));
    TRY(device->commit(device, &self->flush, error));
    TRY(device->reserve(device, &self->draws, error));
    TRY(device->commit(device, &self->draws, error));
    if (!(self->batch_memory = calloc(1, config->scratch.batch_bytes)))
        return fail_memory(error, "a batch");
    self->host = batch_in(self->batch_memory, &config->scratch);
    if (!self->asked->is_dry)
        fill_kv_cache(self->rank);
    return backend_wait(device, error);
}

/* A dry run has no engine. */
static berth_status run(const settings *asked, berth_engine *engine, const worker *rank,
                        const step_shape *steps, size_t count, berth_error *error) {
    bench self = {.asked = asked, .rank = rank};
    berth_status status = prepare(&self, error);
    for (size_t line = 0; line <= count && status == BERTH_OK; line++) {
        json_object *reply = json_object_new_object();
        status = line == 0 ? report_card(&self, engine, reply, error)
                           : report_step(&self, &steps[line - 1], reply, error);
        json_object_put(reply);
        trace_free(&self.trace);
    }
    const backend *device = &self.rank->device;
    device->unreserve(device, &self.flush);
    device->unreserve(device, &self.draws);
    instruments_close(self.tools);
    free(self.batch_memory);
    return status;
}

static berth_status run_dry(settings *asked, const step_shape *steps, size_t count,
                            berth_error *error) {
    asked->repeats = 0;
    asked->flush_mib = 1;
    /* Less scratch than by default, but enough for each step's usual bucket. */
    asked->engine.max_batch_tokens = 256;
    for (size_t i = 0; i < count; i++)
        while (asked->engine.max_batch_tokens < steps[i].rows)
            asked->engine.max_batch_tokens *= 2;
    engine_config config;
    worker rank = {0};
    berth_status status = engine_config_create(&config, &asked->engine, NULL, error);
    if (status == BERTH_OK)
        status = worker_create(&rank, &config, error);
    if (status == BERTH_OK)
        status = run(asked, NULL, &rank, steps, count, error);
    worker_destroy(&rank);
    engine_config_destroy(&config);
    return status;
}

static berth_status open_and_run(settings *asked, berth_error *error) {
    step_shape steps[MOST_STEPS];
    size_t count = 0;
    berth_options *options = &asked->engine;
    for (const char *at = asked->steps; count == 0 || *at++; count++) {
        if (count == MOST_STEPS)
            return fail(error, BERTH_INVALID, "--steps can name at most %d", MOST_STEPS);
        size_t length = strcspn(at, ",");
        TRY(step_parse(at, length, &steps[count], error));
        options->max_total_tokens =
            size_max(options->max_total_tokens, steps[count].pages * PAGE_TOKENS);
        options->max_mamba_cache_size =
            size_max(options->max_mamba_cache_size, steps[count].sequences);
        at += length;
    }
    if (asked->is_dry)
        return run_dry(asked, steps, count, error);
    berth_engine *engine = NULL;
    TRY(berth_open(options, &engine, error));
    berth_status status = run(asked, engine, &engine->core->executor.local, steps, count, error);
    berth_close(engine);
    return status;
}

/* clang-format off */
static const flag flags[] = {
    {.name = "--steps", .value = "STEP,...", .parse = parse_text, .offset = offsetof(settings, steps),
     .help = "A prompt such as 4096, SEQUENCES@DEPTH to decode, or several joined by +"},
    {.name = "--repeats", .value = "N", .parse = parse_size, .offset = offsetof(settings, repeats),
     .most = MOST_REPEATS, .help = "Runs behind each median; 0 times nothing (default: 5)"},
    {.name = "--flush", .value = "MIB", .parse = parse_size, .offset = offsetof(settings, flush_mib),
     .least = 1, .most = 1 << 16, .help = "Read before each run, to flush the L2 cache (default: 512)"},
    {.name = "--dry", .parse = parse_switch, .offset = offsetof(settings, is_dry),
     .help = "Count the launches and their tasks, with no weights and no times"},
    {.name = "--quantization", .value = "auto|int8|int4", .parse = parse_keyword,
     .offset = offsetof(settings, engine.quantization), .help = "As for berth serve"},
    {0},
};
/* clang-format on */

int main(int count, char **words) {
    (void)count;
    settings asked = {.steps = "1@512,32@512,256@512,4096",
                      .repeats = 5,
                      .flush_mib = 512,
                      .engine = {.size = sizeof asked.engine,
                                 .device = BERTH_CUDA,
                                 .max_total_tokens = LEAST_KV_TOKENS,
                                 .dummy_weights = true,
                                 .no_prefix_cache = true, /* which would want more state slots */
                                 .gpu_memory_utilization = 1}};
    const flag_group groups[] = {{"Flags", flags, 0}, {0}};
    arguments found;
    berth_error error;
    berth_status status = flags_parse(groups, words + 1, &asked, &found, &error);
    if (status == BERTH_OK && (found.wants_help || !found.operand)) {
        puts("Usage: bench_kernels MODEL [FLAGS]");
        flags_print_help(groups);
        return found.wants_help ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    asked.engine.model = found.operand;
    if (status == BERTH_OK)
        status = open_and_run(&asked, &error);
    if (status != BERTH_OK)
        notice("%s", error.message);
    return status != BERTH_OK;
}
