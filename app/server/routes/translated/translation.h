/* Rewrites a request's body, in place, from another API's words into those of a chat request. A
 * dialect is a table of its fields. Any other key stays, so the chat's own fields work too. */
#ifndef BERTH_SERVER_ROUTES_TRANSLATED_TRANSLATION_H
#define BERTH_SERVER_ROUTES_TRANSLATED_TRANSLATION_H

#include "app/server/http/request.h"

/* The first failure is kept in `reader`. From then on the calls here and in turns.h do nothing. */
typedef struct translation {
    http_request *request;
    json_object *body;
    json_reader reader;
    char where[96]; /* the reader's source, such as "input[2].content[0]" */

    /* The chat's messages, and the last of them while it may still grow. See turns.h. */
    json_object *messages, *turn;
    buffer reasoning;
} translation;

typedef struct dialect_field dialect_field;
typedef void field_translator(translation *self, const dialect_field *row, json_object *value);

/* The translator is called if the body has the key, which is then removed unless it `stays`. */
struct dialect_field {
    const char *key; /* NULL ends a table */
    field_translator *translate;
    const char *harmless; /* for refuse_field: the one value, as JSON, that is taken; or NULL */
    const char *reason;   /* and why no other is */
    bool stays;
};

/* Goes through `fields` in order. The error's `param` is the key that failed. */
berth_status translation_run(http_request *request, const dialect_field *fields,
                             berth_error *error);

/* Refuses a value, unless it is the row's harmless one, false, or empty. */
field_translator refuse_field;

/* ---- Reading ------------------------------------------------------------------------------- */

static inline bool translation_ok(const translation *self) {
    return self->reader.status == BERTH_OK;
}

/* Says where the next failure will have been found. */
__attribute__((format(printf, 2, 3))) void translation_at(translation *self, const char *format,
                                                          ...);

/* Whether `value` is an object; a failure if not. */
bool translation_is_object(translation *self, json_object *value);

/* A member that must be there and be a string. The first is for names, and gives "" on a failure.
 * The second is for text, which may hold a NUL. */
const char *translation_name(translation *self, json_object *object, const char *key);
json_object *translation_text(translation *self, json_object *object, const char *key);

/* Refuses the member `key` unless it is absent or is the string `only`, which may be NULL. */
void translation_allow_only(translation *self, json_object *object, const char *key,
                            const char *only);

/* Refuses an object for its `type`. `supported` lists the types that are taken. */
void translation_refuse_type(translation *self, const char *type, const char *supported);

/* ---- Writing. Memory is reserved first, until the handler returns. ------------------------- */

bool translation_reserve(translation *self, size_t bytes);

/* Each adds a member to an object, or with a NULL key an element to a list. What they return is
 * lent by `parent`, and NULL after a failure. */
json_object *add_object(translation *self, json_object *parent, const char *key);
json_object *add_list(translation *self, json_object *parent, const char *key);
void add_string(translation *self, json_object *parent, const char *key, const char *text,
                size_t length);
void add_word(translation *self, json_object *parent, const char *key, const char *word);
void add_flag(translation *self, json_object *parent, const char *key, bool flag);

/* The same for a part of the request, which is not copied. NULL adds nothing. */
void add_shared(translation *self, json_object *parent, const char *key, json_object *value);

/* Adds {"type": "function", "function": {"name": …}}, the chat's shape of a tool and of the choice
 * of one, with the name in `named`. Gives the inner object. */
json_object *add_function(translation *self, json_object *parent, const char *key,
                          json_object *named);

/* Adds the chat's form of a flat `tool` to the list `tools`. */
void add_tool(translation *self, json_object *tools, json_object *tool, const char *schema_key);

/* Sets the chat's response_format from a flat {"schema", "name", "description", "strict"}. */
void add_schema_format(translation *self, json_object *format);

#endif
