/* Incremental rebalancing: reaches a balanced placement from the present one while moving few
 * experts. It tries local search first, then a fresh plan's replica counts, and last the fresh plan
 * itself. */
#include <math.h>
#include <string.h>

#include "balance/packing.h"
#include "base/sizes.h"

enum {
    RETRIES = 64,
    RETRYING_PART = 10,        /* of the effort */
    MOST_REPLICAS_MATCHED = 64 /* an expert that is on more ranks says little about any */
};

/* Reorders a rank's slots, so that an expert that stays on it stays in its slot. */
static void align_rank(packing *self, int32_t *slots, const int32_t *present) {
    int32_t *loose = self->saved;
    size_t count = 0;
    for (size_t i = 0; i < self->rank_slots; i++) {
        if (slots[i] == present[i])
            continue;
        self->tally[loose[count++] = slots[i]]++;
        slots[i] = VACANT;
    }
    for (size_t i = 0; count > 0 && i < self->rank_slots; i++)
        if (slots[i] == VACANT && present[i] != VACANT && self->tally[present[i]] > 0)
            self->tally[slots[i] = present[i]]--;
    for (size_t i = 0, at = 0; i < count; i++) {
        if (self->tally[loose[i]] == 0)
            continue;
        while (slots[at] != VACANT)
            at++;
        self->tally[slots[at] = loose[i]]--;
    }
}

static void align(packing *self, const int32_t *present) {
    for (size_t start = 0; start < self->slots; start += self->rank_slots)
        align_rank(self, self->placement + start, present + start);
    packing_set(self, self->placement);
}

/* The rank that has most of the experts in `wanted`, if it has any. */
static size_t most_alike(packing *self, const int32_t *wanted, size_t *overlap) {
    uint16_t *seen = self->rank_counts;
    size_t count = 0, best = 0;
    for (const int32_t *expert = wanted; expert < wanted + self->rank_slots; expert++) {
        size_t at = *expert == VACANT ? LIST_END : self->first[*expert];
        for (size_t i = 0; at != LIST_END && i < MOST_REPLICAS_MATCHED; i++, at = self->next[at])
            if (self->tally[self->rank_of[at]]++ == 0)
                seen[count++] = self->rank_of[at];
    }
    *overlap = 0;
    for (size_t i = 0; i < count; self->tally[seen[i++]] = 0)
        if (self->tally[seen[i]] > *overlap)
            *overlap = self->tally[best = seen[i]];
    return best;
}

void packing_match(packing *self, const int32_t *present) {
    size_t rank_slots = self->rank_slots;
    if (rank_slots < self->experts) { /* otherwise a plan's ranks are all alike */
        for (size_t rank = 0; rank < self->ranks; rank++)
            self->saved[rank * rank_slots] = VACANT;
        /* Close matches choose first, and the last round takes any. A rank that is taken is
         * emptied. */
        for (size_t demand = 2 * rank_slots, untaken = 0; demand > 0;) {
            demand /= 2;
            for (size_t start = 0; start < self->slots; start += rank_slots) {
                if (self->saved[start] != VACANT)
                    continue;
                size_t overlap = 0, rank = most_alike(self, present + start, &overlap);
                if (overlap < demand)
                    continue;
                while (self->placement[untaken] == VACANT)
                    untaken += rank_slots;
                size_t from = overlap > 0 ? rank * rank_slots : untaken;
                for (size_t i = 0; i < rank_slots; i++) {
                    self->saved[start + i] = self->placement[from + i];
                    packing_unlink(self, from + i);
                }
            }
        }
        packing_set(self, self->saved);
    }
    align(self, present);
}

/* Gives `slot` its old expert again, if that leaves every rank within the goal. */
static bool restore(packing *self, const int32_t *present, size_t slot, double goal) {
    int32_t expert = present[slot], guest = self->placement[slot];
    size_t rank = self->rank_of[slot];
    self->spent += 4;
    if (packing_holds(self, rank, expert))
        return false;
    if (self->replicas[guest] > 1 &&
        packing_try_reassign(self, slot, expert, rank, goal).highest <= goal) {
        packing_reassign(self, slot, expert);
        return true;
    }
    double shift = self->replica_load[expert] - self->replica_load[guest];
    for (size_t other = self->first[expert];
         other != LIST_END && self->rank_load[rank] + shift <= goal; other = self->next[other]) {
        size_t away = self->rank_of[other];
        self->spent += 4;
        if (present[other] != expert && self->rank_load[away] - shift <= goal &&
            !packing_holds(self, away, guest)) {
            packing_swap(self, slot, other);
            return true;
        }
    }
    return false;
}

/* Takes back the changes that turned out not to be needed. */
static void undo_needless_moves(packing *self, const int32_t *present, double goal) {
    size_t limit = self->spent + self->effort;
    goal = fmax(goal, packing_peak(self));
    for (bool changed = true; changed;) {
        align(self, present);
        changed = false;
        for (size_t slot = 0; slot < self->slots && self->spent < limit; slot++)
            if (present[slot] != VACANT && present[slot] != self->placement[slot])
                changed |= restore(self, present, slot, goal);
    }
}

static void vacate(packing *self, size_t slot) {
    packing_unlink(self, slot);
    self->rank_counts[self->rank_of[slot]]++;
}

/* Drops second replicas on a rank, then any more than are wanted. It spreads the vacancies over the
 * ranks, as the replicas that will fill them must be spread. */
static void drop_replicas(packing *self, size_t expert) {
    for (size_t at = self->first[expert]; at != LIST_END; at = self->next[at])
        while (self->next[at] != LIST_END && self->rank_of[self->next[at]] == self->rank_of[at])
            vacate(self, self->next[at]);
    while (self->replicas[expert] > self->wanted[expert]) {
        size_t fewest = SIZE_MAX;
        for (size_t at = self->first[expert]; at != LIST_END; at = self->next[at])
            fewest = size_min(fewest, self->rank_counts[self->rank_of[at]]);
        /* A slot keeps its `next` when it is vacated. */
        for (size_t at = self->first[expert]; at != LIST_END; at = self->next[at])
            if (self->rank_counts[self->rank_of[at]] == fewest &&
                self->replicas[expert] > self->wanted[expert])
                vacate(self, at);
    }
}

/* Keeps what it can of `present` while giving each expert its `wanted` replicas, on as many ranks.
 */
static void recount(packing *self, const int32_t *present) {
    packing_set(self, present);
    memset(self->rank_counts, 0, self->ranks * sizeof *self->rank_counts);
    for (size_t expert = 0; expert < self->experts; expert++)
        drop_replicas(self, expert);
    packing_fill(self);
}

static bool is_complete(const packing *self) {
    size_t filled = 0;
    for (size_t expert = 0; expert < self->experts; expert++) {
        if (self->replicas[expert] == 0)
            return false;
        filled += self->replicas[expert];
    }
    return filled == self->slots;
}

/* A second replica on a rank takes no load off it, in a plan or in a step's dispatch. */
static bool wastes_a_slot(const packing *self) {
    for (size_t slot = 0; slot < self->slots && self->rank_slots < self->experts; slot++)
        if (self->next[slot] != LIST_END && self->rank_of[self->next[slot]] == self->rank_of[slot])
            return true;
    return false;
}

static bool reaches(packing *self, const int32_t *present, double goal) {
    packing_descend(self, present, goal);
    packing_explore(self, present, goal);
    return packing_peak(self) <= goal;
}

/* A search can't see a gain that takes several replicas at once, so it borrows their numbers from a
 * fresh plan. If that fails too, the fresh plan it is. */
static void follow_fresh_plan(packing *self, const int32_t *present, double goal) {
    packing_plan(self);
    if (self->rank_slots < self->experts) {
        goal = fmax(goal, packing_peak(self));
        memcpy(self->fresh, self->placement, self->slots * sizeof *self->placement);
        memcpy(self->wanted, self->replicas, self->experts * sizeof *self->replicas);
        recount(self, present);
        if (reaches(self, present, goal))
            return;
        packing_set(self, self->fresh);
    }
    packing_match(self, present);
}

static size_t changes(const packing *self, const int32_t *present) {
    size_t count = 0;
    for (size_t slot = 0; slot < self->slots; slot++)
        count += self->placement[slot] != present[slot];
    return count;
}

/* The greedy way to the goal is seldom the shortest. */
static void seek_shorter_way(packing *self, const int32_t *present, double goal) {
    size_t fewest = changes(self, present), limit = self->spent + self->effort / RETRYING_PART;
    goal = fmax(goal, packing_peak(self));
    memcpy(self->fresh, self->placement, self->slots * sizeof *self->placement);
    for (uint64_t seed = 1; seed <= RETRIES && fewest > 1 && self->spent < limit; seed++) {
        if (!packing_wander(self, present, goal, seed, fewest))
            continue;
        undo_needless_moves(self, present, goal);
        if (changes(self, present) < fewest) {
            fewest = changes(self, present);
            memcpy(self->fresh, self->placement, self->slots * sizeof *self->placement);
        }
    }
    packing_set(self, self->fresh);
}

void packing_adjust(packing *self, const int32_t *present, double goal) {
    size_t start = self->spent;
    packing_set(self, present);
    bool complete = is_complete(self) && !wastes_a_slot(self);
    if (!complete || !reaches(self, present, goal))
        follow_fresh_plan(self, present, goal);
    undo_needless_moves(self, present, goal);
    /* Where one way was costly, there is no time for enough others to find a better one. */
    if (complete && self->spent - start < self->effort / RETRYING_PART)
        seek_shorter_way(self, present, goal);
}
