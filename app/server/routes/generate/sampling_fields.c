#include "app/server/routes/generate/sampling_fields.h"

#include <stdlib.h>
#include <string.h>

#include "app/common/sampling.h"
#include "app/server/routes/arguments.h"
#include "app/server/routes/generate/constraint_fields.h"
#include "base/error.h"

void sampling_fields_default(generate_params *self) {
    berth_sampling_field about;
    for (size_t i = 0; sampling_field_at(i, &about); i++) {
        double suggested = sampling_suggestion(&about, &self->served->info, about.fallback);
        sampling_store(&about, self->endpoint & OPENAI ? suggested : about.fallback,
                       &self->sampling);
    }
    self->sampling.max_tokens =
        BERTH_REST_OF_CONTEXT; /* params_sampling has each route's default */
}

/* Trainers draw seeds of 64 bits, which a double would round. vLLM takes -1 for none. */
static void read_seed(generate_params *self, const char *key, json_object *object) {
    json_object *value = json_member(object, key);
    int64_t seed = json_object_is_type(value, json_type_int)
                       ? json_object_get_int64(value)
                       : reader_integer(&self->reader, object, key, 0, INT64_MIN, INT64_MAX);
    self->sampling.seed = seed == INT64_MAX ? json_object_get_uint64(value) : (uint64_t)seed;
    self->sampling.has_seed = seed != -1 || self->endpoint == SGLANG;
}

static void add_stop_string(generate_params *self, json_object *value) {
    const char *text =
        json_object_is_type(value, json_type_string) ? json_object_get_string(value) : "";
    size_t length = strlen(text);
    if (length == 0 || length > BERTH_MAX_STOP_BYTES ||
        length != (size_t)json_object_get_string_len(value))
        reader_fail(&self->reader, BERTH_INVALID,
                    "stop has %.60s, but takes strings of 1 to %d bytes without a NUL",
                    json_for_message(value), BERTH_MAX_STOP_BYTES);
    buffer_append(&self->strings, &text, sizeof text);
}

static void read_stop_strings(generate_params *self, const char *key, json_object *object) {
    json_object *stops = self->stop_strings = json_member(object, key);
    if (json_length(stops) > BERTH_MAX_STOP_STRINGS)
        reader_fail(&self->reader, BERTH_INVALID, "stop has %zu strings, but can have at most %d",
                    json_length(stops), BERTH_MAX_STOP_STRINGS);
    if (!json_object_is_type(stops, json_type_array))
        add_stop_string(self, stops);
    for (size_t i = 0; i < json_length(stops) && self->reader.status == BERTH_OK; i++)
        add_stop_string(self, json_object_array_get_idx(stops, i));
    self->sampling.stop_strings = (const char *const *)self->strings.data;
    self->sampling.stop_string_count = self->strings.length / sizeof(const char *);
}

static void read_stop_tokens(generate_params *self, const char *key, json_object *object) {
    self->stop_tokens = json_member(object, key);
    reader_token_list(&self->reader, self->stop_tokens, key, self->served->info.vocabulary,
                      &self->tokens);
    self->sampling.stop_tokens = (const int32_t *)self->tokens.data;
    self->sampling.stop_token_count = self->tokens.length / sizeof(int32_t);
}

static void read_logit_bias(generate_params *self, const char *key,
                            const berth_sampling_field *about, json_object *object) {
    json_object *biases = reader_object(&self->reader, object, key);
    size_t vocabulary = self->served->info.vocabulary;
    if (!biases)
        return;
    json_reader inside = {.source = key, .error = self->reader.error};
    for (struct lh_entry *entry = json_object_get_object(biases)->head;
         entry && inside.status == BERTH_OK; entry = entry->next) {
        const char *id = entry->k;
        char *end = NULL;
        unsigned long token = strtoul(id, &end, 10);
        if (id[0] < '0' || id[0] > '9' || *end || token >= vocabulary)
            reader_fail(&inside, BERTH_INVALID, "the key '%.60s' is not a token id from 0 to %zu",
                        id, vocabulary - 1);
        berth_token_value bias = {(int32_t)token,
                                  (float)reader_number(&inside, biases, id, 0, -1e30, about->most)};
        buffer_append(&self->biases, &bias, sizeof bias);
    }
    self->reader.status = inside.status;
    self->sampling.logit_bias = (const berth_token_value *)self->biases.data;
    self->sampling.logit_bias_count = self->biases.length / sizeof(berth_token_value);
}

static void read_allowed_tokens(generate_params *self, const char *key, json_object *object) {
    reader_token_list(&self->reader, json_member(object, key), key, self->served->info.vocabulary,
                      &self->allowed);
    self->sampling.allowed_tokens = (const int32_t *)self->allowed.data;
    self->sampling.allowed_token_count = self->allowed.length / sizeof(int32_t);
    if (self->allowed.length == 0)
        reader_fail(&self->reader, BERTH_INVALID, "%s is empty, which leaves no token", key);
}

static double read_number(generate_params *self, const char *key, const berth_sampling_field *about,
                          json_object *object) {
    if (about->kind == BERTH_FIELD_SWITCH)
        return reader_boolean(&self->reader, object, key, false);
    if (about->kind == BERTH_FIELD_REAL)
        return reader_number(&self->reader, object, key, 0, about->least, about->most);
    int64_t least = (int64_t)about->least;
    if (least < 0) { /* -1 turns it off, and so does 0 except for SGLang */
        if (is_minus_one(json_member(object, key)))
            return 0;
        least = self->endpoint == SGLANG;
    }
    return (double)reader_integer(&self->reader, object, key, 0, least, (int64_t)about->most);
}

static void read_described(generate_params *self, const char *key,
                           const berth_sampling_field *about, json_object *object) {
    switch (about->kind) {
    case BERTH_FIELD_SWITCH:
    case BERTH_FIELD_COUNT:
    case BERTH_FIELD_REAL:
        sampling_store(about, read_number(self, key, about, object), &self->sampling);
        break;
    case BERTH_FIELD_SEED:
        read_seed(self, key, object);
        break;
    case BERTH_FIELD_BIASES:
        read_logit_bias(self, key, about, object);
        break;
    case BERTH_FIELD_ALLOWED_TOKENS:
        read_allowed_tokens(self, key, object);
        break;
    case BERTH_FIELD_STOP_STRINGS:
        read_stop_strings(self, key, object);
        break;
    case BERTH_FIELD_STOP_TOKENS:
        read_stop_tokens(self, key, object);
        break;
    }
    if (self->strings.failed || self->biases.failed)
        reader_fail(&self->reader, BERTH_NO_MEMORY, "out of memory for %s", key);
}

static void read_alias(generate_params *self, const field *row, json_object *object) {
    berth_sampling_field about;
    for (size_t i = 0; sampling_field_at(i, &about); i++)
        if (strcmp(about.name, row->same_as) == 0)
            read_described(self, row->key, &about, object);
}

static void read_best_of(generate_params *self, const field *row, json_object *object) {
    size_t candidates = (size_t)reader_integer(&self->reader, object, row->key, 0, 1, INT32_MAX);
    if (candidates > self->sampling.n)
        reader_fail(&self->reader, BERTH_UNSUPPORTED,
                    "best_of is %zu, but more than n (%zu) is not supported", candidates,
                    self->sampling.n);
}

static void read_routing_start(generate_params *self, const field *row, json_object *object) {
    read_count(self, row, object);
    if (self->output.routing == ROUTING_NONE)
        self->output.routing = params_default_routing(self);
}

static void read_custom_params(generate_params *self, const field *row, json_object *object) {
    json_object *custom = reader_object(&self->reader, object, row->key);
    if (self->endpoint == SGLANG)
        self->output.packed_mask =
            reader_boolean(&self->reader, custom, "return_top_p_token_ids", false);
    take_thinking_budget(self, custom, "thinking_budget");
}

static void read_logprob_tokens(generate_params *self, const field *row, json_object *object) {
    json_object *tokens = json_member(object, row->key);
    if (json_length(tokens) > self->served->limits.logprobs)
        reader_fail(&self->reader, BERTH_INVALID, "%s has %zu entries; the limit is %zu", row->key,
                    json_length(tokens), self->served->limits.logprobs);
    reader_token_list(&self->reader, tokens, row->key, self->served->info.vocabulary,
                      &self->listed);
    self->sampling.logprob_tokens = (const int32_t *)self->listed.data;
    self->sampling.logprob_token_count = self->output.listed_tokens =
        self->listed.length / sizeof(int32_t);
}

/* Those that only the server has: names on single routes, what to report, and what is refused. */
static const field server_fields[] = {
    {"max_completion_tokens", CHAT, read_alias, .same_as = "max_tokens"},
    {"no_stop_trim", OPENAI, read_alias, .same_as = "include_stop_str_in_output"},
    {"best_of", VLLM, .read = read_best_of},
    {"use_remaining_context", SGLANG, read_flag, AT(fills_context)},

    {"logprobs", COMPLETIONS | INFERENCE, read_top_count, AT(output.logprobs)},
    {"prompt_logprobs", VLLM, read_top_count, AT(output.prompt_logprobs)},
    {"prompt_logprob_start", VLLM, read_count, AT(output.unscored_rows), 0, INT32_MAX},
    {"routed_experts_prompt_start", VLLM, read_routing_start, AT(output.routing_start), 0,
     INT32_MAX},
    {"logprob_token_ids", VLLM, .read = read_logprob_tokens},
    {"thinking_token_budget", EVERY, .read = read_thinking_budget},
    {"custom_params", OPENAI | SGLANG, .read = read_custom_params},

    {"watermark", OPENAI | SGLANG, .read = refuse},
    {"stop_regex", OPENAI | SGLANG, .read = refuse},
    {"use_beam_search", VLLM, .read = refuse},
    {"logits_processors", VLLM, .read = refuse},
    {"repetition_detection", VLLM, .read = refuse},
    {"prompt_logprob_token_ids", VLLM, .read = refuse},
    {"trace_decode_token_ids", VLLM, .read = refuse},
    {"beam_width", EVERY, refuse, .harmless = "1"},

    /* vLLM's names. Ignoring them would leave /generate unseeded, unbounded or unconstrained. */
    {"max_tokens", SGLANG, .read = refuse},
    {"min_tokens", SGLANG, .read = refuse},
    {"seed", SGLANG, .read = refuse},
    {"allowed_token_ids", SGLANG, .read = refuse},
    {"bad_words", SGLANG, .read = refuse},
    {"include_stop_str_in_output", SGLANG, .read = refuse},
    {0},
};

const char *sampling_fields_read(generate_params *self, json_object *object) {
    berth_sampling_field about;
    for (size_t i = 0; sampling_field_at(i, &about); i++) {
        const char *key = self->endpoint == SGLANG ? about.sglang_name : about.name;
        if (key && json_member(object, key))
            read_described(self, key, &about, object);
        if (self->reader.status != BERTH_OK)
            return key;
    }
    const char *failed = fields_read(self, server_fields, object);
    return failed ? failed : fields_read(self, constraint_fields, object);
}
