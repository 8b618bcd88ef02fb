#include "app/server/routes/generate/request_fields.h"

#include <string.h>

#include "app/server/routes/arguments.h"
#include "base/sizes.h"

static void read_model(generate_params *self, const field *row, json_object *object) {
    const char *name = reader_string(&self->reader, object, row->key, "");
    if (name[0] && !service_has_name(self->served, name))
        reader_fail(&self->reader, BERTH_NOT_FOUND, "model is '%.200s', but this server has '%s'",
                    name, self->served->name);
}

static void read_stream_options(generate_params *self, const field *row, json_object *object) {
    json_object *options = reader_object(&self->reader, object, row->key);
    self->output.usage = reader_boolean(&self->reader, options, "include_usage", false);
    self->output.running_usage =
        reader_boolean(&self->reader, options, "continuous_usage_stats", false);
}

static void read_routing_format(generate_params *self, const field *row, json_object *object) {
    const char *name = reader_string(&self->reader, object, row->key, "");
    if (strcmp(name, "vllm") == 0)
        self->output.routing = ROUTING_NUMPY;
    else if (strcmp(name, "prime-rl") == 0)
        self->output.routing = ROUTING_COMPACT;
    else
        reader_fail(&self->reader, BERTH_INVALID, "%s is '%.60s', but must be vllm or prime-rl",
                    row->key, name);
}

static void read_logprobs_mode(generate_params *self, const field *row, json_object *object) {
    static const char *const names[] = {[BERTH_LOGPROBS_RAW] = "raw_logprobs",
                                        [BERTH_LOGPROBS_TEMPERATURE] = "temperature_logprobs",
                                        [BERTH_LOGPROBS_PROCESSED] = "processed_logprobs"};
    const char *name = reader_string(&self->reader, object, row->key, "");
    for (size_t mode = 0; mode < COUNT_OF(names); mode++)
        if (strcmp(name, names[mode]) == 0) {
            self->sampling.logprobs_mode = (berth_logprobs_mode)mode;
            self->has_logprobs_mode = true;
            return;
        }
    reader_fail(&self->reader, BERTH_INVALID, "%s is '%.60s', but must be %s, %s or %s", row->key,
                name, names[0], names[1], names[2]);
}

static void read_tool_choice(generate_params *self, const field *row, json_object *object) {
    json_object *value = json_member(object, row->key);
    const char *choice = json_for_message(value);
    if (asks_for_something(self, value) && strcmp(choice, "\"auto\"") != 0 &&
        strcmp(choice, "\"none\"") != 0 && strcmp(choice, "\"required\"") != 0 &&
        !json_object_is_type(value, json_type_object))
        reader_fail(&self->reader, BERTH_UNSUPPORTED,
                    "tool_choice is %.60s, but only \"auto\", \"none\", \"required\" and a "
                    "function are supported",
                    choice);
}

/* Anthropic's. Its other members go to the template: see prompt.c. */
static void read_thinking(generate_params *self, const field *row, json_object *object) {
    take_thinking_budget(self, json_member(object, row->key), "budget_tokens");
}

const field request_fields[] = {
    {"model", VLLM, .read = read_model},
    {"request_id", VLLM, read_text, AT(id), .most = 256},
    {"rid", OPENAI | SGLANG, read_text, AT(id), .most = 256},
    {"cache_salt", EVERY, read_text, AT(salt), .most = 4096},
    {"extra_key", OPENAI | SGLANG, read_text, AT(extra_key), .most = 4096},
    {"add_special_tokens", OPENAI, read_flag, AT(add_special)},
    {"truncate_prompt_tokens", OPENAI, read_limit, AT(prompt_limit), 1, INT32_MAX},
    {"stream", EVERY, read_flag, AT(output.streamed)},
    {"stream_options", VLLM, .read = read_stream_options},

    {"echo", COMPLETIONS, read_flag, AT(output.echo)},
    {"logprobs", CHAT, read_flag, AT(with_logprobs)},
    {"top_logprobs", CHAT, read_top_count, AT(output.logprobs)},
    {"return_logprob", SGLANG, read_flag, AT(with_logprobs)},
    {"top_logprobs_num", SGLANG, read_top_count, AT(output.logprobs)},
    {"logprob_start_len", SGLANG, read_limit, AT(output.prompt_start), 0, INT32_MAX},
    {"return_text_in_logprobs", SGLANG, read_flag, AT(output.text_in_logprobs)},
    {"return_token_ids", OPENAI, read_flag, AT(output.token_ids)},
    {"return_token_ids", INFERENCE, read_flag, AT(output.prompt_token_ids)},
    {"return_token_ranks", COMPLETIONS, read_flag, AT(output.token_ranks)},
    {"return_prompt_token_ids", CHAT | SGLANG, read_flag, AT(output.prompt_ids_in_choice)},
    {"return_tokens_as_token_ids", OPENAI, read_flag, AT(output.tokens_as_ids)},
    {"return_meta_info", CHAT, read_flag, AT(output.meta_info)},
    {"return_sampling_mask", EVERY, read_flag, AT(output.mask)},
    {"return_routed_experts", OPENAI | SGLANG, read_flag, AT(raw_routing)},
    {"routed_experts_start_len", OPENAI | SGLANG, read_count, AT(output.routing_start), 0,
     INT32_MAX},
    {"logprobs_mode", VLLM, .read = read_logprobs_mode},
    {"routed_experts_format", VLLM, .read = read_routing_format},

    {"tool_choice", CHAT, .read = read_tool_choice},
    {"parallel_tool_calls", CHAT, read_flag, AT(output.parallel_calls)},
    {"include_reasoning", CHAT, read_flag, AT(output.reasoning)},
    {"thinking", CHAT, .read = read_thinking},
    {"max_thinking_tokens", SGLANG, .read = read_thinking_budget},

    {"truncation_side", OPENAI, refuse, .harmless = "\"left\""},
    {"modalities", CHAT, refuse, .harmless = "[\"text\"]"},
    {"function_call", CHAT, refuse, .harmless = "\"none\""},
    {"separate_reasoning", CHAT, refuse, .harmless = "true"},
    {"output_mode", INFERENCE, refuse, .harmless = "\"tokens\""},
    {"bidir_prefix_len", SGLANG, refuse, .harmless = "-1"},
    {"task", CHAT, .read = refuse},
    {"functions", CHAT, .read = refuse},
    {"audio", CHAT, .read = refuse},
    {"web_search_options", CHAT, .read = refuse_any_object},
    {"echo", CHAT, .read = refuse},
    {"suffix", COMPLETIONS, .read = refuse},
    {"prompt_embeds", COMPLETIONS, .read = refuse},
    {"features", INFERENCE, .read = refuse},
    {"content_parts", INFERENCE, .read = refuse},
    {"encode_media_fragment", INFERENCE, .read = refuse},
    {"kv_transfer_params", VLLM, .read = refuse},
    {"ec_transfer_params", VLLM, .read = refuse},
    {"positional_embed_overrides", SGLANG, .read = refuse},
    {"decision_layout", SGLANG, .read = refuse},
    {"multi_item_delimiter_indices", SGLANG, .read = refuse},
    {"token_indices_to_pool", SGLANG, .read = refuse},
    {"watermark", SGLANG, .read = refuse},
    {"lora_id", SGLANG, .read = refuse},
    {"input_embeds", SGLANG, .read = refuse},
    {"image_data", SGLANG, .read = refuse},
    {"audio_data", SGLANG, .read = refuse},
    {"video_data", SGLANG, .read = refuse},
    {"token_ids_logprob", SGLANG, .read = refuse},
    {"sampling_logprobs_mode", CHAT | SGLANG, refuse, .harmless = "\"selected\""},
    {"session_params", OPENAI | SGLANG, .read = refuse},
    {"lora_path", OPENAI | SGLANG, .read = refuse},
    {"custom_logit_processor", OPENAI | SGLANG, .read = refuse},

    /* A client that asks for one of these would look for it in the reply. */
    {"return_hidden_states", OPENAI | SGLANG, .read = refuse},
    {"return_weight_versions", OPENAI, .read = refuse},
    {"return_prompt_text", CHAT, .read = refuse},
    {"return_prompt_features", INFERENCE, .read = refuse},
    {"return_input_ids_in_sglext", CHAT, .read = refuse},
    {"return_output_ids_in_sglext", CHAT, .read = refuse},
    {"return_flat_raw_top_logprobs", SGLANG, .read = refuse},
    {"return_flat_raw_output_top_logprobs", CHAT | SGLANG, .read = refuse},
    {"return_flat_raw_sampling_mask", CHAT | SGLANG, .read = refuse},
    {"return_indexer_topk", SGLANG, .read = refuse},
    {"return_entropy", SGLANG, .read = refuse},
    {"token_ids_logprob_rows", SGLANG, .read = refuse},
    {0},
};
