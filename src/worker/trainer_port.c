#include "worker/trainer_port.h"

#include "base/error.h"

/* What a handler works with. */
typedef struct port_call {
    trainer_port *port;
    receiver **receiver; /* of the message's channel; NULL for IMPORT_CHANNEL */
    region *staging;
    weight_store *store;
    const backend *device;
    weight_item *items;
    message_buffer *inbox, *response;
} port_call;

#define TAKE(call, type) ((type *)message_take((call)->inbox, sizeof(type)))

static void free_staging(region *staging, const backend *device) {
    if (staging->base)
        device->unreserve(device, staging);
    *staging = (region){0};
}

/* ---- Groups -------------------------------------------------------------------------------- */

static berth_status handle_join(const port_call *call, berth_error *error) {
    return receiver_open(call->device, TAKE(call, group_address), call->store->link->table.rank,
                         call->receiver, error);
}

static berth_status handle_receive(const port_call *call, berth_error *error) {
    (void)error;
    receiver_start_job(*call->receiver, TAKE(call, receive_job), call->staging->base);
    return BERTH_OK;
}

static berth_status handle_poll(const port_call *call, berth_error *error) {
    (void)error;
    receiver_state state = receiver_poll(*call->receiver);
    message_put(call->response, &state, sizeof state);
    return BERTH_OK;
}

/* NCCL may write to the staging until the receiver has ended. */
static berth_status handle_leave(const port_call *call, berth_error *error) {
    (void)error;
    receiver_state state = {.has_ended = true};
    if (*call->receiver) {
        receiver_stop(*call->receiver);
        state = receiver_poll(*call->receiver);
    }
    if (state.has_ended) {
        receiver_close(*call->receiver);
        *call->receiver = NULL;
        free_staging(call->staging, call->device);
    }
    message_put(call->response, &state, sizeof state);
    return BERTH_OK;
}

/* ---- Staging ------------------------------------------------------------------------------- */

static berth_status handle_stage(const port_call *call, berth_error *error) {
    size_t bytes = *TAKE(call, size_t);
    region *staging = call->staging;
    if (!staging->held || bytes == 0 || bytes > staging->bytes) {
        free_staging(staging, call->device);
        *staging = (region){.name = "the trainer's tensors on their way in", .bytes = bytes};
    }
    if (bytes > 0 && !staging->held) {
        TRY(call->device->reserve(call->device, staging, error));
        TRY(call->device->commit(call->device, staging, error));
    }
    message_put(call->response, (const void *)&staging->base, sizeof staging->base);
    return BERTH_OK;
}

static berth_status handle_copy(const port_call *call, berth_error *error) {
    (void)error;
    const device_copy *copy = TAKE(call, device_copy);
    call->device->copy(call->device, copy->to, copy->from, copy->bytes);
    return BERTH_OK;
}

static berth_status handle_fetch(const port_call *call, berth_error *error) {
    const device_copy *copy = TAKE(call, device_copy);
    return call->device->accelerator->fetch(call->device, message_add(call->response, copy->bytes),
                                            copy->from, copy->bytes, error);
}

/* ---- CUDA IPC ------------------------------------------------------------------------------ */

static berth_status handle_identify(const port_call *call, berth_error *error) {
    (void)error;
    gpu_uuid uuid = call->device->accelerator->trainer->identify(call->device);
    message_put(call->response, &uuid, sizeof uuid);
    return BERTH_OK;
}

static berth_status handle_map(const port_call *call, berth_error *error) {
    const map_list *asked = TAKE(call, map_list);
    mapped_list *done = message_add(call->response, sizeof *done);
    buffer *mapped = &call->port->mapped;
    for (done->count = 0; done->count < asked->count; done->count++) {
        const shared_memory *memory = &asked->entries[done->count];
        char *allocation = NULL;
        if (!buffer_reserve(mapped, sizeof allocation))
            return fail_memory(error, "a list of tensors");
        TRY(call->device->accelerator->trainer->map(call->device, memory, &allocation, error));
        if (!allocation)
            break;
        buffer_append(mapped, (const void *)&allocation, sizeof allocation);
        done->addresses[done->count] = allocation + memory->offset;
    }
    return BERTH_OK;
}

static void unmap_all(trainer_port *self, const backend *device) {
    for (size_t i = 0; i < self->mapped.length / sizeof(char *); i++)
        device->accelerator->trainer->unmap(device, ((char **)self->mapped.data)[i]);
    buffer_free(&self->mapped);
}

static berth_status handle_unmap(const port_call *call, berth_error *error) {
    (void)error;
    const counter_list *counters = TAKE(call, counter_list);
    unmap_all(call->port, call->device);
    for (size_t i = 0; i < counters->count; i++)
        ipc_counter_release(&counters->entries[i]);
    return BERTH_OK;
}

/* ---- Writing ------------------------------------------------------------------------------- */

/* Every rank makes its copies before any write, which might fail, so that none waits in vain. */
static berth_status handle_write(const port_call *call, berth_error *error) {
    const backend *device = call->device;
    const rank_link *link = call->store->link;
    write_progress *progress = message_add(call->response, sizeof *progress);
    *progress = *TAKE(call, write_progress);
    size_t count = 0;
    while (message_has_more(call->inbox)) {
        const staged_rows *rows = TAKE(call, staged_rows);
        bool writes = rows->writer == link->table.rank;
        berth_transfer leaving = {rows->writer, rows->copy.from, rows->copy.bytes};
        berth_transfer arriving = {rows->holder, rows->copy.to, rows->copy.bytes};
        if (rows->holder != rows->writer)
            TRY(device->exchange(device, link, &leaving, !writes, &arriving, writes, error));
        if (!writes)
            continue;
        relayed_item *relayed = TAKE(call, relayed_item);
        relayed->source.name = relayed->name;
        relayed->source.data = rows->copy.to;
        relayed->source.fetch = device->accelerator->fetch;
        relayed->source.device = device;
        relayed->item.source = &relayed->source;
        call->items[count++] = relayed->item;
    }
    TRY(backend_wait(device, error));
    return store_write(call->store, call->items, count, &progress->unchanged, error);
}

berth_status trainer_port_handle(trainer_port *self, weight_store *store, weight_item *items,
                                 message_buffer *inbox, message_buffer *response,
                                 berth_error *error) {
    static berth_status (*const handlers[])(const port_call *call, berth_error *error) = {
        [TRAINER_JOIN] = handle_join,   [TRAINER_RECEIVE] = handle_receive,
        [TRAINER_POLL] = handle_poll,   [TRAINER_LEAVE] = handle_leave,
        [TRAINER_STAGE] = handle_stage, [TRAINER_COPY] = handle_copy,
        [TRAINER_FETCH] = handle_fetch, [TRAINER_IDENTIFY] = handle_identify,
        [TRAINER_MAP] = handle_map,     [TRAINER_UNMAP] = handle_unmap,
        [TRAINER_WRITE] = handle_write,
    };
    const trainer_message *asked = message_take(inbox, sizeof *asked);
    port_call call = {.port = self,
                      .receiver =
                          asked->channel < MOST_GROUPS ? &self->receivers[asked->channel] : NULL,
                      .staging = &self->staging[asked->channel],
                      .store = store,
                      .device = store->device,
                      .items = items,
                      .inbox = inbox,
                      .response = response};
    return handlers[asked->action](&call, error);
}

void trainer_port_close(trainer_port *self, const backend *device) {
    for (size_t i = 0; i < MOST_GROUPS; i++)
        receiver_close(self->receivers[i]);
    for (size_t i = 0; i < COUNT_OF(self->staging); i++)
        free_staging(&self->staging[i], device);
    unmap_all(self, device);
}
