#include "grammar/schema_parts.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/meter.h"
#include "base/sizes.h"

enum { NODE_STEPS = 500, NODE_BYTES = 1024, PART_STEPS = 50, MOST_HOPS = 32 };

typedef struct keyword {
    const char *name;
    unsigned types; /* that it says something about */
    bool is_refused;
} keyword;

/* Any other key is an annotation. */
static const keyword keywords[] = {
    {"type", IS_ANYTHING, false},
    {"enum", IS_ANYTHING, false},
    {"const", IS_ANYTHING, false},
    {"not", IS_ANYTHING, true},
    {"if", IS_ANYTHING, true},
    {"$dynamicRef", IS_ANYTHING, true},
    {"$recursiveRef", IS_ANYTHING, true},
    {"minimum", IS_NUMBER, false},
    {"maximum", IS_NUMBER, false},
    {"exclusiveMinimum", IS_NUMBER, false},
    {"exclusiveMaximum", IS_NUMBER, false},
    {"multipleOf", IS_NUMBER, false},
    {"minLength", IS_STRING, false},
    {"maxLength", IS_STRING, false},
    {"pattern", IS_STRING, false},
    {"format", IS_STRING, false},
    {"items", IS_ARRAY, false},
    {"prefixItems", IS_ARRAY, false},
    {"minItems", IS_ARRAY, false},
    {"maxItems", IS_ARRAY, false},
    {"uniqueItems", IS_ARRAY, true},
    {"contains", IS_ARRAY, true},
    {"unevaluatedItems", IS_ARRAY, true},
    {"properties", IS_OBJECT, false},
    {"required", IS_OBJECT, false},
    {"additionalProperties", IS_OBJECT, false},
    {"patternProperties", IS_OBJECT, false},
    {"minProperties", IS_OBJECT, false},
    {"maxProperties", IS_OBJECT, false},
    {"propertyNames", IS_OBJECT, true},
    {"dependencies", IS_OBJECT, true},
    {"dependentRequired", IS_OBJECT, true},
    {"dependentSchemas", IS_OBJECT, true},
    {"unevaluatedProperties", IS_OBJECT, true},
};

rewriter rewriter_begin(json_object *schema, schema_work *work, berth_error *error) {
    rewriter self = {
        .reader = {.source = "the schema", .error = error}, .work = work, .root = schema};
    const char *draft = reader_string(&self.reader, schema, "$schema", "");
    self.old_draft = strstr(draft, "/draft-0") != NULL;
    if (strstr(draft, "/draft-03"))
        rewriter_refuse(&self, "$schema", "for draft 3");
    return self;
}

bool rewriter_spend(rewriter *self, size_t steps) {
    if ((self->work->steps += steps) > MOST_STEPS)
        reader_fail(&self->reader, BERTH_INVALID, "it is too complex, with its unions written out");
    return self->reader.status == BERTH_OK;
}

void rewriter_refuse(rewriter *self, const char *name, const char *condition) {
    const char *property = self->property;
    reader_fail(&self->reader, BERTH_UNSUPPORTED, "the keyword %s is not supported%s%s%s%.60s%s",
                name, condition[0] ? " " : "", condition, property ? " (in the property '" : "",
                property ? property : "", property ? "')" : "");
}

static void check_added(rewriter *self, bool added, json_object *value) {
    if (added)
        return;
    json_object_put(value);
    reader_fail(&self->reader, BERTH_NO_MEMORY, "out of memory");
}

void rewriter_put(rewriter *self, json_object *object, const char *key, json_object *value) {
    check_added(self, object && value && json_object_object_add(object, key, value) == 0, value);
}

void rewriter_append(rewriter *self, json_object *list, json_object *value) {
    check_added(self, list && json_object_array_add(list, value) == 0, value);
}

json_object *rewriter_new(rewriter *self, const char *key, json_object *value) {
    if (rewriter_spend(self, NODE_STEPS))
        self->reader.status = meter_charge(self->work->meter, NODE_BYTES, self->reader.error);
    json_object *made = json_object_new_object();
    check_added(self, made != NULL, NULL);
    if (key)
        rewriter_put(self, made, key, value);
    return made;
}

json_object *schema_target(json_object *definitions, json_object *schema) {
    const char *reference = json_object_get_string(json_member(schema, "$ref"));
    return reference ? json_member(definitions, reference + strlen("#/$defs/")) : NULL;
}

static json_object *resolve(rewriter *self, const char *reference) {
    buffer pointer = {0};
    buffer_append_text(&pointer, "");
    for (const char *at = reference + (reference[0] == '#'); *at; at++) {
        char letter = *at;
        if (letter == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2])) {
            letter = (char)strtol((char[]){at[1], at[2], 0}, NULL, 16);
            at += 2;
        }
        buffer_append(&pointer, &letter, 1);
    }
    json_object *found = NULL;
    if (reference[0] != '#')
        rewriter_refuse(self, "$ref", "to another document");
    else if (pointer.failed)
        check_added(self, false, NULL);
    else if (json_pointer_get(self->root, pointer.length ? pointer.data : "", &found) || !found)
        reader_fail(&self->reader, BERTH_INVALID, "the $ref '%.100s' leads nowhere", reference);
    buffer_free(&pointer);
    return found;
}

static bool says_more(json_object *schema, unsigned taken) {
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (json_object_object_get_ex(schema, keywords[i].name, NULL))
            return true;
    return (!(taken & TOOK_ANY_OF) && json_member(schema, "anyOf")) ||
           (!(taken & TOOK_ONE_OF) && json_member(schema, "oneOf"));
}

static void add_part(rewriter *self, conjunction *all, json_object *schema) {
    for (size_t i = 0; i < all->count; i++)
        if (all->parts[i] == schema)
            return;
    if (all->count == MOST_PARTS) {
        rewriter_refuse(self, "allOf", "with so many schemas");
        return;
    }
    all->taken[all->count] = 0;
    all->parts[all->count++] = schema;
}

static void add_within(rewriter *self, conjunction *all, json_object *schema, size_t hops) {
    if (!schema || !rewriter_spend(self, PART_STEPS))
        return;
    if (json_object_is_type(schema, json_type_boolean)) {
        all->is_false |= !json_object_get_boolean(schema);
        return;
    }
    if (!json_object_is_type(schema, json_type_object))
        reader_fail(&self->reader, BERTH_INVALID, "%.60s stands where a schema should",
                    json_object_to_json_string(schema));
    if (hops > MOST_HOPS)
        reader_fail(&self->reader, BERTH_INVALID, "$ref and allOf go round in a circle");
    if (schema != self->root && json_member(schema, "$id") &&
        (json_member(schema, "$defs") || json_member(schema, "definitions")))
        rewriter_refuse(self, "$id", "on an embedded document");
    const char *reference = reader_string(&self->reader, schema, "$ref", NULL);
    if (reference && rewriter_spend(self, strlen(reference))) {
        all->has_reference = true;
        add_within(self, all, resolve(self, reference), hops + 1);
        if (self->old_draft) /* where nothing beside a $ref counts */
            return;
    }
    if (self->reader.status == BERTH_OK && says_more(schema, 0))
        add_part(self, all, schema);
    json_object *list = reader_array(&self->reader, schema, "allOf");
    for (size_t i = 0; i < json_length(list); i++)
        add_within(self, all, json_object_array_get_idx(list, i), hops + 1);
}

void conjunction_add(rewriter *self, conjunction *all, json_object *schema) {
    add_within(self, all, schema, 0);
}

conjunction conjunction_pruned(const conjunction *all) {
    conjunction kept = {0};
    for (size_t i = 0; i < all->count; i++)
        if (says_more(all->parts[i], all->taken[i])) {
            kept.taken[kept.count] = all->taken[i];
            kept.parts[kept.count++] = all->parts[i];
        }
    return kept;
}

static unsigned type_named(rewriter *self, json_object *name) {
    static const keyword types[] = {{"null", IS_NULL, false},       {"boolean", IS_BOOLEAN, false},
                                    {"integer", IS_INTEGER, false}, {"number", IS_NUMBER, false},
                                    {"string", IS_STRING, false},   {"array", IS_ARRAY, false},
                                    {"object", IS_OBJECT, false}};
    for (size_t i = 0; name && i < COUNT_OF(types); i++)
        if (strcmp(json_object_get_string(name), types[i].name) == 0)
            return types[i].types;
    reader_fail(&self->reader, BERTH_INVALID, "%.60s is not a type of JSON Schema",
                json_object_to_json_string(name));
    return 0;
}

unsigned types_allowed(rewriter *self, json_object *schema) {
    json_object *type = json_member(schema, "type");
    if (!json_object_is_type(type, json_type_array))
        return type ? type_named(self, type) : IS_ANYTHING;
    unsigned types = 0;
    for (size_t i = 0; i < json_length(type) && rewriter_spend(self, 1); i++)
        types |= type_named(self, json_object_array_get_idx(type, i));
    return types;
}

unsigned types_described(json_object *schema) {
    unsigned types = 0;
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (keywords[i].types != IS_ANYTHING && json_member(schema, keywords[i].name))
            types |= keywords[i].types;
    return types;
}

const char *keyword_for(json_object *schema, unsigned types) {
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (keywords[i].types == types && json_member(schema, keywords[i].name))
            return keywords[i].name;
    return NULL;
}

static bool asks_nothing(const char *name, json_object *value) {
    bool is_flag = json_object_is_type(value, json_type_boolean);
    if (strcmp(name, "uniqueItems") == 0)
        return is_flag && !json_object_get_boolean(value);
    if (strcmp(name, "not") == 0 || strcmp(name, "if") == 0 || strcmp(name, "contains") == 0)
        return false;
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN);
    return text &&
           (strcmp(text, "true") == 0 || strcmp(text, "{}") == 0 ||
            (strcmp(name, "propertyNames") == 0 && strcmp(text, "{\"type\":\"string\"}") == 0));
}

void refuse_unenforced(rewriter *self, json_object *schema, unsigned types) {
    for (const keyword *row = keywords; row < keywords + COUNT_OF(keywords); row++) {
        json_object *value = row->is_refused ? json_member(schema, row->name) : NULL;
        if (value && (row->types & types) && !asks_nothing(row->name, value))
            rewriter_refuse(self, row->name, "");
    }
}
