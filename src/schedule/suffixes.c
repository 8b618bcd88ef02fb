#include "schedule/suffixes.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/random.h"

enum { LONGEST_SUFFIX = 16 };
static const size_t suffix_lengths[SUFFIX_LENGTHS] = {2, 3, 5, 9, LONGEST_SUFFIX};

/* A first estimate weighs as much as so many guesses, and old guesses fade after so many. */
enum { PRIOR_GUESSES = 8, REMEMBERED_GUESSES = 512 };

/* The commonest follower, by Boyer and Moore's majority vote. */
typedef struct suffix_entry {
    int32_t token;
    uint16_t tag;  /* more bits of the suffix's hash */
    uint8_t lead;  /* in votes; 0 for an empty entry */
    bool disputed; /* some other token has followed too */
} suffix_entry;

berth_status suffixes_create(suffix_table *self, size_t bytes, berth_error *error) {
    *self = (suffix_table){.entries = calloc(1, bytes), .count = bytes / sizeof(suffix_entry)};
    return self->entries ? BERTH_OK : fail_memory(error, "the table of suffixes");
}

void suffixes_destroy(suffix_table *self) {
    free(self->entries);
}

/* Hashes the suffixes of so many tokens, shortest first, and returns their number. */
static size_t hash_suffixes(uint64_t key, const int32_t *tokens, size_t length,
                            uint64_t hashes[SUFFIX_LENGTHS]) {
    size_t count = 0;
    for (size_t back = 1; back <= size_min(length, LONGEST_SUFFIX); back++) {
        key = (key + (uint64_t)tokens[length - back] + 1) * RANDOM_STRIDE;
        key ^= key >> 32;
        if (back == suffix_lengths[count])
            hashes[count++] = random_mix(key);
    }
    return count;
}

static suffix_entry *entry_for(const suffix_table *self, uint64_t hash) {
    return &self->entries[hash & (self->count - 1)];
}

static uint16_t tag_of(uint64_t hash) {
    return (uint16_t)(hash >> 48);
}

static bool holds(const suffix_entry *entry, uint64_t hash) {
    return entry->lead > 0 && entry->tag == tag_of(hash);
}

/* Notes that `tokens[length]` follows those before it. */
static void vote(suffix_table *self, uint64_t key, const int32_t *tokens, size_t length) {
    uint64_t hashes[SUFFIX_LENGTHS];
    for (size_t i = hash_suffixes(key, tokens, length, hashes); i-- > 0;) {
        suffix_entry *entry = entry_for(self, hashes[i]);
        if (!holds(entry, hashes[i])) {
            *entry = (suffix_entry){tokens[length], tag_of(hashes[i]), .lead = 1};
        } else if (entry->token == tokens[length]) {
            if (entry->lead < UINT8_MAX)
                entry->lead++;
        } else {
            entry->disputed = true;
            if (entry->lead > 1)
                entry->lead--;
            else
                entry->token = tokens[length];
        }
    }
}

void suffixes_add_prompt(suffix_table *self, uint64_t key, const sequence *owner) {
    for (size_t at = 1; at < owner->prompt_length; at++)
        vote(self, key, owner->prompt, at);
}

/* Copies at most so many of the sequence's last tokens, and returns their number. */
static size_t copy_tail(const sequence *owner, size_t most, int32_t *to) {
    size_t count = size_min(owner->length, most);
    for (size_t i = 0; i < count; i++)
        to[i] = sequence_token(owner, owner->length - count + i);
    return count;
}

static void check_guess(suffix_table *self, draft *guess, size_t position, int32_t token) {
    size_t index = position - guess->position;
    if (index >= guess->count)
        return;
    struct evidence_tally *tally = &self->tallies[guess->kinds[index]];
    float kept = tally->guesses < REMEMBERED_GUESSES ? 1 : 0.5F;
    bool is_right = guess->tokens[index] == token;
    *tally =
        (struct evidence_tally){kept * tally->guesses + 1, kept * tally->right + (float)is_right};
    if (!is_right)
        guess->count = index; /* the rest follow a token that never came */
}

void suffixes_add_token(suffix_table *self, uint64_t key, sequence *owner) {
    int32_t tail[LONGEST_SUFFIX + 1] = {0};
    size_t before = copy_tail(owner, COUNT_OF(tail), tail) - 1;
    check_guess(self, &owner->draft, owner->length - 1, tail[before]);
    vote(self, key, tail, before);
}

static uint8_t kind_of(const suffix_entry *entry, size_t length_index, bool is_greedy) {
    size_t votes = entry->disputed ? 3 : entry->lead > 3 ? 1 : 0;
    votes += entry->lead > 1;
    return (uint8_t)((length_index * VOTE_KINDS + votes) * 2 + is_greedy);
}

/* Until there are guesses to go by, a suffix of n tokens is right n times in n + 4. */
static float chance_of(const suffix_table *self, uint8_t kind, size_t length, bool disputed) {
    float prior = (float)length / (float)(length + 4) * (disputed ? 0.6F : 1);
    const struct evidence_tally *tally = &self->tallies[kind];
    return (tally->right + PRIOR_GUESSES * prior) / (tally->guesses + PRIOR_GUESSES);
}

/* The first token is kept however unlikely, so that a kind of evidence can regain its standing. */
void suffixes_draft(const suffix_table *self, draft_request asked, sequence *owner) {
    int32_t text[LONGEST_SUFFIX + BERTH_MAX_DRAFT_TOKENS];
    size_t length = copy_tail(owner, LONGEST_SUFFIX, text);
    draft *made = &owner->draft;
    made->position = owner->length;
    made->count = 0;
    for (float chance = 1; made->count < asked.most_tokens && chance >= asked.least_chance;) {
        uint64_t hashes[SUFFIX_LENGTHS];
        size_t found = hash_suffixes(asked.key, text, length, hashes);
        while (found > 0 && !holds(entry_for(self, hashes[found - 1]), hashes[found - 1]))
            found--;
        if (found == 0)
            return;
        const suffix_entry *entry = entry_for(self, hashes[found - 1]);
        uint8_t kind = kind_of(entry, found - 1, asked.is_greedy);
        chance *= chance_of(self, kind, suffix_lengths[found - 1], entry->disputed);
        made->tokens[made->count] = text[length++] = entry->token;
        made->chances[made->count] = chance;
        made->kinds[made->count++] = kind;
    }
}
