/* Byte-pair encoding (BPE): a piece, which is one word from the pre-tokenizer, starts as one token
 * per character, and neighbours are merged, lowest rank first and leftmost on ties, until no merge
 * applies. */
#ifndef BERTH_TEXT_TOKENIZER_BPE_H
#define BERTH_TEXT_TOKENIZER_BPE_H

#include "text/tokenizer/vocabulary.h"

/* Enough for every character of a byte-level spelling. */
enum { BPE_DIRECT_CHARACTERS = 0x144 };

enum { BPE_JOINTS = 1 << 18 };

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
    uint32_t fractions[BPE_DIRECT_CHARACTERS + 1]; /* of a token; the last is for all the others */
    uint8_t joints[BPE_JOINTS / 8]; /* a Bloom filter of the pairs of characters that merges join */
} bpe_model;

/* Refuses a model that is not plain BPE, before its vocabulary is read as if it were. */
berth_status bpe_check_type(json_object *model, berth_error *error);

/* Fills a zeroed struct, which keeps `tokens` and must be freed even after a failure. */
berth_status bpe_read(bpe_model *self, json_object *model, const vocabulary *tokens,
                      berth_error *error);

/* The same for tiktoken's BPE, which lists no merges: any two neighbours that spell a token merge,
 * with its id for their rank. */
berth_status bpe_from_ranks(bpe_model *self, const vocabulary *tokens, berth_error *error);
void bpe_free(bpe_model *self);

/* Like vocabulary_find, but blind to tokens that were only added. */
static inline int32_t bpe_find_token(const bpe_model *self, span spelling) {
    int32_t id = vocabulary_find(self->vocabulary, spelling);
    return id != NO_TOKEN && self->vocabulary->entries[id].in_model ? id : NO_TOKEN;
}

static inline int32_t bpe_character_token(const bpe_model *self, span character, int32_t code) {
    return code < BPE_DIRECT_CHARACTERS ? self->character_tokens[code]
                                        : bpe_find_token(self, character);
}

/* Whether byte fallback has a token for each byte of the character. */
static inline bool bpe_has_bytes(const bpe_model *self, span character) {
    for (size_t i = 0; i < character.length; i++)
        if (self->byte_tokens[(uint8_t)character.data[i]] == NO_TOKEN)
            return false;
    return true;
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
    berth_meter meter; /* charged for these, and for the ids */
    buffer symbols;
    buffer queue;
} bpe_scratch;

/* Appends the int32_t ids of a piece of less than 2 GiB, in O(n log n). */
berth_status bpe_encode(const bpe_model *self, span piece, bpe_scratch *scratch, buffer *ids,
                        berth_error *error);
void bpe_scratch_free(bpe_scratch *scratch);

/* ---- bpe_bounds.c ---- */

/* For bpe_read: the first fills in `fractions`, and the second adds a merge to `joints`. */
void bpe_weigh_characters(bpe_model *self);
void bpe_note_joint(bpe_model *self, span merged, size_t middle);

/* A lower bound on a piece's tokens. It stops counting once it has `enough`. */
size_t bpe_least_tokens(const bpe_model *self, span piece, size_t enough);

/* A suffix of the piece that encodes to the last of the whole piece's tokens: at least `tokens` of
 * them, unless it is the whole piece. */
span bpe_word_end(const bpe_model *self, span piece, size_t tokens);

#endif
