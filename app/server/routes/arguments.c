#include "app/server/routes/arguments.h"

#include <strings.h>

unsigned reader_keyword(json_reader *reader, const char *name, const char *text,
                        const keyword *keywords) {
    buffer words = {0};
    const keyword *row = keywords;
    for (; text && row->word && strcasecmp(text, row->word) != 0; row++)
        buffer_format(&words, "%s%s", row == keywords ? "" : ", ", row->word);
    if (!row->word)
        reader_fail(reader, BERTH_INVALID, "%s is \"%.60s\", but must be one of %s", name, text,
                    words.data ? words.data : "a few words");
    buffer_free(&words);
    return row->word ? row->value : keywords->value;
}

bool reader_query_boolean(json_reader *reader, const http_request *request, const char *name,
                          bool fallback) {
    static const keyword spellings[] = {{"true", 1}, {"false", 0}, {"1", 1},   {"0", 0}, {"yes", 1},
                                        {"no", 0},   {"on", 1},    {"off", 0}, {0}};
    const char *text = http_query(request, name, 0);
    return text ? reader_keyword(reader, name, text, spellings) : fallback;
}

const char *reader_version(json_reader *reader, json_object *object, const char *key) {
    const char *version = reader_string(reader, object, key, NULL);
    if (!version)
        return NULL;
    size_t length = 0;
    while (version[length] >= ' ' && version[length] <= '~')
        length++;
    if (length == 0 || length >= BERTH_VERSION_BYTES || version[length] != '\0')
        reader_fail(reader, BERTH_INVALID, "%s must be 1 to %d printable ASCII characters", key,
                    BERTH_VERSION_BYTES - 1);
    return version;
}

void reader_selector(json_reader *reader, json_object *object) {
    static const keyword selectors[] = {{"all", 0}, {"target", 0}, {0}};
    reader_keyword(reader, "selector", reader_string(reader, object, "selector", NULL), selectors);
}

const char *reader_list_string(json_reader *reader, json_object *list, const char *name,
                               size_t index) {
    json_object *element = json_object_array_get_idx(list, index);
    if (json_object_is_type(element, json_type_string))
        return json_object_get_string(element);
    reader_fail(reader, BERTH_INVALID, "%s[%zu] is %s, but must be a string", name, index,
                json_type_to_name(json_object_get_type(element)));
    return "";
}

const char *json_for_message(json_object *value) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN);
    return text ? text : "something else";
}

void reader_token_list(json_reader *reader, json_object *list, const char *name, size_t vocabulary,
                       buffer *tokens) {
    if (!json_object_is_type(list, json_type_array))
        reader_fail(reader, BERTH_INVALID, "%s is %.60s, but must be a list of token ids", name,
                    json_for_message(list));
    for (size_t i = 0; i < json_length(list) && reader->status == BERTH_OK; i++) {
        json_object *value = json_object_array_get_idx(list, i);
        int64_t token = 0;
        if (json_whole_number(value, &token) && token >= 0 && (uint64_t)token < vocabulary)
            buffer_append(tokens, &(int32_t){(int32_t)token}, sizeof(int32_t));
        else
            reader_fail(reader, BERTH_INVALID,
                        "%s[%zu] is %.60s, but must be a token id from 0 to %zu", name, i,
                        json_for_message(value), vocabulary - 1);
    }
    if (tokens->failed)
        reader_fail(reader, BERTH_NO_MEMORY, "out of memory for %s", name);
}
