/* The GPU back end's table of calls, its defaults, and this rank's memory budget
 * (gpu_memory_utilization). */
#include "backend/gpu/gpu.h"

#include <stdlib.h>

#include "backend/gpu/device.h"
#include "base/error.h"
#include "base/floats.h"
#include "base/system.h"

static const double usual_utilization = 0.9;
enum { USUAL_BATCH_TOKENS = 4096 };

/* Memory that no region counts: the CUDA context, and in driver_bytes the kernels, the CUDA graphs
 * and NCCL's buffers. */
static const size_t context_bytes = 512 * MIB;

static size_t driver_bytes(const berth_ranks *peers) {
    return peers->count > 1 ? 1536 * MIB : 512 * MIB;
}

/* A lost GPU is not a full one: the attempt to take its memory will say what is wrong. */
static size_t available_bytes(const backend *self) {
    size_t bytes = vendor_free_bytes(self->state->card);
    return vendor_health(self->state->card, NULL) == BERTH_OK ? bytes : SIZE_MAX;
}

static berth_status open_device(backend *self, pool *threads, const rank_link *link,
                                berth_error *error) {
    device_state *state = self->state = calloc(1, sizeof *state);
    if (!state)
        return fail_memory(error, "a GPU");
    state->threads = threads;
    state->link = link;
    pthread_mutex_init(&state->lock, NULL);
    pthread_cond_init(&state->stream_returned, NULL);
    TRY(vendor_open(self->kind, self->ordinal, &state->card, &state->properties, error));
    TRY(vendor_load_kernels(state->card, error));
    TRY(main_stream_create(self, error));
    TRY(gpu_reserve(self, &state->device_buffers, error));
    TRY(gpu_commit(self, &state->device_buffers, error));
    TRY(copy_streams_create(self, error));
    return gpu_exchange_create(state, error);
}

static void close_device(backend *self) {
    device_state *state = self->state;
    if (!state)
        return;
    gpu_exchange_destroy(state);
    gpu_unreserve(self, &state->device_buffers);
    streams_destroy(self);
    vendor_close(state->card);
    pthread_cond_destroy(&state->stream_returned);
    pthread_mutex_destroy(&state->lock);
    free(state);
    self->state = NULL;
}

static bool holds(const backend *self, const void *data) {
    bool is_device = vendor_memory_kind(self->state->card, data) == MEMORY_DEVICE;
    if (is_device)
        vendor_await_owner(self->state->card, data);
    return is_device;
}

static berth_status fetch(const void *self, void *to, const void *data, size_t bytes,
                          berth_error *error) {
    return vendor_fetch(((const backend *)self)->state->card, to, data, bytes, error);
}

static const char *kernel_set_name(const berth_options *options) {
    return options->device == BERTH_ROCM ? "rocm" : "cuda";
}

static berth_status settle_options(berth_options *options, const berth_ranks *peers,
                                   berth_error *error) {
    const char *kernels = options->kernels;
    if (!kernels_are_auto(kernels) && strcmp(kernels, kernel_set_name(options)) != 0)
        return fail(error, BERTH_UNSUPPORTED, "kernels \"%s\" are not a GPU's: %s", kernels,
                    kernel_set_name(options));
    if (options->dtype == BERTH_FLOAT16 || options->dtype == BERTH_FLOAT32)
        return fail(error, BERTH_UNSUPPORTED, "dtype is %s, but a GPU holds floats as bfloat16",
                    dtype_name(options->dtype));
    if (options->dtype == BERTH_DTYPE_AUTO)
        options->dtype = BERTH_BFLOAT16;
    if (options->speculation == BERTH_SPECULATION_AUTO) /* until drafts have been timed on a card */
        options->speculation = BERTH_SPECULATION_NONE;
    if (options->threads == 0) /* they only carry weights */
        options->threads =
            size_min(size_max(usable_cores() / peers->on_its_cores, 1), MOST_COPY_STREAMS);
    if (options->max_batch_tokens == 0)
        options->max_batch_tokens = USUAL_BATCH_TOKENS;
    if (options->gpu_memory_utilization == 0)
        options->gpu_memory_utilization = usual_utilization;
    return BERTH_OK;
}

static size_t less(size_t bytes, size_t taken) {
    return bytes - size_min(taken, bytes);
}

/* A host's ranks take its GPUs in turn, and those that come to the same one split it. */
static berth_status find_budget(const berth_options *options, const berth_ranks *peers,
                                backend *chosen, berth_error *error) {
    gpu *card = NULL;
    gpu_properties properties;
    berth_status status =
        vendor_open(options->device, peers->count > 1 ? peers->index_on_host : CURRENT_GPU, &card,
                    &properties, error);
    if (status == BERTH_OK) {
        size_t sharers =
            size_max(divide_up(less(peers->on_this_host, properties.ordinal), properties.count), 1);
        size_t allowed = (size_t)(options->gpu_memory_utilization * (double)properties.total_bytes);
        size_t room = less(allowed / sharers, context_bytes), free_bytes = vendor_free_bytes(card);
        /* Rank 0 comes first, and sets every rank's KV capacity. */
        room = size_min(room, peers->rank == 0 ? free_bytes / sharers : free_bytes);
        chosen->ordinal = properties.ordinal;
        chosen->budget_bytes = less(room, driver_bytes(peers));
        status = vendor_health(card, error);
    }
    vendor_close(card);
    return status;
}

/* A sampling job is staged in a workspace: its logit biases, stop tokens, mask and history, and
 * what has a fixed size. */
static size_t sampling_bytes(size_t vocabulary, size_t longest) {
    return vocabulary * (sizeof(berth_token_value) + 2 * sizeof(int32_t)) +
           longest * sizeof(int32_t) + 64 * KIB;
}

static const accelerator_calls gpu_calls = {
    .open = open_device,
    .close = close_device,
    .connect = gpu_connect,
    .wait = gpu_wait,
    .health = gpu_health,
    .size_graph = gpu_size_graph,
    .most_queued_rows = gpu_most_queued_rows,
    .report_dispatches = gpu_report_dispatches,
    .save = gpu_save,
    .restore = gpu_restore,
    .write_stored = gpu_write_stored,
    .holds = holds,
    .fetch = fetch,
    .checksum = gpu_checksum,
    .checksum_matrix = gpu_checksum_matrix,
    .measure = gpu_measure,
    .trainer = &gpu_trainer_calls,
};

berth_status gpu_backend(berth_options *options, const berth_ranks *peers, backend *chosen,
                         berth_error *error) {
    *chosen = (backend){
        .kind = options->device,
        .kernels = kernel_set_name(options),
        .staging = {4 * MIB, 256, 2048}, /* about 100 microseconds over PCIe */
        .quantized_format = gpu_quantized_format,
        .matrix_bytes = gpu_matrix_bytes,
        .kv_layer_bytes = gpu_kv_layer_bytes,
        .workspace_bytes = gpu_workspace_bytes,
        .sampling_bytes = sampling_bytes,
        .available_bytes = available_bytes,
        .reserve = gpu_reserve,
        .commit = gpu_commit,
        .release = gpu_release,
        .unreserve = gpu_unreserve,
        .upload = gpu_upload,
        .view = gpu_view,
        .gather = gpu_gather,
        .copy = gpu_copy,
        .swap = gpu_swap,
        .exchange = gpu_exchange,
        .pack = gpu_pack,
        .unpack = gpu_unpack,
        .write_vector = gpu_write_vector,
        .write_slice = gpu_write_slice,
        .capture = gpu_capture,
        .replay = gpu_replay,
        .discard = gpu_discard,
        .sample = gpu_sample,
        .accelerator = &gpu_calls,
    };
    TRY(settle_options(options, peers, error));
    return find_budget(options, peers, chosen, error);
}
