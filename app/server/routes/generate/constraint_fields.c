#include "app/server/routes/generate/constraint_fields.h"

#include <string.h>

#include "app/server/routes/arguments.h"

/* Every field becomes vLLM's structured_outputs: `value` is that, or its member `kind`. */
static void constrain(generate_params *self, const char *key, const char *kind, const char *value) {
    if (self->constraint_key) {
        reader_fail(&self->reader, BERTH_INVALID, "%s and %s are both given, but only one can hold",
                    self->constraint_key, key);
        return;
    }
    self->constraint_key = key;
    if (kind)
        buffer_format(&self->constraint, "{\"%s\":%s}", kind, value);
    else
        buffer_append_text(&self->constraint, value);
    self->sampling.structured_outputs = self->constraint.data;
    if (self->constraint.failed)
        reader_fail(&self->reader, BERTH_NO_MEMORY, "out of memory for %s", key);
}

static void read_kind(generate_params *self, const field *row, json_object *object) {
    json_object *value = json_member(object, row->key);
    if (json_object_is_type(value, json_type_object) || asks_for_something(self, value))
        constrain(self, row->key, row->same_as, json_for_message(value));
}

static void read_whole(generate_params *self, const field *row, json_object *object) {
    json_object *value = json_member(object, row->key);
    if (asks_for_something(self, value) && reader_object(&self->reader, object, row->key))
        constrain(self, row->key, NULL, json_for_message(value));
}

/* The type says which of the other members count, and for text none does. */
static void read_response_format(generate_params *self, const field *row, json_object *object) {
    if (!asks_for_something(self, json_member(object, row->key)))
        return;
    json_object *format = reader_object(&self->reader, object, row->key);
    const char *type = reader_string(&self->reader, format, "type", "");
    json_object *schema = json_member(json_member(format, "json_schema"), "schema");
    schema = schema ? schema : json_member(format, "schema");
    if (strcmp(type, "json_schema") == 0 && !schema)
        reader_fail(&self->reader, BERTH_INVALID, "%s needs json_schema.schema", row->key);
    else if (strcmp(type, "json_schema") == 0 || (strcmp(type, "json_object") == 0 && schema))
        constrain(self, row->key, "json", json_for_message(schema));
    else if (strcmp(type, "json_object") == 0)
        constrain(self, row->key, type, "true");
    else if (strcmp(type, "structural_tag") == 0)
        constrain(self, row->key, type, json_for_message(format));
    else if (strcmp(type, "text") != 0)
        reader_fail(&self->reader, BERTH_UNSUPPORTED,
                    "the type of %s is '%.60s', but only text, json_object, json_schema and "
                    "structural_tag are supported",
                    row->key, type);
}

static void read_bad_words(generate_params *self, const field *row, json_object *object) {
    json_object *words = reader_array(&self->reader, object, row->key);
    for (size_t i = 0; i < json_length(words) && self->reader.status == BERTH_OK; i++) {
        json_object *word = json_object_array_get_idx(words, i);
        const char *text =
            json_object_is_type(word, json_type_string) ? json_object_get_string(word) : NULL;
        if (!text || strlen(text) != (size_t)json_object_get_string_len(word))
            reader_fail(&self->reader, BERTH_INVALID,
                        "%s has %.60s, but takes strings without a NUL", row->key,
                        json_for_message(word));
        buffer_append(&self->bad_words, &text, sizeof text);
    }
    if (self->bad_words.failed)
        reader_fail(&self->reader, BERTH_NO_MEMORY, "out of memory for %s", row->key);
    self->sampling.bad_words = (const char *const *)self->bad_words.data;
    self->sampling.bad_word_count = self->bad_words.length / sizeof(const char *);
}

const field constraint_fields[] = {
    {"response_format", OPENAI, .read = read_response_format},
    {"structured_outputs", EVERY, .read = read_whole},
    {"guided_decoding", EVERY, .read = read_whole},
    {"guided_json", OPENAI, read_kind, .same_as = "json"},
    {"guided_regex", OPENAI, read_kind, .same_as = "regex"},
    {"guided_choice", OPENAI, read_kind, .same_as = "choice"},
    {"guided_grammar", OPENAI, read_kind, .same_as = "grammar"},
    {"json_schema", OPENAI | SGLANG, read_kind, .same_as = "json"},
    {"regex", OPENAI | SGLANG, read_kind, .same_as = "regex"},
    {"ebnf", OPENAI | SGLANG, read_kind, .same_as = "grammar"},
    {"choice", SGLANG, read_kind, .same_as = "choice"},
    {"structural_tag", OPENAI | SGLANG, read_kind, .same_as = "structural_tag"},
    {"guided_whitespace_pattern", OPENAI, .read = refuse},
    {"bad_words", VLLM, .read = read_bad_words},
    {0},
};
