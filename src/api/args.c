/* The public calls that set a berth_options by name, from the rows of config/options.c. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/parse.h"
#include "base/sized.h"
#include "config/option_values.h"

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
    if (index >= option_count())
        return false;
    const option *row = option_at(index);
    berth_option ours = {.name = row->name,
                         .scope = row->scope,
                         .is_list = row->kind == OPTION_TEXTS || row->is_list,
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
    berth_args *self = calloc(1, sizeof *self + option_count() * sizeof *self->rows);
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
    for (given *row = self->rows; row < self->rows + option_count(); row++) {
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

static const char *latest(const given *row) {
    return row->count ? row->texts[row->count - 1] : NULL;
}

static berth_status set_choice(const option *row, const char *name, const char *text, void *field,
                               berth_error *error) {
    int position = 0;
    berth_error cause;
    if (row->is_open && word_position(row->value, text) < 0)
        position = 0;
    else if (text_to_choice(name, option_meaning(row, text), row->value, &position, &cause) !=
             BERTH_OK)
        return fail(error, cause.status, "%s%s%s", cause.message, row->advice ? ": " : "",
                    row->advice ? row->advice : "");
    if (row->bytes == sizeof(bool))
        *(bool *)field = position;
    else
        *(int *)field = position;
    return BERTH_OK;
}

static berth_status refuse_unless_harmless(const option *row, const char *name, const char *text,
                                           berth_error *error) {
    if (option_asks_for_nothing(row, text))
        return BERTH_OK;
    return fail(error, BERTH_UNSUPPORTED, "%s is %.200s, but %s", name, row->value ? text : "set",
                row->advice);
}

static berth_status set(berth_args *self, size_t index, const char *name, const char *text,
                        berth_error *error);
static berth_status set_named(berth_args *self, const char *option_name, const char *name,
                              const char *text, berth_error *error);

static berth_status set_members(berth_args *self, const option *row, json_object *object,
                                berth_error *error) {
    json_object_iter member;
    json_object_object_foreachC(object, member) {
        char text[128];
        size_t inner = 0;
        snprintf(text, sizeof text, "%s.%s", row->name, member.key);
        bool is_known = option_find(text, strlen(text), &inner);
        if (!is_known && row->is_open)
            continue;
        if (!is_known)
            return fail(error, BERTH_INVALID, "found the key %.100s, but it takes %s", member.key,
                        row->help ? row->help : row->advice);
        int64_t whole = 0;
        if (json_whole_number(member.val, &whole)) /* 8.0 and 8e0 too */
            snprintf(text, sizeof text, "%lld", (long long)whole);
        else if (member.val && option_at(inner)->kind != OPTION_SIZE)
            snprintf(text, sizeof text, "%s", json_object_get_string(member.val));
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
static berth_status convert(berth_args *self, size_t index, const char *name, const char *text,
                            void *field, berth_error *error) {
    const option *row = option_at(index);
    switch (row->kind) {
    case OPTION_SWITCH:
        return set_switch(name, text, &self->rows[index].is_on, error);
    case OPTION_SIZE:
        return option_read_size(row, name, text, field, error);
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
            TRY(set_named(self, row->same_as[i], name, text, error));
        return BERTH_OK;
    case OPTION_UNSUPPORTED:
        return refuse_unless_harmless(row, name, text, error);
    case OPTION_JSON:
    case OPTION_IGNORED:
        break;
    }
    return BERTH_OK;
}

static berth_status remember_merged(given *values, const char *name, const char *text,
                                    berth_error *error) {
    char *merged = NULL;
    TRY(option_merge(name, latest(values), text, &merged, error));
    berth_status status = remember(values, merged, error);
    free(merged);
    return status;
}

/* `name` is the caller's spelling, for messages. */
static berth_status set(berth_args *self, size_t index, const char *name, const char *text,
                        berth_error *error) {
    const option *row = option_at(index);
    if (row->offset >= self->options->size)
        return fail(error, BERTH_UNSUPPORTED, "%s is newer than this berth_options", name);
    char *field = (char *)self->options + row->offset;
    given *values = &self->rows[index];
    TRY(convert(self, index, name, text, field, error));
    if (row->kind == OPTION_JSON)
        TRY(remember_merged(values, name, text, error));
    else
        TRY(remember(values, row->kind == OPTION_TEXT ? option_meaning(row, text) : text, error));
    if (row->field && row->kind == OPTION_SWITCH) {
        *(bool *)field = values->is_on != row->inverted;
    } else if (row->field && (row->kind == OPTION_TEXT || row->kind == OPTION_JSON)) {
        *(const char **)field = latest(values);
    } else if (row->kind == OPTION_TEXTS) {
        *(char ***)field = values->texts;
        *(size_t *)(field + row->bytes) = values->count;
    }
    return BERTH_OK;
}

/* "--no-NAME" is the switch "--NAME". */
static bool find_negated(const char *name, size_t *index) {
    size_t prefix = strlen("--no-");
    return strlen(name) > prefix && is_spelling_of("--no-", name, prefix) &&
           option_find(name + prefix, strlen(name + prefix), index) && !option_at(*index)->value;
}

/* "--NAME.KEY" is a part of "--NAME". */
static bool find_parent(const char *name, size_t *index) {
    if (!strchr(name, '.') || !option_find(name, strcspn(name, "."), index))
        return false;
    return word_position(option_at(*index)->value, "JSON") == 0;
}

static berth_status set_named(berth_args *self, const char *option_name, const char *name,
                              const char *text, berth_error *error) {
    size_t index = 0;
    if (option_find(option_name, strlen(option_name), &index))
        return set(self, index, name, text, error);
    if (find_negated(option_name, &index)) {
        bool is_on = false;
        TRY(set_switch(name, text, &is_on, error));
        return set(self, index, name, is_on ? "false" : "true", error);
    }
    if (!find_parent(option_name, &index))
        return fail(error, BERTH_NOT_FOUND, "there is no option %.100s", name);
    char *nested = NULL;
    TRY(option_nest(strchr(option_name, '.') + 1, text, &nested, error));
    berth_status status = set(self, index, name, nested, error);
    free(nested);
    return status;
}

berth_status berth_args_set(berth_args *self, const char *name, const char *value,
                            berth_error *error) {
    if (!name)
        return fail(error, BERTH_NOT_FOUND, "there is no option NULL");
    if (!value)
        return fail(error, BERTH_INVALID, "%s needs a value", name);
    return set_named(self, name, name, value, error);
}

static const char *note_of(const berth_args *self, size_t index) {
    const option *row = option_at(index);
    const char *text = latest(&self->rows[index]);
    if (!text || option_asks_for_nothing(row, text))
        return NULL;
    bool is_foreign_word =
        row->kind == OPTION_CHOICE && row->is_open && word_position(row->value, text) < 0;
    return row->kind == OPTION_IGNORED || is_foreign_word ? row->advice : NULL;
}

/* A note that several options share is given once. */
const char *berth_args_note(const berth_args *self, size_t index) {
    for (size_t i = 0; i < option_count(); i++) {
        const char *note = note_of(self, i);
        size_t first = 0;
        while (note && note_of(self, first) != note)
            first++;
        if (note && first == i && index-- == 0)
            return note;
    }
    return NULL;
}

/* ---- Options that depend on each other, or on the model */

static const given *given_to(const berth_args *self, const char *name) {
    size_t index = 0;
    option_find(name, strlen(name), &index);
    return &self->rows[index];
}

static berth_status check_all_local(const berth_args *self, berth_error *error) {
    const char *local = latest(given_to(self, "data_parallel_size_local"));
    const char *all = latest(given_to(self, "data_parallel_size"));
    if (!local || strcmp(local, all ? all : "1") == 0)
        return BERTH_OK;
    return fail(error, BERTH_UNSUPPORTED,
                "data_parallel_size_local is %.100s and not data_parallel_size, but ranks on "
                "several hosts are started by mpirun",
                local);
}

/* On a float checkpoint, vLLM would quantize by such a method as it loads. */
static berth_status check_stored_method(const berth_args *self, berth_error *error) {
    const char *method = latest(given_to(self, "quantization"));
    if (!method || self->options->quantization != BERTH_AS_STORED || strcmp(method, "auto") == 0)
        return BERTH_OK;
    berth_info info = {.size = sizeof info};
    TRY(berth_inspect(self->options, &info, error));
    if (strcmp(info.quantization, "none") != 0)
        return BERTH_OK;
    return fail(error, BERTH_UNSUPPORTED,
                "quantization is %s, but the checkpoint holds floats, which Berth rounds only to "
                "int8 or int4; use one of those, or a checkpoint that is stored as %s",
                method, method);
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
    TRY(check_all_local(self, error));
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

    const char *text = latest(given_to(self, "init_expert_location"));
    if (!text)
        return BERTH_OK;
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
    TRY(check_stored_method(self, error));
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
