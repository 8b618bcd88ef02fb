/* Every token's spelling by id, and its id by spelling, in three flat arrays. */
#ifndef BERTH_TEXT_TOKENIZER_VOCABULARY_H
#define BERTH_TEXT_TOKENIZER_VOCABULARY_H

#include "base/json.h"
#include "text/tokenizer/unicode.h"

enum { NO_TOKEN = -1, LONGEST_TOKEN = 4096 };

/* Ids index an array, so one wild id must not decide its size. */
enum { MOST_UNUSED_IDS = 65536 };

typedef struct vocabulary_entry {
    uint32_t offset; /* into `spellings` */
    uint16_t length;
    uint16_t normalized_length; /* of a second spelling that follows the first; 0 if none does */
    bool present;
    bool in_model; /* in model.vocab, and not only in added_tokens */
    bool special;
} vocabulary_entry;

typedef struct vocabulary {
    buffer spellings;
    vocabulary_entry *entries;
    size_t id_limit; /* every id is below this; some below it may be unused */
    int32_t *slots;  /* ids by the hash of their spelling, with linear probing */
    size_t slot_count;
    size_t model_count; /* the tokens in model.vocab */
    size_t longest;     /* spelling, in bytes */
} vocabulary;

/* Each fills a zeroed struct, which must be freed even after a failure, and leaves room for
 * `added_count` more tokens. The first has no tokens yet, and the second those of model.vocab. */
berth_status vocabulary_create(vocabulary *self, size_t model_count, size_t model_id_limit,
                               size_t added_count, berth_error *error);
berth_status vocabulary_read(vocabulary *self, json_object *model, size_t added_count,
                             berth_error *error);
void vocabulary_free(vocabulary *self);

/* Gives a new spelling an id below `id_limit`. A failure is recorded in `reader`. */
void vocabulary_add(vocabulary *self, json_reader *reader, span spelling, int32_t id,
                    bool in_model);

/* Makes a token decode to `normalized`, while it is still found by `spelling`. */
berth_status vocabulary_set_normalized(vocabulary *self, int32_t id, span spelling, span normalized,
                                       berth_error *error);

/* The id, or NO_TOKEN. */
int32_t vocabulary_find(const vocabulary *self, span spelling);

static inline bool vocabulary_has(const vocabulary *self, int64_t id) {
    return id >= 0 && (uint64_t)id < self->id_limit && self->entries[id].present;
}

static inline span vocabulary_spelling(const vocabulary *self, int32_t id) {
    return (span){self->spellings.data + self->entries[id].offset, self->entries[id].length};
}

/* What the decoder reads. An added token stands for the normalized text that it was cut from, which
 * may have gained a space mark. */
static inline span vocabulary_text(const vocabulary *self, int32_t id) {
    span spelling = vocabulary_spelling(self, id);
    size_t length = self->entries[id].normalized_length;
    return length > 0 ? (span){spelling.data + spelling.length, length} : spelling;
}

/* Scales a hash's top half to a table's size, which therefore need not be a power of two. */
static inline size_t hash_to_slot(uint64_t hash, size_t slot_count) {
    return (size_t)((hash >> 32) * slot_count >> 32);
}

#endif
