/* The MoE router: a warp turns one row's logits into its top-k experts. See router_config. */
#ifndef BERTH_BACKEND_GPU_KERNELS_ROUTE_CUH
#define BERTH_BACKEND_GPU_KERNELS_ROUTE_CUH

#include "backend/gpu/kernels/common.cuh"

/* The sort keys of the chosen experts. The k-th best is lane k % WARP's, and the rest are 0. */
enum { LANE_CHOICES = MAX_EXPERTS_PER_TOKEN / WARP };

struct lane_choices {
    uint64_t keys[LANE_CHOICES];
    uint64_t best; /* in every lane */
};

/* Each round finds the best key below the last. The first few keys stay in registers. */
DEVICE lane_choices top_k(const float *scores, uint32_t experts, uint32_t k) {
    enum { HELD = 4 };
    uint64_t held[HELD], last = UINT64_MAX;
    UNROLLED (uint32_t i = 0; i < HELD; i++) {
        uint32_t expert = i * WARP + lane_index();
        held[i] = expert < experts ? sort_key(scores[expert], expert) : 0;
    }
    lane_choices chosen = {};
    for (uint32_t round = 0; round < k; round++) {
        uint64_t best = 0;
        auto consider = [&](uint64_t key) { best = !round || key < last ? most(best, key) : best; };
        UNROLLED (uint64_t key : held)
            consider(key);
        for (uint32_t expert = HELD * WARP + lane_index(); expert < experts; expert += WARP)
            consider(sort_key(scores[expert], expert));
        last = warp_max(best);
        chosen.best = round == 0 ? last : chosen.best;
        UNROLLED (uint32_t i = 0; i < LANE_CHOICES; i++)
            chosen.keys[i] = round == i * WARP + lane_index() ? last : chosen.keys[i];
    }
    return chosen;
}

/* Lane g scores group g, and finds its rank among the groups. */
DEVICE void rule_out_groups(const router_config &router, float *selection) {
    static_assert((int)MAX_EXPERT_GROUPS <= (int)WARP);
    uint32_t groups = (uint32_t)router.groups, size = (uint32_t)router.experts / groups;
    float *members = selection + lane_index() * size, first = -INFINITY, second = -INFINITY;
    warp_barrier();
    for (uint32_t i = 0; lane_index() < groups && i < size; i++) {
        second = fmaxf(second, fminf(first, members[i]));
        first = fmaxf(first, members[i]);
    }
    float score = first + second;
    uint32_t rank = 0;
    for (uint32_t group = 0; group < groups; group++) {
        float other = float_from_bits(shuffle(float_bits(score), group));
        rank += sort_key(other, group) > sort_key(score, lane_index());
    }
    for (uint32_t i = 0; lane_index() < groups && rank >= router.top_groups && i < size; i++)
        members[i] = -INFINITY;
    warp_barrier();
}

DEVICE const float *sigmoid_selection(const route_op &step, uint32_t row, const float *logits) {
    float *selection = row_of(step.selection, row);
    for (uint32_t expert = lane_index(); expert < step.router.experts; expert += WARP)
        selection[expert] = sigmoid(logits[expert]) + step.bias[expert];
    if (step.router.top_groups < step.router.groups)
        rule_out_groups(step.router, selection);
    return selection;
}

DEVICE void weigh_choices(const router_config &router, const float *logits,
                          const lane_choices &chosen, float (&weights)[LANE_CHOICES]) {
    float peak = value_in_key(chosen.best), total = 0;
    UNROLLED (uint32_t i = 0; i < LANE_CHOICES; i++) {
        uint64_t key = chosen.keys[i];
        weights[i] = !key                ? 0
                     : router.is_sigmoid ? sigmoid(logits[index_in_key(key)])
                                         : exponential(value_in_key(key) - peak);
        total += router.renormalize ? weights[i] : 0;
    }
    bool is_over_all = !router.renormalize && !router.is_sigmoid;
    for (uint32_t expert = lane_index(); is_over_all && expert < router.experts; expert += WARP)
        total += exponential(logits[expert] - peak);
    total = lanes_sum(total);
    if (router.is_sigmoid)
        total = router.renormalize ? total + SIGMOID_TOTAL_EPSILON : 1;
    UNROLLED (float &weight : weights)
        weight = weight / total * (router.is_sigmoid ? router.scale : 1);
}

DEVICE void prefetch_map(const route_op &step) {
    if (step.map)
        prefetch_bytes(step.map, step.router.experts * step.map_stride * sizeof *step.map);
}

/* `logits` are the row's, or a copy of them. */
DEVICE void route_row(const route_op &step, uint32_t row, uint32_t kv_slot, const float *logits) {
    uint32_t experts = (uint32_t)step.router.experts, per_token = (uint32_t)step.router.per_token;
    lane_choices chosen = top_k(
        step.router.is_sigmoid ? sigmoid_selection(step, row, logits) : logits, experts, per_token);
    float weights[LANE_CHOICES];
    weigh_choices(step.router, logits, chosen, weights);

    uint16_t *record = (uint16_t *)(step.record + kv_slot / PAGE_TOKENS * step.page_bytes) +
                       kv_slot % PAGE_TOKENS * per_token;
    UNROLLED (uint32_t i = 0; i < LANE_CHOICES; i++) {
        if (!chosen.keys[i])
            continue;
        uint32_t rank = i * WARP + lane_index(), expert = index_in_key(chosen.keys[i]);
        uint32_t slot = expert;
        if (step.map) {
            const uint16_t *replicas = step.map + expert * step.map_stride;
            slot = replicas[1 + kv_slot % replicas[0]];
            atomic_add(&step.load[expert], (uint64_t)1);
        }
        record[rank] = rank == 0 && isnan(value_in_key(chosen.best)) ? NO_EXPERT : (uint16_t)expert;
        step.choices[row * per_token + rank] = {slot, weights[i]};
    }
}

DEVICE void route_rows(const row_job &job) {
    const route_op &step = job.step.route;
    uint32_t row = block_index() * block_warps() + warp_index();
    bool present = row < *job.rows;
    uint32_t kv_slot = present ? job.input.slot_mapping[row] : 0;
    if (row == 0)
        prefetch_map(step);
    await_inputs();
    if (present)
        route_row(step, row, kv_slot, row_of(step.logits, row));
}

#endif
