/* Byte-pair encoding: a piece starts as one token per character, and neighbours are merged, lowest
 * rank first and leftmost on ties, until no merge applies. */
#ifndef BERTH_TEXT_TOKENIZER_BPE_H
#define BERTH_TEXT_TOKENIZER_BPE_H

#include "text/tokenizer/vocabulary.h"

/* Enough for every character of a byte-level spelling. */
enum { BPE_DIRECT_CHARACTERS = 0x144 };

typedef struct bpe_merge {
    int32_t left, right; /* `left` is NO_TOKEN in an empty slot */
    int32_t merged;
    int32_t rank;
} bpe_merge;

typedef struct bpe_model {
    const vocabulary *vocabulary;
    bpe_merge *merges; /* by the hash of the pair, with linear probing */
    size_t slot_count;
    int32_t character_tokens[BPE_DIRECT_CHARACTERS];
    int32_t byte_tokens[256]; /* <0xNN>; all NO_TOKEN without byte_fallback */
    int32_t unknown_token;
    bool names_unknown; /* the file has an unk_token, which the vocabulary may still lack */
    bool fuse_unknown;
    bool ignore_merges;
} bpe_model;

/* Refuses a model that is not plain BPE, before its vocabulary is read as if it were. */
berth_status bpe_check_type(json_object *model, berth_error *error);

/* Fills a zeroed struct, which keeps `tokens` and must be freed even after a failure. */
berth_status bpe_read(bpe_model *self, json_object *model, const vocabulary *tokens,
                      berth_error *error);
void bpe_free(bpe_model *self);

/* Like vocabulary_find, but blind to tokens that were only added. */
static inline int32_t bpe_find_token(const bpe_model *self, span spelling) {
    int32_t id = vocabulary_find(self->vocabulary, spelling);
    return id != NO_TOKEN && self->vocabulary->entries[id].in_model ? id : NO_TOKEN;
}

/* The slot that holds a pair, or the empty one where it belongs. */
static inline bpe_merge *bpe_merge_slot(const bpe_model *self, int32_t left, int32_t right) {
    uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    size_t slot = hash_to_slot(pair * UINT64_C(0x9e3779b97f4a7c15), self->slot_count);
    while (self->merges[slot].left != NO_TOKEN &&
           (self->merges[slot].left != left || self->merges[slot].right != right))
        slot = slot + 1 == self->slot_count ? 0 : slot + 1;
    return &self->merges[slot];
}

/* One thread's memory for merging. A zeroed struct is ready for use. */
typedef struct bpe_scratch {
    buffer symbols;
    buffer queue;
} bpe_scratch;

/* Appends the int32_t ids of a piece of less than 2 GiB, in O(n log n). */
berth_status bpe_encode(const bpe_model *self, span piece, bpe_scratch *scratch, buffer *ids,
                        berth_error *error);
void bpe_scratch_free(bpe_scratch *scratch);

#endif
