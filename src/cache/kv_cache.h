/* The paged KV cache and its prefix cache, as bookkeeping alone: which pages each sequence holds in
 * each cache group. The scheduler sees only this interface, whatever kinds of group a model has.
 *
 * A full page is published under its tokens and the serial number of the page before it in
 * FULL_GROUP. The other groups publish theirs under the same key. A prefix is a hit if every group
 * still has the pages that the next row would read. */
#ifndef BERTH_CACHE_KV_CACHE_H
#define BERTH_CACHE_KV_CACHE_H

#include "cache/group.h"
#include "cache/states.h"

typedef struct kv_cache {
    size_t groups;
    cache_need needs[MAX_CACHE_GROUPS];
    page_pool pools[MAX_CACHE_GROUPS];
    bool caches_prefixes;
    uint64_t epoch;     /* no page of an earlier one is a hit */
    size_t state_group; /* FULL_GROUP if the model has no recurrent layers */
    /* The scheduler sets these for each step: its number, and the sequences that run or wait. */
    uint64_t step;
    size_t sequences;
} kv_cache;

/* One sequence's pages. Its owner sets the first two fields, and zeroes the rest. */
typedef struct block_table {
    /* [its greatest length, in pages][groups]. The recurrent group's are snapshots, or NO_PAGE. */
    uint32_t *pages;
    size_t groups;
    size_t first[MAX_CACHE_GROUPS], end[MAX_CACHE_GROUPS]; /* of the pages that it holds */
    size_t published;
    uint64_t parent; /* of the next page to publish */
    uint64_t epoch;  /* when it was last looked up */
    sequence_state state;
} block_table;

static inline uint32_t block_table_page(const block_table *self, size_t group, size_t index) {
    return self->pages[index * self->groups + group];
}

/* Where a position's keys and values are. */
static inline uint32_t block_table_slot(const block_table *self, size_t group, size_t position) {
    return block_table_page(self, group, position / PAGE_TOKENS) * PAGE_TOKENS +
           (uint32_t)(position % PAGE_TOKENS);
}

/* A sequence's tokens. Only those with the same salt share pages. */
typedef struct cache_tokens {
    const int32_t *prompt, *output;
    size_t prompt_length;
    uint64_t salt;
} cache_tokens;

/* How far a sequence is to get: in the coming step, and when all its known tokens are done. */
typedef struct cache_reach {
    size_t step, all;
} cache_reach;

/* Pages that some sequences would take, by group. */
typedef struct cache_demand {
    size_t pages[MAX_CACHE_GROUPS];
} cache_demand;

/* Destroy the cache even if this fails. */
berth_status kv_cache_create(kv_cache *self, const cache_layout *layout, berth_error *error);
void kv_cache_destroy(kv_cache *self);

/* Forgets every published page. A sequence that is running publishes no more. */
void kv_cache_advance_epoch(kv_cache *self);

/* The longest prefix that can be reused, in pages, of at most `most`. A `table` that holds no pages
 * gets it written in, for kv_cache_admit; it may be NULL. */
size_t kv_cache_find_prefix(const kv_cache *self, cache_tokens tokens, size_t most,
                            block_table *table);

/* Takes the prefix that was just found, and then grows. False, with nothing taken, if a group has
 * too few pages. */
bool kv_cache_admit(kv_cache *self, block_table *table, cache_reach reach);

/* Takes the pages that the step needs, in every group or in none. */
bool kv_cache_grow(kv_cache *self, block_table *table, cache_reach reach);

/* The same question for several sequences together, with nothing taken. */
void kv_cache_add_demand(const kv_cache *self, const block_table *table, cache_reach reach,
                         cache_demand *demand);
bool kv_cache_can_meet(const kv_cache *self, const cache_demand *demand);

/* Frees the pages that no row from `position` on will read. They stay in the prefix cache. */
void kv_cache_trim(kv_cache *self, block_table *table, size_t position);
void kv_cache_release(kv_cache *self, block_table *table);

/* Whether a sequence that has got to `position` must skip the coming step, because that step only
 * writes the snapshot which it would start from. */
bool kv_cache_awaits_snapshot(const kv_cache *self, const block_table *table, size_t position);

/* Takes slots for the snapshots that are due while the step computes from `first` up to `end`. */
void kv_cache_plan_snapshots(kv_cache *self, block_table *table, size_t prompt_length, size_t first,
                             size_t end);

/* Drafted rows follow a sequence's `length` tokens. The most that this cache allows it. */
size_t kv_cache_most_drafted(const kv_cache *self, const block_table *table, size_t length);

/* Takes what one more drafted row needs, which is at `position`, or nothing. `taken` counts the
 * step's drafted rows so far. */
bool kv_cache_add_drafted(kv_cache *self, block_table *table, size_t position, size_t taken);

/* Keeps the first of the drafted rows. */
void kv_cache_accept_drafted(kv_cache *self, block_table *table);

/* Gives back what was taken for the drafted rows from `position` on. */
void kv_cache_drop_drafted(kv_cache *self, block_table *table, size_t position);

/* Writes a group's share of the step's batch, for the chunk from `first` up to `end`: its block
 * table, and the slot mapping of one of its positions. Drafted rows count towards the first `end`,
 * and lie beyond the second. */
void kv_cache_write_table(const kv_cache *self, const block_table *table, size_t group,
                          size_t first, size_t end, uint32_t *to);
uint32_t kv_cache_map_slot(const kv_cache *self, const block_table *table, size_t group,
                           size_t position, size_t end);

/* Offers the full pages among the first `length` tokens to other sequences. */
void kv_cache_publish(kv_cache *self, block_table *table, cache_tokens tokens, size_t length);

#endif
