#include "app/server/routes/translated/responses_echo.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/json_text.h"
#include "base/sizes.h"

/* The longest number, with a comma. */
enum { NUMBER_BYTES = 32 };

static void emit_double(buffer *out, double number) {
    char digits[NUMBER_BYTES];
    snprintf(digits, sizeof digits, "%.15g", number);
    if (strtod(digits, NULL) != number)
        snprintf(digits, sizeof digits, "%.17g", number);
    buffer_append_text(out, isfinite(number) ? digits : "null");
}

/* json-c would write back what it reads leniently, such as NaN or "1.", which is not JSON. */
static berth_status emit_value(buffer *out, http_request *request, json_object *value,
                               berth_error *error) {
    size_t length = (size_t)json_object_get_string_len(value);
    TRY(http_reserve_scratch(request, NUMBER_BYTES + length, error));
    emit_comma(out);
    switch (json_object_get_type(value)) {
    case json_type_object:
        buffer_append_text(out, "{");
        for (struct lh_entry *entry = json_object_get_object(value)->head; entry;
             entry = entry->next) {
            TRY(http_reserve_scratch(request, strlen(entry->k), error));
            emit_comma(out);
            emit_text(out, entry->k);
            buffer_append_text(out, ":");
            TRY(emit_value(out, request, (json_object *)entry->v, error));
        }
        buffer_append_text(out, "}");
        break;
    case json_type_array:
        buffer_append_text(out, "[");
        for (size_t i = 0; i < json_length(value); i++)
            TRY(emit_value(out, request, json_object_array_get_idx(value, i), error));
        buffer_append_text(out, "]");
        break;
    case json_type_string:
        emit_string(out, json_object_get_string(value), length);
        break;
    case json_type_double:
        emit_double(out, json_object_get_double(value));
        break;
    case json_type_int:
        if (json_object_get_int64(value) < 0)
            emit_integer(out, json_object_get_int64(value));
        else
            buffer_format(out, "%llu", (unsigned long long)json_object_get_uint64(value));
        break;
    case json_type_boolean:
        buffer_append_text(out, json_object_get_boolean(value) ? "true" : "false");
        break;
    case json_type_null:
        buffer_append_text(out, "null");
        break;
    }
    return BERTH_OK;
}

berth_status responses_echo(buffer *out, http_request *request, berth_error *error) {
    static const struct {
        const char *key, *fallback;
    } settings[] = {{"instructions", "null"},
                    {"tools", "[]"},
                    {"tool_choice", "\"auto\""},
                    {"parallel_tool_calls", "true"},
                    {"text", "{\"format\":{\"type\":\"text\"}}"},
                    {"reasoning", "null"},
                    {"max_output_tokens", "null"},
                    {"temperature", "null"},
                    {"top_p", "null"},
                    {"top_logprobs", "null"},
                    {"metadata", "{}"}};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        json_object *value = json_member(http_body_json(request), settings[i].key);
        buffer_format(out, ",\"%s\":%s", settings[i].key, value ? "" : settings[i].fallback);
        if (value)
            TRY(emit_value(out, request, value, error));
    }
    return out->failed ? fail_memory(error, "the request") : BERTH_OK;
}
