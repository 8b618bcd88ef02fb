/* One cache group's pool of pages: reference counts, a hash table of the published ones, and an LRU
 * list of those that nobody holds.
 *
 * A page's key holds its tokens themselves, not a hash of them, so a hit is never a collision. */
#ifndef BERTH_CACHE_PAGES_H
#define BERTH_CACHE_PAGES_H

#include "backend/op.h"

#define NO_PAGE UINT32_MAX

typedef struct page_key {
    uint64_t parent;
    int32_t tokens[PAGE_TOKENS];
} page_key;

typedef struct page {
    page_key key;
    uint64_t serial; /* never used twice; 0 unless the page is published */
    uint64_t step,
        hits; /* of a snapshot: the step that writes it, and the sequences it has started */
    uint32_t users;
    uint32_t next_in_bucket;
    uint32_t before, after; /* in the ring of unused pages, while it has no users */
} page;

typedef struct page_pool {
    page *pages; /* the one past the last anchors the ring, whose first page is taken next */
    uint32_t *buckets;
    uint32_t count, unused;
    uint64_t last_serial, evictions;
} page_pool;

berth_status pages_create(page_pool *self, size_t count, berth_error *error);
void pages_destroy(page_pool *self);

/* Takes an unused page, of which there must be one; a published one only if there is no other. */
uint32_t pages_take(page_pool *self);

static inline bool pages_take_evicts(const page_pool *self) {
    return self->pages[self->pages[self->count].after].serial != 0;
}

void pages_share(page_pool *self, uint32_t index);
void pages_release(page_pool *self, uint32_t index);

/* Makes a published page unpublished. If nobody holds it, it is the next to be taken. */
void pages_withdraw(page_pool *self, uint32_t index);

/* Makes every page unpublished. */
void pages_withdraw_all(page_pool *self);

uint32_t pages_find(const page_pool *self, const page_key *key);

/* Returns the parent for the next page: this page's serial, or that of an equal one. */
uint64_t pages_publish(page_pool *self, uint32_t index, const page_key *key);

#endif
