#include <stdio.h>
#include <string.h>

#include "grammar/schema_parts.h"

/* Takes over the list. */
static json_object *any_of(rewriter *self, json_object *branches) {
    if (json_length(branches) > 1)
        return rewriter_new(self, "anyOf", branches);
    json_object *only =
        json_length(branches) ? json_object_get(json_object_array_get_idx(branches, 0)) : NULL;
    json_object_put(branches);
    return only;
}

/* Each branch is rewritten together with all that stands beside the union. */
static json_object *rewrite_union(rewriter *self, const conjunction *all, size_t part,
                                  unsigned kind) {
    json_object *given =
        reader_array(&self->reader, all->parts[part], kind == TOOK_ANY_OF ? "anyOf" : "oneOf");
    json_object *branches = json_object_new_array();
    conjunction beside = *all;
    beside.taken[part] |= (uint8_t)kind;
    beside = conjunction_pruned(&beside);
    for (size_t i = 0; i < json_length(given) && rewriter_spend(self, 20); i++) {
        conjunction branch = beside;
        conjunction_add(self, &branch, json_object_array_get_idx(given, i));
        json_object *made = self->rewrite(self, &branch);
        if (!made)
            continue;
        for (size_t other = 0; kind == TOOK_ONE_OF && other < json_length(given); other++)
            if (other != i)
                rivalry_add(self, made, json_object_array_get_idx(given, other));
        rewriter_append(self, branches, made);
    }
    return any_of(self, branches);
}

static bool keeps_value(rewriter *self, const conjunction *all, json_object *value) {
    for (size_t i = 0; i < all->count; i++)
        if (value_is_ruled_out(self, all->parts[i], value))
            return false;
    unsigned container = json_object_is_type(value, json_type_object)  ? IS_OBJECT
                         : json_object_is_type(value, json_type_array) ? IS_ARRAY
                                                                       : 0;
    /* Each use of it is written out in full. A string's length was spent above. */
    const char *text = container ? json_object_to_json_string(value) : NULL;
    rewriter_spend(self, text ? strlen(text) : 0);
    for (size_t i = 0; i < all->count; i++) {
        const char *keyword = keyword_for(all->parts[i], container);
        if (keyword)
            rewriter_refuse(self, keyword, "beside an enum or a const");
    }
    return true;
}

/* The values of the part's const or enum that all the parts allow. */
static json_object *rewrite_values(rewriter *self, const conjunction *all, json_object *part) {
    json_object *constant = NULL, *kept = json_object_new_array();
    json_object *listed = reader_array(&self->reader, part, "enum");
    bool is_constant = json_object_object_get_ex(part, "const", &constant);
    for (size_t i = 0; i < (is_constant ? 1 : json_length(listed)) && rewriter_spend(self, 50);
         i++) {
        json_object *value = is_constant ? constant : json_object_array_get_idx(listed, i);
        if (keeps_value(self, all, value))
            rewriter_append(self, kept, json_object_get(value));
    }
    if (json_length(kept) > 0)
        return rewriter_new(self, "enum", kept);
    json_object_put(kept);
    return NULL;
}

static json_object *rewrite_type(rewriter *self, const conjunction *all, unsigned type) {
    for (size_t i = 0; i < all->count; i++)
        refuse_unenforced(self, all->parts[i], type);
    switch (type) {
    case IS_OBJECT:
        return rewrite_object(self, all);
    case IS_ARRAY:
        return rewrite_array(self, all);
    case IS_STRING:
        return rewrite_string(self, all);
    case IS_INTEGER:
    case IS_FRACTION:
        return rewrite_number(self, all, type == IS_INTEGER);
    default:
        return rewriter_new(self, "type",
                            json_object_new_string(type == IS_NULL ? "null" : "boolean"));
    }
}

/* Without a `type`, a schema is taken to mean the types that it describes. */
static json_object *rewrite_types(rewriter *self, const conjunction *all) {
    unsigned types = IS_ANYTHING, described = 0;
    for (size_t i = 0; i < all->count; i++) {
        types &= types_allowed(self, all->parts[i]);
        described |= types_described(all->parts[i]);
    }
    if (types == IS_ANYTHING && !described)
        return rewriter_new(self, NULL, NULL);
    types = types == IS_ANYTHING ? described : types;
    if (types & IS_FRACTION)
        types &= ~(unsigned)IS_INTEGER;
    json_object *branches = json_object_new_array();
    for (unsigned type = IS_OBJECT; type > 0; type /= 2) {
        json_object *made = types & type ? rewrite_type(self, all, type) : NULL;
        if (made)
            rewriter_append(self, branches, made);
    }
    return any_of(self, branches);
}

static json_object *rewrite_in_place(rewriter *self, const conjunction *all) {
    for (size_t i = 0; i < all->count; i++) {
        if (!(all->taken[i] & TOOK_ANY_OF) && json_member(all->parts[i], "anyOf"))
            return rewrite_union(self, all, i, TOOK_ANY_OF);
        if (!(all->taken[i] & TOOK_ONE_OF) && json_member(all->parts[i], "oneOf"))
            return rewrite_union(self, all, i, TOOK_ONE_OF);
        refuse_unenforced(self, all->parts[i], IS_NULL); /* those that concern every type */
    }
    for (size_t i = 0; i < all->count; i++)
        if (json_member(all->parts[i], "enum") ||
            json_object_object_get_ex(all->parts[i], "const", NULL))
            return rewrite_values(self, all, all->parts[i]);
    return rewrite_types(self, all);
}

/* What was reached through a $ref is rewritten once, into $defs. That also ends any recursion. */
static json_object *rewrite_shared(rewriter *self, const conjunction *all) {
    char key[MOST_PARTS * 24 + 1] = "", reference[40];
    for (size_t i = 0, length = 0; i < all->count; i++)
        length += (size_t)snprintf(key + length, sizeof key - length, "%p.%d ",
                                   (void *)all->parts[i], all->taken[i]);
    if (!json_member(self->names, key)) {
        snprintf(reference, sizeof reference, "#/$defs/%d", json_object_object_length(self->names));
        rewriter_put(self, self->names, key, json_object_new_string(reference));
        json_object *made = rewrite_in_place(self, all);
        if (made)
            rewriter_put(self, self->definitions, strrchr(reference, '/') + 1, made);
        else
            rewriter_put(self, self->names, key, json_object_new_boolean(false));
    }
    json_object *name = json_member(self->names, key);
    return json_object_is_type(name, json_type_string)
               ? rewriter_new(self, "$ref", json_object_get(name))
               : NULL;
}

static json_object *rewrite(rewriter *self, const conjunction *all) {
    if (self->depth == MOST_DEPTH)
        reader_fail(&self->reader, BERTH_INVALID, "it is nested over %d deep", MOST_DEPTH);
    if (all->is_false || !rewriter_spend(self, 100 * (all->count + 1)))
        return NULL;
    self->depth++;
    json_object *made =
        all->has_reference ? rewrite_shared(self, all) : rewrite_in_place(self, all);
    self->depth--;
    return made;
}

berth_status schema_rewrite(json_object *schema, schema_work *work, json_object **rewritten,
                            berth_error *error) {
    rewriter self = rewriter_begin(schema, work, error);
    self.rewrite = rewrite;
    self.definitions = rewriter_new(&self, NULL, NULL);
    self.names = rewriter_new(&self, NULL, NULL);
    conjunction all = {0};
    conjunction_add(&self, &all, schema);
    all.has_reference = false; /* so that a tool's parameters are at the top */
    json_object *made = rewrite(&self, &all);
    rivalries_settle(&self);
    if (!made)
        reader_fail(&self.reader, BERTH_INVALID, "no value fits it");
    rewriter_put(&self, made, "$defs", self.definitions);
    json_object_put(self.names);
    if (self.reader.status == BERTH_OK)
        *rewritten = made;
    else
        json_object_put(made);
    return self.reader.status;
}
