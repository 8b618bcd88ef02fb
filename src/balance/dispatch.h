/* Token dispatch for expert parallelism: the layout of one layer's all-to-all in one step. Pure,
 * and it allocates only when it is created.
 *
 * Every rank knows how many of each rank's choices fell on each expert. From that, all work out the
 * same traffic: an expert's rows are divided among its replicas so that the ranks finish together,
 * and stay on their own rank where they can. No result depends on any of it.
 *
 * A rank's dispatch buffer has a row for each of its own choices, ordered by the rank that will run
 * it and then by expert. The rows that come from other ranks follow. An expert's output takes the
 * place of its input, and goes back the same way to be combined. */
#ifndef BERTH_BALANCE_DISPATCH_H
#define BERTH_BALANCE_DISPATCH_H

#include "backend/op.h"

typedef struct dispatch_shape {
    size_t rank, ranks;
    size_t experts, rank_slots, map_stride;
    size_t incoming_rows; /* the dispatch buffer's room for other ranks' rows; more than `ranks` */
} dispatch_shape;

typedef struct dispatch dispatch;

berth_status dispatch_create(dispatch_shape shape, dispatch **created, berth_error *error);
void dispatch_destroy(dispatch *self);

/* Has later plans give each rank work in proportion to its speed, as speeds.h estimates it. All
 * ranks must set the same. They are equal at first. */
void dispatch_set_speeds(dispatch *self, const double *speeds);

/* `demand` is [ranks][stride], and `map` is from placement_invert. Returns the number of rounds,
 * the same on every rank: 0 without any demand, and above 1 only if some dispatch buffer can't hold
 * the rows that come to it. */
size_t dispatch_plan(dispatch *self, const uint32_t *demand, size_t stride, const uint16_t *map);

/* A rank's work in the latest plan, in rows. An expert with only a few counts as more. */
uint32_t dispatch_work(const dispatch *self, size_t rank);

/* Gives each of this rank's choices, which name logical experts, its row in the dispatch buffer. */
void dispatch_place(dispatch *self, const expert_choice *choices, size_t count, uint32_t *places);

typedef struct row_range {
    size_t first, count;
} row_range;

/* Says, for each other rank, which of the dispatch buffer's rows go there in this round and which
 * come from there, and for each row the local slot that runs it, or NO_SLOT. Returns the rows in
 * the dispatch buffer. */
size_t dispatch_round(const dispatch *self, size_t round, row_range *leaving, row_range *incoming,
                      expert_choice *dispatched);

#endif
