/* What a chat request asks of its answers, in the markup of its template: reasoning, then calls or
 * content. */
#include <string.h>

#include "base/error.h"
#include "base/json_text.h"
#include "base/sizes.h"
#include "grammar/call_arguments.h"
#include "grammar/schema_parts.h"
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
    stage first_stage;
    const char *content; /* its structured_outputs, or NULL */
    schema_work work;
    buffer out;
} answer_rules;

static const char *or_empty(const char *text) {
    return text ? text : "";
}

static json_object *function_at(const answer_rules *self, size_t index) {
    json_object *tool = json_object_array_get_idx(self->tools, index);
    return json_member(tool, "function") ? json_member(tool, "function") : tool;
}

static const message_markup *messages_of(const answer_rules *self) {
    return self->marks.reasoning ? self->marks.reasoning->messages : NULL;
}

/* ---- Free text ----------------------------------------------------------------------------- */

#define BLANKS " \\t\\r\\n"

/* A regex for the beginning of a text, up to the letter which shows that it is no unmarked call.
 * The parser takes an object for one if its first key is one of a call's. */
static void write_callless_start(answer_rules *self) {
    const call_markup *row = self->marks.calls;
    const char *keys[] = {"name", "arguments", row->arguments_key, or_empty(row->spare_key)};
    buffer regex = {0};
    buffer_append_text(&regex, "[" BLANKS "]*([^" BLANKS "{]|\\{[" BLANKS "]*([^" BLANKS
                               "\"]|\"[" BLANKS "]*(");
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        for (size_t length = i > 0; length <= strlen(keys[i]); length++) {
            buffer_format(&regex, "%s%.*s[^%s", length > 0 ? "|" : "", (int)length, keys[i],
                          length > 0 ? "" : BLANKS);
            for (size_t other = 0; other < COUNT_OF(keys); other++)
                if (strncmp(keys[i], keys[other], length) == 0)
                    buffer_append(&regex, keys[other][length] ? &keys[other][length] : "\"", 1);
            buffer_append_text(&regex, "]");
        }
    buffer_append_text(&regex, ")))");
    self->out.failed |= regex.failed;
    tag_write_regex(&self->out, span_of(&regex).data);
    buffer_free(&regex);
}

/* Any content in which the parser would find no call to begin, and no message to end. */
static void write_free_text(answer_rules *self) {
    const call_markup *row = self->marks.calls;
    const message_markup *messages = messages_of(self);
    const char *marks[3 + COUNT_OF(messages->ends)] = {row->list_open, row->other_list_open,
                                                       row->open};
    if (messages)
        memcpy(marks + 3, messages->ends, sizeof messages->ends);
    if (!row->unmarked) {
        tag_write_text_without(&self->out, marks, COUNT_OF(marks));
        return;
    }
    marks[1]++; /* the start may end in the mark's first letter */
    tag_open_optional(&self->out);
    tag_open_list(&self->out, "sequence");
    write_callless_start(self);
    tag_write_text_without(&self->out, marks, COUNT_OF(marks));
    tag_close_list(&self->out);
    tag_close_list(&self->out);
}

/* ---- Calls --------------------------------------------------------------------------------- */

/* Whether each call has a list to itself, as it does if it has a message to itself. */
static bool lists_each(const answer_rules *self) {
    return self->marks.calls->one_in_list || messages_of(self);
}

/* Text is gathered in `text` and written at once, since each format is a rule to compile. */
static void flush_text(answer_rules *self, buffer *text) {
    self->out.failed |= text->failed;
    tag_write_text(&self->out, span_of(text).data);
    buffer_truncate(text, 0);
}

/* An unmarked call has nothing but its spelling to tell it from text, so it may be spelt in each
 * way that Llama's models do. */
static void write_object_start(answer_rules *self, const char *name, buffer *text) {
    const call_markup *row = self->marks.calls;
    if (row->unmarked) {
        flush_text(self, text);
        tag_write_regex(&self->out,
                        "\\n?\\{[ \\n]{0,5}(\"type\": ?\"function\",[ \\n]{0,5})?\"name\": ?");
    } else {
        buffer_append_text(text, "{\"name\": ");
    }
    emit_text(text, name);
    buffer_format(text, ", \"%s\": ", row->arguments_key);
}

/* All that comes before the arguments. */
static void write_call_start(answer_rules *self, const char *name) {
    const call_markup *row = self->marks.calls;
    const message_markup *messages = messages_of(self);
    buffer text = {0};
    if (messages && messages->name_open)
        buffer_format(&text, "%s%s%s", messages->name_open, name, or_empty(messages->name_close));
    buffer_format(&text, "%s%s", lists_each(self) ? or_empty(row->list_open) : "",
                  or_empty(row->open));
    if (row->syntax == CALL_OBJECT)
        write_object_start(self, name, &text);
    else
        buffer_format(&text, "%s%s", or_empty(row->name_prefix), name);
    /* Gemma's braces are written with its arguments. */
    for (const char *at = row->syntax == CALL_GEMMA ? "" : or_empty(row->name_close); *at; at++) {
        if (*at != '#') {
            buffer_append(&text, at, 1);
            continue;
        }
        flush_text(self, &text);
        tag_write_regex(&self->out, "[0-9]{1,4}");
    }
    flush_text(self, &text);
    buffer_free(&text);
}

static void write_call_end(answer_rules *self) {
    const call_markup *row = self->marks.calls;
    buffer end = {0};
    if (row->syntax != CALL_ADDRESSED) /* whose call is closed by a token that ends the answer */
        buffer_format(&end, "%s%s%s", row->syntax == CALL_OBJECT ? "}" : "",
                      or_empty(row->close) + (row->syntax == CALL_GEMMA),
                      lists_each(self) ? or_empty(row->list_close) : "");
    self->out.failed |= end.failed;
    emit_text(&self->out, span_of(&end).data);
    buffer_free(&end);
}

static void write_call(answer_rules *self, json_object *function, const char *name) {
    const call_markup *row = self->marks.calls;
    if (!name_is_readable(
            name, row->syntax == CALL_ADDRESSED ? " " : mark_stop(row->name_close, (char[2]){0})))
        reader_fail(&self->reader, BERTH_INVALID,
                    "the tool '%.60s' has a name that can't be read in this model's calls", name);
    emit_comma(&self->out);
    buffer_append_text(&self->out, "{\"type\":\"tag\",\"begin\":\"\",\"content\":");
    tag_open_list(&self->out, "sequence");
    write_call_start(self, name);
    berth_error refusal;
    berth_status status = tag_write_arguments(&self->out, row, function, &self->work, &refusal);
    if (status != BERTH_OK)
        reader_fail(&self->reader, status, "the tool '%.60s': %s", name, refusal.message);
    tag_close_list(&self->out);
    emit_key(&self->out, "end");
    write_call_end(self);
    buffer_append_text(&self->out, "}");
}

static bool may_call(const answer_rules *self, const char *name) {
    for (size_t i = 0; i < json_length(self->allowed); i++) {
        json_object *tool = json_object_array_get_idx(self->allowed, i);
        if (json_is_word(json_member(json_member(tool, "function"), "name"), name))
            return true;
    }
    return !self->allowed && (!self->named || strcmp(name, self->named) == 0);
}

/* Whether free text and calls are alternatives, instead of one following the other. The calls then
 * write the text that may come before them, with the marks that it needs. */
static bool needs_bridge(const answer_rules *self) {
    return messages_of(self) || self->marks.calls->unmarked;
}

static void write_calls_start(answer_rules *self) {
    const call_markup *row = self->marks.calls;
    const reasoning_markup *turns = messages_of(self) ? self->marks.reasoning : NULL;
    tag_open_list(&self->out, "or");
    tag_write_text(&self->out, lists_each(self) ? "" : row->list_open);
    if (row->other_list_open && !lists_each(self))
        tag_write_text(&self->out, row->other_list_open);
    if (!self->must_call && !self->content && needs_bridge(self)) {
        tag_open_list(&self->out, "sequence");
        tag_write_text(&self->out, turns ? turns->content_open : NULL);
        write_free_text(self);
        tag_write_text(&self->out, turns ? turns->close : row->other_list_open);
        tag_close_list(&self->out);
    }
    tag_close_list(&self->out);
}

static void write_calls(answer_rules *self) {
    const call_markup *row = self->marks.calls;
    const message_markup *messages = messages_of(self);
    buffer *out = &self->out;
    bool stops = self->named || !self->may_call_several || row->syntax == CALL_ADDRESSED;
    tag_open_list(out, "sequence");
    write_calls_start(self);
    buffer_format(out,
                  ",{\"type\":\"tags_with_separator\",\"at_least_one\":true,"
                  "\"stop_after_first\":%s,\"separator\":",
                  stops ? "true" : "false");
    emit_text(out, messages && !messages->call_sign ? self->marks.reasoning->close
                                                    : or_empty(row->separator));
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
    tag_write_text(out, lists_each(self) ? "" : row->list_close);
    tag_close_list(out);
}

/* ---- The answer ---------------------------------------------------------------------------- */

static void write_content(answer_rules *self) {
    const message_markup *messages = messages_of(self);
    buffer *out = &self->out;
    bool is_tag = false;
    tag_open_list(out, "sequence");
    if (messages && self->first_stage != STAGE_CONTENT)
        tag_write_text(out, self->marks.reasoning->content_open);
    if (!self->content)
        write_free_text(self);
    else if (self->reader.status == BERTH_OK)
        self->reader.status = tag_write_constraint(out, self->content, &is_tag, self->reader.error);
    if (self->content && !is_tag) {
        /* The content may end in the same mark, so the parser must know whether this one came. */
        tag_write_text(out, last_message_end(messages));
    } else {
        tag_open_optional(out);
        if (messages) /* Inkling ends its message, and then its turn */
            tag_write_text(out, messages->ends[0]);
        else if (!self->content && !needs_bridge(self))
            write_calls(self);
        tag_close_list(out);
    }
    tag_close_list(out);
}

static void write_answer(answer_rules *self, bool is_continued) {
    const reasoning_markup *row = self->marks.reasoning;
    const call_markup *calls = self->tools ? self->marks.calls : NULL;
    tag_open_list(&self->out, "sequence");
    if (self->first_stage == STAGE_REASONING) {
        tag_write_reasoning(&self->out, row, true, calls);
    } else if (self->first_stage != STAGE_CONTENT) {
        tag_open_optional(&self->out);
        tag_open_list(&self->out, "sequence");
        tag_write_reasoning(&self->out, row, false, calls);
        tag_close_list(&self->out);
        tag_close_list(&self->out);
    }
    if (is_continued && row && row->messages)
        reader_fail(&self->reader, BERTH_UNSUPPORTED,
                    "continue_final_message is not supported with a constraint, in this markup");
    tag_open_list(&self->out, "or");
    if (!self->must_call)
        write_content(self);
    if (self->tools && (self->must_call || self->content || needs_bridge(self)))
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
    self->must_call = self->named || json_is_word(choice, "required");
    if (self->must_call && json_length(tools) == 0)
        reader_fail(&self->reader, BERTH_INVALID,
                    "tool_choice asks for a call, but there are no tools");
    self->tools = json_length(tools) > 0 && !json_is_word(choice, "none") ? tools : NULL;
    self->may_call_several = reader_boolean(&self->reader, request, "parallel_tool_calls", true);
}

static bool constrains(const answer_rules *self) {
    for (size_t i = 0; i < json_length(self->tools); i++)
        if (tool_is_strict(function_at(self, i)))
            return true;
    return self->must_call || (self->allowed && self->tools) || self->content;
}

/* A template could mix one family's messages with another's calls. */
static bool can_write_calls(const answer_rules *self) {
    const message_markup *messages = messages_of(self);
    const call_markup *row = self->marks.calls;
    return row &&
           (!messages || !messages->call_sign || strstr(or_empty(row->open), messages->call_sign));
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
        self.first_stage =
            first_stage_of(self.marks.reasoning, request, (span){prompt, prompt_length});
        json_object *continued = json_member(request, "continue_final_message");
        if (json_object_is_type(continued, json_type_string) && !json_is_word(continued, "content"))
            reader_fail(&self.reader, BERTH_UNSUPPORTED,
                        "only a message's content can be continued under a constraint");
        if (self.tools && !can_write_calls(&self))
            reader_fail(&self.reader, BERTH_UNSUPPORTED,
                        "a forced tool_choice, strict tools, and tools beside a response format "
                        "are not supported in this chat template's markup");
        buffer_append_text(&self.out, "{\"structural_tag\":{\"format\":");
        if (self.reader.status == BERTH_OK)
            write_answer(&self, json_object_get_boolean(continued));
        buffer_append_text(&self.out, "}}");
        if (self.reader.status == BERTH_OK && !(*constraint = buffer_take(&self.out)))
            self.reader.status = fail_memory(error, "a constraint");
    }
    buffer_free(&self.out);
    json_object_put(request);
    return self.reader.status;
}
