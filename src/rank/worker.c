#include "rank/worker.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "model/forward.h"

static double in_gib(size_t bytes) {
    return (double)bytes / (double)GIB;
}

/* A device's own memory is really taken when it is committed, so each rank there asks for itself.
 */
static size_t sharers(const blueprint *design) {
    return has_own_memory(&design->device) ? 1 : design->peers.on_this_host;
}

berth_status worker_check_fit(const blueprint *design, berth_error *error) {
    const berth_info *info = &design->info;
    size_t ranks = sharers(design);
    size_t weights = size_multiply(ranks, info->weights_bytes);
    size_t kv = size_multiply(ranks, info->kv_bytes);
    size_t scratch = size_multiply(ranks, size_add(info->scratch_bytes, design->tables.bytes));
    size_t needed = size_add(size_add(weights, kv), scratch);
    if (needed <= info->available_bytes)
        return BERTH_OK;
    return fail(error, BERTH_NO_MEMORY,
                "the model does not fit in memory: %s %.2f GiB (weights %.2f, KV cache %.2f, "
                "scratch %.2f), and %.2f GiB are available%s%s",
                ranks > 1 ? "this host's ranks need" : "it needs", in_gib(needed), in_gib(weights),
                in_gib(kv), in_gib(scratch), in_gib(info->available_bytes),
                has_own_memory(&design->device) ? " within gpu_memory_utilization" : "",
                needed - kv < info->available_bytes ? "; lower max_total_tokens" : "");
}

static berth_status capture(worker *self, berth_error *error) {
    const blueprint *design = self->design;
    model_memory memory = {.weights = &design->weights,
                           .page = &design->page,
                           .scratch = &design->scratch,
                           .tables = &design->tables,
                           .weights_base = self->store.memory.base,
                           .kv_base = self->kv.base,
                           .scratch_base = self->scratch.base,
                           .tables_base = self->tables.base};
    plan_source source;
    berth_status status = forward_list(&memory, &design->limits, &source, error);
    if (status == BERTH_OK)
        status = self->device.capture(&self->device, &source, self->threads, &self->forward, error);
    self->segments = source.segment_count;
    self->totals.plans_captured += status == BERTH_OK;
    forward_free(&source);
    return status;
}

berth_status worker_create(worker *self, const blueprint *design, berth_error *error) {
    backend *device = &self->device;
    *self = (worker){.design = design,
                     .device = design->device,
                     .link = {design->peers, design->options.rank_timeout_seconds},
                     .kv = {.name = "the KV cache", .bytes = design->info.kv_bytes},
                     .scratch = {.name = "scratch", .bytes = design->scratch.bytes},
                     .tables = {.name = "the expert maps", .bytes = design->tables.bytes}};
    TRY(pool_create(design->options.threads, design->workspace_bytes, &self->threads, error));
    TRY(message_create(&self->order, design->message_bytes, error));
    TRY(message_create(&self->answer, design->message_bytes, error));
    self->draws = calloc(design->limits.wanted_rows, sizeof *self->draws);
    self->items = calloc(MOST_WRITE_ITEMS, sizeof *self->items);
    if (!self->draws || !self->items)
        return fail_memory(error, "a rank's orders");

    if (device->open)
        TRY(device->open(device, self->threads, &self->link, error));
    TRY(device->reserve(device, &self->kv, error));
    TRY(device->reserve(device, &self->scratch, error));
    TRY(device->reserve(device, &self->tables, error));
    TRY(device->commit(device, &self->tables, error));
    device->upload(device, self->tables.base + design->tables.frequencies,
                   design->config.rope.frequencies, sizeof design->config.rope.frequencies);
    TRY(store_create(&self->store, &design->weights, device, self->threads, &self->link,
                     (uint16_t *)(self->tables.base + design->tables.maps),
                     design->tables.map_stride, error));
    if (design->scratch.tray_rows > 0)
        TRY(courier_create(design, &self->store, self->scratch.base, &self->totals, &self->carrier,
                           error));
    TRY(worker_wake(self, BERTH_WEIGHTS | BERTH_KV_CACHE, error));
    TRY(capture(self, error));
    return backend_wait(device, error);
}

void worker_destroy(worker *self) {
    if (!self->design)
        return;
    backend *device = &self->device;
    device->discard(self->forward);
    store_destroy(&self->store);
    device->unreserve(device, &self->kv);
    device->unreserve(device, &self->scratch);
    device->unreserve(device, &self->tables);
    if (device->close)
        device->close(device);
    pool_destroy(self->threads);
    courier_destroy(self->carrier);
    worker_drop_parcel(self);
    message_destroy(&self->order);
    message_destroy(&self->answer);
    free(self->draws);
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
    /* Weights that are awake but not yet written take nothing so far, but will. */
    if (count > 0 && self->store.memory.held && !self->store.written && !has_own_memory(device))
        bytes = self->store.memory.bytes;
    for (size_t i = 0; i < count; i++)
        bytes += waking[i]->bytes;
    bytes = size_multiply(bytes, sharers(self->design));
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

void worker_release(worker *self, release_order asked) {
    const backend *device = &self->device;
    if (asked.tags & BERTH_WEIGHTS && asked.keeps_saved)
        device->release(device, &self->store.memory);
    else if (asked.tags & BERTH_WEIGHTS)
        store_drop(&self->store);
    if (asked.tags & BERTH_KV_CACHE) {
        device->release(device, &self->kv);
        device->release(device, &self->scratch);
    }
    if (!device->open)
        pool_trim(self->threads);
    message_trim(&self->order);
    message_trim(&self->answer);
}

void worker_drop_parcel(worker *self) {
    self->writing = (parcel_cursor){0};
    parcel_free(&self->opened);
    checkpoint_close(&self->files);
}

void worker_load(const worker *self, uint64_t *load) {
    const blueprint *design = self->design;
    size_t bytes = design->config.layers * design->config.experts * sizeof *load;
    if (bytes == 0)
        return;
    const char *counted = self->tables.base + design->tables.load;
    memmove(load,
            self->carrier ? courier_load(self->carrier)
                          : self->device.view(&self->device, counted, bytes, load),
            bytes);
}
