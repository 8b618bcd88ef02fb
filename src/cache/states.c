#include "cache/states.h"

#include <string.h>

#include "base/sizes.h"

enum {
    /* A chat's next turn repeats its prompt but for the last few tokens, such as an opening
     * <think>, which templates leave out of earlier turns. */
    GENERATION_PROMPT_TOKENS = 8,
    /* While it lasts, such a snapshot bounds the work after an edit in a long prompt. */
    INTERVAL_PAGES = 4096 / PAGE_TOKENS,
    /* A chat's turn has a live slot and two snapshots, and the last turn's two are yet to be
     * evicted. With fewer slots than this for each sequence, the pool is crowded. */
    ROOMY_SLOTS = 5,
    SHARED_HITS = 2 /* a snapshot with so many is not one chat's alone */
};

size_t states_seats(size_t slots, bool caches_prefixes) {
    return caches_prefixes && slots > 1 ? slots / 2 : slots;
}

size_t states_wanted(size_t sequences, bool caches_prefixes) {
    return (caches_prefixes ? ROOMY_SLOTS : 1) * sequences + MAX_PRIORITY;
}

static size_t pages_of_prompt(size_t prompt_length) {
    return (prompt_length - size_min(prompt_length, GENERATION_PROMPT_TOKENS)) / PAGE_TOKENS;
}

/* A snapshot is not worth its slot if it is only a page past the hit, or past the prompt's own. */
void states_note_lookup(sequence_state *self, size_t prompt_length, size_t matched, size_t hit) {
    bool gains = matched > hit + 1 && matched != pages_of_prompt(prompt_length) + 1;
    self->junction = gains ? matched : 0;
}

void states_note_hit(sequence_state *self, page_pool *pool, uint32_t slot) {
    self->start = (snapshot_handle){slot, pool->pages[slot].serial};
    pool->pages[slot].hits++;
}

/* Prefers the slot of the snapshot that the new one replaces, unless others have a use for that. */
static uint32_t take_in_place_of(snapshot_handle old, page_pool *pool, uint32_t source) {
    const page *slot = &pool->pages[old.slot];
    if (old.serial && slot->serial == old.serial && slot->hits < SHARED_HITS &&
        slot->users == (old.slot == source)) {
        pages_withdraw(pool, old.slot);
        pages_share(pool, old.slot);
        return old.slot;
    }
    return pool->unused > 0 ? pages_take(pool) : NO_PAGE;
}

/* Nobody knows where an answer will end. So whenever a step ends on a boundary, a rolling snapshot
 * replaces the one before, and the last is there for the chat's next turn.
 *
 * In a crowd, LRU would evict each chat's snapshot just before its next turn. So a chat then has
 * only one: its prompt's, which replaces that of its last turn. */
uint32_t states_take_snapshot(sequence_state *self, page_pool *pool, state_boundary at) {
    size_t prompt_pages = pages_of_prompt(at.prompt_length);
    bool is_crowded = ROOMY_SLOTS * at.sequences > pool->count,
         is_junction = at.pages == self->junction;
    bool is_optional =
        at.pages % INTERVAL_PAGES == 0 || (at.ends_chunk && at.pages > prompt_pages + 1);
    if (at.pages != prompt_pages && !is_junction && (is_crowded || !is_optional))
        return NO_PAGE;
    uint32_t slot =
        take_in_place_of(is_crowded && !is_junction ? self->start : self->rolling, pool, at.source);
    if (slot != NO_PAGE)
        pool->pages[slot].hits = is_junction ? SHARED_HITS : 0;
    return slot;
}

/* Slots go back empty, and are the next to be taken. So however long drafts go on, they evict only
 * the oldest quarter of the snapshots, and in a crowd none. */
bool states_take_drafted(sequence_state *self, page_pool *pool, size_t taken, size_t sequences) {
    bool may_evict = ROOMY_SLOTS * sequences <= pool->count && 3 * taken < pool->unused;
    if (pool->unused == 0 || (pages_take_evicts(pool) && !may_evict))
        return false;
    self->drafted[self->drafted_count++] = pages_take(pool);
    return true;
}

void states_accept_drafted(sequence_state *self, page_pool *pool) {
    pages_release(pool, self->live);
    self->live = self->drafted[0];
    memmove(self->drafted, self->drafted + 1, --self->drafted_count * sizeof *self->drafted);
}

void states_drop_drafted(sequence_state *self, page_pool *pool) {
    while (self->drafted_count > 0)
        pages_release(pool, self->drafted[--self->drafted_count]);
}

void states_note_published(sequence_state *self, const page_pool *pool, size_t pages,
                           size_t prompt_length, uint32_t slot) {
    bool is_to_last = pages == pages_of_prompt(prompt_length) || pages == self->junction ||
                      pages % INTERVAL_PAGES == 0;
    self->rolling = (snapshot_handle){slot, is_to_last ? 0 : pool->pages[slot].serial};
}
