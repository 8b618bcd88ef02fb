/* xgrammar silently ignores much of JSON Schema: whatever stands beside $ref, enum or anyOf, most
 * of allOf and oneOf, a required name that is not among the properties. So a schema is first
 * rewritten into the few forms that it does enforce. All that the result allows is valid by the
 * original, and a keyword that can't be kept is refused by name. */
#ifndef BERTH_GRAMMAR_SCHEMA_H
#define BERTH_GRAMMAR_SCHEMA_H

#include "base/buffer.h"
#include "base/json.h"

/* Shared by the schemas of one request. */
typedef struct schema_work {
    berth_meter meter;
    size_t steps;
    bool bounds_strings; /* some result has minLength or maxLength */
    bool has_other_keys; /* some object in a result has named keys, and may have others */
} schema_work;

/* The caller releases `*rewritten`. Each schema in it is {}, or has one of $ref, anyOf, enum and a
 * single type. BERTH_UNSUPPORTED names a keyword. */
berth_status schema_rewrite(json_object *schema, schema_work *work, json_object **rewritten,
                            berth_error *error);

/* What a schema within a result refers to, among its $defs; NULL if it is no $ref. */
json_object *schema_target(json_object *definitions, json_object *schema);

/* True if it is certain that a JSON object does not fit a schema, as the schema was given. If
 * `is_part`, the object may lack members. `format` and the keywords that schema_rewrite refuses are
 * not looked at, and the work is bounded by the object's length (schema_check.c). */
bool schema_rules_out(json_object *schema, const buffer *object, bool is_part);

#endif
