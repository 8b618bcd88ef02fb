#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>

#include <xxhash.h>

#include "base/error.h"
#include "base/sizes.h"
#include "text/tokenizer/document.h"

/* The slot that holds `spelling`, or the empty one where it belongs. */
static int32_t *slot_for(const vocabulary *self, span spelling) {
    size_t slot = hash_to_slot(XXH3_64bits(spelling.data, spelling.length), self->slot_count);
    while (self->slots[slot] != NO_TOKEN &&
           !span_equal(vocabulary_spelling(self, self->slots[slot]), spelling))
        slot = slot + 1 == self->slot_count ? 0 : slot + 1;
    return &self->slots[slot];
}

int32_t vocabulary_find(const vocabulary *self, span spelling) {
    return spelling.length > self->longest ? NO_TOKEN : *slot_for(self, spelling);
}

void vocabulary_add(vocabulary *self, json_reader *reader, span spelling, int32_t id,
                    bool in_model) {
    int shown = (int)size_min(spelling.length, 60);
    if (spelling.length > LONGEST_TOKEN)
        reader_fail(reader, BERTH_UNSUPPORTED, "\"%.*s...\" has %zu bytes; the limit is %d", shown,
                    spelling.data, spelling.length, LONGEST_TOKEN);
    if (self->entries[id].present) {
        span other = vocabulary_spelling(self, id);
        reader_fail(reader, BERTH_INVALID, "\"%.*s\" and \"%.*s\" both have id %d",
                    (int)size_min(other.length, 60), other.data, shown, spelling.data, id);
    }
    size_t offset = self->spellings.length;
    buffer_append(&self->spellings, spelling.data, spelling.length);
    if (self->spellings.failed)
        reader_fail(reader, BERTH_NO_MEMORY, "out of memory for the vocabulary");
    if (reader->status != BERTH_OK)
        return;
    self->entries[id] = (vocabulary_entry){.offset = (uint32_t)offset,
                                           .length = (uint16_t)spelling.length,
                                           .present = true,
                                           .in_model = in_model};
    self->longest = size_max(self->longest, spelling.length);
    *slot_for(self, spelling) = id;
}

berth_status vocabulary_set_normalized(vocabulary *self, int32_t id, span spelling, span normalized,
                                       berth_error *error) {
    size_t offset = self->spellings.length;
    buffer_append(&self->spellings, spelling.data, spelling.length);
    buffer_append(&self->spellings, normalized.data, normalized.length);
    if (self->spellings.failed)
        return fail_memory(error, "the vocabulary");
    self->entries[id].offset = (uint32_t)offset;
    self->entries[id].normalized_length = (uint16_t)normalized.length;
    self->longest = size_max(self->longest, normalized.length);
    return BERTH_OK;
}

berth_status vocabulary_create(vocabulary *self, size_t model_count, size_t model_id_limit,
                               size_t added_count, berth_error *error) {
    self->model_count = model_count;
    size_t id_limit = size_max(model_id_limit, model_count) + added_count;
    self->slot_count = 2 * (model_count + added_count) + 1;
    self->entries = calloc(id_limit + 1, sizeof *self->entries);
    self->slots = malloc(self->slot_count * sizeof *self->slots);
    if (!self->entries || !self->slots)
        return fail_memory(error, "the vocabulary");
    self->id_limit = id_limit;
    for (size_t i = 0; i < self->slot_count; i++)
        self->slots[i] = NO_TOKEN;
    return BERTH_OK;
}

/* Checks every id, and returns one more than the largest. */
static size_t check_ids(json_reader *reader, json_object *vocab, size_t count) {
    size_t limit = 0;
    json_object_iter member;
    json_object_object_foreachC(vocab, member) {
        int64_t id = 0;
        if (!json_whole_number(member.val, &id) || id < 0 ||
            (uint64_t)id >= count + MOST_UNUSED_IDS) {
            reader_fail(reader, BERTH_INVALID,
                        "\"%.60s\" has id %.60s, but with %zu tokens an id must be a whole number "
                        "from 0 to %zu",
                        member.key, json_object_to_json_string(member.val), count,
                        count + MOST_UNUSED_IDS - 1);
            break;
        }
        limit = size_max(limit, (size_t)id + 1);
    }
    return limit;
}

berth_status vocabulary_read(vocabulary *self, json_object *model, size_t added_count,
                             berth_error *error) {
    json_reader reader = {.source = "model", .error = error};
    reader_require(&reader, model, "vocab");
    json_object *vocab = reader_object(&reader, model, "vocab");
    TRY(reader.status);
    reader.source = "model.vocab";
    size_t count = (size_t)json_object_object_length(vocab);
    size_t model_limit = check_ids(&reader, vocab, count);
    TRY(reader.status);
    TRY(vocabulary_create(self, count, model_limit, added_count, error));

    buffer scratch = {0};
    json_object_iter member;
    json_object_object_foreachC(vocab, member) {
        span spelling = document_text(&scratch, member.key);
        if (scratch.failed)
            reader_fail(&reader, BERTH_NO_MEMORY, "out of memory for a token");
        vocabulary_add(self, &reader, spelling, json_object_get_int(member.val), true);
        if (reader.status != BERTH_OK)
            break;
    }
    buffer_free(&scratch);
    return reader.status;
}

void vocabulary_free(vocabulary *self) {
    buffer_free(&self->spellings);
    free(self->entries);
    free(self->slots);
    *self = (vocabulary){0};
}
