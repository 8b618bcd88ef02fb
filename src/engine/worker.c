#include "engine/worker.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "model/forward.h"

static double in_gib(size_t bytes) {
    return (double)bytes / (double)GIB;
}

berth_status worker_check_fit(const blueprint *design, berth_error *error) {
    const berth_info *info = &design->info;
    size_t scratch = size_add(info->scratch_bytes, design->tables.bytes);
    size_t needed = size_add(size_add(info->weights_bytes, info->kv_bytes), scratch);
    if (needed <= info->available_bytes)
        return BERTH_OK;
    return fail(error, BERTH_NO_MEMORY,
                "the model does not fit in memory: it needs %.2f GiB (weights %.2f, KV cache %.2f, "
                "scratch %.2f), and %.2f GiB are available%s",
                in_gib(needed), in_gib(info->weights_bytes), in_gib(info->kv_bytes),
                in_gib(scratch), in_gib(info->available_bytes),
                needed - info->kv_bytes < info->available_bytes ? "; lower max_total_tokens" : "");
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
    TRY(forward_capture(&memory, design->limits.rows, &design->device, self->threads,
                        &self->forward, &self->segments, error));
    self->plans_captured++;
    return BERTH_OK;
}

berth_status worker_create(worker *self, const blueprint *design, berth_error *error) {
    const backend *device = &design->device;
    *self = (worker){.design = design,
                     .kv = {.name = "the KV cache", .bytes = design->info.kv_bytes},
                     .scratch = {.name = "scratch", .bytes = design->scratch.bytes},
                     .tables = {.name = "the expert maps", .bytes = design->tables.bytes}};
    TRY(pool_create(design->options.threads, design->workspace_bytes, &self->threads, error));
    self->input_memory = malloc(design->scratch.batch_bytes);
    if (!self->input_memory)
        return fail_memory(error, "a batch");
    self->input = batch_in(self->input_memory, &design->scratch);

    TRY(device->reserve(&self->kv, error));
    TRY(device->reserve(&self->scratch, error));
    TRY(device->reserve(&self->tables, error));
    TRY(device->commit(&self->tables, error));
    device->upload(self->tables.base + design->tables.frequencies, design->config.rope.frequencies,
                   sizeof design->config.rope.frequencies);
    TRY(store_create(&self->store, &design->weights, device, self->threads,
                     (uint16_t *)(self->tables.base + design->tables.maps),
                     design->tables.map_stride, error));
    TRY(worker_wake(self, BERTH_WEIGHTS | BERTH_KV_CACHE, error));
    return capture(self, error);
}

void worker_destroy(worker *self) {
    if (!self->design)
        return;
    const backend *device = &self->design->device;
    device->discard(self->forward);
    store_destroy(&self->store);
    device->unreserve(&self->kv);
    device->unreserve(&self->scratch);
    device->unreserve(&self->tables);
    pool_destroy(self->threads);
    free(self->input_memory);
}

berth_status worker_wake(worker *self, unsigned tags, berth_error *error) {
    const backend *device = &self->design->device;
    region *waking[3];
    size_t count = 0, bytes = 0;
    if (tags & BERTH_WEIGHTS && !self->store.memory.held)
        waking[count++] = &self->store.memory;
    if (tags & BERTH_KV_CACHE && !self->kv.held) {
        waking[count++] = &self->kv;
        waking[count++] = &self->scratch;
    }
    /* Weights that are awake but not yet written take nothing so far, but will. */
    if (count > 0 && self->store.memory.held && !self->store.written)
        bytes = self->store.memory.bytes;
    for (size_t i = 0; i < count; i++)
        bytes += waking[i]->bytes;
    size_t available = count > 0 ? device->available_bytes() : 0;
    if (bytes > available)
        return fail(error, BERTH_NO_MEMORY, "waking needs %.2f GiB, and %.2f GiB are available",
                    in_gib(bytes), in_gib(available));
    for (size_t i = 0; i < count; i++) {
        berth_status status = device->commit(waking[i], error);
        if (status != BERTH_OK) {
            while (i > 0)
                device->release(waking[--i]);
            return status;
        }
    }
    return BERTH_OK;
}

void worker_release(worker *self, unsigned tags) {
    if (tags & BERTH_WEIGHTS)
        store_drop(&self->store);
    if (tags & BERTH_KV_CACHE) {
        self->design->device.release(&self->kv);
        self->design->device.release(&self->scratch);
    }
    pool_trim(self->threads);
}

const float *worker_step(worker *self, size_t *stride) {
    const backend *device = &self->design->device;
    const scratch_layout *scratch = &self->design->scratch;
    const batch *from = &self->input;
    batch to = batch_in(self->scratch.base, scratch);
    batch_counts counts = *from->counts;
    device->upload(to.counts, &counts, sizeof counts);
    device->upload(to.tokens, from->tokens, counts.rows * sizeof *to.tokens);
    device->upload(to.positions, from->positions, counts.rows * sizeof *to.positions);
    device->upload(to.cells, from->cells, counts.rows * sizeof *to.cells);
    device->upload(to.spans, from->spans, counts.spans * sizeof *to.spans);
    device->upload(to.pages, from->pages, counts.pages * sizeof *to.pages);
    for (size_t index = 0; index < self->segments; index++)
        device->replay(self->forward, index);
    *stride = scratch->logits.stride;
    return device->view(self->scratch.base + scratch->logits.offset,
                        counts.wanted * *stride * sizeof(float));
}

void worker_routing(const worker *self, size_t cell, uint16_t *experts) {
    const blueprint *design = self->design;
    size_t layers = design->config.layers, each = design->config.per_token;
    const char *page = self->kv.base + cell / PAGE_TOKENS * design->page.bytes;
    const uint16_t *record = design->device.view(page + design->page.routing_offset,
                                                 layers * PAGE_TOKENS * each * sizeof *record);
    for (size_t layer = 0; layer < layers; layer++)
        memcpy(experts + layer * each, record + (layer * PAGE_TOKENS + cell % PAGE_TOKENS) * each,
               each * sizeof *record);
}

void worker_load(worker *self, uint64_t *load, bool reset) {
    static const uint64_t zeros[64];
    const blueprint *design = self->design;
    size_t bytes = design->config.layers * design->config.experts * sizeof *load;
    char *counts = self->tables.base + design->tables.load;
    if (bytes > 0)
        memcpy(load, design->device.view(counts, bytes), bytes);
    for (size_t at = 0; reset && at < bytes; at += sizeof zeros)
        design->device.upload(counts + at, zeros, size_min(sizeof zeros, bytes - at));
}
