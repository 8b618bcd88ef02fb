#include "schedule/dp_router.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/sizes.h"

berth_status dp_router_create(dp_router *self, size_t ranks, step_limits limits,
                              const cache_layout *cache, berth_error *error) {
    *self = (dp_router){.schedulers = calloc(ranks, sizeof *self->schedulers)};
    if (!self->schedulers)
        return fail_memory(error, "the scheduler");
    while (self->ranks < ranks)
        TRY(scheduler_create(&self->schedulers[self->ranks++], limits, cache, error));
    return BERTH_OK;
}

void dp_router_destroy(dp_router *self) {
    for (size_t rank = 0; rank < self->ranks; rank++)
        scheduler_destroy(&self->schedulers[rank]);
    free(self->schedulers);
}

static size_t length_of(const scheduler *queue) {
    return queue->running + queue->waiting;
}

/* With fewer sequences than this, every request keeps its turn. */
enum { CROWD = 256 };

static bool add_with_priority(dp_router *self, sequence *added) {
    size_t present = self->waiting_queue.waiting;
    for (size_t rank = 0; rank < self->ranks; rank++)
        present += length_of(&self->schedulers[rank]);
    for (size_t rank = 0; present >= CROWD && rank < self->ranks; rank++)
        if (scheduler_add_with_priority(&self->schedulers[rank], added))
            return true;
    return false;
}

void dp_router_add(dp_router *self, sequence *added) {
    if (added->is_short && add_with_priority(self, added))
        return;
    scheduler_add(self->ranks > 1 ? &self->waiting_queue : self->schedulers, added);
}

static int64_t spare_pages(const scheduler *queue) {
    return (int64_t)queue->cache.pools[FULL_GROUP].unused - (int64_t)queue->waiting_pages;
}

static bool could_start(const scheduler *queue, const sequence *next, size_t hits) {
    return length_of(queue) < queue->limits.sequences &&
           spare_pages(queue) >= (int64_t)(divide_up(next->length, PAGE_TOKENS) - hits);
}

static bool is_overfull(const scheduler *queue) {
    return length_of(queue) > queue->limits.sequences || spare_pages(queue) < 0;
}

/* Among equals, the one that has worked least: its cache has the least to lose. */
static bool is_roomier(const scheduler *queue, const scheduler *other) {
    if (spare_pages(queue) != spare_pages(other))
        return spare_pages(queue) > spare_pages(other);
    return queue->computed_tokens < other->computed_tokens;
}

/* How much longer a queue may be than the roomiest, and still get a sequence for its prefix.
 * Without a bound, one system prompt would draw every request to one rank; past it, the prefix is
 * computed once more, and then both ranks hold it. */
static size_t favour(const scheduler *queue, const scheduler *roomiest, const sequence *next,
                     size_t hits) {
    enum { WHILE_IDLE = 4 };
    return length_of(roomiest) / 4 + (could_start(queue, next, hits) ? WHILE_IDLE : 0);
}

/* NULL while no rank could start the sequence. */
static scheduler *choose_rank(dp_router *self, const sequence *next) {
    size_t hits[BERTH_MAX_RANKS], roomiest = self->ranks;
    for (size_t rank = 0; rank < self->ranks; rank++) {
        const scheduler *queue = &self->schedulers[rank];
        hits[rank] = scheduler_cached_pages(queue, next);
        if (could_start(queue, next, hits[rank]) &&
            (roomiest == self->ranks || is_roomier(queue, &self->schedulers[roomiest])))
            roomiest = rank;
    }
    if (roomiest == self->ranks)
        return NULL;
    const scheduler *usual = &self->schedulers[roomiest];
    size_t best = roomiest;
    for (size_t rank = 0; rank < self->ranks; rank++) {
        const scheduler *queue = &self->schedulers[rank];
        if (hits[rank] <= hits[roomiest] ||
            length_of(queue) > length_of(usual) + favour(queue, usual, next, hits[rank]))
            continue;
        if (hits[rank] > hits[best] ||
            (hits[rank] == hits[best] && is_roomier(queue, &self->schedulers[best])))
            best = rank;
    }
    return &self->schedulers[best];
}

static void transfer(sequence *waiting, scheduler *queue) {
    scheduler_remove(waiting);
    scheduler_add(queue, waiting);
}

static bool keeps_order(const scheduler *queue, const sequence *next) {
    return !queue->last || queue->last->ticket <= next->ticket || queue->last->has_passed;
}

/* A sequence that waits holds no KV, so another rank can take it, if that keeps its queue in order.
 */
static void relieve(dp_router *self, scheduler *full) {
    for (scheduler *queue = self->schedulers; queue < self->schedulers + self->ranks; queue++)
        for (sequence *next; is_overfull(full) && (next = full->first_waiting) &&
                             could_start(queue, next, 0) && keeps_order(queue, next);)
            transfer(next, queue);
}

/* A small request that no rank has room for goes to one on which it can pass. */
static void let_pass(dp_router *self) {
    const passing *small = &self->waiting_queue.passing;
    for (size_t rank = 0; small->first && rank < self->ranks; rank++) {
        if (!scheduler_would_let_pass(&self->schedulers[rank], small->first))
            continue;
        for (uint64_t ticket = small->first->ticket;
             small->first && small->first->ticket == ticket;)
            transfer(small->first, &self->schedulers[rank]);
    }
}

void dp_router_assign(dp_router *self) {
    for (size_t rank = 0; rank < self->ranks; rank++)
        if (is_overfull(&self->schedulers[rank]))
            relieve(self, &self->schedulers[rank]);
    for (scheduler *queue;
         self->waiting_queue.first && (queue = choose_rank(self, self->waiting_queue.first));) {
        uint64_t ticket = self->waiting_queue.first->ticket;
        while (self->waiting_queue.first && self->waiting_queue.first->ticket == ticket)
            transfer(self->waiting_queue.first, queue);
    }
    let_pass(self);
}

void dp_router_retract(dp_router *self) {
    for (size_t rank = 0; rank < self->ranks; rank++)
        scheduler_retract(&self->schedulers[rank]);
}

void dp_router_advance_epoch(dp_router *self) {
    for (size_t rank = 0; rank < self->ranks; rank++)
        kv_cache_advance_epoch(&self->schedulers[rank].cache);
}
