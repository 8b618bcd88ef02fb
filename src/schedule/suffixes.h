/* Where drafts come from: a table of the token that has followed each suffix, at several lengths. A
 * draft goes on with the token for the longest suffix that is there. Pure.
 *
 * Texts with the same key share their suffixes, such as a prompt and all the answers to it,
 * finished or not. The table has a fixed size and no pointers: a new suffix overwrites an old one,
 * which only makes for worse guesses.
 *
 * Every guess is later checked against the real token, whether or not it was given a row. So the
 * table knows how often each kind of evidence is right on the text that it really gets. */
#ifndef BERTH_SCHEDULE_SUFFIXES_H
#define BERTH_SCHEDULE_SUFFIXES_H

#include "schedule/sequence.h"

/* A kind is a length of suffix, how its followers voted, and whether sampling is greedy. */
enum { SUFFIX_LENGTHS = 5, VOTE_KINDS = 5, EVIDENCE_KINDS = SUFFIX_LENGTHS * VOTE_KINDS * 2 };

typedef struct suffix_table {
    struct suffix_entry *entries;
    size_t count;
    struct evidence_tally {
        float guesses, right;
    } tallies[EVIDENCE_KINDS];
} suffix_table;

/* `bytes` is a power of two. Destroy the table even if this fails. */
berth_status suffixes_create(suffix_table *self, size_t bytes, berth_error *error);
void suffixes_destroy(suffix_table *self);

void suffixes_add_prompt(suffix_table *self, uint64_t key, const sequence *owner);

/* Takes in the token that a sequence has just got, and checks its draft against that. */
void suffixes_add_token(suffix_table *self, uint64_t key, sequence *owner);

typedef struct draft_request {
    uint64_t key;
    bool is_greedy;
    size_t most_tokens;
    double least_chance;
} draft_request;

/* Gives the sequence a new draft, which may be empty. */
void suffixes_draft(const suffix_table *self, draft_request asked, sequence *owner);

#endif
