#include "text/answer.h"
#include "text/chat.h"
#include "text/jinja/number.h"

static jinja_value copy_string(jinja_context *context, jinja_span text, const char *source) {
    /* json-c lets overlong forms and surrogates through. */
    size_t valid = jinja_valid_prefix(text);
    if (valid < text.length)
        jinja_fail(context, "%s has a string in which the byte 0x%02x is not valid UTF-8", source,
                   text.data[valid] & 0xff);
    return jinja_string(jinja_copy(context, text));
}

static jinja_value copy_object(jinja_context *context, json_object *object, const char *source) {
    jinja_value dict = jinja_dict(context);
    struct json_object_iter member;
    json_object_object_foreachC(object, member) {
        jinja_add(context, dict.table, copy_string(context, jinja_span_of(member.key), source),
                  chat_from_json(context, member.val, source));
    }
    return dict;
}

static jinja_value copy_array(jinja_context *context, json_object *array, const char *source) {
    size_t count = json_length(array);
    jinja_value *items = jinja_allocate(context, count, sizeof *items);
    for (size_t i = 0; i < count; i++)
        items[i] = chat_from_json(context, json_object_array_get_idx(array, i), source);
    return jinja_sequence(JINJA_LIST, (jinja_items){items, count});
}

jinja_value chat_from_json(jinja_context *context, json_object *object, const char *source) {
    switch (json_object_get_type(object)) {
    case json_type_boolean:
        return jinja_boolean(json_object_get_boolean(object));
    case json_type_int:
        return jinja_integer(json_object_get_int64(object));
    case json_type_double:
        return jinja_real(json_object_get_double(object));
    case json_type_string:
        return copy_string(context,
                           (jinja_span){json_object_get_string(object),
                                        (size_t)json_object_get_string_len(object)},
                           source);
    case json_type_array:
        return copy_array(context, object, source);
    case json_type_object:
        return copy_object(context, object, source);
    default:
        return jinja_none();
    }
}

/* Returns the offset just past the string that opens at `start`. */
static size_t skip_string(jinja_span json, size_t start) {
    size_t end = start + 1;
    while (end < json.length && json.data[end] != json.data[start])
        end += json.data[end] == '\\' ? 2 : 1;
    return end + 1;
}

/* Returns the offset just past the number at `start`. */
static size_t check_number(jinja_context *context, jinja_span json, size_t start) {
    size_t end = start;
    while (end < json.length && jinja_one_of(json.data[end], "0123456789+-.eE"))
        end++;
    int64_t integer = 0;
    jinja_parse_integer(context, jinja_cut(json, start, end), 10, &integer);
    return end;
}

/* json-c clamps a huge integer without a word, and the prompt would then differ from the request.
 * Only the text still shows it. */
static void refuse_what_was_altered(jinja_context *context, jinja_span json) {
    for (size_t offset = 0; offset < json.length;) {
        if (jinja_one_of(json.data[offset], "\"'"))
            offset = skip_string(json, offset);
        else if (jinja_one_of(json.data[offset], "-0123456789"))
            offset = check_number(context, json, offset);
        else
            offset++;
    }
}

typedef struct conversion {
    json_object *object;
    jinja_span text;
    const char *source;
    jinja_value value;
} conversion;

static void convert(jinja_context *context, void *argument) {
    conversion *job = argument;
    refuse_what_was_altered(context, job->text);
    job->value = chat_from_json(context, job->object, job->source);
}

jinja_value chat_parse_json(jinja_context *context, jinja_span text, const char *source) {
    conversion job = {.text = text, .source = source};
    berth_status status =
        json_load_text(text.data, text.length, source, &job.object, &context->error);
    if (status == BERTH_INVALID)
        return (jinja_value){0};
    if (status == BERTH_OK)
        status = jinja_protect(context, convert, &job);
    json_object_put(job.object);
    if (status != BERTH_OK)
        jinja_throw(context);
    return job.value;
}

static void parse(jinja_context *context, void *argument) {
    conversion *job = argument;
    job->value = chat_parse_json(context, job->text, job->source);
}

jinja_value chat_parse_arguments(jinja_context *context, jinja_span text) {
    scanner strict = {.text = {text.data, text.length}};
    scan_json(&strict);
    conversion job = {.text = text, .source = "a tool call"};
    berth_status status = strict.verdict == SOUND ? jinja_protect(context, parse, &job) : BERTH_OK;
    if (status != BERTH_OK && status != BERTH_UNSUPPORTED)
        jinja_throw(context);
    return job.value;
}

jinja_value chat_member(jinja_context *context, jinja_value dict, const char *where,
                        const char *key, int kinds, const char *expected) {
    jinja_value value = jinja_get(context, dict.table, jinja_word(key));
    if (jinja_among(value, JINJA_NOTHING))
        return (jinja_value){0};
    if (!jinja_among(value, kinds))
        jinja_fail(context, "%s%s is %s, but must be %s", where, key, jinja_describe(value),
                   expected);
    return value;
}
