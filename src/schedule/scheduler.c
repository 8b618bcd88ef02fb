#include "schedule/scheduler.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

berth_status scheduler_create(scheduler *self, step_limits limits, const cache_layout *cache,
                              berth_error *error) {
    *self = (scheduler){.limits = limits,
                        .chunks = calloc(limits.sequences, sizeof *self->chunks),
                        .logits.rows = calloc(limits.logits_rows, sizeof(logits_row)),
                        .logits_ahead.rows = calloc(limits.logits_rows, sizeof(logits_row))};
    if (!self->chunks || !self->logits.rows || !self->logits_ahead.rows)
        return fail_memory(error, "the scheduler");
    return kv_cache_create(&self->cache, cache, error);
}

void scheduler_destroy(scheduler *self) {
    kv_cache_destroy(&self->cache);
    free(self->chunks);
    free(self->logits.rows);
    free(self->logits_ahead.rows);
}

/* The positions that it has tokens for. With async scheduling, a sequence whose next token is still
 * being sampled counts that one too, unless it will be the last. */
static size_t reach(const sequence *owner) {
    return owner->length +
           (owner->computed == owner->length && owner->length + 1 < owner->final_length);
}

static size_t pages_for(const sequence *owner) {
    return divide_up(reach(owner), PAGE_TOKENS);
}

static void start_waiting(scheduler *self, const sequence *owner) {
    self->waiting++;
    self->waiting_pages += pages_for(owner);
}

static void stop_waiting(scheduler *self, sequence *owner) {
    passing_unlist(&self->passing, owner);
    self->waiting--;
    self->waiting_pages -= pages_for(owner);
}

/* Puts a sequence in front of `after`, or last for NULL. */
static void enqueue(scheduler *self, sequence *added, sequence *after) {
    added->before = after ? after->before : self->last;
    added->after = after;
    *(added->before ? &added->before->after : &self->first) = added;
    *(after ? &after->before : &self->last) = added;
}

static void dequeue(scheduler *self, const sequence *removed) {
    if (self->first_waiting == removed)
        self->first_waiting = removed->after;
    *(removed->before ? &removed->before->after : &self->first) = removed->after;
    *(removed->after ? &removed->after->before : &self->last) = removed->before;
}

static size_t prefill_of(const scheduler *self, const sequence *waiting) {
    return waiting->length - PAGE_TOKENS * scheduler_cached_pages(self, waiting);
}

void scheduler_add(scheduler *self, sequence *added) {
    sequence *after = NULL;
    for (sequence *at = self->last; at && !at->running && at->ticket > added->ticket;
         at = at->before)
        after = at;
    added->scheduler = self;
    enqueue(self, added, after);
    if (self->first_waiting == after)
        self->first_waiting = added;
    start_waiting(self, added);
    if (may_be_small(added) &&
        (added->length <= SMALL_PREFILL || prefill_of(self, added) <= SMALL_PREFILL))
        passing_list(&self->passing, added);
}

bool scheduler_add_with_priority(scheduler *self, sequence *added) {
    for (size_t place = 0; place < MAX_PRIORITY; place++) {
        if (self->priority[place])
            continue;
        self->priority[place] = added;
        added->scheduler = self;
        added->awaits_priority_start = true;
        start_waiting(self, added);
        return true;
    }
    return false;
}

/* Finishing, cancelling and preempting all come through here. */
static void release(scheduler *self, sequence *holder) {
    kv_cache_release(&self->cache, &holder->table);
    holder->computed = holder->draft_rows = 0;
    holder->running = false;
    self->running--;
    self->passing.large -= is_large(holder);
    self->passing.passed -= holder->has_passed;
    holder->has_passed = false;
    start_waiting(self, holder);
}

static void disown(logits_list logits, const sequence *owner) {
    for (logits_row *row = logits.rows; row < logits.rows + logits.count; row++)
        if (row->owner == owner)
            row->owner = NULL;
}

void scheduler_remove(sequence *removed) {
    scheduler *self = removed->scheduler;
    if (removed->running) {
        /* A step that ran ahead may fill a page with its last token. */
        sequence_publish(&self->cache, removed);
        release(self, removed);
        disown(self->logits, removed);
        disown(self->logits_ahead, removed);
    }
    stop_waiting(self, removed);
    for (size_t place = 0; place < MAX_PRIORITY; place++)
        if (self->priority[place] == removed)
            self->priority[place] = NULL;
    if (!removed->awaits_priority_start)
        dequeue(self, removed);
}

static sequence *last_running(const scheduler *self) {
    return self->first_waiting ? self->first_waiting->before : self->last;
}

static void preempt(scheduler *self, sequence *victim) {
    release(self, victim);
    dequeue(self, victim);
    enqueue(self, victim, self->first_waiting);
    self->first_waiting = victim;
    victim->preemptions++;
    self->preemptions++;
}

void scheduler_retract(scheduler *self) {
    while (self->running > 0)
        preempt(self, last_running(self));
}

/* A position whose logits are wanted must be computed, so a hit ends before it. */
size_t scheduler_cached_pages(const scheduler *self, const sequence *added) {
    return kv_cache_find_prefix(&self->cache, sequence_tokens(added),
                                added->logits_from / PAGE_TOKENS, NULL);
}

/* What a step has used, or keeps for a chunk that is yet to come. */
typedef struct step_size {
    size_t chunks, rows, logits;
} step_size;

/* How far a chunk that starts at `first` gets, in what is left of the step. */
static cache_reach chunk_reach(const scheduler *self, const sequence *owner, size_t first,
                               step_size size) {
    size_t end = size_min(reach(owner), first + self->limits.rows - size.rows);
    size_t first_logits = size_max(first, owner->logits_from);
    return (cache_reach){size_min(end, first_logits + self->limits.logits_rows - size.logits),
                         reach(owner)};
}

static bool admit(scheduler *self, sequence *next, step_size size) {
    /* A prompt's scores must all come from the same weights. */
    if (next->table.epoch != self->cache.epoch && next->scoring)
        next->logits_from = 0;
    size_t hits = PAGE_TOKENS * kv_cache_find_prefix(&self->cache, sequence_tokens(next),
                                                     next->logits_from / PAGE_TOKENS, &next->table);
    if (!kv_cache_admit(&self->cache, &next->table, chunk_reach(self, next, hits, size)))
        return false;
    next->computed = hits;
    if (next->preemptions == 0) {
        next->first_hits = hits;
        self->cached_tokens += hits;
    }
    next->running = true;
    self->running++;
    self->passing.large += is_large(next);
    stop_waiting(self, next);
    return true;
}

/* Adds as much of a running sequence as the step has room for; false if that is not all. */
static bool add_chunk(scheduler *self, sequence *owner, bool admitted, step_size *size) {
    size_t first = owner->computed, first_logits = size_max(first, owner->logits_from);
    size_t all = reach(owner), end = chunk_reach(self, owner, first, *size).step;
    if (end == first)
        return end == all;
    if (kv_cache_awaits_snapshot(&self->cache, &owner->table, first)) {
        self->chunks[self->chunk_count++] = (chunk){owner, first, .admitted = admitted};
        size->chunks++;
        return true; /* it keeps its seat, and holds up no other */
    }
    chunk added = {owner, first, end - first, end - size_min(end, first_logits), admitted};
    self->chunks[self->chunk_count++] = added;
    self->rows += added.rows;
    self->logits_rows += added.logits;
    size->chunks++;
    size->rows += added.rows;
    size->logits += added.logits;
    owner->computed = end;
    owner->logits_from = size_max(owner->logits_from, end);
    kv_cache_plan_snapshots(&self->cache, &owner->table, owner->prompt_length, first, end);
    sequence_publish(&self->cache, owner);
    return end == all;
}

static bool has_room(const scheduler *self, step_size size) {
    return size.chunks < self->limits.sequences && size.rows < self->limits.rows &&
           size.logits < self->limits.logits_rows;
}

/* Starts the sequences with priority, at the front of the queue. False if one of them must wait for
 * room: then no other may start. */
static bool start_priority(scheduler *self, uint64_t barrier, step_size *size) {
    for (size_t place = 0; place < MAX_PRIORITY; place++) {
        sequence *next = self->priority[place];
        if (!next || !next->awaits_priority_start || next->ticket >= barrier)
            continue;
        if (!has_room(self, *size) || !admit(self, next, *size))
            return false;
        next->awaits_priority_start = false;
        enqueue(self, next, self->first);
        add_chunk(self, next, true, size);
    }
    return true;
}

/* ---- Fairness: see passing.h */

/* A prefill that the step can't finish. Its chunk is added last, and `share` is kept for it. */
typedef struct deferral {
    sequence *owner;
    step_size share;
} deferral;

static step_size half_of_rest(const scheduler *self, const sequence *owner, step_size size) {
    size_t rows = self->limits.rows - size.rows, logits = self->limits.logits_rows - size.logits;
    bool has_logits = owner->logits_from < owner->computed + rows;
    return (step_size){1, divide_up(rows, 2), has_logits ? divide_up(logits, 2) : 0};
}

static step_size without(step_size size, step_size share) {
    return (step_size){size.chunks - share.chunks, size.rows - share.rows,
                       size.logits - share.logits};
}

/* The size of a step that has room for `share` alone. */
static step_size all_but(const scheduler *self, step_size share) {
    const step_limits *most = &self->limits;
    return without((step_size){most->sequences, most->rows, most->logits_rows}, share);
}

/* It also gets the rows that the others left, if there are pages for those. */
static void add_deferred(scheduler *self, deferral late, step_size size) {
    sequence *owner = late.owner;
    size = without(size, late.share);
    if (!kv_cache_grow(&self->cache, &owner->table,
                       chunk_reach(self, owner, owner->computed, size)))
        size = all_but(self, late.share);
    add_chunk(self, owner, false, &size);
}

bool scheduler_would_let_pass(const scheduler *self, const sequence *small) {
    return !self->passing.first && passing_is_open(&self->passing) &&
           passing_allows(&self->passing, prefill_of(self, small));
}

static void make_room(scheduler *self) {
    self->passing.needs_room = false;
    if (!self->passing.first || !passing_may_preempt(&self->passing))
        return;
    sequence *victim = last_running(self);
    while (!is_large(victim))
        victim = victim->before;
    preempt(self, victim);
}

/* It goes in front of the large requests' samples, which would otherwise preempt it as they grow.
 * Their oldest stays ahead of all that pass, and so is sure to end. */
static void pass(scheduler *self, sequence *small) {
    dequeue(self, small);
    sequence *after = self->first;
    for (size_t large = 0; after != self->first_waiting; after = after->after)
        if (is_large(after) && ++large == 2)
            break;
    enqueue(self, small, after);
    small->has_passed = true;
    self->passing.passed++;
}

/* False if one that may pass must wait for room: then no other may start. */
static bool start_small(scheduler *self, uint64_t barrier, const sequence *prefilling,
                        step_size *size) {
    passing *lane = &self->passing;
    for (sequence *next; (next = lane->first) && next->ticket < barrier && passing_is_open(lane);) {
        size_t prefill = prefill_of(self, next);
        if (prefill > SMALL_PREFILL) { /* its prefix has been evicted */
            passing_unlist(lane, next);
            continue;
        }
        if (!passing_allows(lane, prefill) || (prefilling && prefilling->ticket == next->ticket))
            return true;
        bool has_seat = self->running < self->limits.sequences;
        if (has_seat && !has_room(self, *size))
            return false;
        if (!has_seat || !admit(self, next, *size)) {
            lane->needs_room = passing_may_preempt(lane);
            if (has_seat && !lane->needs_room) /* no pages can be had, so it waits for its turn */
                passing_unlist(lane, next);
            return false;
        }
        pass(self, next);
        if (!add_chunk(self, next, true, size))
            return false;
    }
    return true;
}

/* ---- A step */

/* Gives rows to `next` and the running sequences behind it. False if they ran out. */
static bool add_running(scheduler *self, sequence *next, step_size *size, deferral *late) {
    for (; next && next->running; next = next->after) {
        if (next->held)
            continue;
        cache_reach wanted = chunk_reach(self, next, next->computed, *size);
        bool defers = !late->owner && wanted.step < wanted.all && has_room(self, *size);
        step_size share = {0};
        if (defers) {
            share = half_of_rest(self, next, *size);
            wanted = chunk_reach(self, next, next->computed, all_but(self, share));
        }
        while (next->running && !kv_cache_grow(&self->cache, &next->table, wanted))
            preempt(self, last_running(self));
        if (!next->running || size->chunks == self->limits.sequences)
            return false;
        if (defers) {
            *late = (deferral){next, share};
            *size =
                (step_size){size->chunks + 1, size->rows + share.rows, size->logits + share.logits};
        } else if (!add_chunk(self, next, false, size)) {
            return false;
        }
    }
    return true;
}

/* One that has run before holds up no command, but those behind it may. */
static void start_in_turn(scheduler *self, uint64_t barrier, step_size *size) {
    for (sequence *next; (next = self->first_waiting) && !next->held &&
                         (next->ticket < barrier || next->preemptions > 0) &&
                         self->running < self->limits.sequences && has_room(self, *size) &&
                         admit(self, next, *size);) {
        self->first_waiting = next->after;
        if (!add_chunk(self, next, true, size))
            return;
    }
}

static bool schedule_step(scheduler *self, uint64_t barrier) {
    step_size size = {0};
    deferral late = {0};
    self->chunk_count = self->rows = self->logits_rows = 0;
    self->cache.step++;
    self->cache.sequences = self->running + self->waiting;
    if (self->passing.needs_room)
        make_room(self);
    uint64_t preemptions = self->preemptions;
    sequence *oldest = self->first;
    bool admits = start_priority(self, barrier, &size);
    admits = add_running(self, oldest, &size, &late) && admits && self->preemptions == preemptions;
    /* Nothing passes what is being computed again, since pages are then scarce. */
    bool is_passable = late.owner && late.owner->preemptions == 0;
    self->passing.long_prefill = is_passable ? late.owner->length - late.owner->computed : 0;
    admits = admits && start_small(self, barrier, late.owner, &size);
    if (late.owner)
        add_deferred(self, late, size);
    else if (admits)
        start_in_turn(self, barrier, &size);
    self->computed_tokens += self->rows;
    return self->rows > 0;
}

/* Steps run in the order in which they are scheduled, so a page may be given away while the last
 * step that reads it is still running. */
static void trim_running(scheduler *self) {
    for (sequence *next = self->first; next && next->running; next = next->after)
        kv_cache_trim(&self->cache, &next->table, next->computed);
}

bool scheduler_schedule(scheduler *self, uint64_t barrier) {
    trim_running(self);
    return schedule_step(self, barrier);
}

void scheduler_write_batch(scheduler *self, const batch *step) {
    write_batch(&self->cache, self->chunks, self->chunk_count, step, &self->logits);
}

static void add_demand(const scheduler *self, const sequence *owner, cache_demand *demand) {
    kv_cache_add_demand(&self->cache, &owner->table,
                        chunk_reach(self, owner, owner->computed, (step_size){0}), demand);
}

bool scheduler_has_room_ahead(scheduler *self) {
    cache_demand demand = {0};
    trim_running(self);
    for (const sequence *next = self->first; next && next->running; next = next->after)
        add_demand(self, next, &demand);
    /* With its hits and its chunk, one that starts can't take more than all its pages. */
    for (size_t place = 0; place < MAX_PRIORITY; place++) {
        const sequence *next = self->priority[place];
        if (next && next->awaits_priority_start)
            kv_cache_add_demand(&self->cache, &next->table, (cache_reach){reach(next), reach(next)},
                                &demand);
    }
    return !self->passing.needs_room && kv_cache_can_meet(&self->cache, &demand);
}

bool scheduler_schedule_ahead(scheduler *self, uint64_t barrier, const batch *step) {
    if (!scheduler_has_room_ahead(self) || !schedule_step(self, barrier))
        return false;
    write_batch(&self->cache, self->chunks, self->chunk_count, step, &self->logits_ahead);
    return true;
}

void scheduler_catch_up(scheduler *self) {
    logits_row *spare = self->logits.rows;
    self->logits = self->logits_ahead;
    self->logits_ahead = (logits_list){spare, 0};
    for (size_t row = 0; row < self->logits.count; row++)
        if (self->logits.rows[row].owner)
            sequence_publish(&self->cache, self->logits.rows[row].owner);
}
