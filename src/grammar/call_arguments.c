#include "grammar/call_arguments.h"

#include "base/error.h"
#include "base/json_text.h"
#include "base/sizes.h"
#include "grammar/schema_parts.h"
#include "text/answer.h"

#define ANY_KEY "[A-Za-z_][A-Za-z0-9_]{0,63}"

enum { MOST_UNION_DEPTH = 16, MOST_ROOT_REFERENCES = 256 };

typedef struct arguments_writer {
    json_reader reader;
    buffer *out;
    const call_markup *row;
    bool is_strict;
    json_object *schema; /* rewritten */
    const char *key;     /* of the argument that is being written; NULL for any */
} arguments_writer;

/* Takes back the closing braces of the last format, so that it can get more members. */
static void reopen(buffer *out, size_t braces) {
    buffer_truncate(out, out->length - (out->failed ? 0 : braces));
}

static void require_readable(arguments_writer *self, const char *key, const char *stops) {
    if (!name_is_readable(key, stops))
        reader_fail(
            &self->reader, BERTH_UNSUPPORTED,
            "'%.60s' is not supported as a key, since this model writes keys without quotes", key);
}

/* ---- An object ----------------------------------------------------------------------------- */

/* With no `schema`, any object. */
static void write_object(arguments_writer *self, json_object *schema) {
    buffer *out = self->out;
    if (schema)
        tag_write_schema(out, schema);
    else
        buffer_append_text(out,
                           ",{\"type\":\"json_schema\",\"json_schema\":{\"type\":\"object\"}}");
    if (self->row->syntax != CALL_GEMMA)
        return;
    /* xgrammar knows the quote, but a special token must be named to be allowed. */
    reopen(out, 1);
    buffer_append_text(out, ",\"style\":\"gemma\",\"excludes\":[");
    emit_text(out, GEMMA_QUOTE);
    buffer_append_text(out, "]}");
}

/* References may form a cycle, so the `visits` are counted. */
static bool is_object_schema(json_object *definitions, json_object *schema, size_t *visits) {
    json_object *target = schema_target(definitions, schema);
    json_object *branches = json_member(schema, "anyOf"), *values = json_member(schema, "enum");
    if (target)
        return ++*visits < MOST_ROOT_REFERENCES && is_object_schema(definitions, target, visits);
    bool is_object = branches || values || json_is_word(json_member(schema, "type"), "object");
    for (size_t i = 0; is_object && i < json_length(branches); i++)
        is_object = is_object_schema(definitions, json_object_array_get_idx(branches, i), visits);
    for (size_t i = 0; is_object && i < json_length(values); i++)
        is_object = json_object_is_type(json_object_array_get_idx(values, i), json_type_object);
    return is_object;
}

/* Gemma's keys are bare at every depth. A schema's own keywords pass too, but not a key's regex. */
static void require_gemma_keys(arguments_writer *self, json_object *tree) {
    for (size_t i = 0; i < json_length(tree); i++)
        require_gemma_keys(self, json_object_array_get_idx(tree, i));
    EACH_MEMBER (entry, tree) {
        if (strcmp(entry->k, "patternProperties") == 0)
            reader_fail(&self->reader, BERTH_UNSUPPORTED,
                        "the keyword patternProperties is not supported in this model's calls");
        require_readable(self, entry->k, GEMMA_KEY_STOPS);
        require_gemma_keys(self, (json_object *)entry->v);
    }
}

/* ---- One argument of a list ---------------------------------------------------------------- */

static void write_key(arguments_writer *self) {
    if (self->key)
        tag_write_text(self->out, self->key);
    else
        tag_write_regex(self->out, ANY_KEY);
}

/* With no `schema`, any value. */
static void write_json_value(arguments_writer *self, json_object *schema) {
    buffer *out = self->out;
    if (!schema) {
        buffer_append_text(out, ",{\"type\":\"json_schema\",\"json_schema\":{}}");
        return;
    }
    const char *definitions = json_object_to_json_string(json_member(self->schema, "$defs"));
    out->failed |= !definitions;
    tag_write_schema(out, schema);
    reopen(out, 2);
    emit_key(out, "$defs");
    buffer_format(out, "%s}}", definitions ? definitions : "");
}

static void write_keyword(arguments_writer *self, json_object *schema) {
    tag_open_list(self->out, "sequence");
    write_key(self);
    tag_write_text(self->out, "=");
    write_json_value(self, schema);
    tag_close_list(self->out);
}

static void open_tagged(arguments_writer *self, bool is_string) {
    const call_markup *row = self->row;
    tag_open_list(self->out, "sequence");
    tag_write_text(self->out, row->key_open);
    write_key(self);
    tag_write_text(self->out, row->key_close);
    if (row->says_type)
        tag_write_text(self->out, is_string ? "true\">" : "false\">");
}

static void close_tagged(arguments_writer *self) {
    tag_write_text(self->out, self->row->value_close);
    tag_close_list(self->out);
}

static void write_tagged_string(arguments_writer *self, json_object *schema) {
    const char *keyword = keyword_for(schema, IS_STRING);
    if (keyword && self->is_strict)
        reader_fail(&self->reader, BERTH_UNSUPPORTED,
                    "the keyword %s is not supported on the argument '%.60s' of a strict tool, "
                    "since this model writes strings without quotes",
                    keyword, self->key);
    /* The parser would end the value at any of these, since models leave out its closing tag. */
    const char *marks[] = {self->row->value_close, self->row->key_open, self->row->close};
    open_tagged(self, true);
    tag_write_text_without(self->out, marks, COUNT_OF(marks));
    close_tagged(self);
}

static bool may_go_on(arguments_writer *self, size_t depth) {
    if (depth > MOST_UNION_DEPTH || self->out->length > MOST_CONSTRAINT_BYTES)
        reader_fail(&self->reader, BERTH_INVALID, "the argument '%.60s' is too complex", self->key);
    return self->reader.status == BERTH_OK;
}

/* The alternatives for one argument, within an "or". Strings are bare, and all else is JSON. */
static void write_tagged_values(arguments_writer *self, json_object *given, size_t depth) {
    json_object *target = schema_target(json_member(self->schema, "$defs"), given);
    json_object *branches = json_member(given, "anyOf"), *values = json_member(given, "enum");
    if (!may_go_on(self, depth))
        return;
    if (target)
        write_tagged_values(self, target, depth + 1);
    for (size_t i = 0; i < json_length(branches); i++)
        write_tagged_values(self, json_object_array_get_idx(branches, i), depth + 1);
    for (size_t i = 0; i < json_length(values) && may_go_on(self, depth); i++) {
        json_object *value = json_object_array_get_idx(values, i);
        open_tagged(self, json_object_is_type(value, json_type_string));
        tag_write_text(self->out, value ? json_object_get_string(value) : "null");
        close_tagged(self);
    }
    if (target || branches || values)
        return;
    bool is_anything = !first_member(given);
    if (is_anything || json_is_word(json_member(given, "type"), "string"))
        write_tagged_string(self, given);
    if (is_anything ? self->row->says_type : !json_is_word(json_member(given, "type"), "string")) {
        open_tagged(self, false);
        write_json_value(self, given);
        close_tagged(self);
    }
}

/* ---- A list of arguments ------------------------------------------------------------------- */

static bool is_required(const arguments_writer *self, const char *key) {
    json_object *required = json_member(self->schema, "required");
    for (size_t i = 0; i < json_length(required); i++)
        if (json_is_word(json_object_array_get_idx(required, i), key))
            return true;
    return false;
}

static void write_tagged_list(arguments_writer *self) {
    EACH_MEMBER (entry, json_member(self->schema, "properties")) {
        require_readable(self, self->key = entry->k, mark_stop(self->row->key_close, (char[2]){0}));
        if (self->reader.status != BERTH_OK)
            return;
        tag_open_list(self->out, "or");
        if (!is_required(self, self->key))
            tag_write_text(self->out, "");
        write_tagged_values(self, (json_object *)entry->v, 0);
        tag_close_list(self->out);
    }
}

/* The commas follow the arguments before the first that is required, and lead those after it. With
 * none required, any one may come last. */
static void write_keyword_list(arguments_writer *self) {
    json_object *properties = json_member(self->schema, "properties");
    buffer *out = self->out;
    bool has_begun = false;
    EACH_MEMBER (entry, properties) {
        require_readable(self, self->key = entry->k, PYTHON_KEY_STOPS);
        if (out->length > MOST_CONSTRAINT_BYTES)
            reader_fail(&self->reader, BERTH_INVALID, "its parameters are too complex");
        if (self->reader.status != BERTH_OK)
            return;
        bool must_come = is_required(self, self->key);
        if (!has_begun && !must_come && !entry->next)
            break;
        tag_open_list(out, "or");
        if (!must_come)
            tag_write_text(out, "");
        tag_open_list(out, "sequence");
        tag_write_text(out, has_begun ? ", " : "");
        write_keyword(self, (json_object *)entry->v);
        has_begun |= must_come;
        tag_write_text(out, has_begun ? "" : ", ");
        tag_close_list(out);
        tag_close_list(out);
    }
    if (has_begun)
        return;
    tag_open_optional(out);
    EACH_MEMBER (entry, properties) {
        self->key = entry->k;
        write_keyword(self, (json_object *)entry->v);
    }
    tag_close_list(out);
}

static void write_any_list(arguments_writer *self) {
    buffer *out = self->out;
    self->key = NULL;
    buffer_append_text(out, ",{\"type\":\"star\",\"content\":");
    if (self->row->syntax == CALL_PYTHON) {
        tag_open_list(out, "sequence");
        write_keyword(self, NULL);
        tag_write_text(out, ", ");
    } else {
        tag_open_list(out, "or");
        write_tagged_string(self, NULL);
        if (self->row->says_type) {
            open_tagged(self, false);
            write_json_value(self, NULL);
            close_tagged(self);
        }
    }
    tag_close_list(out);
    buffer_append_text(out, "}");
    if (self->row->syntax == CALL_PYTHON) {
        tag_open_optional(out);
        write_keyword(self, NULL);
        tag_close_list(out);
    }
}

static void write_list(arguments_writer *self) {
    json_object *properties = json_member(self->schema, "properties");
    json_object *others = json_member(self->schema, "additionalProperties");
    bool is_a_map = json_object_is_type(others, json_type_object) && !first_member(properties);
    if (!properties || json_member(self->schema, "minProperties") ||
        json_member(self->schema, "maxProperties") || is_a_map)
        reader_fail(&self->reader, BERTH_UNSUPPORTED,
                    "parameters that are more than a list of properties are not supported in this "
                    "model's calls");
    else if (self->row->syntax == CALL_PYTHON)
        write_keyword_list(self);
    else
        write_tagged_list(self);
}

/* ---- A function ---------------------------------------------------------------------------- */

static bool lists_arguments(const call_markup *row) {
    return row->syntax == CALL_TAGGED || row->syntax == CALL_PYTHON;
}

/* True for a rewritten schema that allows any object. */
static bool asks_nothing(json_object *schema) {
    json_object *others = json_member(schema, "additionalProperties");
    bool is_open = json_object_is_type(others, json_type_object) && !first_member(others) &&
                   !first_member(json_member(schema, "properties")) &&
                   !json_member(schema, "minProperties") && !json_member(schema, "maxProperties");
    return is_open || json_object_object_length(schema) == 1; /* its $defs */
}

static void write_any(arguments_writer *self) {
    if (lists_arguments(self->row))
        write_any_list(self);
    else
        write_object(self, NULL);
}

static void write_by_schema(arguments_writer *self, json_object *given, bool bounds_strings) {
    if (asks_nothing(self->schema))
        write_any(self);
    else if (!is_object_schema(json_member(self->schema, "$defs"), self->schema, &(size_t){0}))
        reader_fail(&self->reader, BERTH_INVALID, "its parameters must describe an object");
    else if (lists_arguments(self->row))
        write_list(self);
    else
        write_object(self, given);
    if (self->row->syntax != CALL_GEMMA)
        return;
    require_gemma_keys(self, self->schema);
    if (bounds_strings)
        reader_fail(&self->reader, BERTH_UNSUPPORTED,
                    "the keywords minLength and maxLength are not supported in this model's calls");
}

berth_status tag_write_arguments(buffer *out, const call_markup *row, json_object *function,
                                 schema_work *work, berth_error *error) {
    json_object *given = json_member(function, "parameters");
    if (!first_member(given)) {
        tag_write_text(out, lists_arguments(row) ? "" : "{}");
        return BERTH_OK;
    }
    berth_error refusal;
    arguments_writer self = {{.source = "the schema", .error = &refusal},
                             out,
                             row,
                             .is_strict = tool_is_strict(function)};
    tag_open_list(out, "sequence");
    tag_write_text(out, "");
    size_t start = out->length;
    work->bounds_strings = false;
    self.reader.status = schema_rewrite(given, work, &self.schema, &refusal);
    if (self.reader.status == BERTH_OK)
        write_by_schema(&self, given, work->bounds_strings);
    json_object_put(self.schema);
    if (self.reader.status != BERTH_OK && self.is_strict)
        return fail(error, self.reader.status, "%s", refusal.message);
    if (self.reader.status != BERTH_OK) {
        buffer_truncate(out, start);
        write_any(&self);
    }
    tag_close_list(out);
    return BERTH_OK;
}
