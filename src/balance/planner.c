/* EPLB's hierarchical policy: expert groups go into nodes, and each node's experts onto its ranks.
 * The global policy is the case of one group and one node. Loads are scaled so that the mean rank
 * has 1. */
#include "balance/planner.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "balance/packing.h"
#include "base/error.h"
#include "base/sizes.h"

/* Hysteresis, as fractions above a fresh plan's peak. A placement within TOLERANCE is left alone;
 * any other is brought to within AIM, so that every change gains something, and the next small
 * drift does not undo it. */
#define TOLERANCE 0.0095
#define AIM 0.008

#define WORTH_A_TRADE 0.001 /* of the peak */

enum { EFFORT = 2000000 }; /* of a search in all the nodes together */

struct planner {
    balance_shape shape;
    size_t group_size;
    packing layer;                          /* all ranks, only to measure a placement */
    packing groups;                         /* in the nodes */
    packing node;                           /* one at a time, with its experts numbered from 0 */
    int32_t *present_groups, *fresh_groups; /* placements of `groups` */
    int32_t *node_of;                       /* each group's */
    int32_t *expert_of, *number_of;         /* from the node's numbers, and to them */
    int32_t *present_in_node, *result, *trial;
};

berth_status planner_create(balance_shape shape, planner **created, berth_error *error) {
    if (shape.nodes <= 1 || shape.ranks % shape.nodes != 0 || shape.groups % shape.nodes != 0 ||
        shape.groups == 0 || shape.experts % shape.groups != 0)
        shape.nodes = shape.groups = 1;
    planner *self = calloc(1, sizeof *self);
    if (!self)
        return fail_memory(error, "the planner");
    self->shape = shape;
    self->group_size = shape.experts / shape.groups;
    int32_t **arrays[] = {&self->result,          &self->present_groups, &self->fresh_groups,
                          &self->node_of,         &self->expert_of,      &self->number_of,
                          &self->present_in_node, &self->trial};
    size_t rank_slots = shape.slots / shape.ranks;
    self->result = calloc(COUNT_OF(arrays) * shape.slots, sizeof *self->result);
    if (!self->result || !packing_create(&self->layer, shape.experts, shape.ranks, rank_slots, 0) ||
        !packing_create(&self->groups, shape.groups, shape.nodes, shape.groups / shape.nodes,
                        EFFORT / 8) ||
        !packing_create(&self->node, shape.experts / shape.nodes, shape.ranks / shape.nodes,
                        rank_slots, EFFORT / shape.nodes)) {
        planner_destroy(self);
        return fail_memory(error, "the planner");
    }
    for (size_t i = 1; i < COUNT_OF(arrays); i++)
        *arrays[i] = self->result + i * shape.slots;
    *created = self;
    return BERTH_OK;
}

void planner_destroy(planner *self) {
    if (!self)
        return;
    packing_destroy(&self->layer);
    packing_destroy(&self->groups);
    packing_destroy(&self->node);
    free(self->result);
    free(self);
}

/* Returns the mean rank's load before the scaling. */
static double take_load(planner *self, const double *load) {
    double total = 0, ranks = (double)self->shape.ranks;
    for (size_t expert = 0; expert < self->shape.experts; expert++)
        total += load[expert];
    memset(self->groups.load, 0, self->shape.groups * sizeof *load);
    for (size_t expert = 0; expert < self->shape.experts; expert++) {
        self->layer.load[expert] = total > 0 ? load[expert] / total * ranks : 0;
        self->groups.load[expert / self->group_size] +=
            self->layer.load[expert] / (double)self->node.ranks;
    }
    return total / ranks;
}

/* Numbers a node's experts in their own order, so that its plan depends only on which they are. */
static void enter_node(planner *self, size_t node) {
    for (size_t i = 0; i < self->shape.groups; i++)
        self->node_of[self->groups.placement[i]] = self->groups.rank_of[i];
    for (size_t group = 0, number = 0; group < self->shape.groups; group++) {
        if (self->node_of[group] != (int32_t)node)
            continue;
        for (size_t i = 0; i < self->group_size; i++, number++) {
            size_t expert = group * self->group_size + i;
            self->expert_of[number] = (int32_t)expert;
            self->number_of[expert] = (int32_t)number;
            self->node.load[number] = self->layer.load[expert];
        }
    }
}

/* Plans a node, for the groups as they are packed, into its part of `placements`. Returns its peak.
 */
static double plan_node(planner *self, size_t node, const int32_t *present, double goal,
                        int32_t *placements) {
    size_t slots = self->node.slots;
    enter_node(self, node);
    for (size_t slot = 0; present && slot < slots; slot++) {
        size_t expert = (size_t)present[node * slots + slot];
        bool stays = self->node_of[expert / self->group_size] == (int32_t)node;
        self->present_in_node[slot] = stays ? self->number_of[expert] : VACANT;
    }
    if (present)
        packing_adjust(&self->node, self->present_in_node, goal);
    else
        packing_plan(&self->node);
    for (size_t slot = 0; slot < slots; slot++)
        placements[node * slots + slot] = self->expert_of[self->node.placement[slot]];
    return packing_peak(&self->node);
}

static double plan_nodes(planner *self, const int32_t *present, double goal) {
    for (size_t node = 0; node < self->shape.nodes; node++)
        plan_node(self, node, present, goal, self->result);
    packing_set(&self->layer, self->result);
    return packing_peak(&self->layer);
}

/* Whether two nodes, which have just traded groups, both stay below `peak`. The bounds are far
 * cheaper than the plans, and settle most cases. */
static bool trade_helps(planner *self, const size_t nodes[2], double peak) {
    for (size_t i = 0; i < 2; i++)
        if (self->groups.rank_load[nodes[i]] >= peak)
            return false;
    for (size_t i = 0; i < 2; i++) {
        enter_node(self, nodes[i]);
        self->node.spent += 4 * self->shape.experts;
        if (packing_replicate(&self->node) >= peak)
            return false;
    }
    memcpy(self->trial, self->result, self->shape.slots * sizeof *self->trial);
    return plan_node(self, nodes[0], NULL, 0, self->trial) < peak &&
           plan_node(self, nodes[1], NULL, 0, self->trial) < peak;
}

/* Even nodes need not have even ranks: a node may have a hot expert and too few replicas, or no
 * light experts to put beside it. So the node with the peak looks for a group to trade. */
static bool trade_a_group(planner *self, size_t limit) {
    packing *groups = &self->groups;
    size_t worst = packing_heaviest(&self->layer) / self->node.ranks;
    double peak = packing_peak(&self->layer) * (1 - WORTH_A_TRADE);
    for (size_t other = 0; other < groups->slots; other++) {
        size_t nodes[] = {worst, groups->rank_of[other]};
        for (size_t i = 0;
             nodes[1] != worst && i < groups->rank_slots && self->node.spent++ < limit; i++) {
            packing_swap(groups, worst * groups->rank_slots + i, other);
            if (trade_helps(self, nodes, peak)) {
                memcpy(self->result, self->trial, self->shape.slots * sizeof *self->result);
                packing_set(&self->layer, self->result);
                return true;
            }
            packing_swap(groups, worst * groups->rank_slots + i, other);
        }
    }
    return false;
}

static double plan_afresh(planner *self) {
    packing_plan(&self->groups);
    plan_nodes(self, NULL, 0);
    size_t limit = self->node.spent + EFFORT / 4;
    /* Trading a node's only group changes nothing, and ranks that hold all its experts are even. */
    for (bool traded = self->groups.rank_slots > 1 && self->node.rank_slots < self->node.experts;
         traded;)
        traded = trade_a_group(self, limit);
    return packing_peak(&self->layer);
}

/* Gives each group the node that has most of its slots, while that has room. Returns whether the
 * placement keeps to that already. */
static bool find_present_groups(planner *self, const int32_t *present) {
    const packing *layer = &self->layer;
    size_t rank_slots = self->groups.rank_slots;
    bool kept = true;
    packing_set(&self->layer, present);
    for (size_t i = 0; i < self->shape.groups; i++)
        self->present_groups[i] = VACANT;
    for (size_t group = 0; group < self->shape.groups; group++) {
        size_t node = 0, lead = 0, votes = 0;
        for (size_t i = 0; i < self->group_size; i++) { /* Boyer and Moore's majority vote */
            size_t slot = layer->first[group * self->group_size + i];
            for (; slot != LIST_END; slot = layer->next[slot], votes++) {
                size_t vote = slot / self->node.slots;
                node = lead == 0 ? vote : node;
                lead = vote == node ? lead + 1 : lead - 1;
            }
        }
        size_t at = node * rank_slots;
        while (at < (node + 1) * rank_slots && self->present_groups[at] != VACANT)
            at++;
        if (at < (node + 1) * rank_slots)
            self->present_groups[at] = (int32_t)group;
        kept &= lead == votes && at < (node + 1) * rank_slots;
    }
    return kept;
}

/* A rank's count of tokens has a variance of at most its mean. By chance, the greatest of n ranks
 * lies about sqrt(2 ln n) deviations high; two more cover most of the rest, and the chance in the
 * sample that the present placement was planned for. */
static double chance_excess(const planner *self, double peak, double mean_tokens) {
    return (sqrt(2 * log((double)self->shape.ranks)) + 2) * sqrt(peak / mean_tokens);
}

static double tolerated(const planner *self, double peak, bool sampled, double mean) {
    return peak * (1 + TOLERANCE) + (sampled ? chance_excess(self, peak, mean) : 0);
}

/* Returns `present` or `result`. */
static const int32_t *adjust(planner *self, const int32_t *present, bool sampled, double mean) {
    bool keeps_groups = find_present_groups(self, present);
    double peak = keeps_groups ? packing_peak(&self->layer) : (double)INFINITY;
    if (mean == 0 || peak <= tolerated(self, 1, sampled, mean))
        return present;
    double reachable = plan_afresh(self), goal = reachable * (1 + AIM);
    if (peak <= tolerated(self, reachable, sampled, mean))
        return present;
    memcpy(self->fresh_groups, self->groups.placement,
           self->shape.groups * sizeof *self->fresh_groups);
    /* Moving a group rewrites a good part of two nodes, so it takes the whole tolerance. */
    double limit = reachable * (1 + (AIM + TOLERANCE) / 2);
    packing_adjust(&self->groups, self->present_groups, limit);
    if (plan_nodes(self, present, goal) > limit) {
        packing_set(&self->groups, self->fresh_groups);
        packing_match(&self->groups, self->present_groups);
        plan_nodes(self, present, goal);
    }
    return self->result;
}

void planner_plan(planner *self, const double *load, const int32_t *present, bool sampled,
                  int32_t *placement) {
    double mean = take_load(self, load);
    if (!present)
        plan_afresh(self);
    memmove(placement, present ? adjust(self, present, sampled, mean) : self->result,
            self->shape.slots * sizeof *placement);
}

double planner_measure(planner *self, const double *load, const int32_t *placement,
                       double *rank_load) {
    packing *layer = &self->layer;
    memcpy(layer->load, load, layer->experts * sizeof *load);
    packing_set(layer, placement);
    double peak = packing_peak(layer), sum = 0;
    for (size_t rank = 0; rank < layer->ranks; rank++)
        sum += peak > 0 ? layer->rank_load[rank] / peak : 1;
    if (rank_load)
        memcpy(rank_load, layer->rank_load, layer->ranks * sizeof *rank_load);
    return sum / (double)layer->ranks;
}
