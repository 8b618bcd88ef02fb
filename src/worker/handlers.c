#include "worker/handlers.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/floats.h"
#include "base/system.h"
#include "worker/sampling.h"

/* A worker responds after so many staging buffers of weights, so that a slow disk is not taken for
 * a stall. */
enum { STAGINGS_PER_MESSAGE = 256 };

static berth_status handle_nothing(worker *self, berth_error *error) {
    (void)self;
    (void)error;
    return BERTH_OK;
}

/* Rank 0 may open another engine as soon as it has the response. */
static berth_status handle_close(worker *self, berth_error *error) {
    (void)error;
    worker_release(self, (release_message){.tags = BERTH_WEIGHTS | BERTH_KV_CACHE});
    return BERTH_OK;
}

static berth_status handle_connect(worker *self, berth_error *error) {
    TRY(self->device.accelerator->connect(&self->device, error));
    return worker_capture(self, error);
}

static berth_status handle_wake(worker *self, berth_error *error) {
    return worker_wake(self, *(unsigned *)message_take(&self->inbox, sizeof(unsigned)), error);
}

static berth_status handle_release(worker *self, berth_error *error) {
    (void)error;
    worker_release(self, *(release_message *)message_take(&self->inbox, sizeof(release_message)));
    return BERTH_OK;
}

static berth_status handle_save(worker *self, berth_error *error) {
    return self->device.accelerator->save(&self->device, &self->store.memory, error);
}

static berth_status handle_restore(worker *self, berth_error *error) {
    (void)error;
    if (self->store.memory.saved)
        self->device.accelerator->restore(&self->device, &self->store.memory);
    return BERTH_OK;
}

static void upload_next(worker *self, void *address, size_t bytes) {
    self->device.upload(&self->device, address, message_take(&self->inbox, bytes), bytes);
}

static berth_status handle_next_step(worker *self, berth_error *error) {
    (void)error;
    batch to = batch_in(self->scratch.base, &self->config->scratch);
    batch_counts counts = self->counts = *(batch_counts *)message_take(&self->inbox, sizeof counts);
    self->device.upload(&self->device, to.counts, &counts, sizeof counts);
    upload_next(self, to.tokens, counts.rows * sizeof *to.tokens);
    upload_next(self, to.positions, counts.rows * sizeof *to.positions);
    upload_next(self, to.spans, counts.spans * sizeof *to.spans);
    for (size_t group = 0; group < to.groups; group++) {
        batch tables = batch_of_group(to, group);
        upload_next(self, tables.slot_mapping, counts.rows * sizeof *tables.slot_mapping);
        upload_next(self, tables.pages, counts.pages * sizeof *tables.pages);
    }
    return BERTH_OK;
}

/* The device may still be at work when this returns. */
static berth_status handle_start(worker *self, berth_error *error) {
    double start = clock_seconds();
    if (self->dispatcher)
        TRY(token_dispatcher_run(self->dispatcher, self->forward, self->counts, error));
    self->device.replay(self->forward, self->segments - 1, self->counts);
    self->totals.step_seconds += clock_seconds() - start;
    return BERTH_OK;
}

/* The device is never more than one step behind. */
static berth_status handle_step(worker *self, berth_error *error) {
    TRY(backend_wait(&self->device, error));
    TRY(handle_next_step(self, error));
    return handle_start(self, error);
}

static berth_status handle_routing(worker *self, berth_error *error) {
    if (!self->ahead)
        TRY(backend_wait(&self->device, error));
    const engine_config *config = self->config;
    size_t layers = config->model.layers, bytes = config->model.per_token * sizeof(uint16_t);
    const cache_group *full = &config->cache.groups[FULL_GROUP];
    strided_runs record = {layers, bytes, PAGE_TOKENS * bytes, padded(layers * bytes)};
    while (bytes > 0 && message_has_more(&self->inbox)) {
        const char *starts[256];
        size_t count = 0;
        for (; count < COUNT_OF(starts) && message_has_more(&self->inbox); count++) {
            size_t kv_slot = *(uint32_t *)message_take(&self->inbox, sizeof(uint32_t));
            starts[count] = self->kv.base + full->offset +
                            kv_slot / PAGE_TOKENS * full->page_bytes +
                            config->cache.routing_offset + kv_slot % PAGE_TOKENS * bytes;
        }
        self->device.gather(&self->device, starts, count, record,
                            message_add(&self->response, count * record.room_bytes));
    }
    return BERTH_OK;
}

static berth_status handle_open(worker *self, berth_error *error) {
    const layout *model = &self->config->weights;
    if (!self->writing.tensors) {
        TRY(weight_batch_from_folder(&self->opened, model, message_take(&self->inbox, 0), true,
                                     &self->files, error));
        self->writing.tensors = &self->opened;
    }
    uint64_t identity = weight_batch_identity(self->writing.tensors, model);
    message_put(&self->response, &identity, sizeof identity);
    return BERTH_OK;
}

static berth_status handle_fingerprint(worker *self, berth_error *error) {
    return weight_batch_fingerprint(self->writing.tensors, &self->config->weights,
                                    message_add(&self->response, sizeof(uint64_t)), error);
}

static weight_item read_relayed(worker *self) {
    relayed_item *relayed = message_take(&self->inbox, sizeof *relayed);
    weight_item item = relayed->item;
    relayed->source.name = relayed->name;
    item.source = &relayed->source;
    item.staged = message_take(&self->inbox, (item.end_row - item.first_row) * item.row_bytes);
    return item;
}

static berth_status handle_write(worker *self, berth_error *error) {
    weight_cursor *own = &self->writing;
    write_progress *progress = message_add(&self->response, sizeof *progress);
    *progress = *(write_progress *)message_take(&self->inbox, sizeof *progress);
    size_t count = 0;
    while (message_has_more(&self->inbox))
        self->items[count++] = read_relayed(self);
    bool reads = own->tensors && !progress->is_relayed;
    if (reads)
        count = store_next_items(&self->store, self->link.table.rank, own,
                                 STAGINGS_PER_MESSAGE * self->device.staging.source_bytes,
                                 self->items, MOST_WRITE_ITEMS);
    progress->has_more = reads && own->item < own->tensors->count;
    TRY(store_write(&self->store, self->items, count, &progress->unchanged, error));
    return reads && !progress->has_more ? weight_batch_check_unchanged(own->tensors, error)
                                        : BERTH_OK;
}

static berth_status handle_trainer(worker *self, berth_error *error) {
    return trainer_port_handle(&self->trainer, &self->store, self->items, &self->inbox,
                               &self->response, error);
}

static berth_status handle_drop(worker *self, berth_error *error) {
    (void)error;
    worker_drop_weight_batch(self);
    return BERTH_OK;
}

static berth_status handle_read(worker *self, berth_error *error) {
    (void)error;
    const read_message *asked = message_take(&self->inbox, sizeof *asked);
    if (asked->dtype == BERTH_DTYPE_AUTO) {
        void *room = message_add(&self->response, asked->rows);
        memmove(room, store_view(&self->store, asked->unit, asked->first_row, asked->rows, room),
                asked->rows);
        return BERTH_OK;
    }
    size_t values = asked->rows * layout_find(self->store.model, asked->unit)->columns;
    store_read(&self->store, asked->unit, asked->first_row, asked->rows,
               message_add(&self->response, values * dtype_size(asked->dtype)), asked->dtype,
               pool_workspace(self->threads));
    return BERTH_OK;
}

static berth_status handle_digest(worker *self, berth_error *error) {
    const unit_range *units = message_take(&self->inbox, sizeof *units);
    return store_digest(&self->store, units->first, units->count,
                        message_add(&self->response, units->count * sizeof(uint64_t)), error);
}

static berth_status handle_move(worker *self, berth_error *error) {
    const move_message *asked = message_take(&self->inbox, sizeof *asked);
    return store_move(&self->store, asked->layer, message_take(&self->inbox, 0), asked->count,
                      error);
}

static berth_status handle_load(worker *self, berth_error *error) {
    (void)error;
    const model_config *model = &self->config->model;
    worker_expert_load(
        self, message_add(&self->response, model->layers * model->experts * sizeof(uint64_t)));
    return BERTH_OK;
}

static berth_status handle_report(worker *self, berth_error *error) {
    (void)error;
    const weight_store *store = &self->store;
    const model_config *model = &self->config->model;
    berth_rank_report report = self->totals;
    if (self->device.accelerator)
        self->device.accelerator->report_dispatches(self->forward, &report);
    report.threads = pool_threads(self->threads);
    process_memory(&report.resident_bytes, &report.peak_bytes);
    report.map_digest = XXH3_64bits(store->maps, model->layers * model->experts *
                                                     store->map_stride * sizeof *store->maps);
    report.block_bytes_sent = store->sent_bytes;
    report.read_bytes = store->read_bytes;
    message_put(&self->response, &report, sizeof report);
    return BERTH_OK;
}

static berth_status (*const handlers[])(worker *self, berth_error *error) = {
    [MESSAGE_PING] = handle_nothing,        [MESSAGE_CLOSE] = handle_close,
    [MESSAGE_CONNECT] = handle_connect,     [MESSAGE_WAKE] = handle_wake,
    [MESSAGE_RELEASE] = handle_release,     [MESSAGE_SAVE] = handle_save,
    [MESSAGE_RESTORE] = handle_restore,     [MESSAGE_STEP] = handle_step,
    [MESSAGE_SAMPLE] = handle_sample,       [MESSAGE_ROUTING] = handle_routing,
    [MESSAGE_OPEN] = handle_open,           [MESSAGE_WRITE] = handle_write,
    [MESSAGE_DROP] = handle_drop,           [MESSAGE_READ] = handle_read,
    [MESSAGE_DIGEST] = handle_digest,       [MESSAGE_MOVE] = handle_move,
    [MESSAGE_REPORT] = handle_report,       [MESSAGE_FINGERPRINT] = handle_fingerprint,
    [MESSAGE_NEXT_STEP] = handle_next_step, [MESSAGE_TRAINER] = handle_trainer,
    [MESSAGE_START] = handle_start,         [MESSAGE_LOAD] = handle_load,
};

/* Waits for the device, unless the message was meant to leave it at work. */
static berth_status synchronize(const worker *self, message_kind kind, berth_error *error) {
    const backend *device = &self->device;
    bool works_on = kind == MESSAGE_STEP || kind == MESSAGE_NEXT_STEP || kind == MESSAGE_START ||
                    kind == MESSAGE_PING || self->ahead;
    return works_on && device->accelerator ? device->accelerator->health(device, error)
                                           : backend_wait(device, error);
}

message_kind worker_handle(worker *self) {
    berth_error error;
    self->inbox.read = self->response.length = 0;
    const message_header *asked = message_take(&self->inbox, sizeof *asked);
    response_header *head = message_add(&self->response, sizeof *head);
    *head = (response_header){.number = ++self->messages_handled};
    self->ahead &= asked->kind == MESSAGE_ROUTING;
    head->status = asked->number == head->number && asked->kind < COUNT_OF(handlers)
                       ? handlers[asked->kind](self, &error)
                       : fail(&error, BERTH_RANK_LOST, "a message from rank 0 came out of turn");
    /* A lost device explains any other failure, and spoils any response. */
    if (synchronize(self, asked->kind, &error) != BERTH_OK)
        head->status = BERTH_RANK_LOST;
    if (head->status != BERTH_OK) {
        self->response.length = padded(sizeof *head);
        message_put(&self->response, &error, sizeof error);
    }
    return asked->kind;
}
