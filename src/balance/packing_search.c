/* Local search. A move relieves the heaviest rank, by a swap or by reassigning a redundant slot to
 * another expert, and lifts no rank as high as that one was, so a descent can't go in circles. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "balance/packing.h"
#include "base/random.h"
#include "base/sizes.h"

/* A smaller relief may be only rounding. */
#define LEAST_RELIEF 1e-9

/* A rank that stays even slightly above the goal will need another move, so it counts as this much
 * more excess. */
#define STILL_ABOVE 0.03
/* The fraction of a score that a wandering search may lose to chance. */
#define NOISE 0.3
/* A slot that has changed already can change again at little cost. */
#define PRICE_AGAIN 0.25

enum {
    PATIENCE = 5000,         /* candidates after which a good move will do for the best */
    STUCK_PATIENCE = 64,     /* more for each slot, while there is no move at all */
    PATIENCES_PER_RANK = 16, /* that the effort must last for */
    PERTURBATIONS = 200,
    PERTURBING_PART = 16 /* of the effort */
};

typedef struct search {
    packing *packing;
    const int32_t *present;
    double goal;          /* of the penalty */
    uint64_t seed, draws; /* of the noise in the scores; a seed of 0 has none */
    int spare_changes;    /* of slots, before the search gives up */
    size_t heavy, enough, limit;
    double ceiling;
    struct {
        double score; /* -INFINITY until there is one */
        size_t slot, other;
        int32_t expert; /* to reassign `slot` to; VACANT for a swap with `other` */
    } best;
} search;

/* Excess over the goal comes first. Evenness decides among moves that remove the same. */
static double penalty(double load, double goal) {
    return (load > goal ? load - goal + STILL_ABOVE : 0) + load * load / 16;
}

static double shift_gain(double from, double to, double shift, double goal) {
    return penalty(from, goal) - penalty(from - shift, goal) + penalty(to, goal) -
           penalty(to + shift, goal);
}

static bool has_changed(const search *self, size_t slot) {
    return self->present && self->present[slot] != self->packing->placement[slot];
}

static double price(const search *self, size_t slot) {
    return has_changed(self, slot) ? PRICE_AGAIN : 1;
}

static uint64_t draw(search *self) {
    return random_at(self->seed, self->draws++);
}

/* Noise only lowers a score, so a move that can't win without it need not be weighed. */
static void consider(search *self, double score, size_t slot, size_t other, int32_t expert) {
    if (self->seed != 0 && score > self->best.score)
        score -= fabs(score) * NOISE * random_fraction(draw(self));
    if (score <= self->best.score)
        return;
    self->best.score = score;
    self->best.slot = slot;
    self->best.other = other;
    self->best.expert = expert;
}

/* The most even swap with a rank moves half the gap between the two. With both ranks' slots in
 * order of load, one sweep passes each slot's nearest partners. */
static void try_swaps_with(search *self, const uint16_t *own, size_t rank) {
    packing *state = self->packing;
    const uint16_t *others = packing_sort_rank(state, rank);
    double from = state->rank_load[self->heavy], to = state->rank_load[rank];
    state->spent += 2 * state->rank_slots;
    for (size_t i = 0, j = 0; i < state->rank_slots && j < state->rank_slots;) {
        int32_t leaving = state->placement[own[i]], arriving = state->placement[others[j]];
        if (state->replicas[leaving] > 1 && packing_holds(state, rank, leaving)) {
            i++;
            continue;
        }
        if (state->replicas[arriving] > 1 && packing_holds(state, self->heavy, arriving)) {
            j++;
            continue;
        }
        double shift = state->replica_load[leaving] - state->replica_load[arriving];
        if (shift > LEAST_RELIEF && to + shift < self->ceiling) {
            double cost = price(self, own[i]) + price(self, others[j]);
            consider(self, shift_gain(from, to, shift, self->goal) / cost, own[i], others[j],
                     VACANT);
        }
        *(shift > (from - to) / 2 ? &i : &j) += 1;
    }
}

/* The lightest rank goes first, as its best swap rules out most of the others unseen. */
static void try_swaps(search *self) {
    packing *state = self->packing;
    const double *loads = state->rank_load;
    const uint16_t *own = packing_sort_rank(state, self->heavy);
    size_t lightest = tournament_least(&state->lightest);
    double least_price = self->present ? 2 * PRICE_AGAIN : 2;
    for (size_t i = 0; i < state->ranks; i++) {
        size_t rank = lightest + i - (lightest + i < state->ranks ? 0 : state->ranks);
        double gap = loads[self->heavy] - loads[rank];
        double promise = shift_gain(loads[self->heavy], loads[rank], gap / 2, self->goal);
        if (gap > 2 * LEAST_RELIEF && promise / least_price > self->best.score)
            try_swaps_with(self, own, rank);
        if (++state->spent > (isinf(self->best.score) ? self->limit : self->enough))
            return;
    }
}

static void spread(packing *self, int32_t expert, double change) {
    for (size_t at = self->first[expert]; at != LIST_END; at = self->next[at])
        self->change[self->rank_of[at]] += change;
    self->spent += 2 * (size_t)self->replicas[expert];
}

static void collect(packing *self, int32_t expert, double goal, outcome *result) {
    for (size_t at = self->first[expert]; at != LIST_END; at = self->next[at]) {
        size_t rank = self->rank_of[at];
        double before = self->rank_load[rank], after = before + self->change[rank];
        result->gain += penalty(before, goal) - penalty(after, goal);
        if (after > before && after > result->highest)
            result->highest = after;
        self->change[rank] = 0;
    }
}

outcome packing_try_reassign(packing *self, size_t slot, int32_t expert, size_t rank, double goal) {
    int32_t donor = self->placement[slot];
    double left = self->load[donor] / (self->replicas[donor] - 1);
    double taken = self->load[expert] / (self->replicas[expert] + 1);
    spread(self, donor, left - self->replica_load[donor]);
    spread(self, expert, taken - self->replica_load[expert]);
    self->change[self->rank_of[slot]] += taken - left;
    outcome result = {.relief = -self->change[rank]};
    collect(self, donor, goal, &result);
    collect(self, expert, goal, &result);
    return result;
}

static void try_reassign(search *self, size_t slot, int32_t expert) {
    packing *state = self->packing;
    state->spent++;
    double rest =
        state->rank_load[state->rank_of[slot]] - state->replica_load[state->placement[slot]];
    if (state->load[expert] >= (self->ceiling - rest) * (state->replicas[expert] + 1) ||
        state->replicas[expert] >= state->ranks || expert == state->placement[slot])
        return;
    outcome result = packing_try_reassign(state, slot, expert, self->heavy, self->goal);
    double score = result.gain / price(self, slot);
    if (result.relief > LEAST_RELIEF && result.highest < self->ceiling &&
        score > self->best.score && !packing_holds(state, state->rank_of[slot], expert))
        consider(self, score, slot, slot, expert);
}

static bool has_another_replica(const packing *self, size_t slot) {
    return self->replicas[self->placement[slot]] > 1;
}

/* Once a move is known, a better one is worth some patience. Without any, the search may go on for
 * a time that is linear in the slots. */
static bool has_patience(const search *self) {
    size_t more = isinf(self->best.score) ? STUCK_PATIENCE * self->packing->slots : 0;
    return self->packing->spent <= self->enough + more;
}

/* A redundant slot of the heavy rank goes to any expert. */
static void try_giving_up_a_replica(search *self, size_t start) {
    packing *state = self->packing;
    for (size_t i = 0; i < state->rank_slots && has_patience(self); i++) {
        size_t slot = self->heavy * state->rank_slots + (start + i) % state->rank_slots;
        for (size_t j = 0;
             has_another_replica(state, slot) && j < state->experts && has_patience(self); j++)
            try_reassign(self, slot, (int32_t)((start + j) % state->experts));
    }
}

/* A redundant slot elsewhere goes to one of the heavy rank's experts. */
static void try_adding_a_replica(search *self, size_t start) {
    packing *state = self->packing;
    const int32_t *own = state->placement + self->heavy * state->rank_slots;
    for (size_t i = 0; i < state->slots && has_patience(self); i++, state->spent++) {
        size_t slot = start + i - (start + i < state->slots ? 0 : state->slots);
        if (has_another_replica(state, slot) && state->rank_of[slot] != self->heavy)
            for (size_t j = 0; j < state->rank_slots; j++)
                try_reassign(self, slot, own[j]);
    }
}

/* Among many slots, each kind of move gets only some patience, and begins at the lightest rank. */
static void find_move(search *self) {
    packing *state = self->packing;
    size_t patience = size_min(PATIENCE, state->effort / (PATIENCES_PER_RANK * state->ranks));
    self->ceiling = state->rank_load[self->heavy] - LEAST_RELIEF;
    self->best.score = -INFINITY;
    self->enough = state->spent + patience;
    try_swaps(self);
    /* Reassigning costs more to weigh, but rewrites one slot where a swap rewrites two. */
    if (state->slots == state->experts || (!self->present && !isinf(self->best.score)))
        return;
    size_t start = tournament_least(&state->lightest) * state->rank_slots;
    self->enough = state->spent + patience;
    try_adding_a_replica(self, start);
    self->enough = state->spent + patience;
    try_giving_up_a_replica(self, start);
}

/* How many of the best move's slots differ from the present placement. */
static int changes_in_best(const search *self) {
    size_t slot = self->best.slot, other = self->best.other;
    return has_changed(self, slot) + (other != slot && has_changed(self, other));
}

static void make_best_move(search *self) {
    int before = changes_in_best(self);
    if (self->best.expert == VACANT)
        packing_swap(self->packing, self->best.slot, self->best.other);
    else
        packing_reassign(self->packing, self->best.slot, self->best.expert);
    self->spare_changes -= changes_in_best(self) - before;
}

/* A rank above the goal, drawn at random. There must be one. */
static size_t any_above(search *self) {
    packing *state = self->packing;
    size_t rank = draw(self) % state->ranks;
    for (; state->rank_load[rank] <= self->goal; state->spent++)
        rank = (rank + 1) % state->ranks;
    return rank;
}

static void run_search(search *self, double goal) {
    packing *state = self->packing;
    while (packing_peak(state) > goal && state->spent < self->limit && self->spare_changes > 0) {
        self->heavy = self->seed == 0 ? packing_heaviest(state) : any_above(self);
        find_move(self);
        if (isinf(self->best.score))
            return;
        make_best_move(self);
    }
}

static void descend(packing *state, const int32_t *present, double goal, size_t limit) {
    run_search(&(search){.packing = state,
                         .present = present,
                         .goal = present ? goal : (double)INFINITY,
                         .spare_changes = INT_MAX / 2,
                         .limit = limit},
               goal);
}

void packing_descend(packing *self, const int32_t *present, double goal) {
    descend(self, present, goal, self->spent + self->effort);
}

bool packing_wander(packing *self, const int32_t *present, double goal, uint64_t seed,
                    size_t most_changes) {
    packing_set(self, present);
    run_search(&(search){.packing = self,
                         .present = present,
                         .goal = goal,
                         .seed = seed,
                         .spare_changes = (int)most_changes,
                         .limit = self->spent + self->effort},
               goal);
    return packing_peak(self) <= goal;
}

/* Any valid move, however bad; half of them involve the heaviest rank. */
static void perturb(packing *self, uint64_t seed) {
    for (uint64_t draw = 0; draw < 64; draw += 4) {
        size_t slot = random_at(seed, draw) % self->slots, rank = self->rank_of[slot];
        size_t other = random_at(seed, draw + 1) % self->slots;
        if (random_at(seed, draw + 2) % 2)
            other = packing_heaviest(self) * self->rank_slots + other % self->rank_slots;
        if (packing_holds(self, rank, self->placement[other]))
            continue;
        if (self->replicas[self->placement[slot]] > 1 && random_at(seed, draw + 3) % 4) {
            packing_reassign(self, slot, self->placement[other]);
            return;
        }
        if (!packing_holds(self, self->rank_of[other], self->placement[slot])) {
            packing_swap(self, slot, other);
            return;
        }
    }
}

void packing_explore(packing *self, const int32_t *present, double goal) {
    size_t limit = self->spent + self->effort / PERTURBING_PART;
    double peak = packing_peak(self);
    memcpy(self->saved, self->placement, self->slots * sizeof *self->placement);
    for (uint64_t round = 0; round < PERTURBATIONS && peak > goal && self->spent < limit; round++) {
        for (uint64_t i = 0; i <= round % 3; i++)
            perturb(self, random_at(round, i));
        descend(self, present, goal, limit);
        if (packing_peak(self) < peak - LEAST_RELIEF) {
            peak = packing_peak(self);
            memcpy(self->saved, self->placement, self->slots * sizeof *self->placement);
        } else {
            packing_set(self, self->saved);
        }
    }
}

/* Closer to the bound than this, a plan is not worth improving, or not worth perturbing. */
#define SETTLED 1e-6
#define CLOSE 2e-4

void packing_plan(packing *self) {
    /* Ranks with room for every expert are all made alike, which is a perfect balance. */
    bool alike = self->rank_slots >= self->experts;
    double bound = alike ? 0 : packing_replicate(self);
    if (bound == 0) {
        for (size_t slot = 0; slot < self->slots; slot++)
            self->placement[slot] =
                (int32_t)((alike ? slot % self->rank_slots : slot) % self->experts);
        packing_set(self, self->placement);
        return;
    }
    for (size_t slot = 0; slot < self->slots; slot++)
        self->placement[slot] = VACANT;
    packing_fill(self);
    packing_descend(self, NULL, bound * (1 + SETTLED));
    packing_explore(self, NULL, bound * (1 + CLOSE));
}
