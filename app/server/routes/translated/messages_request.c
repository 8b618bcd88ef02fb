#include "app/server/routes/translated/messages_request.h"

#include <string.h>

#include "app/server/routes/translated/turns.h"

static bool is(const char *word, const char *other) {
    return strcmp(word, other) == 0;
}

/* ---- Messages and their blocks ------------------------------------------------------------- */

/* The text of a block that must be of that type. */
static json_object *text_of(translation *self, json_object *block) {
    translation_is_object(self, block);
    const char *type = translation_name(self, block, "type");
    if (!is(type, "text"))
        translation_refuse_type(self, type, "text");
    return translation_text(self, block, "text");
}

/* Claude Code opens its system prompt with a block for Anthropic's billing, which is not meant for
 * the model. It differs in every request, so nothing after it would be a prefix hit. */
static void add_system_text(translation *self, json_object *text) {
    static const char billing[] = "x-anthropic-billing-header:";
    if (json_object_get_string_len(text) == 0 ||
        strncmp(json_object_get_string(text), billing, strlen(billing)) == 0)
        return;
    turn_continue(self, "system");
    turn_add_text(self, text);
}

static void read_system(translation *self, const dialect_field *row, json_object *value) {
    if (json_object_is_type(value, json_type_string)) {
        if (json_object_get_string_len(value) > 0) {
            turn_begin(self, "system");
            turn_add_text(self, value);
        }
    } else if (!json_object_is_type(value, json_type_array)) {
        reader_fail(&self->reader, BERTH_INVALID, "%s must be a string or a list of blocks",
                    row->key);
    }
    for (size_t i = 0; i < json_length(value) && translation_ok(self); i++) {
        translation_at(self, "%s[%zu]", row->key, i);
        add_system_text(self, text_of(self, json_object_array_get_idx(value, i)));
    }
}

static void read_result(translation *self, json_object *block, size_t message, size_t index) {
    turn_begin_result(self, translation_name(self, block, "tool_use_id"));
    if (reader_boolean(&self->reader, block, "is_error", false))
        add_flag(self, self->turn, "is_error", true);
    json_object *content = json_member(block, "content");
    if (content && !json_object_is_type(content, json_type_array))
        turn_add_text(self, translation_text(self, block, "content"));
    for (size_t i = 0; i < json_length(content) && translation_ok(self); i++) {
        translation_at(self, "messages[%zu].content[%zu].content[%zu]", message, index, i);
        turn_add_text(self, text_of(self, json_object_array_get_idx(content, i)));
    }
}

static void read_block(translation *self, json_object *block, const char *role, size_t message,
                       size_t index) {
    translation_at(self, "messages[%zu].content[%zu]", message, index);
    translation_is_object(self, block);
    const char *type = translation_name(self, block, "type");
    bool by_user = is(role, "user"), by_model = is(role, "assistant");
    if (by_user && is(type, "tool_result")) {
        read_result(self, block, message, index);
        return;
    }
    turn_continue(self, role);
    if (is(type, "text")) {
        turn_add_text(self, translation_text(self, block, "text"));
    } else if (by_model && is(type, "thinking")) {
        turn_add_reasoning(self, translation_text(self, block, "thinking"));
    } else if (by_model && is(type, "tool_use")) {
        const char *id = translation_name(self, block, "id");
        reader_require(&self->reader, block, "input");
        turn_add_call(self, id, block, reader_object(&self->reader, block, "input"));
    } else {
        translation_refuse_type(self, type,
                                by_model  ? "text, thinking and tool_use from the assistant"
                                : by_user ? "text and tool_result from the user"
                                          : "text");
    }
}

/* As in Anthropic's API, messages of one role in a row are one turn. */
static void read_message(translation *self, json_object *message, size_t index) {
    translation_at(self, "messages[%zu]", index);
    translation_is_object(self, message);
    const char *role = translation_name(self, message, "role");
    if (!is(role, "user") && !is(role, "assistant") && !is(role, "system"))
        reader_fail(&self->reader, BERTH_INVALID,
                    "role is '%.60s', but must be user, assistant or system", role);
    json_object *content = json_member(message, "content");
    if (json_length(content) == 0)
        turn_continue(self, role);
    if (!json_object_is_type(content, json_type_array))
        turn_add_text(self, translation_text(self, message, "content"));
    for (size_t i = 0; i < json_length(content) && translation_ok(self); i++)
        read_block(self, json_object_array_get_idx(content, i), role, index, i);
}

static void read_messages(translation *self, const dialect_field *row, json_object *value) {
    if (!json_object_is_type(value, json_type_array))
        reader_fail(&self->reader, BERTH_INVALID, "%s must be a list", row->key);
    for (size_t i = 0; i < json_length(value) && translation_ok(self); i++)
        read_message(self, json_object_array_get_idx(value, i), i);
    /* Text of the assistant's at the end is a prefill, which the answer continues. */
    if (turn_is(self, "assistant") && !json_member(self->turn, "tool_calls") &&
        !json_member(self->body, "add_generation_prompt")) {
        add_flag(self, self->body, "continue_final_message", true);
        add_flag(self, self->body, "add_generation_prompt", false);
    }
    turns_finish(self);
}

/* ---- Tools and the answer's format --------------------------------------------------------- */

static void read_tools(translation *self, const dialect_field *row, json_object *value) {
    if (!json_object_is_type(value, json_type_array))
        reader_fail(&self->reader, BERTH_INVALID, "%s must be a list", row->key);
    json_object *tools = json_length(value) > 0 ? add_list(self, self->body, "tools") : NULL;
    for (size_t i = 0; i < json_length(value) && translation_ok(self); i++) {
        json_object *tool = json_object_array_get_idx(value, i);
        translation_at(self, "tools[%zu]", i);
        translation_is_object(self, tool);
        translation_allow_only(self, tool, "type", "custom");
        translation_allow_only(self, tool, "input_examples", NULL);
        reader_require(&self->reader, tool, "input_schema");
        add_tool(self, tools, tool, "input_schema");
    }
}

static void read_tool_choice(translation *self, const dialect_field *row, json_object *value) {
    translation_at(self, "%s", row->key);
    translation_is_object(self, value);
    const char *type = translation_name(self, value, "type");
    if (is(type, "auto") || is(type, "none"))
        add_word(self, self->body, "tool_choice", type);
    else if (is(type, "any"))
        add_word(self, self->body, "tool_choice", "required");
    else if (is(type, "tool"))
        add_function(self, self->body, "tool_choice", value);
    else
        translation_refuse_type(self, type, "auto, any, tool and none");
    if (reader_boolean(&self->reader, value, "disable_parallel_tool_use", false))
        add_flag(self, self->body, "parallel_tool_calls", false);
}

static void read_format(translation *self, json_object *format) {
    translation_is_object(self, format);
    const char *type = translation_name(self, format, "type");
    if (!is(type, "json_schema"))
        translation_refuse_type(self, type, "json_schema");
    add_schema_format(self, format);
}

static void read_output_format(translation *self, const dialect_field *row, json_object *value) {
    translation_at(self, "%s", row->key);
    read_format(self, value);
}

static void read_output_config(translation *self, const dialect_field *row, json_object *value) {
    translation_at(self, "%s", row->key);
    translation_is_object(self, value);
    translation_allow_only(self, value, "task_budget", NULL);
    if (json_member(value, "effort"))
        add_word(self, self->body, "reasoning_effort", translation_name(self, value, "effort"));
    translation_at(self, "%s.format", row->key);
    if (json_member(value, "format"))
        read_format(self, json_member(value, "format"));
}

/* ---- The rest ------------------------------------------------------------------------------ */

/* The chat reads `type` and `budget_tokens`. */
static void read_thinking(translation *self, const dialect_field *row, json_object *value) {
    translation_at(self, "%s", row->key);
    translation_is_object(self, value);
    const char *type = translation_name(self, value, "type");
    if (!is(type, "enabled") && !is(type, "adaptive") && !is(type, "disabled"))
        translation_refuse_type(self, type, "enabled, adaptive and disabled");
    if (is(reader_string(&self->reader, value, "display", ""), "omitted"))
        add_flag(self, self->body, "include_reasoning", false);
}

static void read_stops(translation *self, const dialect_field *row, json_object *value) {
    (void)value;
    add_shared(self, self->body, "stop", reader_array(&self->reader, self->body, row->key));
}

/* Claude Code always sends an edit that keeps all the thinking, and so changes nothing. */
static void check_edits(translation *self, const dialect_field *row, json_object *value) {
    translation_at(self, "%s", row->key);
    translation_is_object(self, value);
    json_object *edits = reader_array(&self->reader, value, "edits");
    for (size_t i = 0; i < json_length(edits) && translation_ok(self); i++) {
        json_object *keep = json_member(json_object_array_get_idx(edits, i), "keep");
        json_object *kept = json_member(keep, "type") ? json_member(keep, "type") : keep;
        if (!json_object_is_type(kept, json_type_string) ||
            !is(json_object_get_string(kept), "all"))
            reader_fail(&self->reader, BERTH_UNSUPPORTED,
                        "edits[%zu] is not supported: no block is ever dropped", i);
    }
}

static const dialect_field fields[] = {
    {"container", refuse_field, .reason = "the server runs no tools"},
    {"mcp_servers", refuse_field, .reason = "the server runs no tools"},
    {"thread", refuse_field, .reason = "nothing is stored"},
    {"resumption", refuse_field, .reason = "nothing is stored"},
    {"compaction", refuse_field, .reason = "no block is ever dropped"},
    {"n", refuse_field, "1", .reason = "a message has one answer"},
    {"context_management", .translate = check_edits},

    {"system", .translate = read_system},
    {"messages", .translate = read_messages},
    {"tools", .translate = read_tools},
    {"tool_choice", .translate = read_tool_choice},
    {"output_format", .translate = read_output_format},
    {"output_config", .translate = read_output_config},
    {"thinking", read_thinking, .stays = true},
    {"stop_sequences", read_stops, .stays = true},
    {0},
};

berth_status messages_translate(http_request *request, berth_error *error) {
    return translation_run(request, fields, error);
}
