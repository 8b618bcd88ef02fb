#include "model/quantization/modules.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/sizes.h"

/* A list that names every expert of a large model takes half of these. */
static const size_t most_comparisons = 100000000;
enum { SLOW_COMPARISON = 100, MOST_REGEX_STEPS = 100000 };

typedef struct module {
    tensor_key key;
    bool is_stacked; /* it holds all of a layer's experts, and is no Linear */
    size_t length;
    char dotted[BERTH_NAME_BYTES + 2]; /* the name, between two dots */
} module;

/* A matrix goes by the name that the family's checkpoints give it, under either of their prefixes.
 * A wrapper's head has a third: configs that were written for its language model say lm_head. */
static size_t count_spellings(const tensor_table *tensors, size_t tensor) {
    return !tensors->prefix ? 1 : tensor == tensors->head ? 3 : 2;
}

static void add_module(module_list *self, tensor_key key, size_t spelling) {
    char name[BERTH_NAME_BYTES];
    const tensor_name *row = tensor_alias(self->tensors, key, spelling, name);
    if (!row)
        return;
    module *added = &self->modules[self->count++];
    bool is_stacked = stacks_experts(row->orientation);
    const char *weight = strstr(name, ".weight");
    *added = (module){key, is_stacked, .length = weight ? (size_t)(weight - name) : strlen(name)};
    snprintf(added->dotted, sizeof added->dotted, ".%.*s.", (int)added->length, name);
}

void modules_list(module_list *self, json_reader *reader, const tensor_table *tensors,
                  layer_marks *marks) {
    size_t most = count_spellings(tensors, tensors->head) * tensors->layers * tensors->count;
    *self = (module_list){reader, tensors, marks, .modules = calloc(most, sizeof(module))};
    if (!self->modules) {
        reader_fail(reader, BERTH_NO_MEMORY, "out of memory for a list of modules");
        return;
    }
    for (tensor_key key = {0}; key.layer < tensors->layers; key.layer++)
        for (key.tensor = 0; key.tensor < tensors->count; key.tensor++) {
            tensor_type type = tensors->entries[key.tensor].spec->type;
            if (!tensor_exists(tensors, key) || type_is_vector(type) ||
                type == TYPE_STEERING_MATRIX)
                continue;
            for (size_t spelling = 0; spelling < count_spellings(tensors, key.tensor); spelling++)
                add_module(self, key, spelling);
        }
}

void modules_free(module_list *self) {
    free(self->modules);
}

static void mark_by_regex(module_list *self, const char *text, uint8_t mark) {
    int outcome = 0;
    PCRE2_SIZE at = 0;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &outcome, &at, NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    bool sound = code && match && limits && pcre2_set_match_limit(limits, MOST_REGEX_STEPS) == 0;
    for (const module *one = self->modules; sound && one < self->modules + self->count; one++) {
        outcome = pcre2_match(code, (PCRE2_SPTR)one->dotted + 1, one->length, 0, 0, match, limits);
        sound = outcome >= PCRE2_ERROR_NOMATCH;
        if (outcome >= 0)
            self->marks[one->key.layer][one->key.tensor] = mark;
    }
    if (!sound)
        reader_fail(self->reader, BERTH_INVALID,
                    "\"%.200s\" is not a regular expression, or is too slow a one", text);
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
}

/* The class of stacked experts has had several names. */
static bool is_of_class(const module_list *self, const module *one, const char *name) {
    if (one->is_stacked)
        return strstr(name, "Experts") != NULL;
    return strcmp(name, one->key.tensor == self->tensors->embedding ? "Embedding" : "Linear") == 0;
}

static bool picks(const module_list *self, pattern_kind kind, const char *text, const module *one) {
    size_t tensor = one->key.tensor;
    switch (kind) {
    case PATTERN_LAYERS:
        return tensor != self->tensors->embedding && tensor != self->tensors->head &&
               (!text[0] || is_of_class(self, one, text));
    case PATTERN_CLASS:
        return is_of_class(self, one, text);
    case PATTERN_EXACT:
        return strncmp(text, one->dotted + 1, one->length) == 0 && text[one->length] == '\0';
    default:
        return text[0] == '*' ? fnmatch(text, one->dotted, 0) == 0
                              : strstr(one->dotted, text) != NULL;
    }
}

/* A quantizer lists the modules as its own version of the model names them. */
static const char *respell(const tensor_table *tensors, const char *text, char *room, size_t size) {
    for (const respelling *row = tensors->respellings; row && row->given; row++)
        if (strncmp(text, row->given, strlen(row->given)) == 0) {
            snprintf(room, size, "%s%s", row->meant, text + strlen(row->given));
            return room;
        }
    return text;
}

void modules_mark(module_list *self, pattern_kind kind, const char *text, uint8_t mark) {
    bool has_star = kind == PATTERN_PIECE && strchr(text, '*');
    self->comparisons += self->count * (kind == PATTERN_REGEX || has_star ? SLOW_COMPARISON : 1);
    if (self->comparisons > most_comparisons)
        reader_fail(self->reader, BERTH_UNSUPPORTED, "it has too many patterns of module names");
    if (self->reader->status != BERTH_OK)
        return;
    if (kind == PATTERN_REGEX) {
        mark_by_regex(self, text, mark);
        return;
    }
    char respelled[2 * BERTH_NAME_BYTES], piece[2 * BERTH_NAME_BYTES];
    text = respell(self->tensors, text, respelled, sizeof respelled);
    if (kind == PATTERN_PIECE) {
        text += text[0] == '.';
        int length = (int)strnlen(text, 200);
        length -= length > 0 && text[length - 1] == '.';
        snprintf(piece, sizeof piece, has_star ? "*.%.*s.*" : ".%.*s.", length, text);
        text = piece;
    }
    for (const module *one = self->modules; one < self->modules + self->count; one++)
        if (picks(self, kind, text, one))
            self->marks[one->key.layer][one->key.tensor] = mark;
}
