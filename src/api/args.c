/* The public calls that set a berth_options by name, from the rows of config/options.c. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/parse.h"
#include "base/sized.h"
#include "config/options.h"

enum { DEFAULT_REBALANCE_STEPS = 3000 }; /* vLLM's */

/* What one option has been given. */
typedef struct given {
    char **texts; /* copies, oldest first */
    size_t count;
    bool is_on; /* of a switch */
} given;

struct berth_args {
    berth_options *options;
    size_t default_redundant_experts;
    berth_expert_table location; /* from init_expert_location */
    int32_t *placement;
    given rows[];
};

bool berth_option_describe(size_t index, berth_option *described) {
    if (index >= option_count)
        return false;
    const option *row = &option_table[index];
    berth_option ours = {.name = row->name,
                         .scope = row->scope,
                         .is_list = row->kind == OPTION_TEXTS,
                         .value = row->value,
                         .help = row->help,
                         .default_text = row->default_text};
    sized_write(described, &ours, sizeof ours);
    return true;
}

berth_status berth_args_open(berth_options *options, berth_args **args, berth_error *error) {
    TRY(sized_check(options, "berth_options", error));
    if (options->size <= offsetof(berth_options, frozen_tensor_count))
        return fail(error, BERTH_INVALID, "this berth_options is older than berth_args_open");
    berth_args *self = calloc(1, sizeof *self + option_count * sizeof *self->rows);
    if (!self)
        return fail_memory(error, "the options");
    self->options = options;
    self->default_redundant_experts = options->redundant_experts;
    options->redundant_experts = 0;
    self->location.size = sizeof self->location;
    *args = self;
    return BERTH_OK;
}

void berth_args_close(berth_args *self) {
    if (!self)
        return;
    for (given *row = self->rows; row < self->rows + option_count; row++) {
        for (size_t i = 0; i < row->count; i++)
            free(row->texts[i]);
        free((void *)row->texts);
    }
    berth_expert_table_free(&self->location);
    free(self->placement);
    free(self);
}

static berth_status remember(given *row, const char *text, berth_error *error) {
    char *copy = strdup(text);
    char **grown =
        copy ? (char **)reallocarray((void *)row->texts, row->count + 1, sizeof *grown) : NULL;
    if (!grown) {
        free(copy);
        return fail_memory(error, "the options");
    }
    row->texts = grown;
    row->texts[row->count++] = copy;
    return BERTH_OK;
}

static berth_status set_switch(const char *name, const char *text, bool *is_on,
                               berth_error *error) {
    int position = word_position("0|1", text);
    if (position < 0)
        TRY(text_to_choice(name, text, "false|true", &position, error));
    *is_on = position;
    return BERTH_OK;
}

static berth_status set_choice(const option *row, const char *name, const char *text, void *field,
                               berth_error *error) {
    for (const struct synonym *other = row->synonyms; other && other->word; other++)
        if (strcmp(text, other->word) == 0)
            text = other->meaning;
    int position = 0;
    TRY(text_to_choice(name, text, row->value, &position, error));
    if (row->bytes == sizeof(bool))
        *(bool *)field = position;
    else
        *(int *)field = position;
    return BERTH_OK;
}

static berth_status refuse_unless_harmless(const option *row, const char *name, const char *text,
                                           berth_error *error) {
    if (word_position("false|[]|{}", text) >= 0 || word_position(row->harmless, text) >= 0)
        return BERTH_OK;
    return fail(error, BERTH_UNSUPPORTED, "%s is %.200s, but %s", name, text,
                row->advice ? row->advice : "Berth does not support it");
}

static berth_status set(berth_args *self, const option *row, const char *name, const char *text,
                        berth_error *error);

static berth_status set_members(berth_args *self, const option *row, json_object *object,
                                berth_error *error) {
    json_object_iter member;
    json_object_object_foreachC(object, member) {
        char text[128];
        snprintf(text, sizeof text, "%s.%s", row->name, member.key);
        const option *inner = option_find(text);
        if (!inner)
            return fail(error, BERTH_INVALID, "found the key %.100s, but it takes %s", member.key,
                        row->help);
        int64_t whole = 0;
        if (json_whole_number(member.val, &whole)) /* 8.0 and 8e0 too */
            snprintf(text, sizeof text, "%lld", (long long)whole);
        else
            snprintf(text, sizeof text, "%s", json_object_to_json_string(member.val));
        if (member.val)
            TRY(set(self, inner, member.key, text, error));
    }
    return BERTH_OK;
}

static berth_status set_object(berth_args *self, const option *row, const char *name,
                               const char *text, berth_error *error) {
    json_object *object = NULL;
    TRY(json_load_text(text, strlen(text), name, &object, error));
    berth_status status = set_members(self, row, object, error);
    json_object_put(object);
    if (status != BERTH_OK)
        error_prefix(error, "%s", name);
    return status;
}

/* Checks `text`, and stores what is not a string. */
static berth_status convert(berth_args *self, const option *row, const char *name, const char *text,
                            void *field, berth_error *error) {
    switch (row->kind) {
    case OPTION_SWITCH:
        return set_switch(name, text, &self->rows[row - option_table].is_on, error);
    case OPTION_SIZE:
        return text_to_size(name, text, row->least, row->most, field, error);
    case OPTION_REAL:
        return text_to_real(name, text, row->least, row->most, field, error);
    case OPTION_CHOICE:
        return set_choice(row, name, text, field, error);
    case OPTION_TEXT:
    case OPTION_TEXTS:
        return text[0] ? BERTH_OK : fail(error, BERTH_INVALID, "%s is empty", name);
    case OPTION_OBJECT:
        return set_object(self, row, name, text, error);
    case OPTION_ALIAS:
        for (size_t i = 0; i < COUNT_OF(row->same_as) && row->same_as[i]; i++)
            TRY(set(self, option_find(row->same_as[i]), name, text, error));
        return BERTH_OK;
    case OPTION_UNSUPPORTED:
        return refuse_unless_harmless(row, name, text, error);
    case OPTION_IGNORED:
        break;
    }
    return BERTH_OK;
}

/* `name` is the caller's spelling, for messages. */
static berth_status set(berth_args *self, const option *row, const char *name, const char *text,
                        berth_error *error) {
    if (row->offset >= self->options->size)
        return fail(error, BERTH_UNSUPPORTED, "%s is newer than this berth_options", name);
    char *field = (char *)self->options + row->offset;
    given *values = &self->rows[row - option_table];
    TRY(convert(self, row, name, text, field, error));
    TRY(remember(values, text, error));
    if (row->field && row->kind == OPTION_SWITCH) {
        *(bool *)field = values->is_on != row->inverted;
    } else if (row->field && row->kind == OPTION_TEXT) {
        *(char **)field = values->texts[values->count - 1];
    } else if (row->kind == OPTION_TEXTS) {
        *(char ***)field = values->texts;
        *(size_t *)(field + row->bytes) = values->count;
    }
    return BERTH_OK;
}

berth_status berth_args_set(berth_args *self, const char *name, const char *value,
                            berth_error *error) {
    const option *row = name ? option_find(name) : NULL;
    if (!row)
        return fail(error, BERTH_NOT_FOUND, "there is no option %.100s", name ? name : "NULL");
    if (!value)
        return fail(error, BERTH_INVALID, "%s needs a value", name);
    return set(self, row, name, value, error);
}

/* ---- Options that depend on each other, or on the model */

static const given *given_to(const berth_args *self, const char *name) {
    return &self->rows[option_find(name) - option_table];
}

/* With SGLang's data-parallel attention, the data-parallel groups lie within the ranks of tp. */
static berth_status settle_dp_attention(berth_args *self, berth_error *error) {
    berth_options *options = self->options;
    if (!given_to(self, "enable_dp_attention")->is_on ||
        given_to(self, "data_parallel_size")->count == 0 || options->data_parallel_size == 0)
        return BERTH_OK;
    size_t ranks = size_max(options->tensor_parallel_size, 1);
    if (ranks % options->data_parallel_size != 0)
        return fail(error, BERTH_INVALID,
                    "with enable_dp_attention, data_parallel_size (%zu) must divide "
                    "tensor_parallel_size (%zu), which counts all the ranks",
                    options->data_parallel_size, ranks);
    options->data_parallel_size = 0;
    return BERTH_OK;
}

berth_status berth_args_finish(berth_args *self, const char **warning, berth_error *error) {
    TRY(settle_dp_attention(self, error));
    size_t *steps = &self->options->rebalance_steps;
    bool enabled = given_to(self, "enable_eplb")->is_on;
    bool is_futile = !enabled && given_to(self, "eplb_config.step_interval")->count > 0;
    if (warning)
        *warning =
            is_futile ? "without --enable-eplb, experts are rebalanced only on request" : NULL;
    if (is_futile)
        *steps = 0;
    else if (enabled && *steps == 0)
        *steps = DEFAULT_REBALANCE_STEPS;

    const given *location = given_to(self, "init_expert_location");
    if (location->count == 0)
        return BERTH_OK;
    const char *text = location->texts[location->count - 1];
    berth_expert_table_free(&self->location);
    if (text[0] != '{') /* as in SGLang, it may be the JSON itself */
        return berth_expert_table_read(text, BERTH_EXPERT_EITHER, &self->location, error);
    return berth_expert_table_parse(text, strlen(text), "init_expert_location", BERTH_EXPERT_EITHER,
                                    &self->location, error);
}

berth_status berth_args_place_experts(berth_args *self, berth_error *error) {
    berth_options *options = self->options;
    const berth_expert_table *table = &self->location;
    berth_info info = {.size = sizeof info};
    if (given_to(self, "eplb_config.num_redundant_experts")->count == 0 &&
        (table->placement || self->default_redundant_experts)) {
        TRY(berth_inspect(options, &info, error));
        /* A placement with more slots than experts asks for that many redundant ones. */
        options->redundant_experts = table->placement && info.experts
                                         ? table->width - size_min(info.experts, table->width)
                                         : size_min(self->default_redundant_experts, info.experts);
    }
    if (!table->placement && !table->load)
        return BERTH_OK;
    options->placement = NULL;
    free(self->placement);
    self->placement = NULL;
    TRY(berth_inspect(options, &info, error));
    TRY(berth_expert_table_fit(table, &info, &self->placement, error));
    options->placement = self->placement;
    options->placement_count = info.layers * info.expert_slots;
    return BERTH_OK;
}
