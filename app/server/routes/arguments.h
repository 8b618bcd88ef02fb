/* Reads a route's arguments, from its query or its body. Each fails through `reader`. */
#ifndef BERTH_SERVER_ROUTES_ARGUMENTS_H
#define BERTH_SERVER_ROUTES_ARGUMENTS_H

#include "app/server/http/request.h"

typedef struct keyword {
    const char *word; /* NULL ends a table */
    unsigned value;
} keyword;

/* `text` is what the request gave for `name`; NULL means the first keyword. */
unsigned reader_keyword(json_reader *reader, const char *name, const char *text,
                        const keyword *keywords);
bool reader_query_boolean(json_reader *reader, const http_request *request, const char *name,
                          bool fallback);

/* A weight version, or NULL. The engine checks it too, but only after a route may have aborted
 * requests or ended an update for its sake. */
const char *reader_version(json_reader *reader, json_object *object, const char *key);

/* Checks SGLang's `selector`. Berth has no draft model for it to select. */
void reader_selector(json_reader *reader, json_object *object);

/* Element `index` of the list called `name`, or "" after a failure. */
const char *reader_list_string(json_reader *reader, json_object *list, const char *name,
                               size_t index);

/* Appends a list of ids to `tokens`, as int32_t. `name` is for messages. */
void reader_token_list(json_reader *reader, json_object *list, const char *name, size_t vocabulary,
                       buffer *tokens);

/* `value` as JSON text, which `value` owns. */
const char *json_for_message(json_object *value);

#endif
