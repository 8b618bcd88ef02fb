/* JSON through json-c, which accepts NaN: these getters check what it lets through. An integer
 * beyond 64 bits is a float that is spelt as it was given. A null member counts as absent. */
#ifndef BERTH_BASE_JSON_H
#define BERTH_BASE_JSON_H

#include <json-c/json.h>

#include "berth.h"

enum { JSON_MAX_DEPTH = 64 };

/* These give an object, which the caller releases with json_object_put. `source` names the text in
 * messages. A `limit` is the caller's on the bytes of such texts, and bounds the tree by its
 * budget. A file that does not exist is BERTH_NOT_FOUND. */
berth_status json_load_text(const char *text, size_t length, const char *source,
                            json_object **object, berth_error *error);
berth_status json_load_within(const char *text, size_t length, size_t limit, const char *source,
                              json_object **object, berth_error *error);
berth_status json_load_file(const char *path, size_t limit, json_object **object,
                            berth_error *error);

/* About how much memory json_load_text would take for `text`, found in one pass without any. */
size_t json_tree_bytes(const char *text, size_t length);

/* How much of that to allow where texts may have `text_bytes`. It has room for a text that is all
 * token ids of a large vocabulary, and not for one of empty objects, which takes 270 times. */
size_t json_tree_budget(size_t text_bytes);

/* NULL if the member is absent or null, or if `object` is not an object. */
json_object *json_member(json_object *object, const char *key);

/* True for a string that is `word`. */
bool json_is_word(json_object *value, const char *word);

/* True for a whole number within ±2^53, however it is written: 8, 8.0 or 8e0. */
bool json_whole_number(json_object *value, int64_t *number);

/* Reads many members in a row. The first failure is kept in `status` and `error`; from then on
 * every getter returns its fallback, so the caller checks once at the end. */
typedef struct json_reader {
    const char *source;
    berth_error *error;
    berth_status status;
} json_reader;

/* Records a failure as "source: message", unless there already is one. */
__attribute__((format(printf, 3, 4))) void reader_fail(json_reader *reader, berth_status status,
                                                       const char *format, ...);

/* Records a failure if the member is absent. */
void reader_require(json_reader *reader, json_object *object, const char *key);

int64_t reader_integer(json_reader *reader, json_object *object, const char *key, int64_t fallback,
                       int64_t least, int64_t most);
double reader_number(json_reader *reader, json_object *object, const char *key, double fallback,
                     double least, double most);
bool reader_boolean(json_reader *reader, json_object *object, const char *key, bool fallback);

/* These lend what `object` owns. A string that holds a NUL is refused. */
const char *reader_string(json_reader *reader, json_object *object, const char *key,
                          const char *fallback);
json_object *reader_object(json_reader *reader, json_object *object, const char *key);
json_object *reader_array(json_reader *reader, json_object *object, const char *key);

/* The length of an array; 0 for NULL or anything else. */
size_t json_length(json_object *array);

#endif
