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

static void stop_waiting(scheduler *self, const sequence *owner) {
    self->waiting--;
    self->waiting_pages -= pages_for(owner);
}

void scheduler_add(scheduler *self, sequence *added) {
    added->scheduler = self;
    added->before = self->last;
    added->after = NULL;
    *(self->last ? &self->last->after : &self->first) = added;
    self->last = added;
    if (!self->first_waiting)
        self->first_waiting = added;
    start_waiting(self, added);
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

static cache_tokens tokens_of(const sequence *owner) {
    return (cache_tokens){owner->prompt, owner->output, owner->prompt_length, owner->salt};
}

/* Pages are published before they are filled. A layer stores all its keys before it attends, so a
 * sequence that joins this same step can share them: n samples prefill once. For a snapshot of
 * recurrent state, it waits for the next step. */
static void publish(scheduler *self, sequence *owner) {
    kv_cache_publish(&self->cache, &owner->table, tokens_of(owner),
                     size_min(owner->computed, owner->length));
}

/* Finishing, cancelling and preempting all come through here. */
static void release(scheduler *self, sequence *holder) {
    kv_cache_release(&self->cache, &holder->table);
    holder->computed = 0;
    holder->running = false;
    self->running--;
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
        publish(self, removed); /* a step that ran ahead may fill a page with its last token */
        release(self, removed);
        disown(self->logits, removed);
        disown(self->logits_ahead, removed);
    }
    stop_waiting(self, removed);
    for (size_t place = 0; place < MAX_PRIORITY; place++)
        if (self->priority[place] == removed)
            self->priority[place] = NULL;
    if (removed->awaits_priority_start)
        return;
    if (self->first_waiting == removed)
        self->first_waiting = removed->after;
    *(removed->before ? &removed->before->after : &self->first) = removed->after;
    *(removed->after ? &removed->after->before : &self->last) = removed->before;
}

static void preempt_last(scheduler *self) {
    sequence *victim = self->first_waiting ? self->first_waiting->before : self->last;
    release(self, victim);
    self->first_waiting = victim;
    victim->preemptions++;
    self->preemptions++;
}

void scheduler_retract(scheduler *self) {
    while (self->running > 0)
        preempt_last(self);
}

/* A position whose logits are wanted must be computed, so a hit ends before it. */
size_t scheduler_cached_pages(const scheduler *self, const sequence *added) {
    return kv_cache_find_prefix(&self->cache, tokens_of(added), added->logits_from / PAGE_TOKENS,
                                NULL);
}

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
    size_t hits = PAGE_TOKENS * kv_cache_find_prefix(&self->cache, tokens_of(next),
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
        self->chunks[size->chunks++] = (chunk){owner, first, .admitted = admitted};
        return true; /* it keeps its seat, and holds up no other */
    }
    chunk added = {owner, first, end - first, end - size_min(end, first_logits), admitted};
    self->chunks[size->chunks++] = added;
    size->rows += added.rows;
    size->logits += added.logits;
    owner->computed = end;
    owner->logits_from = size_max(owner->logits_from, end);
    kv_cache_plan_snapshots(&self->cache, &owner->table, owner->prompt_length, first, end);
    publish(self, owner);
    return end == all;
}

/* Adds the chunk's positions from `first` up to `end`. */
static void add_span(const scheduler *self, const batch *step, const chunk *part, size_t first,
                     size_t end, uint32_t *next_row) {
    const sequence *owner = part->owner;
    if (end > first)
        step->spans[step->counts->spans++] =
            (span){*next_row, (uint32_t)(end - first), (uint32_t)first, step->counts->pages};
    for (size_t position = first; position < end; position++, ++*next_row) {
        step->tokens[*next_row] = position < owner->length ? sequence_token(owner, position) : 0;
        step->positions[*next_row] = (uint32_t)position;
        for (size_t group = 0; group < step->groups; group++)
            batch_of_group(*step, group).slot_mapping[*next_row] = kv_cache_map_slot(
                &self->cache, &owner->table, group, position, part->first + part->rows);
    }
}

static void add_block_tables(const scheduler *self, const batch *step, const chunk *part) {
    size_t end = part->first + part->rows;
    for (size_t group = 0; group < step->groups; group++)
        kv_cache_write_table(&self->cache, &part->owner->table, group, part->first, end,
                             batch_of_group(*step, group).pages + step->counts->pages);
    step->counts->pages += (uint32_t)divide_up(end, PAGE_TOKENS);
}

static void write_batch(scheduler *self, step_size size, const batch *step, logits_row *logits) {
    *step->counts = (batch_counts){.rows = (uint32_t)size.rows, .logits = (uint32_t)size.logits};
    uint32_t next_logits = 0, next_other = (uint32_t)size.logits;
    for (const chunk *part = self->chunks; part < self->chunks + size.chunks; part++) {
        size_t end = part->first + part->rows, first_logits = end - part->logits;
        for (size_t i = 0; i < part->logits; i++)
            logits[next_logits + i] = (logits_row){part->owner, first_logits + i};
        part->owner->awaiting_row = next_logits;
        add_span(self, step, part, part->first, first_logits, &next_other);
        add_span(self, step, part, first_logits, end, &next_logits);
        add_block_tables(self, step, part);
    }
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
        next->before = NULL;
        next->after = self->first;
        *(self->first ? &self->first->before : &self->last) = next;
        self->first = next;
        add_chunk(self, next, true, size);
    }
    return true;
}

static bool schedule_step(scheduler *self, uint64_t barrier, const batch *step,
                          logits_list *logits) {
    step_size size = {0};
    self->cache.step++;
    self->cache.sequences = self->running + self->waiting;
    uint64_t preemptions = self->preemptions;
    sequence *next = self->first;
    bool admits = start_priority(self, barrier, &size), room = true;
    for (; room && next && next->running; next = next->after) {
        if (next->held)
            continue;
        while (next->running && !kv_cache_grow(&self->cache, &next->table,
                                               chunk_reach(self, next, next->computed, size)))
            preempt_last(self);
        room = next->running && size.chunks < self->limits.sequences &&
               add_chunk(self, next, false, &size);
    }
    room = room && admits && self->preemptions == preemptions;
    while (room && (next = self->first_waiting) && next->ticket < barrier && !next->held &&
           self->running < self->limits.sequences && has_room(self, size) &&
           admit(self, next, size)) {
        self->first_waiting = next->after;
        room = add_chunk(self, next, true, &size);
    }
    write_batch(self, size, step, logits->rows);
    self->chunk_count = size.chunks;
    logits->count = size.logits;
    self->computed_tokens += size.rows;
    return size.rows > 0;
}

/* Steps run in the order in which they are scheduled, so a page may be given away while the last
 * step that reads it is still running. */
static void trim_running(scheduler *self) {
    for (sequence *next = self->first; next && next->running; next = next->after)
        kv_cache_trim(&self->cache, &next->table, next->computed);
}

bool scheduler_schedule(scheduler *self, uint64_t barrier, const batch *step) {
    trim_running(self);
    return schedule_step(self, barrier, step, &self->logits);
}

static void add_demand(const scheduler *self, const sequence *owner, cache_demand *demand) {
    kv_cache_add_demand(&self->cache, &owner->table,
                        chunk_reach(self, owner, owner->computed, (step_size){0}), demand);
}

bool scheduler_schedule_ahead(scheduler *self, uint64_t barrier, const batch *step) {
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
    return kv_cache_can_meet(&self->cache, &demand) &&
           schedule_step(self, barrier, step, &self->logits_ahead);
}

void scheduler_catch_up(scheduler *self) {
    logits_row *spare = self->logits.rows;
    self->logits = self->logits_ahead;
    self->logits_ahead = (logits_list){spare, 0};
    for (size_t row = 0; row < self->logits.count; row++)
        if (self->logits.rows[row].owner)
            publish(self, self->logits.rows[row].owner);
}
