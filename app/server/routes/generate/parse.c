#include "app/server/routes/generate/parse.h"

#include <string.h>

#include "app/server/routes/generate/request_fields.h"
#include "app/server/routes/generate/sampling_fields.h"
#include "base/error.h"
#include "base/sizes.h"

static generate_params defaults(const service *served, endpoint where) {
    generate_params self = {
        .served = served,
        .endpoint = where,
        .sampling.size = sizeof self.sampling,
        .output = {.logprobs = NOT_ASKED,
                   .prompt_logprobs = NOT_ASKED,
                   .prompt_start = NOT_ASKED,
                   .token_ids = where == INFERENCE,
                   .tokens_as_ids = where == INFERENCE || (where & OPENAI && served->tokens_as_ids),
                   .reasoning = true,
                   .parallel_calls = true},
        .add_special = where != CHAT};
    sampling_fields_default(&self);
    if (where != SGLANG && served->return_routed_experts)
        self.output.routing = params_default_routing(&self);
    return self;
}

/* Names the field that failed, if one did, in the error's `param`. */
static berth_status outcome(const generate_params *self, http_request *request, const char *key) {
    berth_status status = self->reader.status;
    if (key)
        http_describe_error(request, status == BERTH_NOT_FOUND ? HTTP_NOT_FOUND : 0, key);
    return status;
}

static size_t or_zero(size_t count) {
    return count == NOT_ASKED ? 0 : count;
}

/* Chat and SGLang ask for logprobs with a flag, and give the length of the lists apart. */
static berth_status resolve_logprobs(generate_params *self, berth_error *error) {
    output_options *wanted = &self->output;
    if (self->endpoint == CHAT && !self->with_logprobs && or_zero(wanted->logprobs) > 0)
        return fail(error, BERTH_INVALID, "top_logprobs is %zu, but logprobs is not true",
                    wanted->logprobs);
    if (self->endpoint & (CHAT | SGLANG))
        wanted->logprobs = self->with_logprobs ? or_zero(wanted->logprobs) : NOT_ASKED;
    if (wanted->listed_tokens > 0 && wanted->logprobs == NOT_ASKED) {
        if (self->endpoint != INFERENCE)
            return fail(error, BERTH_INVALID, "logprob_token_ids is given, but logprobs is not");
        wanted->logprobs = 0;
    }
    if (wanted->logprobs == NOT_ASKED)
        wanted->prompt_start = NOT_ASKED;

    berth_sampling *rules = &self->sampling;
    rules->top_logprobs = size_max(or_zero(wanted->logprobs), or_zero(wanted->prompt_logprobs));
    rules->top_logprobs = size_max(rules->top_logprobs, wanted->listed_tokens);
    rules->prompt_logprobs = wanted->prompt_logprobs != NOT_ASKED ||
                             wanted->prompt_start != NOT_ASKED ||
                             (wanted->echo && wanted->logprobs != NOT_ASKED);
    if (self->has_logprobs_mode)
        return BERTH_OK;
    /* SGLang's clients that replay the mask train on the probabilities within it. */
    if (self->endpoint == SGLANG && (wanted->mask || wanted->packed_mask))
        rules->logprobs_mode = BERTH_LOGPROBS_PROCESSED;
    else if (self->served->has_logprobs_mode)
        rules->logprobs_mode = self->served->logprobs_mode;
    else if (self->endpoint == SGLANG)
        rules->logprobs_mode = BERTH_LOGPROBS_TEMPERATURE;
    return BERTH_OK;
}

static void resolve_replay(generate_params *self) {
    berth_sampling *rules = &self->sampling;
    bool filtered = rules->top_k > 0 || rules->min_p > 0 ||
                    (rules->top_p > 0 && rules->top_p < 1) || rules->structured_outputs;
    if (self->endpoint == INFERENCE && self->served->return_sampling_mask && filtered)
        self->output.mask = true;
    rules->sampling_mask = self->output.mask || self->output.packed_mask;
    if (self->raw_routing)
        self->output.routing = ROUTING_RAW;
    rules->routed_experts = self->output.routing != ROUTING_NONE && self->served->info.experts > 0;
}

static berth_status resolve_salt(generate_params *self, berth_error *error) {
    self->sampling.cache_salt = self->salt;
    if (!self->extra_key)
        return BERTH_OK;
    const char *salt = self->salt ? self->salt : "";
    buffer_format(&self->joined_salt, "%zu:%s%s", strlen(salt), salt, self->extra_key);
    self->sampling.cache_salt = self->joined_salt.data;
    return self->joined_salt.failed ? fail_memory(error, "the request") : BERTH_OK;
}

static berth_status resolve(generate_params *self, berth_error *error) {
    self->output.prompt_token_ids |= self->output.token_ids && self->endpoint != INFERENCE;
    self->output.tokens_as_ids |= !self->served->tokenizer;
    resolve_replay(self);
    TRY(resolve_logprobs(self, error));
    return resolve_salt(self, error);
}

static berth_status read_fields(generate_params *self, http_request *request, json_object *body,
                                berth_error *error) {
    self->reader = (json_reader){.source = "the request", .error = error};
    json_object *sampling = body;
    if (self->endpoint == INFERENCE)
        reader_require(&self->reader, body, "sampling_params");
    if (self->endpoint & (INFERENCE | SGLANG))
        sampling = reader_object(&self->reader, body, "sampling_params");
    TRY(outcome(self, request, fields_read(self, request_fields, body)));
    if (!sampling)
        return BERTH_OK;
    if (sampling != body)
        self->reader.source = "sampling_params";
    return outcome(self, request, sampling_fields_read(self, sampling));
}

berth_status params_read_shared(generate_params *shared, http_request *request, endpoint where,
                                json_object *body, berth_error *error) {
    *shared = defaults(http_service(request), where);
    return read_fields(shared, request, body, error);
}

berth_status params_read_own(generate_params *self, const generate_params *shared,
                             http_request *request, json_object *own, berth_error *error) {
    *self = *shared;
    self->strings = self->tokens = self->biases = (buffer){0};
    self->allowed = self->listed = self->bad_words = self->constraint = (buffer){0};
    TRY(read_fields(self, request, own, error));
    return resolve(self, error);
}

berth_status params_read(generate_params *self, http_request *request, endpoint where,
                         json_object *body, berth_error *error) {
    TRY(params_read_shared(self, request, where, body, error));
    return resolve(self, error);
}
