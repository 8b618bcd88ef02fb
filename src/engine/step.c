#include "engine/step.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "engine/outputs.h"
#include "engine/stopping.h"
#include "engine/versions.h"

berth_status stepper_allocate(stepper *self, berth_error *error) {
    self->batch_memory = malloc(self->config->scratch.batch_bytes);
    if (!self->batch_memory)
        return fail_memory(error, "a batch");
    self->batch = batch_in(self->batch_memory, &self->config->scratch);
    return BERTH_OK;
}

void stepper_destroy(stepper *self) {
    free(self->batch_memory);
}

static void put_batch(stepper *self, size_t rank, message_kind kind) {
    const batch *step = &self->batch;
    const scheduler *queue = &self->router->schedulers[rank];
    for (size_t i = 0; i < queue->chunk_count; i++) {
        sample *owner = (sample *)queue->chunks[i].owner;
        sample_note_version(owner, self->version);
        if (queue->chunks[i].admitted)
            memcpy(owner->kv_version, self->version, BERTH_VERSION_BYTES);
        if (owner->request->live.scheduled_at == 0)
            owner->request->live.scheduled_at = clock_seconds();
    }
    message_buffer *message = executor_begin(self->executor, rank, kind);
    message_put(message, step->counts, sizeof *step->counts);
    message_put(message, step->tokens, step->counts->rows * sizeof *step->tokens);
    message_put(message, step->positions, step->counts->rows * sizeof *step->positions);
    message_put(message, step->spans, step->counts->spans * sizeof *step->spans);
    for (size_t group = 0; group < step->groups; group++) {
        batch tables = batch_of_group(*step, group);
        message_put(message, tables.slot_mapping, step->counts->rows * sizeof *tables.slot_mapping);
        message_put(message, tables.pages, step->counts->pages * sizeof *tables.pages);
    }
}

/* False if no rank has anything to do. Otherwise a rank with no rows gets an empty batch, since
 * the others need its experts. */
static bool schedule_steps(stepper *self, uint64_t barrier) {
    dp_router_assign(self->router);
    size_t scheduled = 0;
    for (size_t rank = 0; rank < self->router->ranks; rank++) {
        if (!scheduler_schedule(&self->router->schedulers[rank], barrier, &self->batch))
            continue;
        put_batch(self, rank, MESSAGE_STEP);
        scheduled++;
    }
    *self->batch.counts = (batch_counts){0};
    for (size_t rank = 0; scheduled > 0 && rank < self->router->ranks; rank++)
        if (!executor_message(self->executor, rank))
            put_batch(self, rank, MESSAGE_STEP);
    return scheduled > 0;
}

static bool samples_under_grammar(const scheduler *queue) {
    for (const logits_row *row = queue->logits.rows; row < queue->logits.rows + queue->logits.count;
         row++)
        if (row_ends_sequence(*row) && ((const sample *)row->owner)->request->rules.grammar)
            return true;
    return false;
}

/* False if there is no step to start ahead. With several ranks the host takes part in every layer,
 * so it could not get ahead. */
static bool schedule_next_step(stepper *self, uint64_t barrier) {
    if (self->router->ranks > 1 || !has_own_memory(&self->config->device) ||
        samples_under_grammar(self->router->schedulers) ||
        !scheduler_schedule_ahead(self->router->schedulers, barrier, &self->batch))
        return false;
    put_batch(self, 0, MESSAGE_NEXT_STEP);
    return true;
}

/* One sample computes the prompt logprobs for all. So its weight versions count for the others too,
 * even for one that only begins after an update. */
static void share_scores(const sample *scorer) {
    berth_request *request = scorer->request;
    request->live.scored_tokens = scorer->sequence.prompt_length;
    for (sample *each = request->samples; each < request->samples + request->params.n; each++)
        if (!each->live.first_version[0]) {
            memcpy(each->live.first_version, scorer->live.first_version, BERTH_VERSION_BYTES);
            memcpy(each->live.last_version, scorer->live.last_version, BERTH_VERSION_BYTES);
        }
}

/* Called once the logits of the sample's last position have been used. */
static void advance(stepper *self, sample *owner) {
    berth_request *request = owner->request;
    if (owner->failed) {
        requests_end_sample(self->requests, owner, BERTH_FAILED);
        return;
    }
    if (!owner->live.first_version[0])
        memcpy(owner->live.first_version, owner->kv_version, BERTH_VERSION_BYTES);
    memcpy(owner->live.last_version, self->version, BERTH_VERSION_BYTES);
    if (owner->sequence.scoring)
        share_scores(owner);
    owner->sequence.scoring = false;

    berth_finish finish = BERTH_LENGTH;
    if (request->params.max_tokens > 0) {
        finish = sample_accept(owner);
        self->reporter->sampled_tokens++;
        request->live.last_token_at = clock_seconds();
        if (request->live.first_token_at == 0)
            request->live.first_token_at = request->live.last_token_at;
    }
    if (finish != BERTH_UNFINISHED) {
        requests_end_sample(self->requests, owner, finish);
        return;
    }
    if (request->rules.grammar)
        guide_threads_post(self->guides, owner);
    sample_show(owner);
}

void stepper_take_masks(stepper *self) {
    for (sample *owner = guide_threads_collect(self->guides), *next; owner; owner = next) {
        berth_request *request = owner->request;
        next = owner->errand.next;
        owner->sequence.held = !owner->errand.has_mask;
        /* A cancelled request is about to end anyway. */
        if (owner->sequence.held && owner->live.finish == BERTH_UNFINISHED &&
            !atomic_load(&request->cancelled)) {
            sample_fail(owner, request->guide_failure.status, request->guide_failure.message);
            requests_end_sample(self->requests, owner, BERTH_FAILED);
        }
        request_unref(request);
    }
}

bool stepper_step(stepper *self, uint64_t barrier, bool may_start_next) {
    double start = clock_seconds();
    bool started = self->next_runs;
    self->next_runs = false;
    if (!started &&
        (!schedule_steps(self, barrier) || executor_call(self->executor, NULL) != BERTH_OK))
        return false;
    bool has_next = may_start_next && schedule_next_step(self, barrier);
    if ((has_next && executor_call(self->executor, NULL) != BERTH_OK) ||
        outputs_fetch(self->config, self->executor, self->router, has_next) != BERTH_OK)
        return false;
    self->next_runs = has_next;
    self->reporter->steps++;
    for (const scheduler *queue = self->router->schedulers;
         queue < self->router->schedulers + self->router->ranks; queue++)
        for (size_t index = 0; index < queue->logits.count; index++)
            if (row_ends_sequence(queue->logits.rows[index]))
                advance(self, (sample *)queue->logits.rows[index].owner);
    if (has_next)
        scheduler_catch_up(self->router->schedulers);
    /* A sample that misses a step costs little, so its mask is worth only a part of one. */
    guide_threads_await(self->guides, 1e-3 + (clock_seconds() - start) / 4);
    return true;
}
