/* A packing's state, and EPLB's greedy start: replicate the hottest experts, then put each replica,
 * heaviest first, on the lightest rank. */
#include "balance/packing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

bool packing_create(packing *self, size_t experts, size_t ranks, size_t rank_slots, size_t effort) {
    size_t slots = ranks * rank_slots;
    *self = (packing){.experts = experts,
                      .ranks = ranks,
                      .rank_slots = rank_slots,
                      .slots = slots,
                      .effort = effort,
                      .lightest.count = ranks,
                      .heaviest.count = ranks};
    double **reals[] = {&self->load,   &self->replica_load,  &self->rank_load,
                        &self->change, &self->lightest.keys, &self->heaviest.keys};
    int32_t **placements[] = {&self->placement, &self->saved, &self->fresh};
    uint16_t **counts[] = {
        &self->replicas,        &self->first,  &self->next,    &self->previous,
        &self->rank_of,         &self->wanted, &self->heap,    &self->rank_counts,
        &self->cursor,          &self->tally,  &self->by_load, &self->lightest.winners,
        &self->heaviest.winners};
    /* There are at least as many slots as experts or ranks, so one length does for all. */
    self->load =
        calloc(slots, COUNT_OF(reals) * sizeof(double) + COUNT_OF(placements) * sizeof(int32_t) +
                          COUNT_OF(counts) * sizeof(uint16_t));
    if (!self->load)
        return false;
    void *next = self->load;
    for (size_t i = 0; i < COUNT_OF(reals); next = *reals[i++] + slots)
        *reals[i] = next;
    for (size_t i = 0; i < COUNT_OF(placements); next = *placements[i++] + slots)
        *placements[i] = next;
    for (size_t i = 0; i < COUNT_OF(counts); next = *counts[i++] + slots)
        *counts[i] = next;
    for (size_t slot = 0; slot < slots; slot++) {
        self->rank_of[slot] = (uint16_t)(slot / rank_slots);
        self->by_load[slot] = (uint16_t)slot;
    }
    return true;
}

void packing_destroy(packing *self) {
    free(self->load);
}

static void link_slot(packing *self, size_t slot, int32_t expert) {
    uint16_t head = self->first[expert];
    if (head != LIST_END)
        self->previous[head] = (uint16_t)slot;
    self->next[slot] = head;
    self->previous[slot] = LIST_END;
    self->first[expert] = (uint16_t)slot;
    self->replicas[expert]++;
    self->placement[slot] = expert;
}

void packing_unlink(packing *self, size_t slot) {
    uint16_t next = self->next[slot], previous = self->previous[slot];
    if (next != LIST_END)
        self->previous[next] = previous;
    *(previous == LIST_END ? &self->first[self->placement[slot]] : &self->next[previous]) = next;
    self->replicas[self->placement[slot]]--;
    self->placement[slot] = VACANT;
}

static void sum_rank_loads(packing *self) {
    for (size_t rank = 0, slot = 0; rank < self->ranks; rank++) {
        double sum = 0;
        for (size_t i = 0; i < self->rank_slots; i++, slot++)
            sum += self->placement[slot] == VACANT ? 0 : self->replica_load[self->placement[slot]];
        self->rank_load[rank] = self->lightest.keys[rank] = sum;
        self->heaviest.keys[rank] = -sum;
    }
    tournament_play_all(&self->lightest);
    tournament_play_all(&self->heaviest);
}

void packing_set(packing *self, const int32_t *placement) {
    memmove(self->placement, placement, self->slots * sizeof *placement);
    for (size_t expert = 0; expert < self->experts; expert++) {
        self->replicas[expert] = 0;
        self->first[expert] = LIST_END;
    }
    for (size_t slot = self->slots; slot-- > 0;)
        if (self->placement[slot] != VACANT)
            link_slot(self, slot, self->placement[slot]);
    for (size_t expert = 0; expert < self->experts; expert++)
        self->replica_load[expert] =
            self->load[expert] / (double)size_max(self->replicas[expert], 1);
    sum_rank_loads(self);
    self->spent += 2 * self->slots;
}

static void add_load(packing *self, size_t slot, double change) {
    size_t rank = self->rank_of[slot];
    double load = self->rank_load[rank] += change;
    tournament_set(&self->lightest, rank, load);
    tournament_set(&self->heaviest, rank, -load);
    self->spent += 8;
}

void packing_swap(packing *self, size_t slot, size_t other) {
    int32_t expert = self->placement[slot], arriving = self->placement[other];
    double shift = self->replica_load[expert] - self->replica_load[arriving];
    packing_unlink(self, slot);
    packing_unlink(self, other);
    link_slot(self, slot, arriving);
    link_slot(self, other, expert);
    add_load(self, slot, -shift);
    add_load(self, other, shift);
}

/* Divides an expert's load among so many replicas, and changes the ranks of those in its list. */
static void divide_load(packing *self, int32_t expert, size_t replicas) {
    double share = self->load[expert] / (double)replicas;
    for (size_t at = self->first[expert]; at != LIST_END; at = self->next[at])
        add_load(self, at, share - self->replica_load[expert]);
    self->replica_load[expert] = share;
}

void packing_reassign(packing *self, size_t slot, int32_t expert) {
    int32_t donor = self->placement[slot];
    double leaving = self->replica_load[donor];
    packing_unlink(self, slot);
    divide_load(self, donor, self->replicas[donor]);
    divide_load(self, expert, self->replicas[expert] + 1U);
    link_slot(self, slot, expert);
    add_load(self, slot, self->replica_load[expert] - leaving);
}

static bool slot_precedes(const packing *self, size_t a, size_t b) {
    double first = self->replica_load[self->placement[a]];
    double second = self->replica_load[self->placement[b]];
    return first > second || (first == second && a < b);
}

/* Shellsort, which needs no memory. Most calls find the rank in order still. */
const uint16_t *packing_sort_rank(packing *self, size_t rank) {
    size_t count = self->rank_slots, ordered = 1;
    uint16_t *slots = self->by_load + rank * count;
    while (ordered < count && slot_precedes(self, slots[ordered - 1], slots[ordered]))
        ordered++;
    for (size_t gap = count; ordered < count && gap > 1;) {
        gap = gap < 32 ? 1 : gap / 4 | 1;
        for (size_t i = gap; i < count; i++) {
            uint16_t slot = slots[i];
            size_t at = i;
            for (; at >= gap && slot_precedes(self, slot, slots[at - gap]); at -= gap)
                slots[at] = slots[at - gap];
            slots[at] = slot;
        }
    }
    self->spent += count;
    return slots;
}

/* Looks through the expert's slots or the rank's, whichever are fewer. */
bool packing_holds(const packing *self, size_t rank, int32_t expert) {
    int found = 0;
    if (self->replicas[expert] < self->rank_slots)
        for (size_t at = self->first[expert]; at != LIST_END; at = self->next[at])
            found |= self->rank_of[at] == rank;
    else
        for (size_t i = 0; i < self->rank_slots; i++)
            found |= self->placement[rank * self->rank_slots + i] == expert;
    return found;
}

size_t packing_heaviest(const packing *self) {
    return tournament_least(&self->heaviest);
}

double packing_peak(const packing *self) {
    return self->rank_load[packing_heaviest(self)];
}

/* A total order, so that ties fall the same way everywhere. */
static bool precedes(const packing *self, size_t a, size_t b) {
    if (self->replica_load[a] != self->replica_load[b])
        return self->replica_load[a] > self->replica_load[b];
    return self->wanted[a] != self->wanted[b] ? self->wanted[a] < self->wanted[b] : a < b;
}

static void sink(packing *self, size_t at, size_t count) {
    uint16_t *heap = self->heap, expert = heap[at];
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && precedes(self, heap[child + 1], heap[child]);
        if (!precedes(self, heap[child], expert))
            break;
        heap[at] = heap[child];
    }
    heap[at] = expert;
}

/* Heaps the experts by the load of one of their `wanted` replicas. Returns their number. */
static size_t build_heap(packing *self) {
    for (size_t expert = 0; expert < self->experts; expert++) {
        self->heap[expert] = (uint16_t)expert;
        self->replica_load[expert] = self->load[expert] / self->wanted[expert];
    }
    for (size_t at = self->experts / 2; at-- > 0;)
        sink(self, at, self->experts);
    return self->experts;
}

static uint16_t pop(packing *self, size_t *count) {
    uint16_t top = self->heap[0];
    self->heap[0] = self->heap[--*count];
    sink(self, 0, *count);
    return top;
}

double packing_replicate(packing *self) {
    double total = 0, largest = 0;
    for (size_t expert = 0; expert < self->experts; expert++) {
        self->wanted[expert] = 1;
        total += self->load[expert];
    }
    size_t count = build_heap(self);
    for (size_t spare = self->slots - self->experts; spare > 0; spare--) {
        uint16_t top = self->heap[0];
        self->replica_load[top] = self->load[top] / ++self->wanted[top];
        if (self->wanted[top] == self->ranks)
            pop(self, &count);
        else
            sink(self, 0, count);
    }
    for (size_t expert = 0; expert < self->experts; expert++)
        largest = fmax(largest, self->replica_load[expert]);
    /* Without replicas, the heaviest expert has at best the lightest ones for company. */
    while (self->slots == self->experts && count > 0) {
        double replica_load = self->replica_load[pop(self, &count)];
        largest += count + 1 < self->rank_slots ? replica_load : 0;
    }
    return fmax(largest, total / (double)self->ranks);
}

/* While a placement is filled, `rank_counts` is a rank's vacant slots, and none lies before its
 * `cursor`. The two tournaments then find the lightest rank that lacks the expert in hand:
 * `lightest` among those with room, and `heaviest` among the full ones. */
static void offer_rank(packing *self, size_t rank, bool lacks_expert) {
    double load = lacks_expert ? self->rank_load[rank] : (double)INFINITY;
    bool has_room = self->rank_counts[rank] > 0;
    tournament_set(has_room ? &self->lightest : &self->heaviest, rank, load);
    if (!has_room && !isinf(self->lightest.keys[rank]))
        tournament_set(&self->lightest, rank, INFINITY);
}

static void offer_holders(packing *self, int32_t expert, bool offered) {
    for (size_t at = self->first[expert]; at != LIST_END; at = self->next[at])
        offer_rank(self, self->rank_of[at], offered);
}

static void put(packing *self, size_t rank, int32_t expert) {
    while (self->placement[self->cursor[rank]] != VACANT)
        self->cursor[rank]++;
    link_slot(self, self->cursor[rank], expert);
    self->rank_load[rank] += self->replica_load[expert];
    self->rank_counts[rank]--;
}

/* Every rank with room, such as `open`, has the expert already. A full rank that lacks it has more
 * experts than any of those, so one of its own can go there and make way. Returns that rank. */
static size_t displace(packing *self, int32_t expert, size_t open) {
    size_t full = tournament_least(&self->heaviest), slot = (full + 1) * self->rank_slots - 1;
    while (packing_holds(self, open, self->placement[slot]))
        slot--;
    int32_t leaving = self->placement[slot];
    packing_unlink(self, slot);
    put(self, open, leaving);
    link_slot(self, slot, expert);
    self->rank_load[full] += self->replica_load[expert] - self->replica_load[leaving];
    return full;
}

static void begin_filling(packing *self) {
    sum_rank_loads(self);
    memset(self->rank_counts, 0, self->ranks * sizeof *self->rank_counts);
    for (size_t slot = 0; slot < self->slots; slot++)
        if (self->placement[slot] == VACANT)
            self->rank_counts[self->rank_of[slot]]++;
    for (size_t rank = 0; rank < self->ranks; rank++) {
        bool has_room = self->rank_counts[rank] > 0;
        self->cursor[rank] = (uint16_t)(rank * self->rank_slots);
        self->lightest.keys[rank] = has_room ? self->rank_load[rank] : (double)INFINITY;
        self->heaviest.keys[rank] = has_room ? (double)INFINITY : self->rank_load[rank];
    }
    tournament_play_all(&self->lightest);
    tournament_play_all(&self->heaviest);
}

void packing_fill(packing *self) {
    packing_set(self, self->placement);
    size_t count = build_heap(self), open = 0;
    begin_filling(self);
    while (count > 0) {
        uint16_t expert = pop(self, &count);
        if (self->replicas[expert] == self->wanted[expert])
            continue;
        offer_holders(self, expert, false);
        while (self->replicas[expert] < self->wanted[expert]) {
            size_t rank = tournament_least(&self->lightest);
            while (self->rank_counts[open] == 0)
                open++;
            if (isinf(self->lightest.keys[rank]))
                rank = displace(self, expert, open);
            else
                put(self, rank, expert);
            if (self->replicas[expert] < self->wanted[expert])
                offer_rank(self, rank, false);
        }
        offer_holders(self, expert, true);
    }
    packing_set(self, self->placement);
}
