#include "app/server/routes/generate/field.h"

#include <string.h>

#include "app/server/routes/arguments.h"

const char *fields_read(generate_params *self, const field *rows, json_object *object) {
    for (const field *row = rows; row->key && self->reader.status == BERTH_OK; row++) {
        if ((row->endpoints & self->endpoint) && json_member(object, row->key))
            row->read(self, row, object);
        if (self->reader.status != BERTH_OK)
            return row->key;
    }
    return NULL;
}

static void *target(generate_params *self, const field *row) {
    return (char *)self + row->offset;
}

bool is_minus_one(json_object *value) {
    int64_t number = 0;
    return json_whole_number(value, &number) && number == -1;
}

static size_t count_between(generate_params *self, const field *row, json_object *object,
                            size_t least, size_t most) {
    return (size_t)reader_integer(&self->reader, object, row->key, 0, (int64_t)least,
                                  (int64_t)most);
}

void read_flag(generate_params *self, const field *row, json_object *object) {
    *(bool *)target(self, row) = reader_boolean(&self->reader, object, row->key, false);
}

void read_count(generate_params *self, const field *row, json_object *object) {
    *(size_t *)target(self, row) =
        count_between(self, row, object, (size_t)row->least, (size_t)row->most);
}

void read_limit(generate_params *self, const field *row, json_object *object) {
    if (is_minus_one(json_member(object, row->key)))
        *(size_t *)target(self, row) = NOT_ASKED;
    else
        read_count(self, row, object);
}

void read_text(generate_params *self, const field *row, json_object *object) {
    const char *text = reader_string(&self->reader, object, row->key, "");
    if (strlen(text) > (size_t)row->most)
        reader_fail(&self->reader, BERTH_INVALID, "%s has %zu bytes; the limit is %.0f", row->key,
                    strlen(text), row->most);
    *(const char **)target(self, row) = text;
}

void read_top_count(generate_params *self, const field *row, json_object *object) {
    *(size_t *)target(self, row) =
        count_between(self, row, object, 0, self->served->limits.logprobs);
}

void take_thinking_budget(generate_params *self, json_object *object, const char *key) {
    if (!json_member(object, key))
        return;
    int64_t tokens = reader_integer(&self->reader, object, key, -1, -1, INT32_MAX);
    self->sampling.has_thinking_budget = tokens >= 0;
    self->sampling.thinking_budget = tokens >= 0 ? (size_t)tokens : 0;
}

void read_thinking_budget(generate_params *self, const field *row, json_object *object) {
    take_thinking_budget(self, object, row->key);
}

/* Clients that fill in every field send false, "", [] and objects of those. An object inside
 * another is a schema, and {} is one too. SGLang's lists have such a value for each prompt. */
bool asks_for_something(const generate_params *self, json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_array:
        for (size_t i = 0; i < json_length(value); i++) {
            json_object *item = json_object_array_get_idx(value, i);
            if (item && (self->endpoint != SGLANG || asks_for_something(self, item)))
                return true;
        }
        return false;
    case json_type_object:
        for (struct lh_entry *entry = json_object_get_object(value)->head; entry;
             entry = entry->next) {
            json_object *member = (json_object *)entry->v;
            if (json_object_is_type(member, json_type_object) || asks_for_something(self, member))
                return true;
        }
        return false;
    case json_type_int:
    case json_type_double:
        return true;
    default:
        return json_object_get_boolean(value);
    }
}

void refuse(generate_params *self, const field *row, json_object *object) {
    json_object *value = json_member(object, row->key);
    bool on_by_default = row->harmless && strcmp(row->harmless, "true") == 0;
    if (!on_by_default && !asks_for_something(self, value))
        return;
    if (!row->harmless)
        reader_fail(&self->reader, BERTH_UNSUPPORTED, "%s is not supported", row->key);
    else if (strcmp(json_for_message(value), row->harmless) != 0)
        reader_fail(&self->reader, BERTH_UNSUPPORTED, "%s is %.60s, but only %s is supported",
                    row->key, json_for_message(value), row->harmless);
}

void refuse_any_object(generate_params *self, const field *row, json_object *object) {
    if (json_object_is_type(json_member(object, row->key), json_type_object))
        reader_fail(&self->reader, BERTH_UNSUPPORTED, "%s is not supported", row->key);
    else
        refuse(self, row, object);
}
