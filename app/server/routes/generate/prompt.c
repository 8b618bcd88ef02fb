#include "app/server/routes/generate/prompt.h"

#include <stdlib.h>
#include <string.h>

#include "app/server/routes/arguments.h"
#include "app/server/routes/generate/reply_limit.h"
#include "base/error.h"
#include "base/sizes.h"

static berth_status require_tokenizer(const service *served, berth_error *error) {
    if (served->tokenizer)
        return BERTH_OK;
    return fail(error, BERTH_UNSUPPORTED,
                "%s has no tokenizer.json, nor Kimi's tiktoken.model with its "
                "tokenizer_config.json, so it takes and gives token ids only",
                served->name);
}

/* Text that a template has rendered starts with its own BOS, and a second one hurts the model. */
static berth_status drop_second_start(job_prompt *self, const service *served, berth_error *error) {
    if (self->count < 2 || self->tokens[0] != self->tokens[1])
        return BERTH_OK;
    int32_t *added = NULL;
    size_t count = 0;
    TRY(berth_encode(served->tokenizer, "", 0, true, &added, &count, error));
    if (count > 0 && added[0] == self->tokens[0])
        memmove(self->tokens, self->tokens + 1, --self->count * sizeof *self->tokens);
    berth_free(added);
    return BERTH_OK;
}

/* The limit is one token more than the prompt may have, since a doubled BOS is dropped afterwards.
 * With truncation it is one more again, so that prompt_truncate sees that something was cut, and
 * drops the text. */
static berth_status encode(job_prompt *self, http_request *request, const char *text, size_t length,
                           prompt_encoding how, berth_error *error) {
    const service *served = http_service(request);
    size_t context = served->info.max_model_len;
    reservation scratch = http_reservation(request, STAGE_QUEUEING);
    berth_encoding options = {.size = sizeof options,
                              .add_special = how.add_special,
                              .truncate = how.kept_tokens <= context,
                              .meter = reservation_meter(&scratch)};
    if (how.must_fit)
        options.max_tokens = options.truncate ? how.kept_tokens + 2 : context + how.add_special;
    berth_status status = berth_encode_within(served->tokenizer, text, length, &options,
                                              &self->tokens, &self->count, error);
    reservation_clear(&scratch);
    if (status == BERTH_INVALID && how.must_fit)
        error_prefix(error, "the prompt can't be encoded within the max_model_len of %zu", context);
    TRY(status);
    TRY(http_reserve_scratch(request, self->count * sizeof *self->tokens, error));
    return how.add_special ? drop_second_start(self, served, error) : BERTH_OK;
}

static berth_status take_text(job_prompt *self, http_request *request, json_object *value,
                              prompt_encoding how, berth_error *error) {
    const char *text = json_object_get_string(value);
    size_t length = (size_t)json_object_get_string_len(value);
    TRY(require_tokenizer(http_service(request), error));
    TRY(encode(self, request, text, length, how, error));
    if (!how.keeps_text || self->count > how.kept_tokens)
        return BERTH_OK;
    TRY(http_reserve_scratch(request, length, error));
    buffer copy = {0};
    buffer_append(&copy, text, length);
    self->text = buffer_take(&copy);
    self->length = length;
    return self->text ? BERTH_OK : fail_memory(error, "the prompt");
}

size_t prompt_batch_size(json_object *value) {
    json_object *first = json_length(value) > 0 ? json_object_array_get_idx(value, 0) : NULL;
    bool nested =
        json_object_is_type(first, json_type_array) || json_object_is_type(first, json_type_string);
    return nested ? json_length(value) : 0;
}

berth_status prompt_read(job_prompt *self, http_request *request, json_object *value,
                         const char *name, unsigned forms, prompt_encoding how,
                         berth_error *error) {
    if (!value)
        return fail(error, BERTH_INVALID, "the request: %s is missing", name);
    if ((forms & AS_TEXT) && json_object_is_type(value, json_type_string))
        return take_text(self, request, value, how, error);
    if (forms == AS_TEXT || ((forms & AS_TEXT) && !json_object_is_type(value, json_type_array)))
        return fail(error, BERTH_INVALID, "the request: %s is of type %s, but must be a string%s",
                    name, json_type_to_name(json_object_get_type(value)),
                    forms == AS_TEXT ? "" : " or a list of token ids");
    json_reader reader = {.source = "the request", .error = error};
    buffer read = {0};
    TRY(http_reserve_scratch(request, json_length(value) * sizeof *self->tokens, error));
    reader_token_list(&reader, value, name, http_service(request)->info.vocabulary, &read);
    self->count = read.length / sizeof *self->tokens;
    self->tokens = (int32_t *)buffer_take(&read);
    return self->tokens ? reader.status : fail_memory(error, name);
}

/* Takes `value`. What the request has put there already wins. */
static bool add_default(json_object *object, const char *key, json_object *value) {
    if (value && !json_member(object, key) && json_object_object_add(object, key, value) == 0)
        return true;
    json_object_put(value);
    return json_member(object, key) != NULL;
}

typedef struct reasoning_wish {
    const char *effort; /* or NULL */
    bool has_switch, enabled;
} reasoning_wish;

/* OpenAI's reasoning_effort, and the `reasoning` and `thinking` objects that SGLang takes. Each
 * outranks the one before. */
static reasoning_wish read_reasoning(json_reader *reader, json_object *body) {
    json_object *reasoning = reader_object(reader, body, "reasoning");
    json_object *thinking = reader_object(reader, body, "thinking");
    const char *effort = reader_string(reader, body, "reasoning_effort", NULL);
    effort = reader_string(reader, reasoning, "effort", effort);
    effort = reader_string(reader, thinking, "effort", effort);
    const char *type = reader_string(reader, thinking, "type", NULL);
    bool none = effort && strcmp(effort, "none") == 0;
    bool enabled = reader_boolean(reader, reasoning, "enabled", true) && !none;
    return (reasoning_wish){effort, thinking || json_member(reasoning, "enabled") || none,
                            type ? strcmp(type, "disabled") != 0 : enabled};
}

/* Some templates read reasoning_effort. Qwen's and GLM's switch is enable_thinking, and DeepSeek's
 * and Kimi's is thinking. */
static berth_status pass_on_reasoning(json_object *body, berth_error *error) {
    json_reader reader = {.source = "the request", .error = error};
    reasoning_wish wish = read_reasoning(&reader, body);
    reader_object(&reader, body, "chat_template_kwargs");
    if ((!wish.effort && !wish.has_switch) || reader.status != BERTH_OK)
        return reader.status;
    bool added = add_default(body, "chat_template_kwargs", json_object_new_object());
    json_object *variables = json_member(body, "chat_template_kwargs");
    if (added && wish.effort)
        added = add_default(variables, "reasoning_effort", json_object_new_string(wish.effort));
    if (added && wish.has_switch)
        added = add_default(variables, "enable_thinking", json_object_new_boolean(wish.enabled)) &&
                add_default(variables, "thinking", json_object_new_boolean(wish.enabled));
    return added ? BERTH_OK : fail_memory(error, "the chat request");
}

/* A tool call's arguments are JSON inside a string, and templates get them parsed. */
static size_t argument_tree_bytes(json_object *messages) {
    size_t bytes = 0;
    for (size_t i = 0; i < json_length(messages); i++) {
        json_object *calls = json_member(json_object_array_get_idx(messages, i), "tool_calls");
        for (size_t j = 0; j < json_length(calls); j++) {
            json_object *made = json_object_array_get_idx(calls, j);
            json_object *function = json_member(made, "function");
            json_object *text = json_member(function ? function : made, "arguments");
            if (json_object_is_type(text, json_type_string))
                bytes += json_tree_bytes(json_object_get_string(text),
                                         (size_t)json_object_get_string_len(text));
        }
    }
    return bytes;
}

berth_status prompt_serialize_chat(http_request *request, const char **json, size_t *length,
                                   berth_error *error) {
    json_object *body = http_body_json(request);
    *json = json_object_to_json_string_length(body, JSON_C_TO_STRING_PLAIN, length);
    if (!*json)
        return fail_memory(error, "the chat request");
    size_t needed = size_add(size_multiply(json_tree_bytes(*json, *length), 2),
                             argument_tree_bytes(json_member(body, "messages")));
    return http_reserve_json_tree(request, needed, "the chat and its calls' arguments", error);
}

/* A Jinja template is a program, which could take time and memory from other requests. */
berth_status prompt_check_template(http_request *request, berth_error *error) {
    if (http_service(request)->trusts_templates ||
        !json_member(http_body_json(request), "chat_template"))
        return BERTH_OK;
    http_describe_error(request, 0, "chat_template");
    return fail(error, BERTH_INVALID,
                "the request has its own chat_template, which needs a server that was started "
                "with --trust-request-chat-template");
}

typedef struct template_allowance {
    reservation scratch;
    size_t most;
} template_allowance;

static berth_status charge_template(void *context, size_t bytes, berth_error *error) {
    template_allowance *self = context;
    if (size_add(atomic_load(&self->scratch.bytes), bytes) > self->most)
        return fail(error, BERTH_INVALID,
                    "the request's chat_template needs more than %zu bytes of memory, the limit "
                    "for a request of its size",
                    self->most);
    return reservation_add(&self->scratch, bytes, error);
}

berth_status prompt_render(job_prompt *self, http_request *request, prompt_encoding how,
                           berth_error *error) {
    const service *served = http_service(request);
    TRY(require_tokenizer(served, error));
    TRY(prompt_check_template(request, error));
    TRY(pass_on_reasoning(http_body_json(request), error));
    const char *json = NULL;
    size_t length = 0;
    TRY(prompt_serialize_chat(request, &json, &length, error));
    /* A request's own template gets memory in proportion to the request. Small requests share a
     * thread pool, and one that expanded to many megabytes would hold up the others. */
    bool is_own = json_member(http_body_json(request), "chat_template") != NULL;
    template_allowance allowance = {http_reservation(request, STAGE_QUEUEING),
                                    is_own ? 8 * MIB + 64 * length : SIZE_MAX};
    berth_meter meter = {charge_template, &allowance};
    berth_status status = berth_chat_render_within(served->chat, json, length, &meter, &self->text,
                                                   &self->length, error);
    reservation_clear(&allowance.scratch);
    TRY(status);
    TRY(http_reserve_scratch(request, self->length, error));
    return encode(self, request, self->text, self->length, how, error);
}

berth_status prompt_decode(job_prompt *self, http_request *request, berth_error *error) {
    const service *served = http_service(request);
    TRY(require_tokenizer(served, error));
    if (self->text)
        return BERTH_OK;
    size_t bytes = 0;
    for (size_t i = 0; i < self->count; i++)
        bytes += berth_token_bytes(served->tokenizer, self->tokens[i], NULL, 0);
    if (bytes > reply_limit(served))
        return fail(error, BERTH_INVALID,
                    "%zu tokens stand for %zu bytes of text, past the limit of %zu; send fewer",
                    self->count, bytes, reply_limit(served));
    TRY(http_reserve_scratch(request, bytes, error));
    return berth_decode(served->tokenizer, self->tokens, self->count, false, &self->text,
                        &self->length, error);
}

void prompt_truncate(job_prompt *self, size_t count) {
    if (self->count <= count)
        return;
    memmove(self->tokens, self->tokens + self->count - count, count * sizeof *self->tokens);
    self->count = count;
    /* A request may wait for long, and what was cut off can be many times the context. */
    int32_t *kept = realloc(self->tokens, size_max(count, 1) * sizeof *kept);
    self->tokens = kept ? kept : self->tokens;
    prompt_drop_text(self);
}

void prompt_drop_text(job_prompt *self) {
    berth_free(self->text);
    self->text = NULL;
    self->length = 0;
}

void prompt_free(job_prompt *self) {
    berth_free(self->tokens);
    berth_free(self->text);
}
