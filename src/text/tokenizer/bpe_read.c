/* Builds the BPE merges and settings, from tokenizer.json's `model` or from tiktoken's ranks. */
#include "text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>

#include <utf8proc.h>

#include "base/error.h"
#include "base/sizes.h"
#include "text/tokenizer/document.h"

berth_status bpe_check_type(json_object *model, berth_error *error) {
    static const char *const types[] = {"BPE"};
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    json_reader reader = {.source = "model", .error = error};
    /* The oldest files name no type; among those, only BPE has merges. */
    const char *implied = json_member(model, "merges") ? "BPE" : NULL;
    document_choice(&reader, model, "type", implied, types, COUNT_OF(types));
    for (size_t i = 0; i < COUNT_OF(affixes); i++) {
        const char *affix = reader_string(&reader, model, affixes[i], "");
        if (*affix)
            reader_fail(&reader, BERTH_UNSUPPORTED,
                        "%s is \"%.60s\", but Berth runs only BPE without one", affixes[i], affix);
    }
    double dropout = reader_number(&reader, model, "dropout", 0, 0, 1);
    if (dropout > 0)
        reader_fail(&reader, BERTH_UNSUPPORTED, "dropout is %g, but Berth runs only BPE without it",
                    dropout);
    return reader.status;
}

static const char *string_or_null(json_object *value) {
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : NULL;
}

/* Writes the two halves of "a b" or ["a", "b"] side by side. False for any other shape. */
static bool join_halves(json_object *merge, buffer *joined, size_t *middle) {
    const char *left = string_or_null(merge), *right = NULL;
    size_t left_length = 0;
    if (left) {
        left_length = strcspn(left, " ");
        if (left[left_length] && !strchr(left + left_length + 1, ' '))
            right = left + left_length + 1;
    } else if (json_length(merge) == 2) {
        left = string_or_null(json_object_array_get_idx(merge, 0));
        right = string_or_null(json_object_array_get_idx(merge, 1));
        left_length = left ? strlen(left) : 0;
    }
    if (!left || !right)
        return false;
    buffer_truncate(joined, 0);
    document_append(joined, left, left_length);
    *middle = joined->length;
    document_append(joined, right, strlen(right));
    return true;
}

static berth_status read_merge(bpe_model *self, json_object *merge, size_t rank, buffer *scratch,
                               berth_error *error) {
    const char *line = string_or_null(merge);
    if (line && strncmp(line, "#version", strlen("#version")) == 0)
        return BERTH_OK; /* the heading of a merges.txt that was pasted in */
    size_t middle = 0;
    if (!join_halves(merge, scratch, &middle))
        return fail(error, BERTH_INVALID,
                    "model.merges[%zu] is %.60s, but must be \"a b\" or [\"a\", \"b\"]", rank,
                    json_object_to_json_string(merge));
    if (scratch->failed)
        return fail_memory(error, "the merges");

    span joined = span_of(scratch);
    span parts[] = {span_cut(joined, 0, middle), span_cut(joined, middle, joined.length), joined};
    int32_t ids[COUNT_OF(parts)];
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        ids[i] = bpe_find_token(self, parts[i]);
        if (ids[i] == NO_TOKEN)
            return fail(error, BERTH_INVALID,
                        "model.merges[%zu] needs \"%.*s\", which is not in model.vocab", rank,
                        (int)size_min(parts[i].length, 60), parts[i].data);
    }
    /* A pair that is listed twice takes its later rank, as in the tokenizers library. */
    *bpe_merge_slot(self, ids[0], ids[1]) = (bpe_merge){ids[0], ids[1], ids[2], (int32_t)rank};
    bpe_note_joint(self, joined, middle);
    return BERTH_OK;
}

static berth_status create_slots(bpe_model *self, size_t count, berth_error *error) {
    self->slot_count = 2 * count + 1;
    self->merges = calloc(self->slot_count, sizeof *self->merges);
    if (!self->merges)
        return fail_memory(error, "the merges");
    for (size_t i = 0; i < self->slot_count; i++)
        self->merges[i].left = NO_TOKEN;
    return BERTH_OK;
}

static berth_status read_merges(bpe_model *self, json_object *merges, buffer *scratch,
                                berth_error *error) {
    size_t count = json_length(merges);
    TRY(create_slots(self, count, error));
    for (size_t rank = 0; rank < count; rank++)
        TRY(read_merge(self, json_object_array_get_idx(merges, rank), rank, scratch, error));
    return BERTH_OK;
}

static void find_single_tokens(bpe_model *self, bool byte_fallback) {
    char spelling[8];
    for (int32_t code = 0; code < BPE_DIRECT_CHARACTERS; code++) {
        size_t length = (size_t)utf8proc_encode_char(code, (utf8proc_uint8_t *)spelling);
        self->character_tokens[code] = bpe_find_token(self, (span){spelling, length});
    }
    for (unsigned byte = 0; byte < COUNT_OF(self->byte_tokens); byte++) {
        size_t length = (size_t)snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        self->byte_tokens[byte] =
            byte_fallback ? bpe_find_token(self, (span){spelling, length}) : NO_TOKEN;
    }
}

berth_status bpe_read(bpe_model *self, json_object *model, const vocabulary *tokens,
                      berth_error *error) {
    json_reader reader = {.source = "model", .error = error};
    self->vocabulary = tokens;
    self->fuse_unknown = reader_boolean(&reader, model, "fuse_unk", false);
    self->ignore_merges = reader_boolean(&reader, model, "ignore_merges", false);
    find_single_tokens(self, reader_boolean(&reader, model, "byte_fallback", false));
    bpe_weigh_characters(self);
    const char *unknown = reader_string(&reader, model, "unk_token", NULL);
    reader_require(&reader, model, "merges");
    json_object *merges = reader_array(&reader, model, "merges");
    TRY(reader.status);

    /* A byte-level vocabulary never needs its unk_token, so a missing one is no error yet. */
    buffer scratch = {0};
    self->names_unknown = unknown != NULL;
    self->unknown_token =
        unknown ? bpe_find_token(self, document_text(&scratch, unknown)) : NO_TOKEN;
    berth_status status = scratch.failed ? fail_memory(error, "unk_token")
                                         : read_merges(self, merges, &scratch, error);
    buffer_free(&scratch);
    return status;
}

/* A token has a merge for each of its cuts, so a small file of long tokens could fill memory.
 * Published vocabularies have two or three for each token. */
enum { MOST_IMPLIED_MERGES = 1 << 22 };

static berth_status list_implied_merges(bpe_model *self, buffer *merges, berth_error *error) {
    for (int32_t id = 0; (size_t)id < self->vocabulary->model_count; id++) {
        span token = vocabulary_spelling(self->vocabulary, id);
        for (size_t at = unicode_width((uint8_t)token.data[0]); at < token.length;
             at += unicode_width((uint8_t)token.data[at])) {
            int32_t left = bpe_find_token(self, span_cut(token, 0, at));
            int32_t right = left == NO_TOKEN
                                ? NO_TOKEN
                                : bpe_find_token(self, span_cut(token, at, token.length));
            if (right == NO_TOKEN)
                continue;
            buffer_append(merges, &(bpe_merge){left, right, id, id}, sizeof(bpe_merge));
            bpe_note_joint(self, token, at);
        }
        if (merges->length / sizeof(bpe_merge) > MOST_IMPLIED_MERGES)
            return fail(error, BERTH_UNSUPPORTED,
                        "its tokens make more than the limit of %d merges", MOST_IMPLIED_MERGES);
    }
    return merges->failed ? fail_memory(error, "the merges") : BERTH_OK;
}

berth_status bpe_from_ranks(bpe_model *self, const vocabulary *tokens, berth_error *error) {
    self->vocabulary = tokens;
    self->ignore_merges = true;
    self->unknown_token = NO_TOKEN;
    find_single_tokens(self, false);
    bpe_weigh_characters(self);
    buffer list = {0};
    berth_status status = list_implied_merges(self, &list, error);
    const bpe_merge *merges = (const bpe_merge *)list.data;
    size_t count = list.length / sizeof *merges;
    if (status == BERTH_OK)
        status = create_slots(self, count, error);
    for (size_t i = 0; i < count && status == BERTH_OK; i++)
        *bpe_merge_slot(self, merges[i].left, merges[i].right) = merges[i];
    buffer_free(&list);
    return status;
}

void bpe_free(bpe_model *self) {
    free(self->merges);
    self->merges = NULL;
}
