/* Arrays and objects. */
#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "grammar/pattern.h"
#include "grammar/schema_parts.h"

count_range range_of(rewriter *self, const conjunction *all, const char *least_key,
                     const char *most_key) {
    double least = 0, most = INT32_MAX;
    for (size_t i = 0; i < all->count; i++) {
        least =
            fmax(least, reader_number(&self->reader, all->parts[i], least_key, 0, 0, INT32_MAX));
        most = fmin(most, reader_number(&self->reader, all->parts[i], most_key, most, 0, INFINITY));
    }
    return (count_range){(size_t)least, (size_t)most};
}

static void put_range(rewriter *self, json_object *made, count_range range, const char *least_key,
                      const char *most_key) {
    if (range.least > 0)
        rewriter_put(self, made, least_key, json_object_new_int64((int64_t)range.least));
    if (range.most < INT32_MAX)
        rewriter_put(self, made, most_key, json_object_new_int64((int64_t)range.most));
}

/* ---- Arrays -------------------------------------------------------------------------------- */

/* Before draft 2020-12, a list in `items` was the prefix, and additionalItems the rest. */
static json_object *prefix_of(rewriter *self, json_object *schema) {
    json_object *items = json_member(schema, "items");
    if (json_object_is_type(items, json_type_array))
        return items;
    return self->old_draft && items ? NULL : reader_array(&self->reader, schema, "prefixItems");
}

void conjunction_add_item(rewriter *self, conjunction *all, json_object *schema, size_t index) {
    json_object *prefix = prefix_of(self, schema), *rest = json_member(schema, "items");
    if (rest == prefix)
        rest = prefix ? json_member(schema, "additionalItems") : NULL;
    conjunction_add(self, all,
                    index < json_length(prefix) ? json_object_array_get_idx(prefix, index) : rest);
}

static json_object *rewrite_item(rewriter *self, const conjunction *all, size_t index) {
    conjunction item = {0};
    for (size_t i = 0; i < all->count; i++)
        conjunction_add_item(self, &item, all->parts[i], index);
    return self->rewrite(self, &item);
}

json_object *rewrite_array(rewriter *self, const conjunction *all) {
    count_range count = range_of(self, all, "minItems", "maxItems");
    size_t listed = 0;
    for (size_t i = 0; i < all->count; i++)
        listed = size_max(listed, json_length(prefix_of(self, all->parts[i])));
    json_object *made = rewriter_new(self, "type", json_object_new_string("array"));
    json_object *prefix = json_object_new_array(), *rest = NULL;
    for (size_t index = 0; index <= listed && index < count.most; index++) {
        json_object *item = rewrite_item(self, all, index);
        if (!item)
            count.most = index;
        else if (index < listed)
            rewriter_append(self, prefix, item);
        else
            rest = item;
    }
    rewriter_put(self, made, "prefixItems", prefix);
    rewriter_put(self, made, "items", rest ? rest : json_object_new_boolean(false));
    put_range(self, made, count, "minItems", "maxItems");
    if (count.least <= count.most)
        return made;
    json_object_put(made);
    return NULL;
}

/* ---- Objects ------------------------------------------------------------------------------- */

void conjunction_add_member(rewriter *self, conjunction *all, json_object *schema,
                            const char *name) {
    json_object *own = json_member(reader_object(&self->reader, schema, "properties"), name);
    bool is_described = own != NULL;
    conjunction_add(self, all, own);
    EACH_MEMBER (entry, reader_object(&self->reader, schema, "patternProperties"))
        if (pattern_finds(self, entry->k, name)) {
            conjunction_add(self, all, (json_object *)entry->v);
            is_described = true;
        }
    if (!is_described)
        conjunction_add(self, all, json_member(schema, "additionalProperties"));
}

/* Every name that the parts describe or require, in order, with true for those required. */
static json_object *list_names(rewriter *self, const conjunction *all) {
    json_object *names = rewriter_new(self, NULL, NULL);
    for (size_t i = 0; i < all->count; i++)
        EACH_MEMBER (entry, reader_object(&self->reader, all->parts[i], "properties"))
            if (rewriter_spend(self, 20 + strlen(entry->k)))
                rewriter_put(self, names, entry->k, json_object_new_boolean(false));
    for (size_t i = 0; i < all->count; i++) {
        json_object *required = reader_array(&self->reader, all->parts[i], "required");
        for (size_t at = 0; at < json_length(required) && rewriter_spend(self, 20); at++) {
            json_object *name = json_object_array_get_idx(required, at);
            if (!json_object_is_type(name, json_type_string))
                reader_fail(&self->reader, BERTH_INVALID, "required must list strings");
            else if (rewriter_spend(self, (size_t)json_object_get_string_len(name)))
                rewriter_put(self, names, json_object_get_string(name),
                             json_object_new_boolean(true));
        }
    }
    return names;
}

/* xgrammar keeps other keys from repeating a name only if that is spelt in plain ASCII. */
static bool is_plain(const char *name) {
    for (; *name; name++)
        if (*name < ' ' || *name > '~' || strchr("\"\\", *name))
            return false;
    return true;
}

/* The one entry of the parts' patternProperties, or NULL. */
static const struct lh_entry *only_pattern(rewriter *self, const conjunction *all) {
    const struct lh_entry *found = NULL;
    for (size_t i = 0; i < all->count; i++)
        EACH_MEMBER (entry, reader_object(&self->reader, all->parts[i], "patternProperties")) {
            if (found)
                rewriter_refuse(self, "patternProperties", "with several patterns");
            found = entry;
        }
    return found;
}

/* What keys other than the named may hold. A schema that lists properties gets none, unless it
 * speaks of them. */
static json_object *rewrite_others(rewriter *self, const conjunction *all,
                                   const struct lh_entry *pattern) {
    conjunction value = {0};
    bool lists = false, invites = pattern != NULL;
    for (size_t i = 0; i < all->count; i++) {
        json_object *others = json_member(all->parts[i], "additionalProperties");
        bool has_pattern = pattern && first_member(json_member(all->parts[i], "patternProperties"));
        conjunction_add(self, &value, has_pattern ? (json_object *)pattern->v : others);
        lists |= json_member(all->parts[i], "properties") != NULL;
        invites |= others != NULL;
    }
    return lists && !invites ? NULL : self->rewrite(self, &value);
}

static void put_others(rewriter *self, json_object *made, const struct lh_entry *pattern,
                       json_object *others) {
    bool is_open = others && !pattern;
    rewriter_put(self, made, "additionalProperties",
                 is_open ? others : json_object_new_boolean(false));
    if (is_open || !others)
        return;
    buffer regex = {0};
    if (!rewriter_spend(self, 200 * strlen(pattern->k)) || pattern_rewrite(pattern->k, &regex))
        rewriter_refuse(self, "patternProperties", "with this regex");
    rewriter_put(self, made, "patternProperties",
                 rewriter_new(self, regex.data ? regex.data : "", others));
    buffer_free(&regex);
}

json_object *rewrite_object(rewriter *self, const conjunction *all) {
    json_object *made = rewriter_new(self, "type", json_object_new_string("object"));
    json_object *names = list_names(self, all), *properties = rewriter_new(self, NULL, NULL);
    json_object *required = json_object_new_array();
    const struct lh_entry *pattern = only_pattern(self, all);
    const char *outer = self->property;
    bool is_possible = true, may_add = true; /* other keys can't be taken for a named one */
    size_t named = 0;
    EACH_MEMBER (entry, names) {
        const char *name = self->property = entry->k;
        conjunction member = {0};
        for (size_t i = 0; i < all->count; i++)
            conjunction_add_member(self, &member, all->parts[i], name);
        json_object *value = self->rewrite(self, &member);
        may_add &= value && is_plain(name) && !(pattern && pattern_finds(self, pattern->k, name));
        if (json_object_get_boolean((json_object *)entry->v)) {
            rewriter_append(self, required, json_object_new_string(name));
            is_possible &= value != NULL;
        }
        if (value) {
            rewriter_put(self, properties, name, value);
            named++;
        }
    }
    self->property = outer;
    json_object_put(names);

    count_range count = range_of(self, all, "minProperties", "maxProperties");
    json_object *others = is_possible && may_add ? rewrite_others(self, all, pattern) : NULL;
    is_possible &= size_max(count.least, json_length(required)) <= count.most;
    if (count.least <= json_length(required))
        count.least = 0;
    if (is_possible && (others ? count.least > json_length(required) + 1 : count.least > named))
        rewriter_refuse(self, "minProperties",
                        "where it counts keys that the schema does not name");
    rewriter_put(self, made, "properties", properties);
    rewriter_put(self, made, "required", required);
    self->work->has_other_keys |= named > 0 && others && !pattern;
    put_others(self, made, pattern, others);
    put_range(self, made, count, "minProperties", "maxProperties");
    if (is_possible)
        return made;
    json_object_put(made);
    return NULL;
}
