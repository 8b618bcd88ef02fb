/* Balanced bin packing, the problem under both EPLB policies: puts replicas of experts on ranks of
 * equal size, so that the heaviest rank's load (the peak) is as low as can be. The same code puts
 * expert groups on nodes.
 *
 * Effort is counted in candidates tried, never in time, so every result can be repeated. A move
 * updates only the ranks that it touches, so that many moves on many slots stay cheap. */
#ifndef BERTH_BALANCE_PACKING_H
#define BERTH_BALANCE_PACKING_H

#include "balance/tournament.h"
#include "berth.h"

enum { VACANT = -1, LIST_END = UINT16_MAX };

typedef struct packing {
    size_t experts, ranks, rank_slots, slots; /* `slots` counts all the ranks' */
    size_t effort;                            /* that one search may spend */
    double *load; /* the caller's to fill, scaled to about 1 for a rank */
    int32_t *placement;

    /* These follow from `placement`. An expert's slots are a linked list, from its `first` to
     * LIST_END, which packing_set leaves in rising order. */
    double *replica_load, *rank_load;
    uint16_t *replicas, *first;
    uint16_t *next, *previous, *rank_of; /* of a slot */
    tournament lightest, heaviest;       /* of the ranks */

    size_t spent;      /* effort, since it was created */
    double *change;    /* of each rank; all zero between calls */
    uint16_t *tally;   /* of each expert, or rank; all zero between calls */
    uint16_t *by_load; /* each rank's slots, as packing_sort_rank last ordered them */
    uint16_t *wanted, *heap, *rank_counts, *cursor;
    int32_t *saved, *fresh;
} packing;

/* False if there is no memory. A zeroed struct may be destroyed. */
bool packing_create(packing *self, size_t experts, size_t ranks, size_t rank_slots, size_t effort);
void packing_destroy(packing *self);

/* Fills `placement` from the load alone. No rank gets an expert twice unless it holds them all. */
void packing_plan(packing *self);

/* Fills `placement` with few changes to `present`, which may have vacant slots and lack experts.
 * Its peak is at most `goal`, or else that of packing_plan. */
void packing_adjust(packing *self, const int32_t *present, double goal);

/* Renumbers the ranks of `placement`, and orders their slots, to agree with `present` where they
 * can. */
void packing_match(packing *self, const int32_t *present);

/* Takes `placement`, which may be the packing's own, and works out what follows from it. */
void packing_set(packing *self, const int32_t *placement);
void packing_swap(packing *self, size_t slot, size_t other);
/* Gives `slot`, whose expert has another replica, to `expert`. */
void packing_reassign(packing *self, size_t slot, int32_t expert);
/* Takes `slot` out of its expert's list, and changes no load. */
void packing_unlink(packing *self, size_t slot);
/* Returns the rank's slots, heaviest first. */
const uint16_t *packing_sort_rank(packing *self, size_t rank);
bool packing_holds(const packing *self, size_t rank, int32_t expert);
size_t packing_heaviest(const packing *self);
double packing_peak(const packing *self);

/* Sets `wanted` so that the largest load of a replica is least. Returns a peak that no placement
 * can beat. A rank must have fewer slots than there are experts. */
double packing_replicate(packing *self);

/* Puts replicas into the vacant slots until each expert has as many as `wanted` says. */
void packing_fill(packing *self);

/* What reassigning a redundant slot to another expert would do. */
typedef struct outcome {
    double gain;
    double highest; /* the new load of the heaviest rank that would rise, or 0 */
    double relief;  /* of the rank that was asked about */
} outcome;
outcome packing_try_reassign(packing *self, size_t slot, int32_t expert, size_t rank, double goal);

/* Lowers the peak towards `goal`. Given a `present`, by the moves that do most for each slot that
 * they take from it. */
void packing_descend(packing *self, const int32_t *present, double goal);

/* The same from `present` itself, by a way that `seed` draws. Returns whether it reached the goal,
 * and gives up once `most_changes` slots differ. */
bool packing_wander(packing *self, const int32_t *present, double goal, uint64_t seed,
                    size_t most_changes);

/* Iterated local search: perturbs a placement that is stuck, descends again, and keeps what is
 * better. */
void packing_explore(packing *self, const int32_t *present, double goal);

#endif
