#include "engine/balancer.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"

enum { MOST_MOVES = 64 };
static const double idle_turn_seconds = 0.02;

static size_t load_length(const balancer *self) {
    return self->config->model.layers * self->config->model.experts;
}

berth_status balancer_create(balancer *self, const engine_config *config, executor *ranks,
                             berth_error *error) {
    size_t length = config->model.layers * config->model.experts;
    *self = (balancer){.config = config,
                       .executor = ranks,
                       .counts = calloc(length + 1, sizeof *self->counts),
                       .at_reset = calloc(length + 1, sizeof *self->at_reset),
                       .recent = calloc(length + 1, sizeof *self->recent),
                       .planned_for = calloc(length + 1, sizeof *self->planned_for),
                       .target = calloc(config->weights.slots + 1, sizeof *self->target),
                       .automatic.done = true,
                       .due_step = config->options.rebalance_steps,
                       .balancedness = 1};
    if (!self->counts || !self->at_reset || !self->recent || !self->planned_for || !self->target)
        return fail_memory(error, "the expert loads");
    TRY(window_create(&self->window, length, config->options.window_steps, error));
    /* A router with groups gets the hierarchical policy, with a node for each host. */
    const berth_ranks *peers = &config->peers;
    size_t hosts = peers->count % peers->on_this_host ? 1 : peers->count / peers->on_this_host;
    balance_shape shape = {config->model.experts, config->weights.slots, peers->count, hosts,
                           config->model.expert_groups};
    return length > 0 ? planner_create(shape, &self->planner, error) : BERTH_OK;
}

void balancer_destroy(balancer *self) {
    window_destroy(&self->window);
    planner_destroy(self->planner);
    free(self->counts);
    free(self->at_reset);
    free(self->recent);
    free(self->planned_for);
    free(self->target);
}

command *balancer_after_step(balancer *self, double seconds) {
    self->steps++;
    self->step_seconds[self->steps % 2] = seconds;
    self->stale = true;
    uint64_t *snapshot = window_snapshot(&self->window, self->steps);
    if (snapshot)
        executor_expert_load(self->executor, snapshot);
    size_t interval = self->config->options.rebalance_steps;
    if (interval == 0 || self->steps < self->due_step || !self->automatic.done)
        return NULL;
    self->due_step = self->steps + interval;
    self->automatic = (command){.kind = COMMAND_MOVE, .move.sampled = true};
    return &self->automatic;
}

void balancer_total_load(balancer *self, uint64_t *load, bool reset) {
    executor_expert_load(self->executor, load);
    for (size_t i = 0; i < load_length(self); i++) {
        load[i] -= self->at_reset[i];
        self->at_reset[i] += reset ? load[i] : 0;
    }
}

void balancer_recent_load(const balancer *self, uint64_t *load) {
    executor_expert_load(self->executor, load);
    window_subtract(&self->window, self->steps, load);
}

static void recent_load_as_doubles(balancer *self, double *load) {
    balancer_recent_load(self, self->counts);
    for (size_t i = 0; i < load_length(self); i++)
        load[i] = (double)self->counts[i];
}

static const int32_t *layer_placement(const balancer *self, size_t layer) {
    return executor_placement(self->executor) + layer * self->config->weights.slots;
}

static double balancedness_of(balancer *self, const double *load) {
    const model_config *model = &self->config->model;
    double sum = 0, layers = 0;
    for (size_t layer = 0; layer < model->layers; layer++) {
        if (!model->has_experts[layer])
            continue;
        sum += planner_measure(self->planner, load + layer * model->experts,
                               layer_placement(self, layer), NULL);
        layers++;
    }
    return layers > 0 ? sum / layers : 1;
}

void balancer_refresh(balancer *self, bool idle) {
    if (!self->stale || self->executor->ranks == 1 ||
        (!idle && clock_seconds() < self->measured_at + 1))
        return;
    recent_load_as_doubles(self, self->recent);
    self->balancedness = balancedness_of(self, self->recent);
    self->measured_at = clock_seconds();
    self->stale = false;
}

/* A layer is planned when its turn comes, so planning holds up no step for long either. */
static void plan_layer(balancer *self, command *cmd) {
    size_t layer = cmd->move.layer, slots = self->config->weights.slots;
    const int32_t *row = layer_placement(self, layer);
    if (cmd->move.target)
        memcpy(self->target, cmd->move.target + layer * slots, slots * sizeof *self->target);
    else
        planner_plan(self->planner, self->planned_for + layer * self->config->model.experts, row,
                     cmd->move.sampled, self->target);
    cmd->move.changing = 0;
    for (size_t slot = 0; slot < slots; slot++)
        cmd->move.changing += row[slot] != self->target[slot];
    cmd->move.planned = true;
}

static void finish_layer(balancer *self, command *cmd) {
    size_t changed = cmd->move.planned ? cmd->move.changing : 0;
    cmd->count += changed;
    self->slots_moved += cmd->move.first ? 0 : changed;
    cmd->move.layer++;
    cmd->move.planned = false;
}

/* One executor call. It moves at most one expert on each rank, since a slow network may take long
 * even for that. */
static berth_status move_a_few(balancer *self, command *cmd) {
    const layout *model = &self->config->weights;
    struct {
        move_message asked;
        block_move moves[MOST_MOVES];
    } body = {.asked.layer = cmd->move.layer};
    size_t layer = cmd->move.layer;
    if (model->config->has_experts[layer]) {
        if (!cmd->move.planned)
            plan_layer(self, cmd);
        body.asked.count = placement_moves(layer_placement(self, layer), self->target, model->slots,
                                           model->rank_slots, body.moves, MOST_MOVES);
    }
    if (body.asked.count == 0) {
        finish_layer(self, cmd);
        return BERTH_OK;
    }
    return executor_broadcast(self->executor, MESSAGE_MOVE, &body,
                              sizeof body.asked + body.asked.count * sizeof *body.moves,
                              &cmd->error);
}

/* While requests run, a turn takes at most a third as long as a step, but makes at least one call.
 */
static double turn_seconds(const balancer *self, bool requests_wait) {
    const double *steps = self->step_seconds;
    return requests_wait ? fmin(steps[0], steps[1]) / 3 : idle_turn_seconds;
}

berth_status balancer_move(balancer *self, command *cmd, bool requests_wait) {
    size_t layers = self->config->model.layers;
    bool rebalancing = !cmd->move.target;
    if (rebalancing && !cmd->unfinished) {
        recent_load_as_doubles(self, self->planned_for);
        cmd->move.before = balancedness_of(self, self->planned_for);
    }
    cmd->unfinished = false;
    double now = clock_seconds(), deadline = now + turn_seconds(self, requests_wait), longest = 0;
    do {
        double start = now;
        TRY(move_a_few(self, cmd));
        now = clock_seconds();
        longest = fmax(longest, now - start);
    } while (cmd->move.layer < layers && now + longest < deadline);
    cmd->unfinished = cmd->move.layer < layers;
    self->stale = true;
    if (cmd->unfinished)
        return BERTH_OK;
    if (rebalancing) {
        cmd->move.after = balancedness_of(self, self->planned_for);
        self->rebalances++;
    }
    balancer_refresh(self, true);
    return BERTH_OK;
}
