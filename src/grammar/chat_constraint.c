/* What a chat request asks of its answers, in the markup of its template: reasoning, then calls or
 * content. */
#include <string.h>

#include "base/error.h"
#include "base/json_text.h"
#include "grammar/schema_parts.h"
#include "grammar/tag.h"
#include "text/answer.h"
#include "text/chat.h"

enum { MOST_ALLOWED_TOOLS = 256 };

typedef struct answer_rules {
    json_reader reader;
    markup marks;
    json_object *tools;   /* NULL if no call may come */
    const char *named;    /* the only tool that may be called, or NULL */
    json_object *allowed; /* or else the list of those that may, or NULL */
    bool must_call, may_call_several;
    const char *content; /* its structured_outputs, or NULL */
    schema_work work;
    buffer out;
} answer_rules;

static const char *or_empty(const char *text) {
    return text ? text : "";
}

static bool is_word(json_object *value, const char *word) {
    return json_object_is_type(value, json_type_string) &&
           strcmp(json_object_get_string(value), word) == 0;
}

static json_object *function_at(const answer_rules *self, size_t index) {
    json_object *tool = json_object_array_get_idx(self->tools, index);
    return json_member(tool, "function") ? json_member(tool, "function") : tool;
}

static bool is_strict(json_object *function) {
    return json_object_get_boolean(json_member(function, "strict"));
}

/* ---- Arguments ----------------------------------------------------------------------------- */

typedef struct tagged_member {
    const char *name;
    json_object *definitions;
    bool is_strict;
} tagged_member;

static void open_value(answer_rules *self, const tagged_member *member, bool is_string,
                       buffer *head) {
    const call_markup *row = self->marks.calls;
    const char *type = !row->says_type ? "" : is_string ? "true\">" : "false\">";
    buffer_truncate(head, 0);
    buffer_format(head, "%s%s%s%s", row->key_open, member->name, row->key_close, type);
    self->out.failed |= head->failed;
    tag_open_list(&self->out, "sequence");
    tag_write_text(&self->out, head->data);
}

static void close_value(answer_rules *self) {
    tag_write_text(&self->out, self->marks.calls->value_close);
    tag_close_list(&self->out);
}

static void write_bare_string(answer_rules *self, const tagged_member *member,
                              json_object *schema) {
    const char *keyword = keyword_for(schema, IS_STRING), *close = self->marks.calls->value_close;
    if (keyword && member->is_strict)
        reader_fail(&self->reader, BERTH_UNSUPPORTED,
                    "the keyword %s is not supported on the argument '%.60s' of a strict tool, "
                    "since this model writes strings without quotes",
                    keyword, member->name);
    /* The text may not hold the closing tag, with or without the line breaks around it. */
    const char *tag = close + strspn(close, "\n");
    buffer_append_text(&self->out, ",{\"type\":\"any_text\",\"excludes\":[");
    emit_string(&self->out, tag, strcspn(tag, "\n"));
    buffer_append_text(&self->out, "]}");
}

/* The alternatives for one argument, within an "or". Strings are bare, and all else is JSON. */
static void write_tagged_values(answer_rules *self, const tagged_member *member, json_object *given,
                                size_t depth) {
    json_object *target = schema_target(member->definitions, given);
    json_object *branches = json_member(given, "anyOf"), *values = json_member(given, "enum");
    if (depth > 16 || self->out.length > MOST_CONSTRAINT_BYTES)
        reader_fail(&self->reader, BERTH_INVALID, "the argument '%.60s' is too complex",
                    member->name);
    if (self->reader.status != BERTH_OK)
        return;
    if (target)
        write_tagged_values(self, member, target, depth + 1);
    for (size_t i = 0; i < json_length(branches); i++)
        write_tagged_values(self, member, json_object_array_get_idx(branches, i), depth + 1);
    buffer head = {0};
    for (size_t i = 0; i < json_length(values); i++) {
        json_object *value = json_object_array_get_idx(values, i);
        open_value(self, member, json_object_is_type(value, json_type_string), &head);
        tag_write_text(&self->out, value ? json_object_get_string(value) : "null");
        close_value(self);
    }
    if (!target && !branches && !values) {
        bool is_string = !first_member(given) || is_word(json_member(given, "type"), "string");
        open_value(self, member, is_string, &head);
        if (is_string) {
            write_bare_string(self, member, given);
        } else {
            tag_write_schema(&self->out, given);
            /* The schema, which ends in its brace and the format's, gets the definitions. */
            buffer_truncate(&self->out, self->out.length - (self->out.failed ? 0 : 2));
            buffer_format(&self->out, ",\"$defs\":%s}}",
                          or_empty(json_object_to_json_string(member->definitions)));
        }
        close_value(self);
    }
    buffer_free(&head);
}

static void write_tagged_arguments(answer_rules *self, json_object *schema, bool strict) {
    json_object *required = json_member(schema, "required");
    tag_open_list(&self->out, "sequence");
    tag_write_text(&self->out, "");
    EACH_MEMBER (entry, json_member(schema, "properties")) {
        tagged_member member = {entry->k, json_member(schema, "$defs"), strict};
        size_t place = 0;
        while (place < json_length(required) &&
               !is_word(json_object_array_get_idx(required, place), member.name))
            place++;
        tag_open_list(&self->out, "or");
        if (place == json_length(required))
            tag_write_text(&self->out, "");
        write_tagged_values(self, &member, (json_object *)entry->v, 0);
        tag_close_list(&self->out);
    }
    tag_close_list(&self->out);
}

static bool lists_its_arguments(json_object *schema) {
    return json_member(schema, "properties") && !json_member(schema, "minProperties") &&
           !json_member(schema, "maxProperties");
}

/* A tool that is not strict keeps to its schema too, unless that can't be enforced. */
static void write_arguments(answer_rules *self, json_object *function, const char *name) {
    bool is_tagged = self->marks.calls->syntax == CALL_TAGGED;
    json_object *given = json_member(function, "parameters"), *schema = NULL;
    if (!first_member(given)) {
        tag_write_text(&self->out, is_tagged ? "" : "{}");
        return;
    }
    berth_error refusal;
    berth_status status = schema_rewrite(given, &self->work, &schema, &refusal);
    if (status == BERTH_OK && is_tagged && !lists_its_arguments(schema))
        status = fail(&refusal, BERTH_UNSUPPORTED,
                      "parameters that are more than a list of properties are not supported");
    if (status != BERTH_OK && is_strict(function))
        reader_fail(&self->reader, status, "the tool '%.60s': %s", name, refusal.message);
    if (status != BERTH_OK)
        buffer_append_text(&self->out, is_tagged ? "{\"type\":\"any_text\"}"
                                                 : "{\"type\":\"json_schema\",\"json_schema\":"
                                                   "{\"type\":\"object\"}}");
    else if (is_tagged)
        write_tagged_arguments(self, schema, is_strict(function));
    else
        tag_write_schema(&self->out, given);
    json_object_put(schema);
}

/* ---- Calls --------------------------------------------------------------------------------- */

static void write_call(answer_rules *self, json_object *function, const char *name) {
    const call_markup *row = self->marks.calls;
    buffer start = {0}, end = {0};
    markup_write_call_start(row, name, 0, &start);
    if (row->syntax != CALL_ADDRESSED) /* whose call is closed by a token that ends the answer */
        markup_write_call_end(row, &end);
    self->out.failed |= start.failed || end.failed;
    emit_comma(&self->out);
    buffer_append_text(&self->out, "{\"type\":\"tag\",\"begin\":");
    emit_text(&self->out, start.failed ? "" : start.data + strlen(or_empty(row->list_open)));
    emit_key(&self->out, "content");
    write_arguments(self, function, name);
    emit_key(&self->out, "end");
    emit_text(&self->out, span_of(&end).data);
    buffer_append_text(&self->out, "}");
    buffer_free(&start);
    buffer_free(&end);
}

static bool may_call(const answer_rules *self, const char *name) {
    for (size_t i = 0; i < json_length(self->allowed); i++) {
        json_object *tool = json_object_array_get_idx(self->allowed, i);
        if (is_word(json_member(json_member(tool, "function"), "name"), name))
            return true;
    }
    return !self->allowed && (!self->named || strcmp(name, self->named) == 0);
}

static void write_calls(answer_rules *self) {
    const call_markup *row = self->marks.calls;
    buffer *out = &self->out, between = {0};
    buffer_format(&between, "%s%s%s", row->one_in_list ? row->list_close : "",
                  or_empty(row->separator), row->one_in_list ? row->list_open : "");
    bool stops = self->named || !self->may_call_several || row->syntax == CALL_ADDRESSED;
    tag_open_list(out, "sequence");
    tag_open_list(out, "or");
    tag_write_text(out, row->list_open);
    if (row->other_list_open)
        tag_write_text(out, row->other_list_open);
    tag_close_list(out);
    buffer_format(out,
                  ",{\"type\":\"tags_with_separator\",\"at_least_one\":true,"
                  "\"stop_after_first\":%s,\"separator\":",
                  stops ? "true" : "false");
    emit_text(out, span_of(&between).data);
    buffer_append_text(out, ",\"tags\":[");
    size_t written = 0;
    for (size_t i = 0; i < json_length(self->tools) && self->reader.status == BERTH_OK; i++) {
        json_object *function = function_at(self, i);
        reader_require(&self->reader, function, "name");
        const char *name = reader_string(&self->reader, function, "name", "");
        if (!may_call(self, name))
            continue;
        write_call(self, function, name);
        written++;
    }
    if (written == 0)
        reader_fail(&self->reader, BERTH_INVALID, "tool_choice names none of the tools");
    tag_close_list(out);
    tag_write_text(out, row->list_close);
    tag_close_list(out);
    out->failed |= between.failed;
    buffer_free(&between);
}

/* Any text in which the parser would find no call to begin. */
static void write_free_text(answer_rules *self) {
    const call_markup *row = self->marks.calls;
    const char *marks[] = {row->list_open, row->other_list_open, row->open,
                           row->unmarked ? "{\"name\"" : NULL};
    emit_comma(&self->out);
    buffer_append_text(&self->out, "{\"type\":\"any_text\",\"excludes\":[");
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        if (!marks[i])
            continue;
        span head = mark_head(marks[i]);
        emit_comma(&self->out);
        emit_string(&self->out, head.data, head.length);
    }
    buffer_append_text(&self->out, "]}");
}

/* ---- The answer ---------------------------------------------------------------------------- */

/* The parser takes a call in the reasoning for a real one, so none may be made there. */
static void write_reasoning(answer_rules *self, bool is_open) {
    const reasoning_markup *row = self->marks.reasoning;
    if (!self->tools || row->messages) {
        tag_write_reasoning(&self->out, row, is_open);
        return;
    }
    tag_begin_reasoning(&self->out, row, is_open);
    write_free_text(self);
    tag_end_reasoning(&self->out, row);
}

static void write_content(answer_rules *self) {
    const reasoning_markup *row = self->marks.reasoning;
    bool is_tag = false, has_header = row && row->messages;
    tag_open_list(&self->out, "sequence");
    tag_write_text(&self->out, has_header ? row->content_open : NULL);
    if (!self->content)
        write_free_text(self);
    else if (self->reader.status == BERTH_OK)
        self->reader.status =
            tag_write_constraint(&self->out, self->content, &is_tag, self->reader.error);
    if (!self->content && !has_header) {
        tag_open_list(&self->out, "or");
        tag_write_text(&self->out, "");
        write_calls(self);
        tag_close_list(&self->out);
    }
    tag_close_list(&self->out);
}

static void write_answer(answer_rules *self, span prompt, bool is_continued) {
    const reasoning_markup *row = self->marks.reasoning;
    tag_open_list(&self->out, "sequence");
    if (row && prompt_ends_in(prompt, row->open)) {
        write_reasoning(self, true);
    } else if (row && !is_continued && (row->messages || !prompt_ends_in(prompt, row->close))) {
        tag_open_list(&self->out, "or");
        tag_write_text(&self->out, "");
        tag_open_list(&self->out, "sequence");
        write_reasoning(self, false);
        tag_close_list(&self->out);
        tag_close_list(&self->out);
    }
    if (is_continued && row && row->messages)
        reader_fail(&self->reader, BERTH_UNSUPPORTED,
                    "continue_final_message is not supported with a constraint, in this markup");
    tag_open_list(&self->out, "or");
    if (!self->must_call)
        write_content(self);
    if (self->tools && (self->must_call || self->content || (row && row->messages)))
        write_calls(self);
    tag_close_list(&self->out);
    tag_close_list(&self->out);
}

static void read_tool_choice(answer_rules *self, json_object *request) {
    json_object *choice = json_member(request, "tool_choice");
    json_object *tools = reader_array(&self->reader, request, "tools");
    json_object *subset = json_member(choice, "allowed_tools");
    if (subset) {
        reader_require(&self->reader, subset, "tools");
        self->allowed = reader_array(&self->reader, subset, "tools");
        if (json_length(self->allowed) > MOST_ALLOWED_TOOLS)
            reader_fail(&self->reader, BERTH_INVALID, "allowed_tools may list at most %d",
                        MOST_ALLOWED_TOOLS);
        choice = json_member(subset, "mode");
    } else if (first_member(choice)) {
        self->named = reader_string(&self->reader, json_member(choice, "function"), "name", NULL);
        if (!self->named)
            reader_fail(
                &self->reader, BERTH_UNSUPPORTED,
                "a tool_choice that is an object is supported with a function or allowed_tools");
    }
    self->must_call = self->named || is_word(choice, "required");
    if (self->must_call && json_length(tools) == 0)
        reader_fail(&self->reader, BERTH_INVALID,
                    "tool_choice asks for a call, but there are no tools");
    self->tools = json_length(tools) > 0 && !is_word(choice, "none") ? tools : NULL;
    self->may_call_several = reader_boolean(&self->reader, request, "parallel_tool_calls", true);
}

static bool constrains(const answer_rules *self) {
    for (size_t i = 0; i < json_length(self->tools); i++)
        if (is_strict(function_at(self, i)))
            return true;
    return self->must_call || (self->allowed && self->tools) || self->content;
}

static bool can_write_calls(markup marks) {
    const message_markup *messages = marks.reasoning ? marks.reasoning->messages : NULL;
    return marks.calls && marks.calls->syntax != CALL_PYTHON && marks.calls->syntax != CALL_GEMMA &&
           (!messages || messages->call_sign);
}

berth_status berth_chat_constraint(const berth_chat *chat, const char *json, size_t json_bytes,
                                   const char *prompt, size_t prompt_length,
                                   const char *structured_outputs, char **constraint,
                                   berth_error *error) {
    if (!chat || !json || !prompt || !constraint)
        return fail(error, BERTH_INVALID, "berth_chat_constraint got a NULL argument");
    answer_rules self = {.reader = {.source = "the chat request", .error = error},
                         .content = structured_outputs};
    json_object *request = NULL;
    TRY(json_load_text(json, json_bytes, self.reader.source, &request, error));
    read_tool_choice(&self, request);
    *constraint = NULL;
    if (self.reader.status == BERTH_OK && constrains(&self)) {
        const char *given = reader_string(&self.reader, request, "chat_template", NULL);
        bool has_tools = json_length(json_member(request, "tools")) > 0;
        self.marks = given ? markup_of_source(given)
                           : markup_of_template(chat_choose(chat, has_tools)->compiled);
        if (!self.marks.reasoning)
            self.marks.reasoning = reasoning_opened_by((span){prompt, prompt_length});
        json_object *continued = json_member(request, "continue_final_message");
        if (json_object_is_type(continued, json_type_string) && !is_word(continued, "content"))
            reader_fail(&self.reader, BERTH_UNSUPPORTED,
                        "only a message's content can be continued under a constraint");
        if (self.tools && !can_write_calls(self.marks))
            reader_fail(&self.reader, BERTH_UNSUPPORTED,
                        "a forced tool_choice, strict tools, and tools beside a response format "
                        "are not supported in this chat template's markup");
        buffer_append_text(&self.out, "{\"structural_tag\":{\"format\":");
        if (self.reader.status == BERTH_OK)
            write_answer(&self, (span){prompt, prompt_length}, json_object_get_boolean(continued));
        buffer_append_text(&self.out, "}}");
        if (self.reader.status == BERTH_OK && !(*constraint = buffer_take(&self.out)))
            self.reader.status = fail_memory(error, "a constraint");
    }
    buffer_free(&self.out);
    json_object_put(request);
    return self.reader.status;
}
