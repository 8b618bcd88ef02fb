#include "executor/executor.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "executor/invitation.h"
#include "executor/thread_transport.h"
#include "worker/handlers.h"

/* A heartbeat, several times within the timeout. So silence means a stall, on either side. */
static void schedule_ping(executor *self) {
    double interval = fmin(1, self->local.link.seconds / 8);
    self->ping_due = self->ranks > 1 ? clock_seconds() + interval : INFINITY;
}

/* Has the other ranks start their workers, and marks those that did. */
static berth_status invite(executor *self, const berth_options *options, berth_error *error) {
    if (self->ranks == 1)
        return BERTH_OK;
    invitation offer;
    TRY(invitation_fill(&offer, self->local.config, options, error));
    rank_link link = self->local.link;
    link.seconds *= STARTUP_TIMEOUTS;
    berth_status status = invitation_send(&offer, &link, self->transfers, &self->lost);
    for (size_t rank = 1; rank < self->ranks; rank++)
        self->transfers[rank - 1] =
            (berth_transfer){rank, self->channels[rank].response->data, sizeof(berth_error)};
    if (status != BERTH_OK ||
        link_exchange(&link, NULL, 0, self->transfers, self->ranks - 1, &self->lost) != BERTH_OK)
        return fail(error, BERTH_RANK_LOST, "%s", self->lost.message);
    for (size_t rank = self->ranks; rank-- > 1;) {
        const berth_error *outcome = (const berth_error *)self->channels[rank].response->data;
        self->channels[rank].joined = outcome->status == BERTH_OK;
        if (outcome->status != BERTH_OK)
            status = fail(error, outcome->status, "rank %zu: %s", rank, outcome->message);
    }
    return status;
}

berth_status executor_create(executor *self, const engine_config *config,
                             const berth_options *options, berth_error *error) {
    size_t count = config->peers.count, experts = config->model.layers * config->model.experts;
    *self = (executor){.channels = calloc(count, sizeof *self->channels),
                       .transfers = calloc(count, sizeof *self->transfers),
                       .load = calloc(experts + 1, sizeof *self->load),
                       .uncounted = calloc(experts + 1, sizeof *self->uncounted)};
    if (!self->channels || !self->transfers || !self->load || !self->uncounted)
        return fail_memory(error, "the ranks");
    self->ranks = count;
    TRY(worker_create(&self->local, config, error));
    self->local.link.health = thread_transport_health;
    self->channels[0] = (rank_channel){
        .message = &self->local.inbox, .response = &self->local.response, .joined = true};
    for (rank_channel *other = self->channels + 1; other < self->channels + count; other++) {
        TRY(message_create(other->message = &other->buffers[0], config->message_bytes, error));
        TRY(message_create(other->response = &other->buffers[1], config->message_bytes, error));
    }
    if (count > 1 && !(self->relay_items = calloc(MOST_WRITE_ITEMS, sizeof *self->relay_items)))
        return fail_memory(error, "the ranks");
    berth_status status = invite(self, options, error);
    schedule_ping(self);
    if (status == BERTH_OK && worker_must_connect(&self->local))
        status = executor_broadcast(self, MESSAGE_CONNECT, NULL, 0, error);
    return status;
}

void executor_destroy(executor *self) {
    if (self->ranks > 0 && self->channels[0].joined)
        executor_broadcast(self, MESSAGE_CLOSE, NULL, 0, NULL);
    for (size_t rank = 1; rank < self->ranks; rank++) {
        message_destroy(&self->channels[rank].buffers[0]);
        message_destroy(&self->channels[rank].buffers[1]);
    }
    worker_destroy(&self->local);
    free(self->channels);
    free(self->transfers);
    free(self->relay_items);
    free(self->load);
    free(self->uncounted);
}

message_buffer *executor_begin(executor *self, size_t rank, message_kind kind) {
    rank_channel *to = &self->channels[rank];
    to->has_message = true;
    to->message->length = 0;
    message_put(to->message, &(message_header){++to->messages_sent, kind}, sizeof(message_header));
    return to->message;
}

/* Lists the other ranks that have a message: with that, or with room for their response. */
static size_t list_transfers(executor *self, bool responses) {
    size_t count = 0;
    for (size_t rank = 1; rank < self->ranks; rank++) {
        const rank_channel *other = &self->channels[rank];
        if (other->has_message)
            self->transfers[count++] =
                responses ? (berth_transfer){rank, other->response->data, other->response->capacity}
                          : (berth_transfer){rank, other->message->data, other->message->length};
    }
    return count;
}

static berth_status read_response(executor *self, size_t rank, berth_error *error) {
    const rank_channel *from = &self->channels[rank];
    from->response->read = 0;
    const response_header *head = message_take(from->response, sizeof *head);
    if (head->number != from->messages_sent)
        return fail(error, BERTH_RANK_LOST, "rank %zu answered out of turn", rank);
    if (head->status == BERTH_OK)
        return BERTH_OK;
    *error = *(const berth_error *)message_take(from->response, sizeof *error);
    if (rank > 0)
        error_prefix(error, "rank %zu", rank);
    return error->status = head->status;
}

static berth_status exchange(executor *self, berth_error *first) {
    const rank_link *link = &self->local.link;
    TRY(link_exchange(link, self->transfers, list_transfers(self, false), NULL, 0, first));
    berth_status status = BERTH_OK;
    if (self->channels[0].has_message) {
        worker_handle(&self->local);
        status = read_response(self, 0, first);
    }
    if (status == BERTH_RANK_LOST)
        return status;
    size_t count = list_transfers(self, true);
    TRY(link_exchange(link, NULL, 0, self->transfers, count, first));
    for (const berth_transfer *came = self->transfers; came < self->transfers + count; came++) {
        berth_error error;
        self->channels[came->rank].response->length = came->bytes;
        berth_status outcome = read_response(self, came->rank, &error);
        if (outcome != BERTH_OK && (status == BERTH_OK || outcome == BERTH_RANK_LOST)) {
            *first = error;
            status = outcome;
        }
    }
    return status;
}

berth_status executor_call(executor *self, berth_error *error) {
    if (clock_seconds() >= self->ping_due) {
        for (size_t rank = 1; rank < self->ranks; rank++)
            if (self->channels[rank].joined && !self->channels[rank].has_message)
                executor_begin(self, rank, MESSAGE_PING);
        schedule_ping(self);
    }
    berth_error first;
    berth_status status = self->lost.status;
    if (status == BERTH_OK && (status = exchange(self, &first)) == BERTH_RANK_LOST) {
        self->lost = first;
        self->ping_due = INFINITY;
    }
    for (size_t rank = 0; rank < self->ranks; rank++)
        self->channels[rank].has_message = false;
    if (status != BERTH_OK && error)
        *error = status == BERTH_RANK_LOST ? self->lost : first;
    return status;
}

berth_status executor_broadcast(executor *self, message_kind kind, const void *body, size_t bytes,
                                berth_error *error) {
    for (size_t rank = 0; rank < self->ranks; rank++)
        if (self->channels[rank].joined)
            message_put(executor_begin(self, rank, kind), body, bytes);
    return executor_call(self, error);
}

berth_status executor_fetch(executor *self, rank_visitor *ask, rank_visitor *take, void *context) {
    size_t ranks = self->ranks;
    for (;;) {
        bool asked[BERTH_MAX_RANKS], any = false;
        for (size_t rank = 0; rank < ranks; rank++) {
            ask(context, rank);
            any |= asked[rank] = self->channels[rank].has_message;
        }
        if (!any)
            return BERTH_OK;
        TRY(executor_call(self, NULL));
        for (size_t rank = 0; rank < ranks; rank++)
            if (asked[rank])
                take(context, rank);
    }
}

const backend *executor_device(const executor *self) {
    return &self->local.device;
}

const int32_t *executor_placement(const executor *self) {
    return self->local.store.placement;
}

size_t executor_most_queued_rows(const executor *self) {
    const accelerator_calls *calls = self->local.device.accelerator;
    return calls ? calls->most_queued_rows(self->local.forward) : 0;
}

static void add_up_loads(executor *self, size_t count) {
    if (executor_broadcast(self, MESSAGE_LOAD, NULL, 0, NULL) != BERTH_OK)
        return;
    memset(self->load, 0, count * sizeof *self->load);
    for (size_t rank = 0; rank < self->ranks; rank++) {
        const uint64_t *its = message_take(executor_response(self, rank), count * sizeof *its);
        for (size_t i = 0; i < count; i++)
            self->load[i] += its[i];
    }
}

void executor_expert_load(executor *self, uint64_t *load) {
    const model_config *model = &self->local.config->model;
    size_t count = model->layers * model->experts;
    if (count > 0 && self->ranks > 1 && !self->local.dispatcher)
        add_up_loads(self, count);
    else
        worker_expert_load(&self->local, self->load);
    for (size_t i = 0; i < count; i++)
        load[i] = self->load[i] - self->uncounted[i];
}

/* A row whose router gave NaN has lost its best expert's number, so that one stays counted. */
void executor_uncount(executor *self, const uint16_t *routed) {
    const model_config *model = &self->local.config->model;
    for (size_t layer = 0; layer < model->layers; layer++, routed += model->per_token)
        for (size_t i = 0; model->has_experts[layer] && i < model->per_token; i++)
            if (routed[i] < model->experts)
                self->uncounted[layer * model->experts + routed[i]]++;
}

bool executor_has_weights(const executor *self) {
    return worker_has_weights(&self->local);
}

void executor_describe(const executor *self, berth_report *report) {
    const worker *local = &self->local;
    const berth_info *info = &local->config->info;
    report->plans_captured = local->totals.plans_captured;
    report->weights_address = local->store.memory.base;
    report->kv_address = local->kv.base;
    report->scratch_address = local->scratch.base;
    report->weights_bytes = local->store.memory.held ? info->ranks * info->weights_bytes : 0;
    report->kv_bytes = local->kv.held ? info->ranks * info->kv_bytes : 0;
    report->scratch_bytes = local->scratch.held ? info->ranks * info->scratch_bytes : 0;
}
