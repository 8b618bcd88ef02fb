#include "app/server/routes/translated/turns.h"

#include <string.h>

bool turn_is(const translation *self, const char *role) {
    json_object *own = json_member(self->turn, "role");
    return json_is_word(own, role);
}

static void end_turn(translation *self) {
    if (self->reasoning.failed)
        reader_fail(&self->reader, BERTH_NO_MEMORY, "out of memory for the reasoning");
    if (self->reasoning.length > 0)
        add_string(self, self->turn, "reasoning_content", self->reasoning.data,
                   self->reasoning.length);
    buffer_free(&self->reasoning);
    self->turn = NULL;
}

static void open_messages(translation *self) {
    if (!self->messages && !(self->messages = json_object_new_array()))
        reader_fail(&self->reader, BERTH_NO_MEMORY, "out of memory for the messages");
}

void turn_begin(translation *self, const char *role) {
    end_turn(self);
    open_messages(self);
    self->turn = add_object(self, self->messages, NULL);
    add_word(self, self->turn, "role", role);
}

void turn_continue(translation *self, const char *role) {
    if (!turn_is(self, role))
        turn_begin(self, role);
}

void turn_begin_result(translation *self, const char *call_id) {
    turn_begin(self, "tool");
    add_word(self, self->turn, "tool_call_id", call_id);
}

static void add_part(translation *self, json_object *parts, json_object *text) {
    json_object *part = add_object(self, parts, NULL);
    add_word(self, part, "type", "text");
    add_shared(self, part, "text", text);
}

/* One text is the content itself. Several become parts, which the chat joins in its own way. */
void turn_add_text(translation *self, json_object *text) {
    json_object *content = json_member(self->turn, "content");
    if (!content) {
        add_shared(self, self->turn, "content", text);
        return;
    }
    if (json_object_is_type(content, json_type_string)) {
        json_object *first = json_object_get(content);
        content = add_list(self, self->turn, "content");
        add_part(self, content, first);
        json_object_put(first);
    }
    add_part(self, content, text);
}

void turn_add_reasoning(translation *self, json_object *text) {
    size_t length = (size_t)json_object_get_string_len(text);
    if (length == 0 || !translation_reserve(self, 2 * (length + 1))) /* a buffer doubles */
        return;
    if (self->reasoning.length > 0)
        buffer_append_text(&self->reasoning, "\n");
    buffer_append(&self->reasoning, json_object_get_string(text), length);
}

void turn_add_call(translation *self, const char *id, json_object *named, json_object *arguments) {
    json_object *calls = json_member(self->turn, "tool_calls");
    if (!calls)
        calls = add_list(self, self->turn, "tool_calls");
    json_object *call = add_object(self, calls, NULL);
    add_word(self, call, "id", id);
    add_word(self, call, "type", "function");
    json_object *function = add_object(self, call, "function");
    add_word(self, function, "name", translation_name(self, named, "name"));
    add_shared(self, function, "arguments", arguments);
}

void turns_finish(translation *self) {
    end_turn(self);
    open_messages(self);
    add_shared(self, self->body, "messages", self->messages);
}
