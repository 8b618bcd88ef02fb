/* Judges a value that has been written. A grammar keeps a call to its schema where it sees one
 * begin; this is for a call that the parser finds elsewhere, as in content under a response format.
 */
#include <string.h>

#include "base/sizes.h"
#include "grammar/schema_parts.h"

/* A part is checked again each time that its open call is scanned, so it gets less. */
enum { WHOLE_STEPS = 200000, PART_STEPS = 10000, STEPS_PER_BYTE = 200 };

static bool fits(rewriter *self, const conjunction *all, json_object *value, bool is_part);

static bool is_in_range(size_t count, count_range range) {
    return count >= range.least && count <= range.most;
}

static bool array_fits(rewriter *self, const conjunction *all, json_object *array) {
    bool is_valid = is_in_range(json_length(array), range_of(self, all, "minItems", "maxItems"));
    for (size_t at = 0; is_valid && at < json_length(array); at++) {
        conjunction item = {0};
        for (size_t i = 0; i < all->count; i++)
            conjunction_add_item(self, &item, all->parts[i], at);
        is_valid = fits(self, &item, json_object_array_get_idx(array, at), false);
    }
    return is_valid;
}

static bool members_fit(rewriter *self, const conjunction *all, json_object *object) {
    EACH_MEMBER (entry, object) {
        conjunction member = {0};
        for (size_t i = 0; i < all->count; i++)
            conjunction_add_member(self, &member, all->parts[i], entry->k);
        if (!fits(self, &member, (json_object *)entry->v, false))
            return false;
    }
    return true;
}

static bool has_its_members(rewriter *self, const conjunction *all, json_object *object) {
    for (size_t i = 0; i < all->count; i++) {
        json_object *required = reader_array(&self->reader, all->parts[i], "required");
        for (size_t at = 0; at < json_length(required) && rewriter_spend(self, 20); at++) {
            const char *name = json_object_get_string(json_object_array_get_idx(required, at));
            if (name && rewriter_spend(self, strlen(name)) &&
                !json_object_object_get_ex(object, name, NULL))
                return false;
        }
    }
    return is_in_range((size_t)json_object_object_length(object),
                       range_of(self, all, "minProperties", "maxProperties"));
}

/* At least one of the branches, if there are any, and at most `most`. */
static bool union_fits(rewriter *self, json_object *branches, size_t most, json_object *value,
                       bool is_part) {
    size_t count = 0;
    for (size_t i = 0; i < json_length(branches) && rewriter_spend(self, 20); i++) {
        conjunction branch = {0};
        conjunction_add(self, &branch, json_object_array_get_idx(branches, i));
        count += fits(self, &branch, value, is_part);
        if (count > 0 && (most == SIZE_MAX || is_part))
            return true;
    }
    return !branches || (count > 0 && count <= most);
}

static bool fits(rewriter *self, const conjunction *all, json_object *value, bool is_part) {
    if (self->depth == MOST_DEPTH)
        reader_fail(&self->reader, BERTH_INVALID, "it is nested over %d deep", MOST_DEPTH);
    bool is_valid = !all->is_false && rewriter_spend(self, 100 * all->count + 1);
    self->depth++;
    for (size_t i = 0; is_valid && i < all->count; i++) {
        json_object *part = all->parts[i];
        is_valid = !value_is_ruled_out(self, part, value) &&
                   union_fits(self, json_member(part, "anyOf"), SIZE_MAX, value, is_part) &&
                   union_fits(self, json_member(part, "oneOf"), 1, value, is_part);
    }
    if (is_valid && json_object_is_type(value, json_type_array))
        is_valid = array_fits(self, all, value);
    else if (is_valid && json_object_is_type(value, json_type_object))
        is_valid = (is_part || has_its_members(self, all, value)) && members_fit(self, all, value);
    self->depth--;
    return is_valid;
}

bool schema_rules_out(json_object *schema, const buffer *object, bool is_part) {
    berth_error doubt;
    json_object *value = NULL;
    if (json_load_text(object->data, object->length, "arguments", &value, &doubt) != BERTH_OK)
        return false;
    size_t allowed = (is_part ? PART_STEPS : WHOLE_STEPS) + STEPS_PER_BYTE * object->length;
    schema_work work = {.steps = MOST_STEPS - size_min(allowed, MOST_STEPS)};
    rewriter self = rewriter_begin(schema, &work, &doubt);
    self.is_checking = true;
    conjunction all = {0};
    conjunction_add(&self, &all, schema);
    bool is_valid = fits(&self, &all, value, is_part);
    json_object_put(value);
    return !is_valid && self.reader.status == BERTH_OK;
}
