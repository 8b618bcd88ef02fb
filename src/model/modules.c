#include "model/modules.h"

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
    bool fused; /* it holds all of a layer's experts, and is no Linear */
    size_t length;
    char dotted[BERTH_NAME_BYTES]; /* the name, between two dots */
} module;

static void add_module(module_list *self, spelling style, tensor_key key) {
    module *added = &self->modules[self->count++];
    char name[BERTH_NAME_BYTES];
    tensor_key named = key;
    named.fused = style == SPELLING_GRANITE && role_is_expert(key.part);
    if (named.fused && key.part == ROLE_EXPERT_UP)
        named.part = ROLE_EXPERT_GATE;
    name_format(style, named, name);
    *added = (module){key, named.fused, .length = strlen(name) - strlen(".weight")};
    added->dotted[0] = '.';
    memcpy(added->dotted + 1, name, added->length + 1);
}

void modules_list(module_list *self, json_reader *reader, spelling style, size_t layers,
                  layer_marks *marks) {
    static const role projections[] = {
        ROLE_QUERY,       ROLE_KEY,       ROLE_VALUE,       ROLE_OUTPUT,    ROLE_GATE,
        ROLE_UP,          ROLE_DOWN,      ROLE_SHARED_GATE, ROLE_SHARED_UP, ROLE_SHARED_DOWN,
        ROLE_EXPERT_GATE, ROLE_EXPERT_UP, ROLE_EXPERT_DOWN};
    *self = (module_list){reader, marks,
                          .modules = calloc(layers * COUNT_OF(projections) + 2, sizeof(module))};
    if (!self->modules) {
        reader_fail(reader, BERTH_NO_MEMORY, "out of memory for a list of modules");
        return;
    }
    add_module(self, style, (tensor_key){.part = ROLE_EMBEDDING});
    add_module(self, style, (tensor_key){.part = ROLE_HEAD});
    for (size_t layer = 0; layer < layers; layer++)
        for (size_t i = 0; i < COUNT_OF(projections); i++)
            add_module(self, style, (tensor_key){.part = projections[i], .layer = layer});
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
            self->marks[one->key.layer][one->key.part] = mark;
    }
    if (!sound)
        reader_fail(self->reader, BERTH_INVALID,
                    "\"%.200s\" is not a regular expression, or is too slow a one", text);
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
}

/* The class of fused experts has had several names. */
static bool is_of_class(const module *one, const char *name) {
    if (one->fused)
        return strstr(name, "Experts") != NULL;
    return strcmp(name, one->key.part == ROLE_EMBEDDING ? "Embedding" : "Linear") == 0;
}

static bool picks(pattern_kind kind, const char *text, const module *one) {
    role part = one->key.part;
    switch (kind) {
    case PATTERN_LAYERS:
        return part != ROLE_EMBEDDING && part != ROLE_HEAD && (!text[0] || is_of_class(one, text));
    case PATTERN_CLASS:
        return is_of_class(one, text);
    case PATTERN_EXACT:
        return strncmp(text, one->dotted + 1, one->length) == 0 && text[one->length] == '\0';
    default:
        return text[0] == '*' ? fnmatch(text, one->dotted, 0) == 0
                              : strstr(one->dotted, text) != NULL;
    }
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
    char piece[2 * BERTH_NAME_BYTES];
    if (kind == PATTERN_PIECE) {
        text += text[0] == '.';
        int length = (int)strnlen(text, 200);
        length -= length > 0 && text[length - 1] == '.';
        snprintf(piece, sizeof piece, has_star ? "*.%.*s.*" : ".%.*s.", length, text);
        text = piece;
    }
    for (const module *one = self->modules; one < self->modules + self->count; one++)
        if (picks(kind, text, one))
            self->marks[one->key.layer][one->key.part] = mark;
}
