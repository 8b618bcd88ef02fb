#include "model/tensor_table.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

/* What a family's own prefix stands for. */
static const char usual_prefix[] = "model.";

/* What follows `start` in `text`; NULL if it does not start so. */
static const char *after(const char *start, const char *text) {
    return start && strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : NULL;
}

static size_t size_of(const void *config, dimension where) {
    return where ? *(const size_t *)((const char *)config + where - 1) : 1;
}

static const tensor_name *own_name(const tensor_table *self, size_t tensor) {
    for (const tensor_name *row = self->names; row < self->names + self->name_count; row++)
        if (row->tensor == tensor && row->orientation == AS_LINEAR)
            return row;
    return NULL;
}

bool tensor_table_add(tensor_table *self, size_t part, const tensor_spec *specs, size_t count,
                      const void *config, const tensor_name *const *names) {
    for (; *names; names++)
        for (const tensor_name *row = *names; row->pattern; row++) {
            if (self->name_count == MAX_TENSOR_NAMES)
                return false;
            self->names[self->name_count] = *row;
            self->names[self->name_count++].tensor += self->count;
        }
    for (const tensor_spec *spec = specs; spec < specs + count; spec++) {
        tensor_entry entry = {spec, part, size_of(config, spec->rows),
                              size_of(config, spec->columns),
                              spec->taps ? size_of(config, spec->taps) : 0};
        if (self->count == MAX_TENSORS ||
            (entry.rows > 0 && entry.columns > 0 && !own_name(self, self->count)))
            return false;
        self->entries[self->count++] = entry;
    }
    return true;
}

bool tensor_exists(const tensor_table *self, tensor_key key) {
    const tensor_entry *entry = &self->entries[key.tensor];
    return key.layer < self->layers && self->has_part[key.layer][entry->part] && entry->rows > 0 &&
           entry->columns > 0 && (!entry->spec->per_expert || key.expert < self->experts) &&
           !(entry->spec->is_extra && self->lacks_extras[key.layer][entry->part]);
}

/* ---- From a name to a key ------------------------------------------------------------------ */

static bool read_number(const char **at, size_t *number) {
    size_t digits = strspn(*at, "0123456789");
    if (digits == 0 || digits > 9 || (digits > 1 && **at == '0'))
        return false;
    for (*number = 0; digits > 0; digits--)
        *number = *number * 10 + (size_t)(*(*at)++ - '0');
    return true;
}

/* Skips the starts of a name and a pattern, if the one's stands for the other's. */
static bool skip_starts(respelling starts, const char **name, const char **pattern) {
    const char *name_rest = after(starts.given, *name),
               *pattern_rest = after(starts.meant, *pattern);
    if (name_rest && pattern_rest) {
        *name = name_rest;
        *pattern = pattern_rest;
    }
    return name_rest && pattern_rest;
}

/* What is left of the name once its start has matched the pattern; NULL if it does not. */
static const char *match_start(const tensor_table *self, const char *pattern, const char *name,
                               tensor_key *key) {
    bool is_skipped = false;
    for (const respelling *row = self->respellings; row && row->given && !is_skipped; row++)
        is_skipped = skip_starts(*row, &name, &pattern);
    if (!is_skipped)
        skip_starts((respelling){self->prefix, usual_prefix}, &name, &pattern);
    for (; *pattern; pattern++) {
        if (*pattern == '@' || *pattern == '#') {
            if (!read_number(&name, *pattern == '@' ? &key->layer : &key->expert))
                return NULL;
        } else if (*name++ != *pattern) {
            return NULL;
        }
    }
    return name;
}

/* Two parts may share a name, as the dense MLP and the experts share their norm's. */
bool tensor_find(const tensor_table *self, const char *name, tensor_key *key) {
    for (const tensor_name *row = self->names; row < self->names + self->name_count; row++) {
        *key = (tensor_key){.tensor = row->tensor, .orientation = row->orientation};
        const char *rest = match_start(self, row->pattern, name, key);
        if (rest && !*rest && tensor_exists(self, *key))
            return true;
    }
    return false;
}

bool tensor_find_quantized(const tensor_table *self, const char *name, tensor_key *key,
                           char suffix[BERTH_NAME_BYTES]) {
    const char *last = strrchr(name, '.');
    if (!last || strlen(name) + sizeof ".weight" > BERTH_NAME_BYTES)
        return false;
    /* Stacked experts have no "weight" to replace: gate_up_proj has gate_up_proj_scale_inv. */
    const char *stacked = strstr(last, "_proj_");
    const char *cut = stacked ? stacked + strlen("_proj") : last + 1;
    char whole[BERTH_NAME_BYTES];
    snprintf(whole, sizeof whole, "%.*s%s", (int)(cut - name), name, stacked ? "" : "weight");
    snprintf(suffix, BERTH_NAME_BYTES, "%s%s", stacked ? "weight" : "", cut);
    return tensor_find(self, whole, key);
}

berth_status tensor_table_ignore(tensor_table *self, const char *const *patterns, size_t count,
                                 berth_error *error) {
    size_t length = 0;
    for (size_t i = 0; i < count; i++) {
        if (!patterns || !patterns[i] || !patterns[i][0])
            return fail(error, BERTH_INVALID, "ignore_tensors[%zu] is empty", i);
        size_t bytes = strlen(patterns[i]) + 1;
        if (bytes >= sizeof self->ignored - length)
            return fail(error, BERTH_INVALID, "ignore_tensors must have under %d bytes in all",
                        IGNORED_BYTES);
        memcpy(self->ignored + length, patterns[i], bytes);
        length += bytes;
    }
    self->ignored[length] = '\0';
    return BERTH_OK;
}

bool tensor_is_ignored(const tensor_table *self, const char *name) {
    for (const char *pattern = self->ignored; *pattern; pattern += strlen(pattern) + 1)
        if (fnmatch(pattern, name, 0) == 0)
            return true;
    return false;
}

bool tensor_is_unused_module(const tensor_table *self, const char *name) {
    static const char *const modules[] = {"mtp.",    "v_head.",       "value_head.",
                                          "visual.", "vision_tower.", "mm_projector."};
    for (size_t i = 0; i < COUNT_OF(modules); i++)
        if (after(modules[i], after(usual_prefix, name) ? after(usual_prefix, name) : name))
            return true;
    if (tensor_is_ignored(self, name))
        return true;
    tensor_key key = {0};
    return match_start(self, "model.layers.@.", name, &key) && key.layer >= self->layers &&
           key.layer < self->layers + self->draft_layers;
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

/* Any tensor of an extra module, its codes and scales too, in a layer that does without it. */
static bool is_idle_extra(const tensor_table *self, const char *name) {
    for (const tensor_name *row = self->names; row < self->names + self->name_count; row++) {
        const tensor_entry *entry = &self->entries[row->tensor];
        if (!entry->spec->is_extra)
            continue;
        char module[BERTH_NAME_BYTES];
        int length = (int)(strrchr(row->pattern, '.') + 1 - row->pattern);
        snprintf(module, sizeof module, "%.*s", length, row->pattern);
        tensor_key key = {0};
        if (match_start(self, module, name, &key) && key.layer < self->layers &&
            self->lacks_extras[key.layer][entry->part])
            return true;
    }
    return false;
}

bool tensor_is_skipped(const tensor_table *self, const char *name) {
    return ends_with(name, "rotary_emb.inv_freq") || tensor_is_unused_module(self, name) ||
           is_idle_extra(self, name) ||
           (self->has_kv_scales && (ends_with(name, ".k_scale") || ends_with(name, ".v_scale")));
}

/* ---- From a key to a name ------------------------------------------------------------------ */

static void fill_in(const char *prefix, const char *pattern, tensor_key key,
                    char name[BERTH_NAME_BYTES]) {
    if (prefix && after(usual_prefix, pattern)) {
        name = stpcpy(name, prefix);
        pattern = after(usual_prefix, pattern);
    }
    for (; *pattern; pattern++) {
        if (*pattern == '@' || *pattern == '#')
            name += snprintf(name, 21, "%zu", *pattern == '@' ? key.layer : key.expert);
        else
            *name++ = *pattern;
    }
    *name = '\0';
}

void tensor_format_name(const tensor_table *self, tensor_key unit, char name[BERTH_NAME_BYTES]) {
    const tensor_name *row = own_name(self, unit.tensor);
    fill_in(self->prefix, row ? row->pattern : "", unit, name);
}

const tensor_name *tensor_alias(const tensor_table *self, tensor_key unit, size_t index,
                                char name[BERTH_NAME_BYTES]) {
    for (const tensor_name *row = self->names; row < self->names + self->name_count; row++) {
        bool covers = row->tensor == unit.tensor ||
                      (fused_matrices(row->orientation) == 2 && row->tensor + 1 == unit.tensor);
        size_t spellings = !covers ? 0 : self->prefix ? 2 : 1;
        if (index < spellings) {
            fill_in(index == 0 ? self->prefix : NULL, row->pattern, unit, name);
            return row;
        }
        index -= spellings;
    }
    return NULL;
}
