#include "worker/worker.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "model/forward.h"

static double in_gib(size_t bytes) {
    return (double)bytes / (double)GIB;
}

/* The host overcommits, so each rank checks for all on its host. An accelerator's memory is really
 * taken when it is committed, so there each rank checks only for itself. */
static size_t ranks_sharing_memory(const engine_config *config) {
    return has_own_memory(&config->device) ? 1 : config->peers.on_this_host;
}

berth_status worker_check_fit(const engine_config *config, berth_error *error) {
    const berth_info *info = &config->info;
    size_t ranks = ranks_sharing_memory(config);
    size_t weights = size_multiply(ranks, info->weights_bytes);
    size_t kv = size_multiply(ranks, info->kv_bytes);
    size_t scratch = size_multiply(ranks, size_add(info->scratch_bytes, config->tables.bytes));
    scratch = size_add(scratch, has_own_memory(&config->device) ? 0 : info->suffix_bytes);
    size_t needed = size_add(size_add(weights, kv), scratch);
    if (needed <= info->available_bytes)
        return BERTH_OK;
    return fail(error, BERTH_NO_MEMORY,
                "the model does not fit in memory: %s %.2f GiB (weights %.2f, KV cache %.2f, "
                "scratch %.2f), and %.2f GiB are available%s%s",
                ranks > 1 ? "this host's ranks need" : "it needs", in_gib(needed), in_gib(weights),
                in_gib(kv), in_gib(scratch), in_gib(info->available_bytes),
                has_own_memory(&config->device) ? " within gpu_memory_utilization" : "",
                needed - kv >= info->available_bytes ? ""
                : info->state_slots ? "; lower max_total_tokens or max_mamba_cache_size"
                                    : "; lower max_total_tokens");
}

berth_status worker_list_graph(const worker *self, graph_source *source, berth_error *error) {
    model_memory memory = engine_config_memory(self->config);
    memory.weights_base = self->store.memory.base;
    memory.kv_base = self->kv.base;
    memory.scratch_base = self->scratch.base;
    memory.tables_base = self->tables.base;
    return forward_list(&memory, source, error);
}

berth_status worker_capture(worker *self, berth_error *error) {
    graph_source source;
    berth_status status = worker_list_graph(self, &source, error);
    if (status == BERTH_OK)
        status = self->device.capture(&self->device, &source, self->threads, &self->forward, error);
    self->segments = source.segment_count;
    self->totals.plans_captured += status == BERTH_OK;
    forward_free(&source);
    return status;
}

berth_status worker_create(worker *self, const engine_config *config, berth_error *error) {
    backend *device = &self->device;
    *self = (worker){.config = config,
                     .device = config->device,
                     .link = {config->peers, .seconds = config->options.rank_timeout_seconds},
                     .kv = {.name = "the KV cache", .bytes = config->info.kv_bytes},
                     .scratch = {.name = "scratch", .bytes = config->scratch.bytes},
                     .tables = {.name = "the expert maps", .bytes = config->tables.bytes}};
    TRY(pool_create(config->options.threads, config->workspace_bytes, &self->threads, error));
    TRY(message_create(&self->inbox, config->message_bytes, error));
    TRY(message_create(&self->response, config->message_bytes, error));
    self->sampling_jobs = calloc(config->limits.logits_rows, sizeof *self->sampling_jobs);
    self->items = calloc(MOST_WRITE_ITEMS, sizeof *self->items);
    if (!self->sampling_jobs || !self->items)
        return fail_memory(error, "a worker's messages");

    if (device->accelerator)
        TRY(device->accelerator->open(device, self->threads, &self->link, error));
    TRY(device->reserve(device, &self->kv, error));
    TRY(device->reserve(device, &self->scratch, error));
    TRY(device->reserve(device, &self->tables, error));
    TRY(device->commit(device, &self->tables, error));
    device->upload(device, self->tables.base + config->tables.frequencies,
                   config->model.rope.frequencies, sizeof config->model.rope.frequencies);
    TRY(store_create(&self->store, &config->weights, device, self->threads, &self->link,
                     (uint16_t *)(self->tables.base + config->tables.maps),
                     config->tables.map_stride, error));
    TRY(store_place_first(&self->store, error));
    if (config->scratch.dispatch.rows > 0)
        TRY(token_dispatcher_create(config, &self->store, self->scratch.base, &self->totals,
                                    &self->dispatcher, error));
    TRY(worker_wake(self, BERTH_WEIGHTS | BERTH_KV_CACHE, error));
    if (!worker_must_connect(self))
        TRY(worker_capture(self, error));
    return backend_wait(device, error);
}

void worker_destroy(worker *self) {
    if (!self->config)
        return;
    backend *device = &self->device;
    device->discard(self->forward); /* first, since it ends what waits for a lost rank */
    trainer_port_close(&self->trainer, device);
    store_destroy(&self->store);
    device->unreserve(device, &self->kv);
    device->unreserve(device, &self->scratch);
    device->unreserve(device, &self->tables);
    if (device->accelerator)
        device->accelerator->close(device);
    pool_destroy(self->threads);
    token_dispatcher_destroy(self->dispatcher);
    worker_drop_weight_batch(self);
    message_destroy(&self->inbox);
    message_destroy(&self->response);
    free(self->sampling_jobs);
    free(self->items);
}

unsigned worker_held(const worker *self) {
    return (self->store.memory.held ? BERTH_WEIGHTS : 0U) | (self->kv.held ? BERTH_KV_CACHE : 0U);
}

berth_status worker_wake(worker *self, unsigned tags, berth_error *error) {
    const backend *device = &self->device;
    region *waking[3];
    size_t count = 0, bytes = 0;
    if (tags & BERTH_WEIGHTS && !self->store.memory.held)
        waking[count++] = &self->store.memory;
    if (tags & BERTH_KV_CACHE && !self->kv.held) {
        waking[count++] = &self->kv;
        waking[count++] = &self->scratch;
    }
    /* The host gives memory only on first touch, so weights that are awake but not yet written
     * still have to be counted. */
    if (count > 0 && self->store.memory.held && !self->store.written && !has_own_memory(device))
        bytes = self->store.memory.bytes;
    for (size_t i = 0; i < count; i++)
        bytes += waking[i]->bytes;
    bytes = size_multiply(bytes, ranks_sharing_memory(self->config));
    size_t available = count > 0 ? device->available_bytes(device) : 0;
    if (bytes > available)
        return fail(error, BERTH_NO_MEMORY, "waking needs %.2f GiB, and %.2f GiB are available",
                    in_gib(bytes), in_gib(available));
    for (size_t i = 0; i < count; i++) {
        berth_status status = device->commit(device, waking[i], error);
        if (status != BERTH_OK) {
            while (i > 0)
                device->release(device, waking[--i]);
            return status;
        }
    }
    return BERTH_OK;
}

void worker_release(worker *self, release_message asked) {
    const backend *device = &self->device;
    if (asked.tags & BERTH_WEIGHTS && asked.keeps_saved)
        device->release(device, &self->store.memory);
    else if (asked.tags & BERTH_WEIGHTS)
        store_drop(&self->store);
    if (asked.tags & BERTH_KV_CACHE) {
        device->release(device, &self->kv);
        device->release(device, &self->scratch);
    }
    if (!device->accelerator) /* which has pinned the workspaces */
        pool_trim(self->threads);
    message_trim(&self->inbox);
    message_trim(&self->response);
}

void worker_lend_weight_batch(worker *self, const weight_batch *tensors) {
    self->writing = (weight_cursor){.tensors = tensors};
}

void worker_drop_weight_batch(worker *self) {
    self->writing = (weight_cursor){0};
    weight_batch_free(&self->opened);
    checkpoint_close(&self->files);
}

void worker_expert_load(const worker *self, uint64_t *load) {
    const engine_config *config = self->config;
    size_t bytes = config->model.layers * config->model.experts * sizeof *load;
    if (bytes == 0)
        return;
    const char *counted = self->tables.base + config->tables.load;
    memmove(load,
            self->dispatcher ? token_dispatcher_load(self->dispatcher)
                             : self->device.view(&self->device, counted, bytes, load),
            bytes);
}
