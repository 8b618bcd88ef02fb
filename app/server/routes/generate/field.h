/* A field of a generation request as a row of a table, and the readers that any table may name. A
 * key that no table has is ignored. */
#ifndef BERTH_SERVER_ROUTES_GENERATE_FIELD_H
#define BERTH_SERVER_ROUTES_GENERATE_FIELD_H

#include "app/server/routes/generate/params.h"

/* Sets of endpoints. */
enum { OPENAI = COMPLETIONS | CHAT, VLLM = OPENAI | INFERENCE, EVERY = VLLM | SGLANG };

typedef struct field field;

/* Called only if `object` has the row's key and it is not null. Fails through `self->reader`. */
typedef void field_reader(generate_params *self, const field *row, json_object *object);

struct field {
    const char *key; /* NULL ends a table */
    unsigned endpoints;
    field_reader *read;
    size_t offset; /* in a generate_params, of where the value goes */
    double least, most;
    const char *harmless; /* a value of a refused field that names the default, or NULL */
    const char *same_as;  /* the sampling field that this key is another name for, or NULL */
};

#define AT(member) .offset = offsetof(generate_params, member)

/* Reads the rows that `object` has, in order. Gives the key of the first that fails, or NULL. */
const char *fields_read(generate_params *self, const field *rows, json_object *object);

/* These store at `offset`. read_limit takes -1 for NOT_ASKED. */
field_reader read_flag, read_count, read_limit, read_text, read_top_count;

/* Sets the thinking budget, which -1 turns off. */
void take_thinking_budget(generate_params *self, json_object *object, const char *key);
field_reader read_thinking_budget;

/* For a field that would change the output, and is not supported. With the second, even an empty
 * object asks for something, as it does if it is a schema. */
field_reader refuse, refuse_any_object;

/* False for the values that clients send for a feature that they don't use. */
bool asks_for_something(const generate_params *self, json_object *value);

bool is_minus_one(json_object *value);

#endif
