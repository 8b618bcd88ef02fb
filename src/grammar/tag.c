#include "grammar/tag.h"

#include <string.h>

#include "base/error.h"
#include "base/json_text.h"
#include "base/meter.h"
#include "base/sizes.h"
#include "grammar/schema_parts.h"
#include "text/answer.h"

enum {
    MOST_GRAMMAR_BYTES = 64 << 10,
    MOST_WHITESPACE = 32 /* in a row. Without a bound, a model may write it until max_tokens */
};

static void write_json(buffer *out, json_object *value) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    out->failed |= !text;
    buffer_append_text(out, text ? text : "");
}

static void open_format(buffer *out, const char *type, const char *key) {
    emit_comma(out);
    buffer_format(out, "{\"type\":\"%s\",\"%s\":", type, key);
}

void tag_write_text(buffer *out, const char *text) {
    open_format(out, "const_string", "value");
    emit_text(out, text ? text : "");
    buffer_append_text(out, "}");
}

void tag_write_regex(buffer *out, const char *pattern) {
    open_format(out, "regex", "pattern");
    emit_text(out, pattern);
    buffer_append_text(out, "}");
}

void tag_write_text_without(buffer *out, const char *const *marks, size_t count) {
    open_format(out, "any_text", "excludes");
    buffer_append_text(out, "[");
    for (size_t i = 0; i < count; i++) {
        if (!marks[i])
            continue;
        span head = mark_head(marks[i]);
        emit_comma(out);
        emit_string(out, head.data, head.length);
    }
    buffer_append_text(out, "]}");
}

void tag_write_schema(buffer *out, json_object *schema) {
    open_format(out, "json_schema", "json_schema");
    write_json(out, schema);
    buffer_append_text(out, "}");
}

void tag_open_list(buffer *out, const char *type) {
    open_format(out, type, "elements");
    buffer_append_text(out, "[");
}

void tag_close_list(buffer *out) {
    buffer_append_text(out, "]}");
}

void tag_open_optional(buffer *out) {
    tag_open_list(out, "or");
    tag_write_text(out, "");
}

void tag_write_reasoning(buffer *out, const reasoning_markup *row, bool is_open,
                         const call_markup *calls) {
    const message_markup *messages = row->messages;
    open_format(out, "tag", "begin");
    emit_text(out, is_open ? "" : row->open);
    emit_key(out, "content");
    if (messages)
        tag_write_text_without(out, messages->ends, COUNT_OF(messages->ends));
    else if (calls) /* the parser would take one for a real call */
        tag_write_text_without(
            out, (const char *[]){calls->list_open, calls->other_list_open, calls->open}, 3);
    else
        buffer_append_text(out, "{\"type\":\"any_text\"}");
    emit_key(out, "end");
    emit_text(out, messages ? messages->ends[0] : row->close);
    buffer_append_text(out, "}");
    if (messages)
        tag_write_text(out, messages->start);
    else
        tag_write_regex(out, "\\n{0,2}");
    _Static_assert(MOST_LINE_BREAKS == 2, "the parser drops as many");
}

/* ---- vLLM's structured_outputs ------------------------------------------------------------- */

typedef struct constraint {
    json_reader reader;
    json_object *given;
    const char *key;
    buffer *out;
} constraint;

/* Schemas and tags come as objects, or as the text of one. The caller releases it. */
static json_object *read_document(constraint *self) {
    json_object *value = json_member(self->given, self->key), *parsed = NULL;
    if (!json_object_is_type(value, json_type_string))
        return json_object_get(reader_object(&self->reader, self->given, self->key));
    self->reader.status =
        json_load_text(json_object_get_string(value), (size_t)json_object_get_string_len(value),
                       self->key, &parsed, self->reader.error);
    return parsed;
}

static void close_schema(constraint *self) {
    bool is_compact = reader_boolean(&self->reader, self->given, "disable_any_whitespace", false);
    buffer_append_text(self->out, is_compact ? ",\"max_whitespace_cnt\":1}" : "}");
}

static void write_schema(constraint *self) {
    json_object *schema = read_document(self);
    open_format(self->out, "json_schema", "json_schema");
    write_json(self->out, schema);
    close_schema(self);
    json_object_put(schema);
}

static void write_any_object(constraint *self) {
    reader_boolean(&self->reader, self->given, self->key, false);
    open_format(self->out, "json_schema", "json_schema");
    buffer_append_text(self->out, "{\"type\":\"object\"}");
    close_schema(self);
}

static void write_regex(constraint *self) {
    tag_write_regex(self->out, reader_string(&self->reader, self->given, self->key, ""));
}

static void write_grammar(constraint *self) {
    const char *text = reader_string(&self->reader, self->given, self->key, "");
    open_format(self->out, "grammar", "grammar");
    emit_text(self->out, text);
    buffer_format(self->out, ",\"syntax\":\"%s\"}", strstr(text, "::=") ? "ebnf" : "lark");
}

static void write_choice(constraint *self) {
    json_object *choices = reader_array(&self->reader, self->given, self->key);
    if (json_length(choices) == 0)
        reader_fail(&self->reader, BERTH_INVALID, "choice is empty");
    tag_open_list(self->out, "or");
    for (size_t i = 0; i < json_length(choices); i++) {
        json_object *choice = json_object_array_get_idx(choices, i);
        if (!json_object_is_type(choice, json_type_string))
            reader_fail(&self->reader, BERTH_INVALID, "choice must list strings");
        open_format(self->out, "const_string", "value");
        write_json(self->out, choice);
        buffer_append_text(self->out, "}");
    }
    tag_close_list(self->out);
}

/* The older form lists `structures`, each of which one of the `triggers` leads into. */
static void write_structural_tag(constraint *self) {
    json_object *tag = read_document(self);
    json_object *structures = reader_array(&self->reader, tag, "structures");
    if (!structures) {
        reader_require(&self->reader, tag, "format");
        emit_comma(self->out);
        write_json(self->out, json_member(tag, "format"));
        json_object_put(tag);
        return;
    }
    open_format(self->out, "triggered_tags", "triggers");
    write_json(self->out, json_member(tag, "triggers"));
    buffer_append_text(self->out, ",\"tags\":[");
    for (size_t i = 0; i < json_length(structures); i++) {
        json_object *each = json_object_array_get_idx(structures, i);
        open_format(self->out, "tag", "begin");
        write_json(self->out, json_member(each, "begin"));
        emit_key(self->out, "content");
        tag_write_schema(self->out, json_member(each, "schema"));
        emit_key(self->out, "end");
        write_json(self->out, json_member(each, "end"));
        buffer_append_text(self->out, "}");
    }
    tag_close_list(self->out);
    json_object_put(tag);
}

static const struct {
    const char *key;
    void (*write)(constraint *self); /* NULL for an option */
} kinds[] = {{"json", write_schema},
             {"json_object", write_any_object},
             {"regex", write_regex},
             {"choice", write_choice},
             {"grammar", write_grammar},
             {"structural_tag", write_structural_tag},
             {"disable_any_whitespace", NULL},
             /* These ask for what is so anyway, or choose among libraries. */
             {"disable_additional_properties", NULL},
             {"disable_fallback", NULL},
             {"backend", NULL},
             {"_backend", NULL},
             {"_backend_was_auto", NULL}};

static void write_member(constraint *self, const char *key) {
    size_t kind = 0;
    while (kind < COUNT_OF(kinds) && strcmp(key, kinds[kind].key) != 0)
        kind++;
    if (kind == COUNT_OF(kinds))
        reader_fail(&self->reader, BERTH_UNSUPPORTED, "%.60s is not supported", key);
    else if (kinds[kind].write && self->key)
        reader_fail(&self->reader, BERTH_INVALID, "it has both %s and %s, but takes one", self->key,
                    key);
    if (self->reader.status != BERTH_OK || !kinds[kind].write)
        return;
    self->key = kinds[kind].key;
    kinds[kind].write(self);
}

berth_status tag_write_constraint(buffer *out, const char *structured_outputs, bool *is_tag,
                                  berth_error *error) {
    constraint self = {.reader = {.source = "structured_outputs", .error = error}, .out = out};
    size_t length = strlen(structured_outputs);
    if (length > MOST_CONSTRAINT_BYTES)
        return fail(error, BERTH_INVALID, "the constraint has %zu bytes; the limit is %d", length,
                    MOST_CONSTRAINT_BYTES);
    TRY(json_load_within(structured_outputs, length, MOST_CONSTRAINT_BYTES, self.reader.source,
                         &self.given, error));
    EACH_MEMBER (entry, self.given) {
        json_object *value = (json_object *)entry->v;
        if (json_object_is_type(value, json_type_boolean) ? json_object_get_boolean(value)
                                                          : !!value)
            write_member(&self, entry->k);
    }
    if (!self.key)
        reader_fail(&self.reader, BERTH_INVALID,
                    "it needs one of json, json_object, regex, choice, grammar and structural_tag");
    *is_tag = self.key && strcmp(self.key, "structural_tag") == 0;
    json_object_put(self.given);
    return self.reader.status;
}

/* ---- Finishing ----------------------------------------------------------------------------- */

static berth_status put(json_object *format, const char *key, json_object *value,
                        berth_error *error) {
    if (value && json_object_object_add(format, key, value) == 0)
        return BERTH_OK;
    json_object_put(value);
    return fail_memory(error, "a schema");
}

static berth_status prepare_formats(json_object *format, schema_work *work, berth_error *error) {
    json_object *schema = json_member(format, "json_schema");
    if (schema) {
        TRY(schema_rewrite(schema, work, &schema, error));
        TRY(put(format, "json_schema", schema, error));
        if (json_object_get_boolean(json_member(format, "any_order")))
            return fail(error, BERTH_UNSUPPORTED,
                        "any_order is not supported: it drops `required`");
        return json_member(format, "max_whitespace_cnt")
                   ? BERTH_OK
                   : put(format, "max_whitespace_cnt", json_object_new_int(MOST_WHITESPACE), error);
    }
    /* xgrammar follows a chain of rules by recursion. */
    if (json_object_get_string_len(json_member(format, "grammar")) > MOST_GRAMMAR_BYTES ||
        json_object_get_string_len(json_member(format, "pattern")) > MOST_GRAMMAR_BYTES)
        return fail(error, BERTH_INVALID, "a grammar or a regex may have at most %d bytes",
                    MOST_GRAMMAR_BYTES);
    for (size_t i = 0; i < json_length(format); i++)
        TRY(prepare_formats(json_object_array_get_idx(format, i), work, error));
    EACH_MEMBER (entry, format)
        TRY(prepare_formats((json_object *)entry->v, work, error));
    return BERTH_OK;
}

berth_status tag_finish(const buffer *format, schema_work *work, char **tag, berth_error *error) {
    if (format->failed)
        return fail_memory(error, "a constraint");
    json_object *tree = NULL;
    TRY(meter_charge(work->meter, json_tree_bytes(format->data, format->length), error));
    TRY(json_load_text(format->data, format->length, "the constraint", &tree, error));
    berth_status status = prepare_formats(tree, work, error);
    if (status == BERTH_OK) {
        buffer text = {0};
        buffer_append_text(&text, "{\"type\":\"structural_tag\",\"format\":");
        write_json(&text, tree);
        buffer_append_text(&text, "}");
        *tag = buffer_take(&text);
        status = *tag ? BERTH_OK : fail_memory(error, "a constraint");
    }
    json_object_put(tree);
    return status;
}
