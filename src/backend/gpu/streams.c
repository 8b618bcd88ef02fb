/* The main CUDA stream, the pool of copy streams, and their pinned staging buffers. device.h says
 * how they are ordered. */
#include <string.h>

#include "backend/gpu/device.h"
#include "base/error.h"

static void launch_on(void *context, const gpu_launch *launch) {
    const staged_stream *self = context;
    vendor_launch(self->owner->card, self->handle, launch);
}

static void start_stream(device_state *state, staged_stream *self, char *host, char *device) {
    *self = (staged_stream){.owner = state,
                            .handle = vendor_create_stream(state->card),
                            .queue = {launch_on, self, state->properties.sm_count,
                                      .shared_bytes = state->properties.shared_bytes,
                                      .is_hopper = state->properties.is_hopper,
                                      .vendor = state->properties.vendor},
                            .host = host,
                            .device = device,
                            .nonfinite = (uint32_t *)(host + state->staging_bytes)};
}

static size_t copy_stream_count(const device_state *state) {
    return size_min(pool_threads(state->threads), MOST_COPY_STREAMS);
}

static size_t host_stride(const device_state *state) {
    return state->staging_bytes + 4 * KIB; /* with the flag */
}

berth_status main_stream_create(const backend *self, berth_error *error) {
    device_state *state = self->state;
    size_t count = copy_stream_count(state);
    state->staging_bytes = pool_bytes(state->threads) / pool_threads(state->threads);
    state->host_buffers = vendor_allocate_host(state->card, (count + 1) * host_stride(state));
    if (!state->host_buffers) {
        TRY(vendor_health(state->card, error));
        return fail_memory(error, "pinned buffers");
    }
    start_stream(state, &state->main, state->host_buffers, NULL);
    state->event = vendor_create_event(state->card);
    state->device_buffers = (region){.name = "staging", .bytes = count * state->staging_bytes};
    return BERTH_OK;
}

berth_status copy_streams_create(const backend *self, berth_error *error) {
    device_state *state = self->state;
    for (size_t i = 0; i < copy_stream_count(state); i++) {
        start_stream(state, &state->copy_streams[i],
                     state->host_buffers + (i + 1) * host_stride(state),
                     state->device_buffers.base + i * state->staging_bytes);
        stream_return(&state->copy_streams[i]);
    }
    /* Files are read into the workspaces. If they can't be pinned, that only costs a copy. */
    if (vendor_pin(state->card, pool_workspace(state->threads), pool_bytes(state->threads)))
        state->pinned_workspaces = pool_workspace(state->threads);
    return vendor_health(state->card, error);
}

void streams_destroy(const backend *self) {
    device_state *state = self->state;
    for (size_t i = 0; i < MOST_COPY_STREAMS; i++)
        vendor_destroy_stream(state->card, state->copy_streams[i].handle);
    vendor_destroy_stream(state->card, state->main.handle);
    vendor_destroy_event(state->card, state->event);
    vendor_unpin(state->card, state->pinned_workspaces);
    vendor_free_host(state->card, state->host_buffers);
}

staged_stream *main_stream(device_state *self) {
    pthread_mutex_lock(&self->lock);
    self->busy = self->main.handle;
    pthread_mutex_unlock(&self->lock);
    return &self->main;
}

/* In this order, since NCCL's abort waits until the graphs that captured its transfers are gone. */
static void shut_down_locked(device_state *self) {
    for (size_t bucket = 0; bucket < MOST_BUCKETS; bucket++) {
        vendor_destroy_graph(self->card, self->graphs[bucket]);
        self->graphs[bucket] = NULL;
    }
    network_close(self->network);
    self->network = NULL;
    if (self->side)
        vendor_wait(self->card, self->side);
}

/* For the event, or without one for the whole stream. With a network, what is queued may be waiting
 * for a rank that is lost. */
static void await_locked(device_state *self, gpu_stream *stream, gpu_event *event) {
    if (self->network && network_wait(self->network, stream, event, self->link))
        return;
    if (self->network)
        shut_down_locked(self);
    if (event)
        vendor_await_event(self->card, event);
    else
        vendor_wait(self->card, stream);
}

static void drain_locked(device_state *self) {
    if (self->busy)
        await_locked(self, self->main.handle, NULL);
    self->busy = false;
    self->uploaded = 0;
}

void main_shut_down(device_state *self) {
    pthread_mutex_lock(&self->lock);
    shut_down_locked(self);
    drain_locked(self);
    pthread_mutex_unlock(&self->lock);
}

void main_drain(device_state *self) {
    pthread_mutex_lock(&self->lock);
    drain_locked(self);
    pthread_mutex_unlock(&self->lock);
}

void main_catch_up(device_state *self, gpu_graph *behind) {
    pthread_mutex_lock(&self->lock);
    if (behind) {
        vendor_record_event(self->card, self->main.handle, self->event);
        vendor_run_graph(self->card, self->main.handle, behind);
        await_locked(self, self->main.handle, self->event);
        self->busy = true;
        self->uploaded = 0;
    }
    /* After a failure the event may not have been recorded, and the stream may still be using the
     * caller's buffers. */
    if (!behind || vendor_health(self->card, NULL) != BERTH_OK)
        drain_locked(self);
    pthread_mutex_unlock(&self->lock);
}

void main_join_side(device_state *self) {
    gpu_stream *both[] = {main_stream(self)->handle, self->side};
    for (size_t i = 0; i < 2; i++) {
        vendor_record_event(self->card, both[i], self->event);
        vendor_follow(self->card, both[1 - i], self->event);
    }
}

berth_status gpu_health(const backend *self, berth_error *error) {
    return vendor_health(self->state->card, error);
}

berth_status gpu_wait(const backend *self, berth_error *error) {
    main_drain(self->state);
    return gpu_health(self, error);
}

void gpu_upload(const backend *self, void *address, const void *host, size_t bytes) {
    device_state *state = self->state;
    pthread_mutex_lock(&state->lock);
    for (size_t at = 0, some; at < bytes; at += some) {
        some = size_min(bytes - at, state->staging_bytes);
        if (state->uploaded + some > state->staging_bytes)
            drain_locked(state);
        char *staged = state->main.host + carve(&state->uploaded, some);
        memcpy(staged, (const char *)host + at, some);
        vendor_copy(state->card, state->main.handle, (char *)address + at, staged, some);
        state->busy = true;
    }
    pthread_mutex_unlock(&state->lock);
}

staged_stream *stream_borrow(device_state *self) {
    pthread_mutex_lock(&self->lock);
    while (!self->idle)
        pthread_cond_wait(&self->stream_returned, &self->lock);
    staged_stream *taken = self->idle;
    self->idle = taken->next_idle;
    pthread_mutex_unlock(&self->lock);
    return taken;
}

staged_stream *stream_take(device_state *self) {
    main_drain(self);
    return stream_borrow(self);
}

/* Streams share a few of the card's queues, so a copy can be stuck behind the transfers of a step
 * that runs ahead. */
void stream_wait(staged_stream *self) {
    device_state *state = self->owner;
    pthread_mutex_lock(&state->lock);
    bool is_beside_transfers = state->network && state->busy;
    if (is_beside_transfers)
        await_locked(state, self->handle, NULL);
    pthread_mutex_unlock(&state->lock);
    if (!is_beside_transfers)
        vendor_wait(state->card, self->handle);
}

void stream_return(staged_stream *self) {
    device_state *state = self->owner;
    pthread_mutex_lock(&state->lock);
    self->next_idle = state->idle;
    state->idle = self;
    pthread_cond_signal(&state->stream_returned);
    pthread_mutex_unlock(&state->lock);
}

/* The driver copies pageable memory at a tenth of the speed, and for one thread at a time. */
void stream_send(staged_stream *self, void *address, const void *source, size_t bytes) {
    gpu *card = self->owner->card;
    memory_kind kind = vendor_memory_kind(card, source);
    if (kind == MEMORY_PAGEABLE)
        source = memcpy(self->host, source, bytes);
    if (kind == MEMORY_DEVICE)
        vendor_import(card, self->handle, address, source, bytes);
    else
        vendor_copy(card, self->handle, address, source, bytes);
}

void stream_receive(staged_stream *self, void *host, const void *address, size_t bytes) {
    vendor_copy(self->owner->card, self->handle, self->host, address, bytes);
    stream_wait(self);
    memcpy(host, self->host, bytes);
}
