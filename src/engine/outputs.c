#include "engine/outputs.h"

#include "base/error.h"
#include "base/token_bits.h"
#include "engine/metering.h"

typedef struct fetch {
    const engine_config *config;
    executor *executor;
    const scheduler *schedulers;
    size_t *rows_taken;    /* for each rank, of its logits rows */
    bool starts_next_step; /* and no message has said so yet */
    bool has_more;         /* some rank has rows left after the call that is being made */
} fetch;

/* ---- Tokens and logprobs ------------------------------------------------------------------- */

static bool scores_prompt(logits_row row) {
    return row.position + 1 < row.owner->prompt_length;
}

static bool needs_sampling(logits_row row) {
    return row.owner &&
           (scores_prompt(row) || ((const sample *)row.owner)->request->params.max_tokens > 0);
}

/* Only what the sampler will look at travels. */
static sampling_row describe_row(logits_row row, size_t index) {
    const sample *owner = (const sample *)row.owner;
    const berth_sampling *params = &owner->request->params;
    if (scores_prompt(row))
        return (sampling_row){.params.top_logprobs = params->top_logprobs,
                              .row = index,
                              .given = owner->sequence.prompt[row.position + 1],
                              .next_row = -1};
    sampling_row asked = {.params = *params,
                          .row = index,
                          .sample_index = owner->index,
                          .prompt_length = owner->sequence.prompt_length,
                          .length = owner->sequence.length,
                          .history_length = has_penalties(params) ? owner->sequence.length : 0,
                          .given = -1,
                          .next_row = -1};
    if (sequence_is_awaited(&owner->sequence))
        asked.next_row = (int32_t)owner->sequence.awaiting_row;
    const token_rules *rules = &owner->request->rules;
    asked.allowed_bytes = rules->fixed ? token_bits_bytes(rules->vocabulary) : 0;
    if (owner->live.token_count >= params->min_tokens ||
        token_rules_place(rules, &owner->guide)->must_end)
        asked.params.stop_token_count = 0;
    return asked;
}

static void put_row(message_buffer *to, const sampling_row *asked, const sequence *owner) {
    const berth_sampling *params = &asked->params;
    message_put(to, asked, sizeof *asked);
    message_put(to, params->logit_bias, params->logit_bias_count * sizeof *params->logit_bias);
    message_put(to, params->stop_tokens, params->stop_token_count * sizeof *params->stop_tokens);
    message_put(to, params->logprob_tokens, params->logprob_token_count * sizeof(int32_t));
    int32_t *history = message_add(to, asked->history_length * sizeof *history);
    for (size_t at = 0; at < asked->history_length; at++)
        history[at] = sequence_token(owner, at);
    const sample *whole = (const sample *)owner;
    const token_rules *rules = &whole->request->rules;
    if (asked->allowed_bytes > 0)
        token_rules_write(rules, token_rules_place(rules, &whole->guide), &whole->thought, owner,
                          message_add(to, asked->allowed_bytes));
}

static message_buffer *begin_sampling(fetch *self, size_t rank) {
    message_buffer *message = executor_message(self->executor, rank);
    if (!message) {
        message = executor_begin(self->executor, rank, MESSAGE_SAMPLE);
        message_put(message, &(sample_message){0}, sizeof(sample_message));
    }
    return message;
}

/* Asks for as many of a rank's remaining rows as a message and its response hold. Says whether that
 * is all, as it nearly always is. */
static bool ask_for_rows(fetch *self, size_t rank) {
    const scheduler *queue = &self->schedulers[rank];
    size_t response_bytes = padded(sizeof(response_header));
    for (size_t index = self->rows_taken[rank]; index < queue->logits.count; index++) {
        logits_row row = queue->logits.rows[index];
        if (!needs_sampling(row))
            continue;
        message_buffer *message = begin_sampling(self, rank);
        sampling_row asked = describe_row(row, index);
        response_bytes += sampling_result_bytes(
            &asked.params, mask_capacity(&asked.params, self->config->model.vocabulary));
        if (size_max(response_bytes, message->length + sampling_row_bytes(&asked)) >
            self->config->message_bytes)
            return false;
        put_row(message, &asked, row.owner);
    }
    return true;
}

/* The next step would overwrite the logits, so it starts behind the last rows. All ranks start it
 * in one call, since its launch may wait for the others'. */
static void ask_for_tokens(void *context, size_t rank) {
    fetch *self = context;
    size_t ranks = self->executor->ranks;
    self->has_more = !ask_for_rows(self, rank) || (rank > 0 && self->has_more);
    if (rank + 1 < ranks || self->has_more || !self->starts_next_step)
        return;
    for (size_t each = 0; each < ranks; each++)
        ((sample_message *)message_body(begin_sampling(self, each)))->starts_next_step = true;
    self->starts_next_step = false;
}

/* Weights are finite, so a NaN means an overflow: of the KV cache's format (see rope_op), or else
 * of float32. */
static void fail_out_of_range(const fetch *self, sample *owner) {
    sample_fail(owner, BERTH_INVALID,
                self->config->options.kv_dtype == BERTH_FLOAT16
                    ? "the model's results are NaN or infinite: it computed a key, value or query "
                      "outside the range of the float16 KV cache, or else of float32; start with "
                      "--kv-cache-dtype bfloat16 (kv_cache_dtype in Python, kv_dtype in C)"
                    : "the model's results are NaN or infinite: it computed a value outside the "
                      "range of float32, which no format of the KV cache holds");
}

static bool may_rule_out_all(const berth_sampling *params, size_t vocabulary) {
    size_t banned = params->min_tokens > 0 ? params->stop_token_count : 0;
    for (size_t i = 0; i < params->logit_bias_count; i++)
        banned += params->logit_bias[i].value < -1e30F;
    return banned >= vocabulary;
}

static void fail_invalid(const fetch *self, sample *owner) {
    if (owner->request->rules.fixed)
        sample_fail(owner, BERTH_INVALID,
                    "no token could be chosen: the constraint, allowed_token_ids, bad_words, "
                    "logit_bias and min_tokens together rule out every token, or else the model's "
                    "results are NaN");
    else if (may_rule_out_all(&owner->request->params, self->config->model.vocabulary))
        sample_fail(owner, BERTH_INVALID,
                    "no token could be chosen: logit_bias and min_tokens rule out every token");
    else
        fail_out_of_range(self, owner);
}

static void take_result(const fetch *self, logits_row row, message_buffer *from) {
    sample *owner = (sample *)row.owner;
    const berth_request *request = owner->request;
    size_t top_count = request->params.top_logprobs, made = owner->live.token_count;
    size_t top_bytes = top_count * sizeof(berth_token_value);
    const sampling_result *result = message_take(from, sizeof *result);
    const void *top = message_take(from, top_bytes);
    const void *mask = message_take(from, result->mask_count * sizeof(int32_t));
    if (!result->valid)
        fail_invalid(self, owner);
    if (scores_prompt(row)) {
        request->prompt_logprobs[row.position + 1] = result->logprob;
        request->prompt_ranks[row.position + 1] = result->rank;
        memcpy(request->prompt_top + (row.position + 1) * top_count, top, top_bytes);
        return;
    }
    if (!sample_charge(owner, result->mask_count))
        return;
    owner->tokens[made] = result->token;
    owner->logprobs[made] = result->logprob;
    owner->ranks[made] = result->rank;
    memcpy(owner->top + made * top_count, top, top_bytes);
    if (request->params.sampling_mask) {
        memcpy(owner->mask_tokens + owner->mask_starts[made], mask,
               result->mask_count * sizeof(int32_t));
        owner->mask_starts[made + 1] = owner->mask_starts[made] + result->mask_count;
    }
}

static void take_tokens(void *context, size_t rank) {
    fetch *self = context;
    const logits_row *rows = self->schedulers[rank].logits.rows;
    message_buffer *response = executor_response(self->executor, rank);
    for (size_t *index = &self->rows_taken[rank]; message_has_more(response); ++*index)
        if (needs_sampling(rows[*index]))
            take_result(self, rows[*index], response);
}

/* ---- Routed experts, for routing replay in a trainer --------------------------------------- */

/* A position's routing is copied when it first leads to a token, and never again: if the sample is
 * recomputed on other weights, its tokens keep the routing that produced them. */
static sample *routed_sample(logits_row row) {
    sample *owner = (sample *)row.owner;
    bool wanted = row_ends_sequence(row) && owner->request->params.routed_experts &&
                  !owner->failed && sample_charge(owner, 0);
    return wanted ? owner : NULL;
}

static size_t routing_bytes(const fetch *self) {
    return self->config->model.layers * self->config->model.per_token * sizeof(uint16_t);
}

static size_t routings_in_a_message(const fetch *self) {
    return MIB / padded(routing_bytes(self) + 1) + 1;
}

static void ask_for_routing(void *context, size_t rank) {
    const fetch *self = context;
    const scheduler *queue = &self->schedulers[rank];
    message_buffer *message = NULL;
    size_t room = routings_in_a_message(self);
    for (size_t index = 0; index < queue->logits.count; index++) {
        const sample *owner = routed_sample(queue->logits.rows[index]);
        if (!owner)
            continue;
        for (size_t at = owner->live.routed_rows; at < owner->sequence.length && room > 0;
             at++, room--) {
            uint32_t kv_slot = sequence_kv_slot(&owner->sequence, at);
            message = message ? message : executor_begin(self->executor, rank, MESSAGE_ROUTING);
            message_put(message, &kv_slot, sizeof kv_slot);
        }
    }
}

static bool is_routed(const uint16_t *experts, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (experts[i] == NO_EXPERT)
            return false;
    return true;
}

static void take_routing(void *context, size_t rank) {
    const fetch *self = context;
    const scheduler *queue = &self->schedulers[rank];
    message_buffer *from = executor_response(self->executor, rank);
    size_t bytes = routing_bytes(self);
    for (size_t index = 0; index < queue->logits.count; index++) {
        sample *owner = routed_sample(queue->logits.rows[index]);
        if (!owner)
            continue;
        size_t first = owner->live.routed_rows, width = bytes / sizeof *owner->routed, end = first;
        for (; end < owner->sequence.length && (bytes == 0 || message_has_more(from)); end++)
            memcpy(owner->routed + end * width, message_take(from, bytes), bytes);
        /* A router's NaN leaves NO_EXPERT. The logits need not show it: none may be wanted, or a
         * sliding window may have moved past that position. */
        if (is_routed(owner->routed + first * width, (end - first) * width))
            owner->live.routed_rows = end;
        else
            fail_out_of_range(self, owner);
    }
}

berth_status outputs_fetch(const engine_config *config, executor *ranks, const dp_router *router,
                           bool starts_next_step) {
    size_t rows_taken[BERTH_MAX_RANKS];
    memset(rows_taken, 0, router->ranks * sizeof *rows_taken);
    fetch self = {config, ranks, router->schedulers, rows_taken,
                  .starts_next_step = starts_next_step};
    TRY(executor_fetch(ranks, ask_for_tokens, take_tokens, &self));
    return executor_fetch(ranks, ask_for_routing, take_routing, &self);
}

/* ---- Rejected drafts ----------------------------------------------------------------------- */

/* Their pages may have been freed, but are not written before the next step. */
static void ask_for_rejected(void *context, size_t rank) {
    const fetch *self = context;
    logits_list logits = self->schedulers[rank].logits;
    message_buffer *message = NULL;
    size_t room = routings_in_a_message(self);
    for (size_t *index = &self->rows_taken[rank]; *index < logits.count && room > 0; ++*index) {
        if (!logits.rows[*index].is_draft)
            continue;
        message = message ? message : executor_begin(self->executor, rank, MESSAGE_ROUTING);
        message_put(message, &logits.rows[*index].kv_slot, sizeof(uint32_t));
        room--;
    }
}

static void take_rejected(void *context, size_t rank) {
    const fetch *self = context;
    message_buffer *from = executor_response(self->executor, rank);
    while (message_has_more(from))
        executor_uncount(self->executor, message_take(from, routing_bytes(self)));
}

berth_status outputs_uncount_rejected(const engine_config *config, executor *ranks,
                                      const dp_router *router) {
    size_t rows_taken[BERTH_MAX_RANKS];
    memset(rows_taken, 0, router->ranks * sizeof *rows_taken);
    fetch self = {config, ranks, router->schedulers, .rows_taken = rows_taken};
    if (routing_bytes(&self) == 0)
        return BERTH_OK;
    return executor_fetch(ranks, ask_for_rejected, take_rejected, &self);
}
