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
    bool present;
    bool in_model : 1; /* in model.vocab, and not only in added_tokens */
    bool special : 1;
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

/* Reads model.vocab into a zeroed struct, leaving room for `added_count` more tokens. The struct
 * must be freed even after a failure. */
berth_status vocabulary_read(vocabulary *self, json_object *model, size_t added_count,
                             berth_error *error);
void vocabulary_free(vocabulary *self);

/* Gives a new spelling an id below `id_limit`. A failure is recorded in `reader`. */
void vocabulary_add(vocabulary *self, json_reader *reader, span spelling, int32_t id,
                    bool in_model);

/* The id, or NO_TOKEN. */
int32_t vocabulary_find(const vocabulary *self, span spelling);

static inline bool vocabulary_has(const vocabulary *self, int64_t id) {
    return id >= 0 && (uint64_t)id < self->id_limit && self->entries[id].present;
}

static inline span vocabulary_spelling(const vocabulary *self, int32_t id) {
    return (span){self->spellings.data + self->entries[id].offset, self->entries[id].length};
}

/* Scales a hash's top half to a table's size, which therefore need not be a power of two. */
static inline size_t hash_to_slot(uint64_t hash, size_t slot_count) {
    return (size_t)((hash >> 32) * slot_count >> 32);
}

#endif
