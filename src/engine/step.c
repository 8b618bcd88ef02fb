#include "engine/step.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "engine/outputs.h"
#include "engine/stopping.h"
#include "engine/versions.h"
#include "schedule/drafts.h"

berth_status stepper_allocate(stepper *self, berth_error *error) {
    self->batch_memory = malloc(self->config->scratch.batch_bytes);
    if (!self->batch_memory)
        return fail_memory(error, "a batch");
    self->batch = batch_in(self->batch_memory, &self->config->scratch);
    return drafter_create(&self->drafter, self->config, self->router, error);
}

void stepper_destroy(stepper *self) {
    free(self->batch_memory);
    drafter_destroy(&self->drafter);
}

static void put_batch(stepper *self, size_t rank, message_kind kind) {
    const batch *step = &self->batch;
    const scheduler *queue = &self->router->schedulers[rank];
    for (size_t i = 0; i < queue->chunk_count; i++) {
        sample *owner = (sample *)queue->chunks[i].owner;
        self->is_guided |=
            owner->request->rules.grammar && owner->sequence.computed >= owner->sequence.length;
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

/* False if no rank has anything to do. */
static bool schedule_steps(stepper *self, uint64_t barrier) {
    dp_router_assign(self->router);
    bool any = false;
    for (size_t rank = 0; rank < self->router->ranks; rank++)
        any |= scheduler_schedule(&self->router->schedulers[rank], barrier);
    return any;
}

static batch_counts *counts_for(const stepper *self, size_t rank) {
    return message_body(executor_message(self->executor, rank));
}

/* Tells every rank the most rows that any has in the batches that are about to be sent. */
static size_t share_most_rows(const stepper *self) {
    size_t most = 0;
    for (size_t rank = 0; rank < self->router->ranks; rank++)
        most = size_max(most, counts_for(self, rank)->rows);
    for (size_t rank = 0; rank < self->router->ranks; rank++)
        counts_for(self, rank)->most_rows = (uint32_t)most;
    return most;
}

/* A rank with no rows gets an empty batch, since the others need its experts. */
static berth_status start_steps(stepper *self) {
    self->is_guided = false;
    for (size_t rank = 0; rank < self->router->ranks; rank++) {
        scheduler_write_batch(&self->router->schedulers[rank], &self->batch);
        put_batch(self, rank, MESSAGE_STEP);
    }
    share_most_rows(self);
    return executor_call(self->executor, NULL);
}

static bool can_run_ahead(const stepper *self) {
    return executor_most_queued_rows(self->executor) > 0 && !self->is_guided;
}

/* Gives the most rows that a rank has in the next step, or 0 if there is no step to start ahead.
 * The ranks step together, so either all get a batch or none does. */
static size_t schedule_next_step(stepper *self, uint64_t barrier) {
    dp_router *router = self->router;
    if (!can_run_ahead(self))
        return 0;
    dp_router_assign(router);
    for (size_t rank = 0; rank < router->ranks; rank++)
        if (!scheduler_has_room_ahead(&router->schedulers[rank]))
            return 0;
    bool any = false;
    for (size_t rank = 0; rank < router->ranks; rank++)
        if (scheduler_schedule_ahead(&router->schedulers[rank], barrier, &self->batch)) {
            put_batch(self, rank, MESSAGE_NEXT_STEP);
            any = true;
        }
    if (!any)
        return 0;
    *self->batch.counts = (batch_counts){0};
    for (size_t rank = 0; rank < router->ranks; rank++)
        if (!executor_message(self->executor, rank))
            put_batch(self, rank, MESSAGE_NEXT_STEP);
    return share_most_rows(self);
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
        if (drafter_is_on(&self->drafter))
            drafter_add_token(&self->drafter, owner);
        self->reporter->sampled_tokens++;
        request->live.last_token_at = self->sampled_at;
        if (request->live.first_token_at == 0)
            request->live.first_token_at = request->live.last_token_at;
    }
    if (finish != BERTH_UNFINISHED) {
        requests_end_sample(self->requests, owner, finish);
        return;
    }
    if (request->rules.grammar) {
        guide_threads_post(self->guides, owner);
        self->has_posted = true;
    }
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

/* Gives a token to each sample whose last row has an owner. False if a rank was lost. */
static bool sample_rows(stepper *self, bool starts_next_step) {
    if (outputs_fetch(self->config, self->executor, self->router, starts_next_step) != BERTH_OK)
        return false;
    self->sampled_at = clock_seconds();
    for (const scheduler *queue = self->router->schedulers;
         queue < self->router->schedulers + self->router->ranks; queue++)
        for (size_t index = 0; index < queue->logits.count; index++)
            if (row_ends_sequence(queue->logits.rows[index]))
                advance(self, (sample *)queue->logits.rows[index].owner);
    return true;
}

/* A sample that misses a step costs little, so its mask is worth only a part of one. */
static double mask_seconds(const stepper *self, double start) {
    return 1e-3 + (self->sampled_at - start) / 4;
}

static void await_masks(stepper *self, double seconds) {
    guide_threads_await(self->guides, seconds);
    self->has_posted = false;
}

static bool a_draft_awaits_its_mask(const dp_router *router) {
    for (const scheduler *queue = router->schedulers; queue < router->schedulers + router->ranks;
         queue++)
        for (size_t index = 0; index < queue->logits.count; index++) {
            const sequence *owner = queue->logits.rows[index].owner;
            if (owner && owner->held && draft_is_right(owner))
                return true;
        }
    return false;
}

/* After the first tokens of a step: samples the drafted rows, for as long as any is right. */
static bool verify_drafts(stepper *self, double start) {
    double patience = drafter_is_timed(&self->drafter) ? mask_seconds(self, start) : INFINITY;
    for (;;) {
        if (self->has_posted && a_draft_awaits_its_mask(self->router)) {
            double before = clock_seconds();
            await_masks(self, patience);
            patience -= clock_seconds() - before;
            stepper_take_masks(self);
        }
        bool any = false;
        for (size_t rank = 0; rank < self->router->ranks; rank++)
            any |= drafts_accept(&self->router->schedulers[rank]);
        if (!any)
            return outputs_uncount_rejected(self->config, self->executor, self->router) == BERTH_OK;
        if (!sample_rows(self, false))
            return false;
    }
}

bool stepper_step(stepper *self, uint64_t barrier, bool may_start_next) {
    double start = clock_seconds();
    bool started = self->next_runs, speculates = drafter_is_on(&self->drafter);
    self->next_runs = false;
    if (!started && !schedule_steps(self, barrier))
        return false;
    bool drafts_pay = speculates && drafter_plan(&self->drafter, started);
    if (!started && start_steps(self) != BERTH_OK)
        return false;
    /* The host's work before a launch and after the tokens is what running ahead hides. */
    double launched_at = speculates && can_run_ahead(self) ? clock_seconds() : 0;
    size_t next_rows = may_start_next && !drafts_pay ? schedule_next_step(self, barrier) : 0;
    bool has_next = next_rows > 0;
    bool next_needs_host = next_rows > executor_most_queued_rows(self->executor);
    if (has_next && executor_call(self->executor, NULL) != BERTH_OK)
        return false;
    self->reporter->steps++;
    if (!sample_rows(self, has_next && !next_needs_host) ||
        (self->drafter.step.draft_rows > 0 && !verify_drafts(self, start)))
        return false;
    self->next_runs = has_next;
    for (size_t rank = 0; has_next && rank < self->router->ranks; rank++)
        scheduler_catch_up(&self->router->schedulers[rank]);
    if (speculates) {
        double end = clock_seconds();
        drafter_end_step(&self->drafter, started ? 0 : end - start,
                         launched_at > 0 ? launched_at - start + end - self->sampled_at : 0);
    }
    if (self->has_posted)
        await_masks(self, mask_seconds(self, start));
    /* Such a step keeps the workers until its last layer, so this one's tokens are shown first. */
    return !next_needs_host ||
           executor_broadcast(self->executor, MESSAGE_START, NULL, 0, NULL) == BERTH_OK;
}
