/* A grammar has only anyOf. That serves for oneOf where no value of a branch can fit another one.
 */
#include <string.h>

#include "grammar/schema_parts.h"

enum { MOST_PROOF_DEPTH = 24 };

typedef struct rivalry {
    json_object *made, *rival;
} rivalry;

typedef struct proof {
    rewriter *owner;
    size_t depth;
    bool may_narrow; /* by dropping an optional property, of a schema that nothing else uses */
} proof;

static bool excludes(proof self, json_object *made, const conjunction *rival);

static bool excludes_schema(proof self, json_object *made, json_object *schema) {
    conjunction rival = {0};
    conjunction_add(self.owner, &rival, schema);
    return excludes(self, made, &rival);
}

static bool is_required(json_object *made, const char *name) {
    json_object *required = json_member(made, "required");
    for (size_t i = 0; i < json_length(required); i++)
        if (strcmp(json_object_get_string(json_object_array_get_idx(required, i)), name) == 0)
            return true;
    return false;
}

/* It lacks a key that the rival requires, or has one whose value the rival refuses. */
static bool object_excludes(proof self, json_object *made, json_object *rival) {
    json_object *properties = json_member(made, "properties");
    json_object *own = json_member(made, "required"), *theirs = json_member(rival, "required");
    bool is_closed =
        !json_member(made, "patternProperties") &&
        json_object_is_type(json_member(made, "additionalProperties"), json_type_boolean);
    for (size_t i = 0; is_closed && i < json_length(theirs); i++) {
        const char *name = json_object_get_string(json_object_array_get_idx(theirs, i));
        if (!name || !rewriter_spend(self.owner, 1 + json_length(own)))
            return false;
        if (self.may_narrow && !is_required(made, name))
            json_object_object_del(properties, name);
        if (!json_member(properties, name))
            return true;
    }
    self.may_narrow = false;
    for (size_t i = 0; i < json_length(own); i++) {
        const char *name = json_object_get_string(json_object_array_get_idx(own, i));
        conjunction member = {0};
        conjunction_add_member(self.owner, &member, rival, name);
        if (excludes(self, json_member(properties, name), &member))
            return true;
    }
    return false;
}

static bool excludes_branches(proof self, json_object *made, json_object *branches) {
    self.may_narrow = false;
    for (size_t i = 0; i < json_length(branches); i++)
        if (!excludes_schema(self, made, json_object_array_get_idx(branches, i)))
            return false;
    return json_length(branches) > 0;
}

static bool excludes_part(proof self, json_object *made, json_object *rival) {
    json_object *values = json_member(made, "enum");
    size_t ruled_out = 0;
    while (ruled_out < json_length(values) &&
           value_is_ruled_out(self.owner, rival, json_object_array_get_idx(values, ruled_out)))
        ruled_out++;
    unsigned types = types_allowed(self.owner, made);
    return (values && ruled_out == json_length(values)) ||
           !(types & types_allowed(self.owner, rival)) ||
           (types == IS_OBJECT && object_excludes(self, made, rival)) ||
           excludes_branches(self, made, json_member(rival, "anyOf")) ||
           excludes_branches(self, made, json_member(rival, "oneOf"));
}

static bool excludes(proof self, json_object *made, const conjunction *rival) {
    if (rival->is_false)
        return true;
    if (!rewriter_spend(self.owner, 20) || ++self.depth > MOST_PROOF_DEPTH)
        return false;
    json_object *target = schema_target(self.owner->definitions, made);
    if (target)
        return excludes((proof){self.owner, self.depth, false}, target, rival);
    json_object *branches = json_member(made, "anyOf");
    for (size_t i = 0; i < json_length(branches); i++)
        if (!excludes(self, json_object_array_get_idx(branches, i), rival))
            return false;
    for (size_t i = 0; !branches && i < rival->count; i++)
        if (excludes_part(self, made, rival->parts[i]))
            return true;
    return branches != NULL;
}

void rivalry_add(rewriter *self, json_object *made, json_object *rival) {
    if (!rewriter_spend(self, 100))
        return;
    buffer_append(&self->rivalries, &(rivalry){made, rival}, sizeof(rivalry));
    if (self->rivalries.failed)
        reader_fail(&self->reader, BERTH_NO_MEMORY, "out of memory");
    else
        json_object_get(made);
}

void rivalries_settle(rewriter *self) {
    const rivalry *all = (const rivalry *)self->rivalries.data;
    for (size_t i = 0; i < self->rivalries.length / sizeof *all; i++) {
        if (!excludes_schema((proof){.owner = self}, all[i].made, all[i].rival) &&
            !excludes_schema((proof){.owner = self, .may_narrow = true}, all[i].made, all[i].rival))
            rewriter_refuse(self, "oneOf", "where a value may fit two branches; use anyOf");
        json_object_put(all[i].made);
    }
    buffer_free(&self->rivalries);
}
