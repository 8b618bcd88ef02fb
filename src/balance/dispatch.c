#include "balance/dispatch.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

enum {
    LEVELLING_PASSES = 4,
    /* Fewer rows take as long as this many, since the time goes to reading the expert's weights. So
     * they are not worth a second replica. */
    FEWEST_REPLICA_ROWS = 8,
    USUAL_SPEED = 256 /* speeds are in fixed point */
};

/* A rank that holds an expert, and the rows of it that it runs. */
typedef struct replica {
    uint32_t rank, rows;
} replica;

struct dispatch {
    dispatch_shape shape;
    size_t rounds;
    replica *replicas;       /* every expert's, in turn */
    uint32_t *first_replica; /* [experts + 1] */
    uint32_t *own_slot;      /* [experts] */
    uint32_t *load;          /* [ranks]: the sum of work_of */
    uint32_t *speed;         /* [ranks] */
    uint32_t *received;      /* [ranks] */
    uint32_t *waiting;       /* [ranks]: one expert's rows that have no replica yet */
    uint32_t *sent, *taken; /* [ranks][experts]: rows that this rank sends there, and runs for it */
    uint32_t *ends, *next; /* [ranks][experts]: in the dispatch buffer, of the rows that are sent */
    uint32_t *next_rank;   /* [experts] */
};

berth_status dispatch_create(dispatch_shape shape, dispatch **created, berth_error *error) {
    size_t ranks = shape.ranks, experts = shape.experts;
    size_t words = 3 * experts + 1 + 4 * ranks + 4 * ranks * experts;
    size_t replicas = ranks * shape.rank_slots;
    dispatch *self =
        calloc(1, sizeof *self + replicas * sizeof(replica) + words * sizeof(uint32_t));
    if (!self)
        return fail_memory(error, "dispatching tokens");
    self->shape = shape;
    self->replicas = (replica *)(self + 1);
    self->first_replica = (uint32_t *)(self->replicas + replicas);
    self->own_slot = self->first_replica + experts + 1;
    self->next_rank = self->own_slot + experts;
    self->load = self->next_rank + experts;
    self->speed = self->load + ranks;
    self->received = self->speed + ranks;
    self->waiting = self->received + ranks;
    self->sent = self->waiting + ranks;
    self->taken = self->sent + ranks * experts;
    self->ends = self->taken + ranks * experts;
    self->next = self->ends + ranks * experts;
    for (size_t rank = 0; rank < ranks; rank++)
        self->speed[rank] = USUAL_SPEED;
    *created = self;
    return BERTH_OK;
}

void dispatch_destroy(dispatch *self) {
    free(self);
}

void dispatch_set_speeds(dispatch *self, const double *speeds) {
    for (size_t rank = 0; rank < self->shape.ranks; rank++)
        self->speed[rank] = (uint32_t)lround(speeds[rank] * USUAL_SPEED);
}

uint32_t dispatch_work(const dispatch *self, size_t rank) {
    return self->load[rank];
}

static uint32_t work_of(uint32_t rows) {
    return rows > 0 && rows < FEWEST_REPLICA_ROWS ? FEWEST_REPLICA_ROWS : rows;
}

/* Lists an expert's ranks, each once, and gives them even shares of its rows to begin with. */
static void find_replicas(dispatch *self, size_t expert, const uint16_t *entry, uint32_t rows) {
    replica *replicas = self->replicas + self->first_replica[expert];
    uint32_t count = 0;
    for (const uint16_t *slot = entry + 1; slot <= entry + entry[0]; slot++) {
        uint32_t rank = (uint32_t)(*slot / self->shape.rank_slots);
        if (count > 0 && replicas[count - 1].rank == rank)
            continue;
        replicas[count++].rank = rank;
        if (rank == self->shape.rank)
            self->own_slot[expert] = (uint32_t)(*slot % self->shape.rank_slots);
    }
    for (uint32_t i = 0; i < count; i++) {
        replicas[i].rows = (rows + i) / count;
        self->load[replicas[i].rank] += work_of(replicas[i].rows);
    }
    self->first_replica[expert + 1] = self->first_replica[expert] + count;
}

/* A level is a time, in the rows that a rank of the usual speed runs in it. */
static uint64_t level_after(const dispatch *self, const replica *at, uint32_t rows) {
    return divide_up(((size_t)self->load[at->rank] + rows) * USUAL_SPEED, self->speed[at->rank]);
}

static uint64_t room_below(const dispatch *self, const replica *replicas, size_t count,
                           uint64_t level) {
    uint64_t room = 0;
    for (const replica *at = replicas; at < replicas + count; at++) {
        uint64_t fits = level * self->speed[at->rank] / USUAL_SPEED;
        room += fits - size_min(fits, self->load[at->rank]);
    }
    return room;
}

/* Water-filling: takes an expert's rows back, and divides them so as to raise its lightest ranks to
 * one level. */
static void level_expert(dispatch *self, replica *replicas, size_t count) {
    uint32_t rows = 0;
    replica *lightest = replicas;
    for (replica *at = replicas; at < replicas + count; at++) {
        self->load[at->rank] -= work_of(at->rows);
        rows += at->rows;
        if (level_after(self, at, FEWEST_REPLICA_ROWS) <
            level_after(self, lightest, FEWEST_REPLICA_ROWS))
            lightest = at;
    }
    /* Too few rows for two replicas need no search: all go to the lightest. */
    uint64_t level = 0;
    uint64_t too_high = rows < 2 * FEWEST_REPLICA_ROWS ? 0 : level_after(self, lightest, rows + 1);
    while (level + 1 < too_high) {
        uint64_t middle = (level + too_high) / 2;
        *(room_below(self, replicas, count, middle) <= rows ? &level : &too_high) = middle;
    }
    for (replica *at = replicas; at < replicas + count; at++) {
        uint32_t share = (uint32_t)room_below(self, at, 1, level);
        at->rows = share < FEWEST_REPLICA_ROWS ? 0 : share;
        rows -= at->rows;
    }
    lightest->rows += rows;
    for (replica *at = replicas; at < replicas + count; at++)
        self->load[at->rank] += work_of(at->rows);
}

static void send_rows(dispatch *self, size_t expert, size_t from, replica *to) {
    uint32_t rows = (uint32_t)size_min(self->waiting[from], to->rows);
    self->waiting[from] -= rows;
    to->rows -= rows;
    if (from != to->rank)
        self->received[to->rank] += rows;
    if (from == self->shape.rank)
        self->sent[to->rank * self->shape.experts + expert] += rows;
    if (to->rank == self->shape.rank)
        self->taken[from * self->shape.experts + expert] += rows;
}

static void match_rows(dispatch *self, size_t expert, const uint32_t *demand, size_t stride) {
    replica *first = self->replicas + self->first_replica[expert];
    replica *end = self->replicas + self->first_replica[expert + 1];
    for (size_t rank = 0; rank < self->shape.ranks; rank++)
        self->waiting[rank] = demand[rank * stride + expert];
    for (replica *to = first; to < end; to++)
        send_rows(self, expert, to->rank, to);
    size_t from = 0;
    for (replica *to = first; to < end; to++)
        for (; to->rows > 0; from += self->waiting[from] == 0)
            send_rows(self, expert, from, to);
}

size_t dispatch_plan(dispatch *self, const uint32_t *demand, size_t stride, const uint16_t *map) {
    size_t ranks = self->shape.ranks, experts = self->shape.experts;
    memset(self->load, 0, ranks * sizeof *self->load);
    memset(self->received, 0, ranks * sizeof *self->received);
    memset(self->sent, 0, ranks * experts * sizeof *self->sent);
    memset(self->taken, 0, ranks * experts * sizeof *self->taken);
    self->rounds = 0;
    for (size_t expert = 0; expert < experts; expert++) {
        uint32_t rows = 0;
        for (size_t rank = 0; rank < ranks; rank++)
            rows += demand[rank * stride + expert];
        find_replicas(self, expert, map + expert * self->shape.map_stride, rows);
        self->rounds |= rows > 0;
    }
    for (size_t pass = 0; pass < LEVELLING_PASSES; pass++)
        for (const uint32_t *at = self->first_replica; at < self->first_replica + experts; at++)
            if (at[1] - at[0] > 1)
                level_expert(self, self->replicas + at[0], at[1] - at[0]);
    for (size_t expert = 0; expert < experts; expert++)
        match_rows(self, expert, demand, stride);
    /* Each sender's part of a round may be one row more than its exact share. */
    for (size_t rank = 0; rank < ranks; rank++)
        self->rounds = size_max(self->rounds,
                                divide_up(self->received[rank], self->shape.incoming_rows - ranks));
    return self->rounds;
}

void dispatch_place(dispatch *self, const expert_choice *choices, size_t count, uint32_t *places) {
    size_t experts = self->shape.experts;
    uint32_t row = 0;
    for (size_t i = 0; i < self->shape.ranks * experts; i++) {
        self->next[i] = row;
        self->ends[i] = row += self->sent[i];
    }
    memset(self->next_rank, 0, experts * sizeof *self->next_rank);
    for (size_t i = 0; i < count; i++) {
        size_t expert = choices[i].slot, at = self->next_rank[expert] * experts + expert;
        for (; self->next[at] == self->ends[at]; at += experts)
            self->next_rank[expert]++;
        places[i] = self->next[at]++;
    }
}

static size_t total(const dispatch *self, const uint32_t *table, size_t rank) {
    size_t rows = 0;
    for (size_t expert = 0; expert < self->shape.experts; expert++)
        rows += table[rank * self->shape.experts + expert];
    return rows;
}

/* One round's part of the rows between two ranks. They are in the order of their experts, so a
 * round reads few experts' weights. */
static row_range part_of(const dispatch *self, size_t rows, size_t round) {
    size_t first = rows * round / self->rounds;
    return (row_range){first, rows * (round + 1) / self->rounds - first};
}

/* Names the slots for a part of the rows that this rank runs for `rank`. */
static void name_slots(const dispatch *self, size_t rank, row_range part,
                       expert_choice *dispatched) {
    const uint32_t *taken = self->taken + rank * self->shape.experts;
    for (size_t expert = 0, end = 0, named = 0; named < part.count; expert++)
        for (end += taken[expert]; named < part.count && part.first + named < end; named++)
            dispatched[named].slot = self->own_slot[expert];
}

size_t dispatch_round(const dispatch *self, size_t round, row_range *leaving, row_range *incoming,
                      expert_choice *dispatched) {
    size_t own = self->shape.rank, used = 0;
    for (size_t rank = 0; rank < self->shape.ranks; rank++) {
        size_t rows = total(self, self->sent, rank);
        row_range part = part_of(self, rows, round);
        for (size_t i = 0; i < rows; i++)
            dispatched[used + i].slot = NO_SLOT;
        if (rank == own)
            name_slots(self, own, part, dispatched + used + part.first);
        leaving[rank] = (row_range){used + part.first, rank == own ? 0 : part.count};
        used += rows;
    }
    for (size_t rank = 0; rank < self->shape.ranks; rank++) {
        row_range part = part_of(self, rank == own ? 0 : total(self, self->taken, rank), round);
        name_slots(self, rank, part, dispatched + used);
        incoming[rank] = (row_range){used, part.count};
        used += part.count;
    }
    return used;
}
