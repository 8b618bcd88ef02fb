#include "balance/planner.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

struct planner {
    balance_shape shape;
    size_t copies[MAX_SLOTS];
    double rank_load[BERTH_MAX_RANKS];
    int32_t row[MAX_SLOTS];
};

berth_status planner_create(balance_shape shape, planner **created, berth_error *error) {
    *created = calloc(1, sizeof **created);
    if (!*created)
        return fail_memory(error, "the planner");
    (*created)->shape = shape;
    return BERTH_OK;
}

void planner_destroy(planner *self) {
    free(self);
}

/* Gives spare slots to the largest shares, then deals the copies out in that order. */
static void deal(planner *self, const double *load) {
    size_t experts = self->shape.experts, ranks = self->shape.ranks, *copies = self->copies;
    for (size_t expert = 0; expert < experts; expert++)
        copies[expert] = 1;
    for (size_t slot = experts; slot < self->shape.slots; slot++) {
        size_t best = slot % experts;
        for (size_t e = 0; e < experts; e++)
            if (copies[e] < ranks &&
                (copies[best] >= ranks ||
                 load[e] / (double)copies[e] > load[best] / (double)copies[best]))
                best = e;
        copies[best]++;
    }
    for (size_t dealt = 0; dealt < self->shape.slots;) {
        size_t best = experts;
        for (size_t e = 0; e < experts; e++)
            if (copies[e] > 0 && (best == experts ||
                                  load[e] / (double)copies[e] > load[best] / (double)copies[best]))
                best = e;
        for (; copies[best] > 0; copies[best]--, dealt++)
            self->row[dealt % ranks * (self->shape.slots / ranks) + dealt / ranks] = (int32_t)best;
    }
}

void planner_plan(planner *self, const double *load, const int32_t *present, bool sampled,
                  int32_t *row) {
    deal(self, load);
    bool stays =
        present && planner_measure(self, load, self->row, NULL) <
                       planner_measure(self, load, present, NULL) * (sampled ? 1.05 : 1.01);
    memmove(row, stays ? present : self->row, self->shape.slots * sizeof *row);
}

double planner_measure(planner *self, const double *load, const int32_t *row, double *rank_load) {
    balance_shape shape = self->shape;
    double *sums = rank_load ? rank_load : self->rank_load, total = 0, peak = 0;
    memset(self->copies, 0, shape.experts * sizeof *self->copies);
    memset(sums, 0, shape.ranks * sizeof *sums);
    for (size_t slot = 0; slot < shape.slots; slot++)
        self->copies[row[slot]]++;
    for (size_t slot = 0; slot < shape.slots; slot++)
        sums[slot / (shape.slots / shape.ranks)] +=
            load[row[slot]] / (double)self->copies[row[slot]];
    for (size_t rank = 0; rank < shape.ranks; rank++) {
        total += sums[rank];
        peak = fmax(peak, sums[rank]);
    }
    return peak > 0 ? total / (double)shape.ranks / peak : 1;
}
