/* From a present row to a balanced one, by ways that change more and more of it. */
#include <math.h>
#include <string.h>

#include "balance/packing.h"

enum { RETRIES = 32, RETRYING_PART = 10 /* of the effort */ };

/* Reorders each rank's slots, so that an expert that stays on it stays in its slot. */
static void align(packing *self, const int32_t *home) {
    for (size_t slot = 0; slot < self->slots; slot++) {
        int32_t expert = home[slot];
        for (size_t i = 0;
             expert != VACANT && self->row[slot] != expert && i < self->copies[expert]; i++) {
            size_t other = self->members[self->first[expert] + i];
            if (self->rank_of[other] == self->rank_of[slot] && home[other] != expert)
                packing_swap(self, slot, other);
        }
    }
    packing_set(self, self->row);
}

/* The rank, of those not yet taken, that has most of the experts in `wanted`. */
static size_t most_alike(packing *self, const int32_t *wanted, const uint16_t *taken,
                         size_t *overlap) {
    memset(self->tally, 0, self->ranks * sizeof *self->tally);
    for (const int32_t *expert = wanted; expert < wanted + self->each; expert++)
        for (size_t i = 0; *expert != VACANT && i < self->copies[*expert]; i++)
            self->tally[self->rank_of[self->members[self->first[*expert] + i]]]++;
    size_t best = self->ranks;
    for (size_t rank = 0; rank < self->ranks; rank++)
        if (!taken[rank] && (best == self->ranks || self->tally[rank] > self->tally[best]))
            best = rank;
    *overlap = self->tally[best];
    return best;
}

void packing_match(packing *self, const int32_t *home) {
    size_t each = self->each;
    if (each < self->experts) { /* otherwise a plan's ranks are all alike */
        uint16_t *taken = self->cursor;
        memset(taken, 0, self->ranks * sizeof *taken);
        for (size_t rank = 0; rank < self->ranks; rank++)
            self->saved[rank * each] = VACANT;
        /* Close matches choose first, and the last round takes any. */
        for (size_t demand = 2 * each; demand > 0;) {
            demand /= 2;
            for (size_t start = 0; start < self->slots; start += each) {
                if (self->saved[start] != VACANT)
                    continue;
                size_t overlap = 0, rank = most_alike(self, home + start, taken, &overlap);
                if (overlap < demand)
                    continue;
                taken[rank] = true;
                memcpy(self->saved + start, self->row + rank * each, each * sizeof *self->row);
            }
        }
        packing_set(self, self->saved);
    }
    align(self, home);
}

/* Gives `slot` its old expert again, if that leaves every rank within the goal. */
static bool restore(packing *self, const int32_t *home, size_t slot, double goal) {
    int32_t expert = home[slot], guest = self->row[slot];
    size_t rank = self->rank_of[slot];
    self->spent += 1 + self->each / 4;
    if (packing_holds(self, rank, expert))
        return false;
    if (self->copies[guest] > 1 &&
        packing_try_handing(self, slot, expert, rank, goal).highest <= goal) {
        self->row[slot] = expert;
        packing_set(self, self->row);
        return true;
    }
    double shift = self->share[expert] - self->share[guest];
    for (size_t i = 0; i < self->copies[expert] && self->rank_load[rank] + shift <= goal; i++) {
        size_t other = self->members[self->first[expert] + i], away = self->rank_of[other];
        self->spent += 1 + self->each / 4;
        if (home[other] != expert && self->rank_load[away] - shift <= goal &&
            !packing_holds(self, away, guest)) {
            packing_swap(self, slot, other);
            return true;
        }
    }
    return false;
}

/* Takes back the changes that turned out not to be needed. */
static void retreat(packing *self, const int32_t *home, double goal) {
    size_t limit = self->spent + self->effort;
    goal = fmax(goal, packing_peak(self));
    for (bool changed = true; changed;) {
        align(self, home);
        changed = false;
        for (size_t slot = 0; slot < self->slots && self->spent < limit; slot++)
            if (home[slot] != VACANT && home[slot] != self->row[slot])
                changed |= restore(self, home, slot, goal);
    }
}

static void vacate(packing *self, size_t slot) {
    self->row[slot] = VACANT;
    self->tally[self->rank_of[slot]]++;
}

/* Drops second copies on a rank, then any more than are wanted. It spreads the vacancies over the
 * ranks, as the copies that will fill them must be spread. */
static void drop_copies(packing *self, size_t expert) {
    const uint16_t *slots = self->members + self->first[expert];
    size_t copies = self->copies[expert], kept = copies;
    for (size_t i = 1; i < copies; i++)
        if (self->rank_of[slots[i]] == self->rank_of[slots[i - 1]]) {
            vacate(self, slots[i]);
            kept--;
        }
    for (; kept > self->wanted[expert]; kept--) {
        size_t choice = 0, fewest = SIZE_MAX;
        for (size_t i = 0; i < copies; i++)
            if (self->row[slots[i]] != VACANT && self->tally[self->rank_of[slots[i]]] < fewest) {
                choice = slots[i];
                fewest = self->tally[self->rank_of[choice]];
            }
        vacate(self, choice);
    }
}

/* Keeps what it can of `home` while giving each expert its `wanted` copies, on as many ranks. */
static void recount(packing *self, const int32_t *home) {
    packing_set(self, home);
    memset(self->tally, 0, self->ranks * sizeof *self->tally);
    for (size_t expert = 0; expert < self->experts; expert++)
        drop_copies(self, expert);
    packing_fill(self);
}

static bool is_complete(const packing *self) {
    size_t filled = 0;
    for (size_t expert = 0; expert < self->experts; expert++) {
        if (self->copies[expert] == 0)
            return false;
        filled += self->copies[expert];
    }
    return filled == self->slots;
}

static bool reaches(packing *self, const int32_t *home, double goal) {
    packing_descend(self, home, goal, 0);
    packing_explore(self, home, goal);
    return packing_peak(self) <= goal;
}

/* A search can't see a gain that takes several replicas at once, so it borrows their numbers from a
 * fresh plan. If that fails too, the fresh plan it is. */
static void follow_fresh_plan(packing *self, const int32_t *home, double goal) {
    packing_plan(self);
    if (self->each < self->experts) {
        goal = fmax(goal, packing_peak(self));
        memcpy(self->fresh, self->row, self->slots * sizeof *self->row);
        memcpy(self->wanted, self->copies, self->experts * sizeof *self->copies);
        recount(self, home);
        if (reaches(self, home, goal))
            return;
        packing_set(self, self->fresh);
    }
    packing_match(self, home);
}

static size_t changes(const packing *self, const int32_t *home) {
    size_t count = 0;
    for (size_t slot = 0; slot < self->slots; slot++)
        count += self->row[slot] != home[slot];
    return count;
}

/* The greedy way to the goal is seldom the shortest. */
static void seek_shorter_way(packing *self, const int32_t *home, double goal) {
    size_t fewest = changes(self, home), limit = self->spent + self->effort / RETRYING_PART;
    goal = fmax(goal, packing_peak(self));
    memcpy(self->fresh, self->row, self->slots * sizeof *self->row);
    for (uint64_t seed = 1; seed <= RETRIES && fewest > 1 && self->spent < limit; seed++) {
        packing_set(self, home);
        packing_descend(self, home, goal, seed);
        if (packing_peak(self) > goal)
            continue;
        retreat(self, home, goal);
        if (changes(self, home) < fewest) {
            fewest = changes(self, home);
            memcpy(self->fresh, self->row, self->slots * sizeof *self->row);
        }
    }
    packing_set(self, self->fresh);
}

void packing_adjust(packing *self, const int32_t *home, double goal) {
    size_t start = self->spent;
    packing_set(self, home);
    bool complete = is_complete(self);
    if (!complete || !reaches(self, home, goal))
        follow_fresh_plan(self, home, goal);
    retreat(self, home, goal);
    /* Where one way was costly, there is no time for enough others to find a better one. */
    if (complete && self->spent - start < self->effort / RETRYING_PART)
        seek_shorter_way(self, home, goal);
}
