#include "app/server/routes/translated/translation.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "app/server/routes/arguments.h"

/* What json-c takes for each, at most, with its place in its parent. */
enum { OBJECT_BYTES = 1024, LIST_BYTES = 512, MEMBER_BYTES = 128 };

berth_status translation_run(http_request *request, const dialect_field *fields,
                             berth_error *error) {
    translation self = {.request = request, .body = http_body_json(request)};
    self.reader = (json_reader){.source = self.where, .error = error};
    for (const dialect_field *row = fields; row->key && translation_ok(&self); row++) {
        json_object *value = json_object_get(json_member(self.body, row->key));
        if (!value)
            continue;
        if (!row->stays)
            json_object_object_del(self.body, row->key);
        translation_at(&self, "the request");
        row->translate(&self, row, value);
        json_object_put(value);
        if (!translation_ok(&self))
            http_describe_error(request, 0, row->key);
    }
    json_object_put(self.messages);
    buffer_free(&self.reasoning);
    return self.reader.status;
}

static bool is_empty(json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_array:
        return json_length(value) == 0;
    case json_type_object:
        return json_object_object_length(value) == 0;
    case json_type_boolean:
    case json_type_string:
        return !json_object_get_boolean(value);
    default:
        return false;
    }
}

void refuse_field(translation *self, const dialect_field *row, json_object *value) {
    if (is_empty(value))
        return;
    if (!row->harmless)
        reader_fail(&self->reader, BERTH_UNSUPPORTED, "%s is not supported: %s", row->key,
                    row->reason);
    else if (strcmp(json_for_message(value), row->harmless) != 0)
        reader_fail(&self->reader, BERTH_UNSUPPORTED, "%s is %.60s, but only %s is supported: %s",
                    row->key, json_for_message(value), row->harmless, row->reason);
}

/* ---- Reading ------------------------------------------------------------------------------- */

void translation_at(translation *self, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(self->where, sizeof self->where, format, arguments);
    va_end(arguments);
}

static const char *type_name(json_object *value) {
    return json_type_to_name(json_object_get_type(value));
}

bool translation_is_object(translation *self, json_object *value) {
    if (!json_object_is_type(value, json_type_object))
        reader_fail(&self->reader, BERTH_INVALID, "it is of type %s, but must be an object",
                    type_name(value));
    return translation_ok(self);
}

const char *translation_name(translation *self, json_object *object, const char *key) {
    reader_require(&self->reader, object, key);
    return reader_string(&self->reader, object, key, "");
}

json_object *translation_text(translation *self, json_object *object, const char *key) {
    json_object *text = json_member(object, key);
    reader_require(&self->reader, object, key);
    if (!json_object_is_type(text, json_type_string))
        reader_fail(&self->reader, BERTH_INVALID, "%s is of type %s, but must be a string", key,
                    type_name(text));
    return translation_ok(self) ? text : NULL;
}

void translation_allow_only(translation *self, json_object *object, const char *key,
                            const char *only) {
    json_object *value = json_member(object, key);
    if (!value || is_empty(value))
        return;
    if (!only)
        reader_fail(&self->reader, BERTH_UNSUPPORTED, "%s is not supported", key);
    else if (strcmp(reader_string(&self->reader, object, key, only), only) != 0)
        reader_fail(&self->reader, BERTH_UNSUPPORTED, "%s is '%.60s', but only '%s' is supported",
                    key, json_object_get_string(value), only);
}

void translation_refuse_type(translation *self, const char *type, const char *supported) {
    reader_fail(&self->reader, BERTH_UNSUPPORTED, "the type '%.60s' is not supported, only %s",
                type, supported);
}

/* ---- Writing ------------------------------------------------------------------------------- */

bool translation_reserve(translation *self, size_t bytes) {
    if (translation_ok(self))
        self->reader.status = http_reserve_scratch(self->request, bytes, self->reader.error);
    return translation_ok(self);
}

/* Takes `value`, which is NULL if it could not be allocated. */
static json_object *add(translation *self, json_object *parent, const char *key,
                        json_object *value) {
    if (value && (key ? json_object_object_add(parent, key, value)
                      : json_object_array_add(parent, value)) == 0)
        return value;
    json_object_put(value);
    reader_fail(&self->reader, BERTH_NO_MEMORY, "out of memory");
    return NULL;
}

json_object *add_object(translation *self, json_object *parent, const char *key) {
    return translation_reserve(self, OBJECT_BYTES)
               ? add(self, parent, key, json_object_new_object())
               : NULL;
}

json_object *add_list(translation *self, json_object *parent, const char *key) {
    return translation_reserve(self, LIST_BYTES) ? add(self, parent, key, json_object_new_array())
                                                 : NULL;
}

void add_string(translation *self, json_object *parent, const char *key, const char *text,
                size_t length) {
    if (translation_reserve(self, MEMBER_BYTES + length))
        add(self, parent, key, json_object_new_string_len(text, (int)length));
}

void add_word(translation *self, json_object *parent, const char *key, const char *word) {
    add_string(self, parent, key, word, strlen(word));
}

void add_flag(translation *self, json_object *parent, const char *key, bool flag) {
    if (translation_reserve(self, MEMBER_BYTES))
        add(self, parent, key, json_object_new_boolean(flag));
}

void add_shared(translation *self, json_object *parent, const char *key, json_object *value) {
    if (value && translation_reserve(self, MEMBER_BYTES))
        add(self, parent, key, json_object_get(value));
}

json_object *add_function(translation *self, json_object *parent, const char *key,
                          json_object *named) {
    json_object *outer = add_object(self, parent, key);
    add_word(self, outer, "type", "function");
    json_object *function = add_object(self, outer, "function");
    add_word(self, function, "name", translation_name(self, named, "name"));
    return function;
}

/* Templates print a tool as JSON, so the order is the one that chat clients use. */
void add_tool(translation *self, json_object *tools, json_object *tool, const char *schema_key) {
    json_object *function = add_function(self, tools, NULL, tool);
    if (json_member(tool, "description"))
        add_shared(self, function, "description", translation_text(self, tool, "description"));
    add_shared(self, function, "parameters", reader_object(&self->reader, tool, schema_key));
    if (reader_boolean(&self->reader, tool, "strict", false))
        add_flag(self, function, "strict", true);
}

void add_schema_format(translation *self, json_object *format) {
    reader_require(&self->reader, format, "schema");
    json_object *outer = add_object(self, self->body, "response_format");
    add_word(self, outer, "type", "json_schema");
    json_object *inner = add_object(self, outer, "json_schema");
    add_word(self, inner, "name", reader_string(&self->reader, format, "name", "answer"));
    add_shared(self, inner, "description", json_member(format, "description"));
    add_shared(self, inner, "schema", reader_object(&self->reader, format, "schema"));
    add_shared(self, inner, "strict", json_member(format, "strict"));
}
