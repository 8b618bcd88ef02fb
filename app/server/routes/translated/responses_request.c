#include "app/server/routes/translated/responses_request.h"

#include <string.h>

#include "app/server/routes/translated/turns.h"
#include "base/error.h"

static bool is(const char *word, const char *other) {
    return strcmp(word, other) == 0;
}

/* ---- Input items --------------------------------------------------------------------------- */

/* The member `key` of an item is a text, or a list of parts that each hold one. */
static void read_texts(translation *self, json_object *item, size_t index, const char *key,
                       void (*add)(translation *, json_object *text)) {
    json_object *parts = json_member(item, key);
    if (!json_object_is_type(parts, json_type_array))
        add(self, translation_text(self, item, key));
    for (size_t i = 0; i < json_length(parts) && translation_ok(self); i++) {
        json_object *part = json_object_array_get_idx(parts, i);
        translation_at(self, "input[%zu].%s[%zu]", index, key, i);
        translation_is_object(self, part);
        const char *type = translation_name(self, part, "type");
        if (is(type, "refusal"))
            add(self, translation_text(self, part, "refusal"));
        else if (is(type, "input_text") || is(type, "output_text") || is(type, "text") ||
                 is(type, "reasoning_text") || is(type, "summary_text"))
            add(self, translation_text(self, part, "text"));
        else
            translation_refuse_type(self, type, "text");
    }
}

static bool instructs(const char *role) {
    return is(role, "system") || is(role, "developer");
}

static void read_message(translation *self, json_object *item, size_t index) {
    const char *role = translation_name(self, item, "role");
    if (is(role, "assistant"))
        turn_continue(self, role);
    else if (!is(role, "user") && !instructs(role))
        reader_fail(&self->reader, BERTH_INVALID,
                    "role is '%.60s', but must be user, assistant, system or developer", role);
    /* Many templates take one system message, and drop or refuse a second. */
    else if (!instructs(role) || !(turn_is(self, "system") || turn_is(self, "developer")))
        turn_begin(self, role);
    read_texts(self, item, index, "content", turn_add_text);
}

static void read_reasoning_item(translation *self, json_object *item, size_t index) {
    turn_continue(self, "assistant");
    if (json_length(reader_array(&self->reader, item, "content")) > 0)
        read_texts(self, item, index, "content", turn_add_reasoning);
    else if (json_length(reader_array(&self->reader, item, "summary")) > 0)
        read_texts(self, item, index, "summary", turn_add_reasoning);
    else
        translation_allow_only(self, item, "encrypted_content", NULL);
}

static void read_item(translation *self, json_object *item, size_t index) {
    translation_at(self, "input[%zu]", index);
    if (!translation_is_object(self, item))
        return;
    bool is_reference = json_member(item, "id") && !json_member(item, "role");
    const char *type =
        reader_string(&self->reader, item, "type", is_reference ? "item_reference" : "message");
    if (is(type, "message")) {
        read_message(self, item, index);
    } else if (is(type, "reasoning")) {
        read_reasoning_item(self, item, index);
    } else if (is(type, "function_call")) {
        const char *id = translation_name(self, item, "call_id");
        turn_continue(self, "assistant");
        turn_add_call(self, id, item, translation_text(self, item, "arguments"));
    } else if (is(type, "function_call_output")) {
        turn_begin_result(self, translation_name(self, item, "call_id"));
        read_texts(self, item, index, "output", turn_add_text);
    } else {
        translation_refuse_type(self, type,
                                "message, reasoning, function_call and function_call_output");
    }
}

static void read_input(translation *self, const dialect_field *row, json_object *value) {
    if (json_object_is_type(value, json_type_string)) {
        turn_begin(self, "user");
        turn_add_text(self, value);
    } else if (!json_object_is_type(value, json_type_array)) {
        reader_fail(&self->reader, BERTH_INVALID, "%s must be a string or a list of items",
                    row->key);
    }
    for (size_t i = 0; i < json_length(value) && translation_ok(self); i++)
        read_item(self, json_object_array_get_idx(value, i), i);
    turns_finish(self);
}

static void read_instructions(translation *self, const dialect_field *row, json_object *value) {
    if (!json_object_is_type(value, json_type_string))
        reader_fail(&self->reader, BERTH_INVALID, "%s must be a string", row->key);
    if (json_object_get_string_len(value) == 0)
        return;
    turn_begin(self, "system");
    turn_add_text(self, value);
}

/* ---- Tools and the answer's format --------------------------------------------------------- */

static bool is_function(translation *self, json_object *tool) {
    translation_is_object(self, tool);
    const char *type = translation_name(self, tool, "type");
    if (!is(type, "function"))
        translation_refuse_type(self, type, "function");
    return translation_ok(self);
}

static void read_tools(translation *self, const dialect_field *row, json_object *value) {
    if (!json_object_is_type(value, json_type_array))
        reader_fail(&self->reader, BERTH_INVALID, "%s must be a list", row->key);
    json_object *tools = json_length(value) > 0 ? add_list(self, self->body, "tools") : NULL;
    for (size_t i = 0; i < json_length(value) && translation_ok(self); i++) {
        json_object *tool = json_object_array_get_idx(value, i);
        translation_at(self, "tools[%zu]", i);
        if (is_function(self, tool))
            add_tool(self, tools, tool, "parameters");
    }
}

static void read_allowed_tools(translation *self, json_object *value) {
    json_object *choice = add_object(self, self->body, "tool_choice");
    add_word(self, choice, "type", "allowed_tools");
    json_object *allowed = add_object(self, choice, "allowed_tools");
    add_word(self, allowed, "mode", translation_name(self, value, "mode"));
    json_object *given = reader_array(&self->reader, value, "tools");
    json_object *tools = add_list(self, allowed, "tools");
    for (size_t i = 0; i < json_length(given) && translation_ok(self); i++) {
        json_object *tool = json_object_array_get_idx(given, i);
        translation_at(self, "tool_choice.tools[%zu]", i);
        if (is_function(self, tool))
            add_function(self, tools, NULL, tool);
    }
}

static void read_tool_choice(translation *self, const dialect_field *row, json_object *value) {
    translation_at(self, "%s", row->key);
    if (json_object_is_type(value, json_type_string))
        add_shared(self, self->body, "tool_choice", value);
    else if (is(reader_string(&self->reader, value, "type", ""), "allowed_tools"))
        read_allowed_tools(self, value);
    else if (is_function(self, value))
        add_function(self, self->body, "tool_choice", value);
}

static void read_text(translation *self, const dialect_field *row, json_object *value) {
    translation_at(self, "%s", row->key);
    translation_is_object(self, value);
    translation_allow_only(self, value, "verbosity", "medium");
    json_object *format = reader_object(&self->reader, value, "format");
    if (!format)
        return;
    translation_at(self, "%s.format", row->key);
    const char *type = translation_name(self, format, "type");
    if (is(type, "json_schema"))
        add_schema_format(self, format);
    else if (is(type, "json_object"))
        add_shared(self, self->body, "response_format", format);
    else if (!is(type, "text"))
        translation_refuse_type(self, type, "text, json_object and json_schema");
}

/* ---- The rest ------------------------------------------------------------------------------ */

/* The chat reads `effort`. */
static void check_reasoning(translation *self, const dialect_field *row, json_object *value) {
    translation_at(self, "%s", row->key);
    translation_allow_only(self, value, "summary", "auto");
    translation_allow_only(self, value, "generate_summary", "auto");
    translation_allow_only(self, value, "context", "auto");
    translation_allow_only(self, value, "mode", "standard");
}

static void read_length(translation *self, const dialect_field *row, json_object *value) {
    reader_integer(&self->reader, self->body, row->key, 0, 0, INT32_MAX);
    add_shared(self, self->body, "max_tokens", value);
}

static void check_list(translation *self, const dialect_field *row, json_object *value) {
    (void)value;
    reader_array(&self->reader, self->body, row->key);
}

static void check_object(translation *self, const dialect_field *row, json_object *value) {
    (void)value;
    reader_object(&self->reader, self->body, row->key);
}

#define STATELESS "nothing is stored, so send the whole conversation as input"

static const dialect_field fields[] = {
    {"previous_response_id", refuse_field, .reason = STATELESS},
    {"conversation", refuse_field, .reason = STATELESS},
    {"prompt", refuse_field, .reason = STATELESS},
    {"store", refuse_field, "false", .reason = STATELESS},
    {"background", refuse_field, "false", .reason = "nothing is stored"},
    {"truncation", refuse_field, "\"disabled\"", .reason = "no item is ever dropped"},
    {"context_management", refuse_field, .reason = "no item is ever dropped"},
    {"moderation", refuse_field, .reason = "there is no model for it"},
    {"messages", refuse_field, .reason = "this route takes input"},
    {"n", refuse_field, "1", .reason = "a response has one answer"},

    {"instructions", .translate = read_instructions},
    {"input", .translate = read_input},
    {"tools", .translate = read_tools},
    {"tool_choice", .translate = read_tool_choice},
    {"text", .translate = read_text},
    {"reasoning", check_reasoning, .stays = true},
    {"max_output_tokens", read_length, .stays = true},
    {"include", check_list, .stays = true},
    {"metadata", check_object, .stays = true},
    {0},
};

/* Whatever else `include` can name belongs to tools that are refused, or is encrypted reasoning,
 * for which the plain reasoning serves. */
bool responses_wants_text_logprobs(json_object *body) {
    json_object *included = json_member(body, "include");
    for (size_t i = 0; i < json_length(included); i++) {
        json_object *name = json_object_array_get_idx(included, i);
        if (json_object_is_type(name, json_type_string) &&
            is(json_object_get_string(name), "message.output_text.logprobs"))
            return true;
    }
    return !json_member(body, "logprobs") &&
           json_object_get_int(json_member(body, "top_logprobs")) > 0;
}

berth_status responses_translate(http_request *request, berth_error *error) {
    json_object *body = http_body_json(request);
    TRY(translation_run(request, fields, error));
    if (json_member(body, "messages") || json_member(body, "input_ids"))
        return BERTH_OK;
    http_describe_error(request, 0, "input");
    return fail(error, BERTH_INVALID, "the request: input is missing");
}
