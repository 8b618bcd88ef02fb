#include "worker/token_dispatcher.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "balance/dispatch.h"
#include "balance/speeds.h"
#include "base/clock.h"
#include "base/error.h"
#include "model/layers/moe.h"

struct token_dispatcher {
    const engine_config *config;
    const weight_store *store;
    char *scratch;
    berth_rank_report *totals;
    dispatch *routes;
    /* [ranks][1 + 2 * experts]: the microseconds that each rank's experts took in the layer before,
     * the tokens that it sends to each expert, and those that it routed. The last two differ only
     * in the last layer, whose experts run only for the rows that need logits. */
    uint32_t *counts;
    rank_timing timings[BERTH_MAX_RANKS];
    double speeds[BERTH_MAX_RANKS];
    double reported_seconds; /* of totals->expert_seconds */
    uint64_t *load;
    uint32_t *places;
    expert_choice *dispatched, *choices_copy; /* of the dispatch buffer's rows; of the router */
    row_range *leaving, *incoming;
    berth_transfer *sends, *receives;
    double charged_until;
};

berth_status token_dispatcher_create(const engine_config *config, const weight_store *store,
                                     char *scratch, berth_rank_report *totals,
                                     token_dispatcher **created, berth_error *error) {
    const model_config *model = &config->model;
    size_t ranks = config->weights.ranks;
    token_dispatcher *self = *created = malloc(sizeof *self);
    if (!self)
        return fail_memory(error, "dispatching tokens");
    *self = (token_dispatcher){
        .config = config,
        .store = store,
        .scratch = scratch,
        .totals = totals,
        .counts = calloc(ranks * (1 + 2 * model->experts), sizeof *self->counts),
        .load = calloc(model->layers * model->experts, sizeof *self->load),
        .places = calloc(config->scratch.dispatch.rows, sizeof *self->places),
        .dispatched = calloc(config->scratch.dispatch.rows, sizeof *self->dispatched),
        .choices_copy = calloc(config->limits.rows * model->per_token, sizeof *self->choices_copy),
        .leaving = calloc(2 * ranks, sizeof *self->leaving),
        .sends = calloc(2 * ranks, sizeof *self->sends)};
    if (!self->counts || !self->load || !self->places || !self->dispatched || !self->choices_copy ||
        !self->leaving || !self->sends)
        return fail_memory(error, "dispatching tokens");
    self->incoming = self->leaving + ranks;
    self->receives = self->sends + ranks;
    for (size_t rank = 0; rank < ranks; rank++)
        self->speeds[rank] = 1;
    dispatch_shape shape = {.rank = config->peers.rank,
                            .ranks = ranks,
                            .experts = model->experts,
                            .rank_slots = config->weights.rank_slots,
                            .map_stride = store->map_stride,
                            .incoming_rows = config->scratch.dispatch.incoming_rows};
    return dispatch_create(shape, &self->routes, error);
}

void token_dispatcher_destroy(token_dispatcher *self) {
    if (!self)
        return;
    dispatch_destroy(self->routes);
    free(self->counts);
    free(self->load);
    free(self->places);
    free(self->dispatched);
    free(self->choices_copy);
    free(self->leaving);
    free(self->sends);
    free(self);
}

const uint64_t *token_dispatcher_load(const token_dispatcher *self) {
    return self->load;
}

/* Adds the time since the last call to `seconds`, unless that is NULL. */
static void charge_time(token_dispatcher *self, double *seconds) {
    double now = clock_seconds();
    if (seconds)
        *seconds += now - self->charged_until;
    self->charged_until = now;
}

static berth_status exchange(token_dispatcher *self, bool on_device, size_t send_count,
                             size_t receive_count, berth_error *error) {
    const backend *device = self->store->device;
    const rank_link *link = self->store->link;
    for (size_t i = 0; i < send_count; i++)
        self->totals->token_bytes_sent += self->sends[i].bytes;
    TRY(on_device
            ? device->exchange(device, link, self->sends, send_count, self->receives, receive_count,
                               error)
            : link_exchange(link, self->sends, send_count, self->receives, receive_count, error));
    charge_time(self, &self->totals->exchange_seconds);
    return BERTH_OK;
}

static void count_choices(uint32_t *counts, size_t experts, const expert_choice *choices,
                          size_t count) {
    memset(counts, 0, experts * sizeof *counts);
    for (size_t i = 0; i < count; i++)
        counts[choices[i].slot]++;
}

static uint32_t expert_microseconds(token_dispatcher *self) {
    double seconds = self->totals->expert_seconds - self->reported_seconds;
    self->reported_seconds = self->totals->expert_seconds;
    return (uint32_t)fmin(seconds * 1e6, UINT32_MAX);
}

/* Every rank has the same times and the same last plan, so all come to the same speeds. */
static void update_speeds(token_dispatcher *self, size_t stride) {
    size_t ranks = self->config->peers.count;
    for (size_t rank = 0; rank < ranks; rank++)
        self->timings[rank] =
            (rank_timing){dispatch_work(self->routes, rank), self->counts[rank * stride]};
    speeds_update(self->speeds, self->timings, ranks);
    dispatch_set_speeds(self->routes, self->speeds);
}

/* Every rank learns how many tokens each rank has for each expert, which sizes the all-to-all. */
static berth_status all_gather_counts(token_dispatcher *self, size_t layer,
                                      const expert_choice *choices, size_t made, size_t run,
                                      berth_error *error) {
    size_t experts = self->config->model.experts, stride = 1 + 2 * experts;
    size_t own = self->config->peers.rank, ranks = self->config->peers.count, others = 0;
    size_t all_made = layer + 1 == self->config->model.layers ? experts : 0;
    uint32_t *demand = self->counts + 1;
    self->counts[own * stride] = expert_microseconds(self);
    count_choices(demand + own * stride, experts, choices, run);
    if (all_made > 0)
        count_choices(demand + own * stride + all_made, experts, choices, made);
    size_t bytes = (1 + all_made + experts) * sizeof *self->counts;
    for (size_t rank = 0; rank < ranks; rank++) {
        if (rank == own)
            continue;
        self->sends[others] = (berth_transfer){rank, self->counts + own * stride, bytes};
        self->receives[others++] = (berth_transfer){rank, self->counts + rank * stride, bytes};
    }
    charge_time(self, &self->totals->counting_seconds);
    TRY(exchange(self, false, others, others, error));
    for (size_t rank = 0; rank < ranks; rank++)
        for (size_t expert = 0; expert < experts; expert++)
            self->load[layer * experts + expert] += demand[rank * stride + all_made + expert];
    update_speeds(self, stride);
    return BERTH_OK;
}

static size_t list_rows(const token_dispatcher *self, const row_range *ranges,
                        berth_transfer *list) {
    area dispatched = self->config->scratch.dispatch.buffer;
    size_t row_bytes = dispatched.stride * sizeof(float), count = 0;
    for (size_t rank = 0; rank < self->config->peers.count; rank++)
        if (ranges[rank].count > 0)
            list[count++] = (berth_transfer){
                rank, self->scratch + dispatched.offset + ranges[rank].first * row_bytes,
                ranges[rank].count * row_bytes};
    return count;
}

static berth_status all_to_all(token_dispatcher *self, const row_range *out, const row_range *in,
                               berth_error *error) {
    return exchange(self, true, list_rows(self, out, self->sends),
                    list_rows(self, in, self->receives), error);
}

/* Dispatch, experts, and the way back. A layer takes one round unless a dispatch buffer overflows.
 */
static berth_status run_round(token_dispatcher *self, forward_graph *forward, size_t index,
                              size_t round, berth_error *error) {
    const backend *device = self->store->device;
    const scratch_layout *scratch = &self->config->scratch;
    uint32_t rows = (uint32_t)dispatch_round(self->routes, round, self->leaving, self->incoming,
                                             self->dispatched);
    for (size_t row = 0; row < rows; row++)
        self->totals->expert_rows += self->dispatched[row].slot != NO_SLOT;
    device->upload(device, self->scratch + scratch->dispatch.buffer_choices, self->dispatched,
                   rows * sizeof *self->dispatched);
    device->upload(device, &batch_in(self->scratch, scratch).counts->dispatched, &rows,
                   sizeof rows);
    charge_time(self, &self->totals->counting_seconds);
    TRY(all_to_all(self, self->leaving, self->incoming, error));
    device->replay(forward, index, (batch_counts){.dispatched = rows});
    charge_time(self, &self->totals->expert_seconds);
    return all_to_all(self, self->incoming, self->leaving, error);
}

static berth_status run_layer(token_dispatcher *self, forward_graph *forward, size_t layer,
                              size_t first_segment, batch_counts counts, berth_error *error) {
    const engine_config *config = self->config;
    const backend *device = self->store->device;
    size_t experts = config->model.experts, made = counts.rows * config->model.per_token;
    size_t run = layer + 1 == config->model.layers ? counts.logits * config->model.per_token : made;
    device->replay(forward, first_segment + SEGMENT_ROUTE, counts);
    const expert_choice *choices =
        device->view(device, self->scratch + config->scratch.dispatch.choices,
                     made * sizeof *choices, self->choices_copy);
    TRY(backend_wait(device, error));
    charge_time(self, NULL);
    TRY(all_gather_counts(self, layer, choices, made, run, error));
    size_t rounds = dispatch_plan(self->routes, self->counts + 1, 1 + 2 * experts,
                                  self->store->maps + layer * experts * self->store->map_stride);
    dispatch_place(self->routes, choices, run, self->places);
    device->upload(device, self->scratch + config->scratch.dispatch.places, self->places,
                   run * sizeof *self->places);
    charge_time(self, &self->totals->counting_seconds);
    device->replay(forward, first_segment + SEGMENT_PERMUTE, counts);
    charge_time(self, &self->totals->exchange_seconds);
    for (size_t round = 0; round < rounds; round++)
        TRY(run_round(self, forward, first_segment + SEGMENT_EXPERTS, round, error));
    return BERTH_OK;
}

berth_status token_dispatcher_run(token_dispatcher *self, forward_graph *forward,
                                  batch_counts counts, berth_error *error) {
    const model_config *model = &self->config->model;
    for (size_t layer = 0, first = 0; layer < model->layers; layer++) {
        if (!model->has_experts[layer])
            continue;
        TRY(run_layer(self, forward, layer, first, counts, error));
        first += SEGMENTS_IN_A_LAYER;
    }
    return BERTH_OK;
}
