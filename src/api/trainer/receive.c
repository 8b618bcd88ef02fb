/* berth_update_receive: weights by NCCL's broadcast.
 *
 * A broadcast can only be received whole, so the staging's size follows the sender's largest one.
 * It has two halves: the ranks receive a window of broadcasts into one while they write from the
 * other. Each half starts with room for the piece of rows that the window before it cut off. */
#include <stdlib.h>

#include "api/trainer/channel.h"
#include "api/updates.h"
#include "base/sized.h"

/* Small broadcasts are taken together, so that the ranks are not called for each. */
static const size_t window_bytes = 128 * MIB;
static const size_t usual_buffer_bytes = GIB, fetch_bytes = MIB;

enum { MOST_PRIME_RL_PARTS = 2 * BERTH_MAX_LAYERS };

typedef struct reception {
    channel_call call;
    berth_broadcast asked;
    const stream_span *broadcasts;
    size_t count;
    size_t headroom, half_bytes;
    bool gave_up_its_turn; /* while another call held the group */
} reception;

/* ---- Windows ------------------------------------------------------------------------------- */

typedef struct window {
    size_t first, end; /* broadcasts */
    size_t half;
} window;

static size_t stream_end(const reception *self, window of) {
    return self->broadcasts[of.end - 1].start + self->broadcasts[of.end - 1].bytes;
}

/* Empty after the last. */
static window window_after(const reception *self, window before) {
    window next = {before.end, size_min(before.end + 1, self->count), 1 - before.half};
    while (next.end < self->count && next.end - next.first < MOST_JOB_BROADCASTS &&
           self->asked.framing != BERTH_PACKED_CHUNKS &&
           stream_end(self, (window){.end = next.end + 1}) - self->broadcasts[next.first].start <=
               window_bytes)
        next.end++;
    return next;
}

static window first_window(const reception *self) {
    return window_after(self, (window){.half = 1});
}

static device_window in_staging(const reception *self, window of) {
    return (device_window){self->broadcasts[of.first].start, stream_end(self, of),
                           self->call.staging, of.half * self->half_bytes + self->headroom};
}

static berth_status stage(reception *self, berth_error *error) {
    size_t largest = 0, halves = 0;
    for (window each = first_window(self); each.first < each.end; each = window_after(self, each)) {
        largest = size_max(largest, stream_end(self, each) - self->broadcasts[each.first].start);
        halves = size_min(halves + 1, 2);
    }
    bool cuts = halves > 1 && self->asked.framing == BERTH_PACKED_CHUNKS;
    self->headroom = cuts ? round_up(largest_piece_bytes(&self->call.engine->config), KIB) : 0;
    self->half_bytes = self->headroom + round_up(largest, KIB);
    return channel_stage(&self->call, halves * self->half_bytes, error);
}

static berth_status start_receiving(reception *self, window wanted, berth_error *error) {
    if (wanted.first == wanted.end)
        return BERTH_OK;
    device_window place = in_staging(self, wanted);
    receive_job job = {.root = self->asked.root, .framing = self->asked.framing};
    for (const stream_span *each = self->broadcasts + wanted.first;
         each < self->broadcasts + wanted.end; each++)
        job.broadcasts[job.count++] =
            (stream_span){place.offset + each->start - place.start, each->bytes};
    return channel_ask(&self->call, TRAINER_RECEIVE,
                       (port_query){.body = &job, .body_bytes = sizeof job}, error);
}

/* Receives all the broadcasts, even if `part` fails; with none, the last window is left in the
 * staging. A failure here is the group's. */
static berth_status receive_all(reception *self, const stream_span *broadcasts, size_t count,
                                update_part *part, berth_error *error) {
    self->broadcasts = broadcasts;
    self->count = count;
    TRY(stage(self, error));
    window now = first_window(self);
    TRY(start_receiving(self, now, error));
    for (window next; now.first < now.end; now = next) {
        TRY(channel_await(&self->call, error));
        next = window_after(self, now);
        TRY(start_receiving(self, next, error));
        device_window here = in_staging(self, now);
        if (!part || channel_write(part, here) != BERTH_OK || next.first == next.end)
            continue;
        size_t needed = part_first_needed(part, here.end);
        TRY(channel_copy(&self->call, here, needed,
                         in_staging(self, next).offset - (here.end - needed), error));
    }
    return BERTH_OK;
}

/* Gives the group's failure. The part has its own. */
static berth_status receive_part(reception *self, update_part *part, const manifest *tensors,
                                 const buffer *broadcasts, berth_error *error) {
    if (part_admit(part, tensors->tensors, tensors->count) == BERTH_OK)
        self->call.update = self->call.held->last_update = part->update;
    return receive_all(self, (const stream_span *)broadcasts->data,
                       broadcasts->length / sizeof(stream_span), part, error);
}

/* ---- Tensors that the call lists ----------------------------------------------------------- */

static berth_status receive_listed(reception *self, update_part *part, berth_error *error) {
    const berth_broadcast *asked = &self->asked;
    channel *group = self->call.held;
    if (group->rendezvous == BERTH_VLLM_GROUP && !group->last_lists &&
        !(group->last_lists = calloc(group->senders, sizeof *group->last_lists)))
        return fail_memory(error, "a list of tensors");
    manifest own = {0}, *tensors = group->last_lists ? &group->last_lists[asked->root] : &own;
    buffer broadcasts = {0};
    if (asked->count > 0)
        manifest_free(tensors);
    berth_status status = manifest_add(tensors, asked->tensors, asked->count, error);
    if (status == BERTH_OK)
        status = manifest_lay_out(tensors, asked->framing,
                                  asked->buffer_bytes ? asked->buffer_bytes : usual_buffer_bytes,
                                  &broadcasts, error);
    if (status == BERTH_OK)
        status = receive_part(self, part, tensors, &broadcasts, error);
    buffer_free(&broadcasts);
    manifest_free(&own);
    return status;
}

/* ---- prime-rl: a count of layers, and for each a length, a pickle and its tensors ---------- */

static berth_status receive_on_host(reception *self, void *data, size_t bytes, berth_error *error) {
    TRY(receive_all(self, &(stream_span){0, bytes}, 1, NULL, error));
    for (size_t at = 0; at < bytes; at += fetch_bytes) {
        device_copy wanted = {.from = self->call.staging[0] + at,
                              .bytes = size_min(fetch_bytes, bytes - at)};
        port_query query = {.asks_rank_0_alone = true,
                            .body = &wanted,
                            .body_bytes = sizeof wanted,
                            .responses = (char *)data + at,
                            .response_bytes = wanted.bytes};
        TRY(channel_ask(&self->call, TRAINER_FETCH, query, error));
    }
    return BERTH_OK;
}

static berth_status receive_number(reception *self, const char *what, size_t most, size_t *number,
                                   berth_error *error) {
    int64_t given = 0;
    TRY(receive_on_host(self, &given, sizeof given, error));
    if (given < 1 || (uint64_t)given > most)
        return fail(error, BERTH_INVALID, "prime-rl's %s is %lld, but must be from 1 to %zu", what,
                    (long long)given, most);
    *number = (size_t)given;
    return BERTH_OK;
}

static berth_status receive_description(reception *self, manifest *tensors, buffer *broadcasts,
                                        berth_error *error) {
    size_t bytes = 0;
    TRY(receive_number(self, "length of a description", PICKLE_MAX_BYTES, &bytes, error));
    char *data = malloc(bytes);
    pickle layer = {0};
    berth_status status =
        data ? receive_on_host(self, data, bytes, error) : fail_memory(error, "a pickle");
    if (status == BERTH_OK)
        status = pickle_read(&layer, data, bytes, error);
    if (status == BERTH_OK)
        status = manifest_from_prime_rl(tensors, layer.root, broadcasts, error);
    pickle_free(&layer);
    free(data);
    return status;
}

/* Each layer is a part. Once `outcome` is a failure, the rest are only received. */
static berth_status receive_layer(reception *self, const berth_update *update, berth_error *outcome,
                                  berth_error *error) {
    manifest tensors = {0};
    buffer broadcasts = {0};
    update_part part = {.outcome = *outcome, .ended = true};
    berth_status status = receive_description(self, &tensors, &broadcasts, error);
    if (status == BERTH_OK && outcome->status == BERTH_OK)
        part_open(&part, self->call.engine, update, NULL);
    if (status == BERTH_OK)
        status = receive_part(self, &part, &tensors, &broadcasts, error);
    if (status != BERTH_OK && part.outcome.status == BERTH_OK)
        part.outcome = *error;
    part_end(&part, outcome);
    part_free(&part);
    buffer_free(&broadcasts);
    manifest_free(&tensors);
    return status;
}

/* With no id, the call is an update of its own. */
static berth_status receive_model(reception *self, berth_update *update, berth_error *outcome,
                                  berth_error *error) {
    berth_engine *engine = self->call.engine;
    berth_update own = *update;
    own.lone = true;
    bool starts = !update->id && outcome->status == BERTH_OK &&
                  berth_update_start(engine, &own, outcome) == BERTH_OK;
    update->id = self->call.update = own.id;
    update->lone = false;
    size_t layers = 0;
    berth_status status =
        receive_number(self, "count of layers", MOST_PRIME_RL_PARTS, &layers, error);
    for (size_t i = 0; status == BERTH_OK && i < layers; i++)
        status = receive_layer(self, update, outcome, error);
    if (starts && status == BERTH_OK && outcome->status == BERTH_OK)
        berth_update_publish(engine, &own, outcome);
    return status;
}

/* ---- The call ------------------------------------------------------------------------------ */

static berth_status take_group(reception *self, const berth_broadcast *broadcast,
                               berth_error *error) {
    berth_broadcast *asked = &self->asked;
    TRY(sized_read(asked, sizeof *asked, broadcast, "berth_broadcast", error));
    self->call.watch = asked->watch;
    berth_status status = channel_take(&self->call, asked->group ? asked->group : "", error);
    self->gave_up_its_turn = status != BERTH_OK && !self->call.lacks_group;
    TRY(status);
    if (asked->root >= self->call.held->senders)
        return fail(error, BERTH_INVALID, "the sender is rank %zu, but must be before rank %zu",
                    asked->root, self->call.held->senders);
    return BERTH_OK;
}

/* These two give the group's failure, and leave the call's in `outcome`. */
static berth_status run_listed(reception *self, const berth_update *update, berth_error *outcome,
                               berth_error *error) {
    update_part part;
    part_open(&part, self->call.engine, update, self->asked.refusal);
    berth_status status = receive_listed(self, &part, error);
    if (status != BERTH_OK && part.outcome.status == BERTH_OK)
        part.outcome = *error;
    part_end(&part, outcome);
    part_free(&part);
    return status;
}

static berth_status run_prime_rl(reception *self, const berth_update *update, berth_error *outcome,
                                 berth_error *error) {
    berth_update call = {.size = sizeof call};
    read_update(&call, update, outcome);
    call.size = sizeof call;
    if (self->asked.refusal && self->asked.refusal->status != BERTH_OK)
        *outcome = *self->asked.refusal;
    berth_status status = receive_model(self, &call, outcome, error);
    if (status != BERTH_OK && outcome->status == BERTH_OK)
        *outcome = *error;
    if (outcome->status != BERTH_OK && call.id)
        part_refuse(self->call.engine, &call, outcome, NULL);
    return status;
}

berth_status berth_update_receive(berth_engine *engine, const berth_update *update,
                                  const berth_broadcast *broadcast, berth_error *error) {
    reception self = {0};
    berth_error outcome = {0}, cause = {0};
    channel_call_init(&self.call, engine, (berth_watch){0});
    berth_status status = take_group(&self, broadcast, &cause);
    if (status != BERTH_OK)
        part_refuse(engine, update, &cause, &outcome);
    else if (self.asked.framing == BERTH_PRIME_RL)
        status = run_prime_rl(&self, update, &outcome, &cause);
    else
        status = run_listed(&self, update, &outcome, &cause);

    /* Broadcasts that were not received would be taken for the next call's. */
    if (status == BERTH_OK)
        channel_stage(&self.call, 0, NULL);
    else if (self.call.held)
        channel_leave(&self.call, NULL);
    else if (self.gave_up_its_turn)
        berth_group_leave(engine, self.asked.group, NULL);
    channel_give_back(&self.call);
    if (status != BERTH_OK && !strstr(outcome.message, cause.message))
        error_prefix(&outcome, "%s. Before that", cause.message);
    if (error && outcome.status != BERTH_OK)
        *error = outcome;
    return outcome.status;
}
