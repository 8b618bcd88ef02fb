#include "schedule/fleet.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/sizes.h"

/* Each page of a prefix is worth one more sequence in the line, up to this many. Without a bound,
 * one long system prompt would draw every request to one rank. */
enum { MOST_FAVOUR = 32 };

berth_status fleet_create(fleet *self, size_t ranks, step_limits limits, size_t pages, bool caching,
                          berth_error *error) {
    *self = (fleet){.lines = calloc(ranks, sizeof *self->lines)};
    if (!self->lines)
        return fail_memory(error, "the scheduler");
    while (self->ranks < ranks)
        TRY(scheduler_create(&self->lines[self->ranks++], limits, pages, caching, error));
    return BERTH_OK;
}

void fleet_destroy(fleet *self) {
    for (size_t rank = 0; rank < self->ranks; rank++)
        scheduler_destroy(&self->lines[rank]);
    free(self->lines);
}

void fleet_add(fleet *self, sequence *added) {
    scheduler_add(self->ranks > 1 ? &self->lobby : self->lines, added);
}

static size_t length_of(const scheduler *line) {
    return line->running + line->waiting;
}

static int64_t spare_pages(const scheduler *line) {
    return (int64_t)line->pool.unused - (int64_t)line->waiting_pages;
}

static bool has_room(const scheduler *line) {
    return length_of(line) < line->limits.sequences &&
           (line->waiting == 0 || spare_pages(line) > 0);
}

/* Among equals, the one that has worked least: its cache has the least to lose. */
static bool is_roomier(const scheduler *line, const scheduler *other) {
    if (spare_pages(line) != spare_pages(other))
        return spare_pages(line) > spare_pages(other);
    return line->computed_tokens < other->computed_tokens;
}

/* NULL while no rank has room. */
static scheduler *choose_line(fleet *self, const sequence *next) {
    scheduler *end = self->lines + self->ranks, *best = NULL;
    for (scheduler *line = self->lines; line < end; line++)
        if (has_room(line) && (!best || is_roomier(line, best)))
            best = line;
    if (!best)
        return NULL;
    size_t usual_length = length_of(best), usual_hits = scheduler_cached_pages(best, next);
    size_t best_hits = usual_hits;
    for (scheduler *line = self->lines; line < end; line++) {
        size_t hits = scheduler_cached_pages(line, next);
        if (hits <= usual_hits ||
            length_of(line) > usual_length + size_min(hits - usual_hits, MOST_FAVOUR))
            continue;
        if (hits > best_hits || (hits == best_hits && is_roomier(line, best))) {
            best = line;
            best_hits = hits;
        }
    }
    return best;
}

void fleet_assign(fleet *self) {
    for (scheduler *line; self->lobby.first && (line = choose_line(self, self->lobby.first));) {
        uint64_t ticket = self->lobby.first->ticket;
        for (sequence *next; (next = self->lobby.first) && next->ticket == ticket;) {
            scheduler_remove(next);
            scheduler_add(line, next);
        }
    }
}

void fleet_retract(fleet *self) {
    for (size_t rank = 0; rank < self->ranks; rank++)
        scheduler_retract(&self->lines[rank]);
}

void fleet_advance_epoch(fleet *self) {
    for (size_t rank = 0; rank < self->ranks; rank++)
        pages_advance_epoch(&self->lines[rank].pool);
}
