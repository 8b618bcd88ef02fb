#include "config/engine_config.h"

#include <math.h>

#include "balance/placement.h"
#include "base/error.h"
#include "base/floats.h"
#include "base/link.h"
#include "base/sizes.h"
#include "base/system.h"
#include "cache/states.h"
#include "config/model_info.h"
#include "config/options.h"
#include "model/config.h"
#include "model/forward.h"
#include "weights/store.h"

enum { FEWEST_LOGITS_ROWS = 64 }; /* so that a small max_num_seqs does not slow prompt scoring */

enum { FEWEST_STATE_SLOTS = 6 };

static const size_t default_kv_bytes = 2 * GIB, least_kv_bytes = 256 * MIB;

static berth_status read_config(engine_config *self, const berth_options *options,
                                berth_error *error) {
    *self = (engine_config){.options = *options};
    TRY(options_check(options, error));
    TRY(ranks_read(&self->peers, options->ranks, error));
    TRY(options_count_ranks(options, &self->peers, &self->local_ranks, error));
    TRY(backend_choose(&self->options, &self->peers, &self->device, error));
    TRY(options_fill_defaults(&self->options, &self->peers, error));
    self->options.model = self->options.kernels = NULL;
    self->options.ranks = NULL;
    self->options.placement = NULL;
    self->options.frozen_tensors = self->options.ignore_tensors = NULL;
    self->options.hf_overrides = NULL;
    self->options.generation_config = self->options.override_generation_config = NULL;
    return config_read(options, &self->model, error);
}

model_memory engine_config_memory(const engine_config *self) {
    const char *anywhere = "";
    return (model_memory){&self->device,  &self->limits, &self->weights,  &self->cache,
                          &self->scratch, &self->tables, anywhere,        anywhere,
                          anywhere,       anywhere,      self->peers.rank};
}

static berth_status size_graph(engine_config *self, berth_error *error) {
    model_memory memory = engine_config_memory(self);
    graph_source source;
    graph_bytes bytes = {0};
    berth_status status = forward_list(&memory, &source, error);
    if (status == BERTH_OK)
        status = self->device.accelerator->size_graph(&source, &bytes, error);
    forward_free(&source);
    carve(&self->scratch.bytes, bytes.workspace);
    self->tables.bytes = size_add(self->tables.graph_room, bytes.lasting);
    return status;
}

/* Lays out all that depends on the longest sequence. */
static berth_status size_steps(engine_config *self, size_t longest, berth_error *error) {
    const berth_options *options = &self->options;
    const backend *device = &self->device;
    size_t vocabulary = self->model.vocabulary;
    self->limits =
        (step_limits){.rows = options->max_batch_tokens,
                      .logits_rows = size_min(size_max(options->max_num_seqs, FEWEST_LOGITS_ROWS),
                                              options->max_batch_tokens),
                      .sequences = options->max_num_seqs,
                      .sequence_pages = divide_up(longest, PAGE_TOKENS)};
    model_memory memory = engine_config_memory(self);
    TRY(forward_measure(&memory, options->kv_dtype, &self->cache, &self->scratch, error));
    self->cache.caches_prefixes = !options->no_prefix_cache;
    self->cache.state_slots = options->max_mamba_cache_size;
    size_t sampling = device->sampling_bytes(vocabulary, longest);
    self->workspace_bytes =
        size_max(device->workspace_bytes(self->weights.most_columns),
                 size_max(store_workspace_bytes(&self->weights, device), sampling));
    return device->accelerator ? size_graph(self, error) : BERTH_OK;
}

static size_t scratch_bytes(const engine_config *self) {
    return size_add(self->scratch.bytes, self->options.threads * self->workspace_bytes);
}

/* What this rank could give to its caches. */
static size_t spare_bytes(const engine_config *self) {
    size_t all = has_own_memory(&self->device) ? self->device.budget_bytes
                                               : available_memory() / self->peers.on_this_host;
    size_t taken = size_add(size_add(self->weights.bytes, self->tables.bytes), scratch_bytes(self));
    return all - size_min(taken, all);
}

/* The default size of the whole KV region, state slots included. On a CPU a hybrid model's states
 * take at most a quarter of the spare memory and its KV half, which leaves some to other programs.
 */
static size_t usual_kv_bytes(const engine_config *self) {
    size_t states = size_multiply(self->cache.state_slots, cache_layout_state_bytes(&self->cache));
    if (self->options.kv_cache_bytes)
        return size_add(states, self->options.kv_cache_bytes);
    if (has_own_memory(&self->device))
        return spare_bytes(self);
    if (states == 0)
        return default_kv_bytes;
    return size_add(states,
                    size_min(default_kv_bytes, size_max(spare_bytes(self) / 2, least_kv_bytes)));
}

/* Chooses the number of state slots, and lowers max_num_seqs to fit. */
static berth_status size_states(engine_config *self, size_t longest, berth_error *error) {
    berth_options *options = &self->options;
    TRY(size_steps(self, longest, error));
    size_t bytes = cache_layout_state_bytes(&self->cache), *slots = &options->max_mamba_cache_size;
    if (bytes == 0) {
        *slots = 0;
        return BERTH_OK;
    }
    size_t asked_tokens = size_max(options->max_total_tokens, options->max_model_len),
           spare = spare_bytes(self);
    size_t asked_kv = size_multiply(divide_up(asked_tokens, PAGE_TOKENS),
                                    self->cache.groups[FULL_GROUP].page_bytes);
    size_t fit = size_min(spare / (has_own_memory(&self->device) ? 2 : 4),
                          spare - size_min(asked_kv, spare)) /
                 bytes;
    if (*slots == 0)
        *slots = size_min(states_wanted(options->max_num_seqs, self->cache.caches_prefixes),
                          size_max(fit, FEWEST_STATE_SLOTS));
    options->max_num_seqs =
        size_min(options->max_num_seqs, states_seats(*slots, self->cache.caches_prefixes));
    return BERTH_OK;
}

static berth_status size_cache(engine_config *self, berth_error *error) {
    berth_options *options = &self->options;
    size_t trained = size_min(self->model.positions, MAX_POSITIONS);
    if (options->max_model_len > trained)
        return fail(error, BERTH_INVALID, "max_model_len is %zu, but config.json allows only %zu",
                    options->max_model_len, trained);
    size_t longest = options->max_model_len ? options->max_model_len : trained;
    size_t total = options->max_total_tokens;
    TRY(size_states(self, longest, error));
    if (total == 0) {
        TRY(size_steps(self, longest, error));
        total = PAGE_TOKENS * cache_layout_pages_within(
                                  self->cache, usual_kv_bytes(self),
                                  size_min(self->limits.sequences * self->limits.sequence_pages,
                                           UINT32_MAX / PAGE_TOKENS),
                                  &self->limits);
        total = size_max(total, options->max_model_len);
    }
    options->max_total_tokens = round_up(total, PAGE_TOKENS);
    if (options->max_model_len > options->max_total_tokens)
        return fail(error, BERTH_INVALID, "max_model_len (%zu) exceeds max_total_tokens (%zu)",
                    options->max_model_len, options->max_total_tokens);
    options->max_model_len = size_min(longest, options->max_total_tokens);
    TRY(size_steps(self, options->max_model_len, error));
    cache_layout_size(&self->cache, options->max_total_tokens / PAGE_TOKENS, &self->limits);
    if (self->limits.sequences * self->limits.sequence_pages > UINT32_MAX)
        return fail(error, BERTH_INVALID,
                    "max_num_seqs (%zu) is too many at a max_model_len of %zu",
                    options->max_num_seqs, options->max_model_len);
    return BERTH_OK;
}

/* A power of two, with room for the suffixes of a full KV cache, up to a bound that a sleep can
 * keep.
 */
static size_t suffix_bytes(const engine_config *self) {
    enum { FOR_A_TOKEN = 128 };
    size_t tokens = self->options.max_total_tokens * self->peers.count, bytes = 64 * KIB;
    while (bytes < FOR_A_TOKEN * tokens && bytes < 16 * MIB)
        bytes *= 2;
    return bytes;
}

static berth_info describe(const engine_config *self) {
    const berth_options *options = &self->options;
    berth_info info = {.kernels = self->device.kernels,
                       .threads = options->threads,
                       .kv_dtype = options->kv_dtype,
                       .kv_bytes = self->cache.bytes,
                       .state_bytes = cache_layout_state_bytes(&self->cache),
                       .state_slots = self->cache.state_slots,
                       .scratch_bytes = scratch_bytes(self),
                       .available_bytes = has_own_memory(&self->device) ? self->device.budget_bytes
                                                                        : available_memory(),
                       .max_total_tokens = options->max_total_tokens,
                       .max_model_len = options->max_model_len,
                       .max_num_seqs = options->max_num_seqs,
                       .max_batch_tokens = options->max_batch_tokens,
                       .ranks = self->peers.count,
                       .local_ranks = self->local_ranks,
                       .tensor_parallel_size = size_max(options->tensor_parallel_size, 1),
                       .window_steps = options->window_steps,
                       .rebalance_steps = options->rebalance_steps,
                       .device = self->device.kind,
                       .transport = self->peers.count > 1 ? "exchange" : "none"};
    if (options->speculation == BERTH_SPECULATION_SUFFIX) {
        info.speculative_tokens = options->speculative_tokens;
        info.suffix_bytes = suffix_bytes(self);
    }
    describe_model(&self->weights, &info);
    return info;
}

/* Work that would not fit is cut into several orders, so this is the most that can't be cut, with
 * room to spare so that cutting is rare. */
static berth_status size_messages(engine_config *self, berth_error *error) {
    size_t drawn = self->model.vocabulary * (sizeof(berth_token_value) + sizeof(int32_t)) +
                   self->options.max_model_len * sizeof(int32_t);
    size_t rows = store_workspace_bytes(&self->weights, &self->device);
    size_t load = self->model.layers * self->model.experts * sizeof(uint64_t);
    size_t dispatched = size_multiply(self->scratch.dispatch.rows,
                                      self->scratch.dispatch.buffer.stride * sizeof(float));
    self->message_bytes = size_add(
        size_max(size_max(self->scratch.batch_bytes, load), size_max(drawn, rows)), 8 * MIB);
    if (self->peers.count > 1 && size_max(self->message_bytes, dispatched) >= 2 * GIB)
        return fail(error, BERTH_INVALID,
                    "a step could send 2 GiB between two ranks; lower max_batch_tokens (%zu), or "
                    "max_num_seqs (%zu) and max_model_len (%zu)",
                    self->options.max_batch_tokens, self->options.max_num_seqs,
                    self->options.max_model_len);
    return BERTH_OK;
}

static berth_status check_ignored(const layout *weights, berth_error *error) {
    const tensor_table *table = &weights->config->tensors;
    char name[BERTH_NAME_BYTES];
    for (size_t unit = 0; table->ignored[0] && unit < weights->units; unit++)
        for (size_t i = 0; tensor_alias(table, layout_key(weights, unit), i, name); i++)
            if (tensor_is_ignored(table, name))
                return fail(error, BERTH_INVALID,
                            "ignore_tensors matches %s, which the model needs; to let updates "
                            "leave a tensor out, name it in frozen_tensors",
                            name);
    return BERTH_OK;
}

static berth_status lay_out(engine_config *self, const checkpoint *stored, berth_error *error) {
    TRY(layout_create(&self->weights, &self->model, &self->device, &self->options,
                      self->peers.count, stored, error));
    TRY(check_ignored(&self->weights, error));
    self->tables = lay_out_tables(&self->weights);
    size_t asked_num_seqs = self->options.max_num_seqs;
    TRY(size_cache(self, error));
    self->info = describe(self);
    self->info.asked_num_seqs = asked_num_seqs;
    for (size_t i = 0; i < stored->count; i++) {
        self->info.checkpoint_bytes += stored->tensors[i].bytes;
        self->info.skipped_tensors +=
            tensor_is_unused_module(&self->model.tensors, stored->tensors[i].name);
    }
    return size_messages(self, error);
}

berth_status engine_config_create(engine_config *self, const berth_options *options,
                                  checkpoint *files, berth_error *error) {
    TRY(read_config(self, options, error));
    checkpoint if_present = {0};
    bool loads = files && !options->dummy_weights;
    if (loads)
        TRY(checkpoint_open(options->model, files, error));
    else
        checkpoint_open(options->model, &if_present, NULL);
    berth_status status = lay_out(self, loads ? files : &if_present, error);
    checkpoint_close(&if_present);
    return status;
}

void engine_config_destroy(engine_config *self) {
    layout_destroy(&self->weights);
    config_free(&self->model);
}
