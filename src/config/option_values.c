#include "config/option_values.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/json.h"
#include "base/parse.h"

const char *option_meaning(const option *row, const char *text) {
    for (const struct synonym *other = row->synonyms; other && other->words; other++)
        if (word_position(other->words, text) >= 0)
            return other->meaning;
    return text;
}

bool option_asks_for_nothing(const option *row, const char *text) {
    return !text[0] || word_position("false|[]|{}", text) >= 0 ||
           word_position(row->harmless, text) >= 0 || (!row->value && strcmp(text, "0") == 0);
}

/* A unit in lower case is decimal, and one in upper case binary. */
static bool read_with_unit(const char *text, double *number) {
    static const char units[] = "kmgKMG";
    static const double scales[] = {1e3, 1e6, 1e9, 0x1p10, 0x1p20, 0x1p30};
    char digits[32];
    size_t length = strlen(text);
    const char *unit =
        length > 1 && length < sizeof digits ? strchr(units, text[length - 1]) : NULL;
    if (!unit)
        return false;
    snprintf(digits, sizeof digits, "%.*s", (int)length - 1, text);
    if (text_to_real("", digits, 0, 1e6, number, NULL) != BERTH_OK)
        return false;
    *number = round(*number * scales[unit - units]);
    return true;
}

berth_status option_read_size(const option *row, const char *name, const char *text, size_t *size,
                              berth_error *error) {
    if (word_position(row->harmless, text) >= 0) {
        *size = 0;
        return BERTH_OK;
    }
    double number = 0, most = row->is_capped ? INFINITY : row->most;
    if (row->has_units && read_with_unit(text, &number) && number >= row->least && number <= most)
        *size = (size_t)number;
    else
        TRY(text_to_size(name, text, row->least, most, size, error));
    if ((double)*size > row->most)
        *size = (size_t)row->most;
    return BERTH_OK;
}

static void append_string(buffer *json, const char *text, size_t length) {
    json_object *string = json_object_new_string_len(text, (int)length);
    json->failed |= !string;
    buffer_append_text(json, json_object_to_json_string(string));
    json_object_put(string);
}

static bool is_json(const char *text) {
    buffer wrapped = {0};
    json_object *object = NULL;
    buffer_format(&wrapped, "{\"value\": %s}", text);
    bool parses = !wrapped.failed &&
                  json_load_text(wrapped.data, wrapped.length, "", &object, NULL) == BERTH_OK;
    json_object_put(object);
    buffer_free(&wrapped);
    return parses;
}

berth_status option_nest(const char *keys, const char *text, char **nested, berth_error *error) {
    buffer json = {0};
    size_t depth = 0;
    for (const char *key = keys; key; depth++) {
        size_t length = strcspn(key, ".");
        buffer_append_text(&json, "{");
        append_string(&json, key, length);
        buffer_append_text(&json, ": ");
        key = key[length] ? key + length + 1 : NULL;
    }
    if (is_json(text))
        buffer_append_text(&json, text);
    else
        append_string(&json, text, strlen(text));
    for (; depth > 0; depth--)
        buffer_append_text(&json, "}");
    *nested = buffer_take(&json);
    return *nested ? BERTH_OK : fail_memory(error, "the options");
}

static bool merge_into(json_object *into, json_object *from) {
    bool merged = true;
    json_object_object_foreach(from, key, value) {
        json_object *known = json_member(into, key);
        if (json_object_is_type(known, json_type_object) &&
            json_object_is_type(value, json_type_object))
            merged &= merge_into(known, value);
        else
            merged &= json_object_object_add(into, key, json_object_get(value)) == 0;
    }
    return merged;
}

berth_status option_merge(const char *name, const char *earlier, const char *text, char **merged,
                          berth_error *error) {
    json_object *into = NULL, *from = NULL;
    earlier = earlier ? earlier : "{}";
    TRY(json_load_text(text, strlen(text), name, &from, error));
    bool fits = json_load_text(earlier, strlen(earlier), name, &into, error) == BERTH_OK &&
                merge_into(into, from);
    const char *joined = fits ? json_object_to_json_string_ext(into, JSON_C_TO_STRING_PLAIN) : NULL;
    *merged = joined ? strdup(joined) : NULL;
    json_object_put(into);
    json_object_put(from);
    return *merged ? BERTH_OK : fail_memory(error, "the options");
}
