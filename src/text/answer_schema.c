/* Tagged markup writes every value as bare text, so only the tool's JSON schema tells 7 from "7".
 */
#include <strings.h>

#include "base/sizes.h"
#include "text/answer.h"

/* References may form a cycle, or a tree of any size. */
enum { MOST_SCHEMAS = 256, MOST_ENUM_VALUES = 64 };

typedef struct named_kind {
    const char *name;
    value_kind kind;
} named_kind;

/* With the names that Python's tools and function-calling data sets use. */
static const named_kind types[] = {
    {"string", VALUE_STRING}, {"str", VALUE_STRING},    {"integer", VALUE_NUMBER},
    {"int", VALUE_NUMBER},    {"number", VALUE_NUMBER}, {"float", VALUE_NUMBER},
    {"double", VALUE_NUMBER}, {"long", VALUE_NUMBER},   {"boolean", VALUE_BOOLEAN},
    {"bool", VALUE_BOOLEAN},  {"null", VALUE_NULL},     {"array", VALUE_LIST},
    {"list", VALUE_LIST},     {"tuple", VALUE_LIST},    {"object", VALUE_OBJECT},
    {"dict", VALUE_OBJECT},   {"any", VALUE_ANY}};

/* What a schema with no type is meant to hold. */
static const named_kind hints[] = {
    {"properties", VALUE_OBJECT}, {"items", VALUE_LIST},       {"prefixItems", VALUE_LIST},
    {"minimum", VALUE_NUMBER},    {"maximum", VALUE_NUMBER},   {"pattern", VALUE_STRING},
    {"format", VALUE_STRING},     {"minLength", VALUE_STRING}, {"maxLength", VALUE_STRING}};

static const char *const combinations[] = {"allOf", "anyOf", "oneOf"};

typedef struct schema_walk {
    json_object *root;
    size_t visited;
} schema_walk;

static const char *text_of(json_object *value) {
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : NULL;
}

/* What a reference within the schema leads to, or NULL. */
static json_object *follow(const schema_walk *walk, json_object *schema) {
    const char *path = text_of(json_member(schema, "$ref"));
    json_object *target = NULL;
    if (!path || path[0] != '#' || strnlen(path, KIB) == KIB ||
        json_pointer_get(walk->root, path + 1, &target) != 0)
        return NULL;
    return target;
}

static unsigned kind_of(json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_null:
        return VALUE_NULL;
    case json_type_boolean:
        return VALUE_BOOLEAN;
    case json_type_string:
        return VALUE_STRING;
    case json_type_array:
        return VALUE_LIST;
    case json_type_object:
        return VALUE_OBJECT;
    default:
        return VALUE_NUMBER;
    }
}

/* A name that is not known, such as "date", is taken for a string. "List[int]" is a list. */
static unsigned kind_named(json_object *type) {
    const char *name = text_of(type);
    if (!name)
        return type ? 0 : VALUE_NULL;
    size_t length = strcspn(name, "[, ");
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (length == strlen(types[i].name) && strncasecmp(name, types[i].name, length) == 0)
            return types[i].kind;
    return VALUE_STRING;
}

static unsigned kinds_of_items(json_object *list, unsigned (*kind)(json_object *)) {
    unsigned kinds = 0;
    for (size_t i = 0; i < size_min(json_length(list), MOST_ENUM_VALUES); i++)
        kinds |= kind(json_object_array_get_idx(list, i));
    return kinds;
}

/* What the schema says itself, without the schemas that it combines. */
static unsigned own_kinds(json_object *schema) {
    json_object *type = json_member(schema, "type"), *only = NULL;
    if (type)
        return kind_named(type) | kinds_of_items(type, kind_named);
    if (json_object_object_get_ex(schema, "const", &only))
        return kind_of(only);
    if (json_member(schema, "enum"))
        return kinds_of_items(json_member(schema, "enum"), kind_of);
    unsigned kinds = 0;
    for (size_t i = 0; i < COUNT_OF(hints); i++)
        kinds |= json_member(schema, hints[i].name) ? hints[i].kind : 0;
    return kinds ? kinds : VALUE_ANY;
}

static bool may_visit(schema_walk *walk, json_object *schema) {
    return walk->visited++ < MOST_SCHEMAS && json_object_is_type(schema, json_type_object);
}

static unsigned kinds_allowed(schema_walk *walk, json_object *schema) {
    if (!may_visit(walk, schema))
        return VALUE_ANY;
    unsigned kinds = own_kinds(schema);
    if (json_member(schema, "$ref"))
        kinds &= kinds_allowed(walk, follow(walk, schema));
    for (size_t i = 0; i < COUNT_OF(combinations); i++) {
        json_object *parts = json_member(schema, combinations[i]);
        unsigned all = VALUE_ANY, any = 0;
        for (size_t j = 0; j < json_length(parts) && walk->visited < MOST_SCHEMAS; j++) {
            unsigned part = kinds_allowed(walk, json_object_array_get_idx(parts, j));
            all &= part;
            any |= part;
        }
        kinds &= i == 0 || any == 0 ? all : any;
    }
    /* OpenAPI's way to allow null, which transformers writes for an Optional. */
    return kinds | (json_object_get_boolean(json_member(schema, "nullable")) ? VALUE_NULL : 0);
}

/* For a key that no schema names. Its patterns are not matched: any of them may be the one. */
static unsigned other_member_kinds(schema_walk *walk, json_object *schema) {
    json_object *others = json_member(schema, "additionalProperties");
    json_object *patterns = json_member(schema, "patternProperties");
    unsigned kinds =
        json_object_is_type(others, json_type_object) || json_object_get_boolean(others)
            ? kinds_allowed(walk, others)
            : 0;
    if (json_object_is_type(patterns, json_type_object)) {
        json_object_iter member;
        json_object_object_foreachC(patterns, member) {
            if (walk->visited >= MOST_SCHEMAS)
                break;
            kinds |= kinds_allowed(walk, member.val);
        }
    }
    return kinds;
}

/* `key` is NULL for the members that are not named. */
static unsigned member_kinds(schema_walk *walk, json_object *schema, const char *key) {
    if (!may_visit(walk, schema))
        return 0;
    json_object *named = key ? json_member(json_member(schema, "properties"), key) : NULL;
    if (named)
        return kinds_allowed(walk, named);
    unsigned kinds = key ? 0 : other_member_kinds(walk, schema);
    if (json_member(schema, "$ref"))
        kinds |= member_kinds(walk, follow(walk, schema), key);
    for (size_t i = 0; i < COUNT_OF(combinations); i++) {
        json_object *parts = json_member(schema, combinations[i]);
        for (size_t j = 0; j < json_length(parts) && walk->visited < MOST_SCHEMAS; j++)
            kinds |= member_kinds(walk, json_object_array_get_idx(parts, j), key);
    }
    return kinds;
}

unsigned tool_argument_kinds(json_object *function, span key) {
    char name[MOST_NAME_BYTES + 1] = {0};
    memcpy(name, key.data, size_min(key.length, MOST_NAME_BYTES));
    json_object *root = json_member(function, "parameters");
    unsigned kinds = member_kinds(&(schema_walk){.root = root}, root, name);
    return kinds ? kinds : member_kinds(&(schema_walk){.root = root}, root, NULL);
}

json_object *tools_find(json_object *tools, span name) {
    for (size_t i = 0; i < json_length(tools); i++) {
        json_object *tool = json_object_array_get_idx(tools, i);
        json_object *function =
            json_member(tool, "function") ? json_member(tool, "function") : tool;
        const char *declared = text_of(json_member(function, "name"));
        if (declared && span_is(name, declared))
            return function;
    }
    return NULL;
}
