/* tokenizer.json as a JSON tree, and the shape that all of its components share. */
#ifndef BERTH_TEXT_TOKENIZER_DOCUMENT_H
#define BERTH_TEXT_TOKENIZER_DOCUMENT_H

#include "base/json.h"
#include "text/tokenizer/unicode.h"

/* Like json_load_file. A token may hold U+0000, where json-c would cut a key short, so the tree's
 * strings hold a stand-in for it: take text from them with document_append. */
berth_status document_load(const char *path, json_object **root, berth_error *error);

/* Appends the text that the first `length` bytes of one of the tree's strings stand for. */
void document_append(buffer *out, const char *string, size_t length);

/* The same for a whole string, replacing what `out` held. */
span document_text(buffer *out, const char *string);

/* A string member that must be present; "" after a failure. */
const char *document_string(json_reader *reader, json_object *object, const char *key);

/* The row of `names` that a string member equals. `fallback` is for an absent member, which is a
 * failure if that is NULL. */
size_t document_choice(json_reader *reader, json_object *object, const char *key,
                       const char *fallback, const char *const *names, size_t count);

/* One type of normalizer, pre-tokenizer, post-processor or decoder. */
typedef struct component_type {
    const char *name;
    void (*read)(json_reader *reader, json_object *component, void *target); /* NULL: no effect */
} component_type;

typedef struct component_family {
    const char *key;      /* in the root of the file */
    const char *list_key; /* in a component of type Sequence */
    const component_type *types;
    size_t type_count;
} component_family;

/* Reads the family's components in order, through any nesting of Sequences. A type that is not in
 * the family is BERTH_UNSUPPORTED. Messages start with the component's place in the file. */
berth_status document_read_components(json_object *root, const component_family *family,
                                      void *target, berth_error *error);

#endif
