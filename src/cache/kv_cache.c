#include "cache/kv_cache.h"

#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"

berth_status kv_cache_create(kv_cache *self, const cache_layout *layout, berth_error *error) {
    *self = (kv_cache){.groups = layout->count,
                       .caches_prefixes = layout->caches_prefixes,
                       .state_group = cache_layout_state_group(layout)};
    for (size_t group = 0; group < self->groups; group++) {
        self->needs[group] = layout->groups[group].need;
        TRY(pages_create(&self->pools[group], layout->groups[group].pages, error));
    }
    return BERTH_OK;
}

void kv_cache_destroy(kv_cache *self) {
    for (size_t group = 0; group < self->groups; group++)
        pages_destroy(&self->pools[group]);
}

void kv_cache_advance_epoch(kv_cache *self) {
    self->epoch++;
    for (size_t group = 0; group < self->groups; group++)
        pages_withdraw_all(&self->pools[group]);
}

static size_t first_page_read(const kv_cache *self, size_t group, size_t position) {
    return self->needs[group].kind->first_page(self->needs[group].window, position);
}

static bool is_recurrent(const kv_cache *self, size_t group) {
    return self->needs[group].kind == &recurrent_cache;
}

static bool may_publish(const kv_cache *self, const block_table *table) {
    return self->caches_prefixes && table->epoch == self->epoch;
}

/* ---- The prefix cache ---------------------------------------------------------------------- */

static page_key key_of(cache_tokens tokens, size_t index, uint64_t parent) {
    page_key key = {.parent = parent};
    for (size_t i = 0, at = index * PAGE_TOKENS; i < PAGE_TOKENS; i++, at++)
        key.tokens[i] = at < tokens.prompt_length ? tokens.prompt[at]
                                                  : tokens.output[at - tokens.prompt_length];
    return key;
}

size_t kv_cache_find_prefix(const kv_cache *self, cache_tokens tokens, size_t most,
                            block_table *table) {
    /* The first page's parent is above every serial number. */
    uint64_t parent = random_at(tokens.salt, self->epoch) | (uint64_t)1 << 63;
    uint64_t longest_parent = parent;
    size_t longest = 0, matched = 0, unbroken_from[MAX_CACHE_GROUPS] = {0};
    for (size_t index = 0; self->caches_prefixes && index < most && unbroken_from[FULL_GROUP] == 0;
         index++) {
        page_key key = key_of(tokens, index, parent);
        bool is_usable = true;
        for (size_t group = 0; group < self->groups; group++) {
            uint32_t found = pages_find(&self->pools[group], &key);
            if (found == NO_PAGE)
                unbroken_from[group] = index + 1;
            else if (group == FULL_GROUP)
                parent = self->pools[group].pages[found].serial;
            if (table)
                table->pages[index * self->groups + group] = found;
            is_usable &=
                unbroken_from[group] <= first_page_read(self, group, (index + 1) * PAGE_TOKENS);
        }
        matched += unbroken_from[FULL_GROUP] == 0;
        if (is_usable) {
            longest = index + 1;
            longest_parent = parent;
        }
    }
    if (table) {
        table->published = longest;
        table->parent = longest_parent;
        table->epoch = self->epoch;
        states_note_lookup(&table->state, tokens.prompt_length, matched, longest);
    }
    return longest;
}

void kv_cache_publish(kv_cache *self, block_table *table, cache_tokens tokens, size_t length) {
    for (; may_publish(self, table) && table->published < length / PAGE_TOKENS;
         table->published++) {
        page_key key = key_of(tokens, table->published, table->parent);
        for (size_t group = 0; group < self->groups; group++) {
            uint32_t full = block_table_page(table, group, table->published);
            if (table->published < table->first[group] || full == NO_PAGE)
                continue;
            uint64_t serial = pages_publish(&self->pools[group], full, &key);
            if (group == FULL_GROUP)
                table->parent = serial;
            if (is_recurrent(self, group))
                states_note_published(&table->state, &self->pools[group], table->published + 1,
                                      tokens.prompt_length, full);
        }
    }
}

/* ---- A sequence's pages -------------------------------------------------------------------- */

static size_t end_page(const kv_cache *self, size_t group, cache_reach reach) {
    return divide_up(self->needs[group].kind->reserves_prompt ? reach.all : reach.step,
                     PAGE_TOKENS);
}

void kv_cache_add_demand(const kv_cache *self, const block_table *table, cache_reach reach,
                         cache_demand *demand) {
    for (size_t group = 0; group < self->groups; group++)
        demand->pages[group] +=
            is_recurrent(self, group)
                ? !table->state.is_live
                : size_max(end_page(self, group, reach), table->end[group]) - table->end[group];
}

bool kv_cache_can_meet(const kv_cache *self, const cache_demand *demand) {
    for (size_t group = 0; group < self->groups; group++)
        if (demand->pages[group] > self->pools[group].unused)
            return false;
    return true;
}

bool kv_cache_grow(kv_cache *self, block_table *table, cache_reach reach) {
    cache_demand demand = {0};
    kv_cache_add_demand(self, table, reach, &demand);
    if (!kv_cache_can_meet(self, &demand))
        return false;
    for (size_t group = 0; group < self->groups; group++)
        while (table->end[group] < end_page(self, group, reach))
            table->pages[table->end[group]++ * self->groups + group] =
                is_recurrent(self, group) ? NO_PAGE : pages_take(&self->pools[group]);
    if (self->state_group != FULL_GROUP && !table->state.is_live) {
        table->state.live = pages_take(&self->pools[self->state_group]);
        table->state.is_live = true;
    }
    return true;
}

/* The snapshot of the state after `tokens`, or NO_PAGE. */
static uint32_t snapshot_after(const kv_cache *self, const block_table *table, size_t tokens) {
    bool ends_page = self->state_group != FULL_GROUP && tokens > 0 && tokens % PAGE_TOKENS == 0;
    return ends_page ? block_table_page(table, self->state_group, tokens / PAGE_TOKENS - 1)
                     : NO_PAGE;
}

bool kv_cache_admit(kv_cache *self, block_table *table, cache_reach reach) {
    block_table with_hits = *table;
    cache_demand demand = {0};
    for (size_t group = 0; group < self->groups; group++) {
        with_hits.first[group] = first_page_read(self, group, table->published * PAGE_TOKENS);
        with_hits.end[group] = table->published;
        /* A hit that nobody holds is one of the pool's unused pages until now. */
        for (size_t index = with_hits.first[group]; index < table->published; index++)
            demand.pages[group] +=
                self->pools[group].pages[block_table_page(table, group, index)].users == 0;
    }
    kv_cache_add_demand(self, &with_hits, reach, &demand);
    if (!kv_cache_can_meet(self, &demand))
        return false;
    *table = with_hits;
    for (size_t group = 0; group < self->groups; group++)
        for (size_t index = table->first[group]; index < table->end[group]; index++)
            pages_share(&self->pools[group], block_table_page(table, group, index));
    uint32_t snapshot = snapshot_after(self, table, table->published * PAGE_TOKENS);
    if (snapshot != NO_PAGE)
        states_note_hit(&table->state, &self->pools[self->state_group], snapshot);
    return kv_cache_grow(self, table, reach);
}

bool kv_cache_awaits_snapshot(const kv_cache *self, const block_table *table, size_t position) {
    uint32_t snapshot = snapshot_after(self, table, position);
    return snapshot != NO_PAGE && self->pools[self->state_group].pages[snapshot].step == self->step;
}

static void release_page(kv_cache *self, const block_table *table, size_t group, size_t index) {
    if (block_table_page(table, group, index) != NO_PAGE)
        pages_release(&self->pools[group], block_table_page(table, group, index));
}

void kv_cache_trim(kv_cache *self, block_table *table, size_t position) {
    for (size_t group = 0; group < self->groups; group++)
        for (size_t first = first_page_read(self, group, position); table->first[group] < first;)
            release_page(self, table, group, table->first[group]++);
}

/* Later pages go first, so that the cache loses the end of a prefix before its start. */
void kv_cache_release(kv_cache *self, block_table *table) {
    for (size_t group = 0; group < self->groups; group++) {
        while (table->end[group] > table->first[group])
            release_page(self, table, group, --table->end[group]);
        table->first[group] = table->end[group] = 0;
    }
    states_drop_drafted(&table->state, &self->pools[self->state_group]);
    if (table->state.is_live)
        pages_release(&self->pools[self->state_group], table->state.live);
    table->state = (sequence_state){0};
}

void kv_cache_plan_snapshots(kv_cache *self, block_table *table, size_t prompt_length, size_t first,
                             size_t end) {
    if (!table->state.is_live || !may_publish(self, table))
        return;
    page_pool *pool = &self->pools[self->state_group];
    for (size_t index = first / PAGE_TOKENS; index < end / PAGE_TOKENS; index++) {
        state_boundary at = {index + 1, prompt_length, (index + 1) * PAGE_TOKENS == end,
                             snapshot_after(self, table, first), self->sequences};
        uint32_t slot = states_take_snapshot(&table->state, pool, at);
        table->pages[index * self->groups + self->state_group] = slot;
        if (slot != NO_PAGE)
            pool->pages[slot].step = self->step;
    }
}

/* ---- Drafted rows -------------------------------------------------------------------------- */

/* A row that ends a page may write a snapshot, so it neither is drafted nor has a draft behind it.
 */
size_t kv_cache_most_drafted(const kv_cache *self, const block_table *table, size_t length) {
    if (!table->state.is_live || !may_publish(self, table))
        return SIZE_MAX;
    return length % PAGE_TOKENS == 0 ? 0 : PAGE_TOKENS - 1 - length % PAGE_TOKENS;
}

bool kv_cache_add_drafted(kv_cache *self, block_table *table, size_t position, size_t taken) {
    cache_reach reach = {position + 1, position + 1};
    cache_demand demand = {0};
    kv_cache_add_demand(self, table, reach, &demand);
    return kv_cache_can_meet(self, &demand) &&
           (!table->state.is_live ||
            states_take_drafted(&table->state, &self->pools[self->state_group], taken,
                                self->sequences)) &&
           kv_cache_grow(self, table, reach);
}

void kv_cache_accept_drafted(kv_cache *self, block_table *table) {
    if (table->state.is_live)
        states_accept_drafted(&table->state, &self->pools[self->state_group]);
}

/* What rejected rows left in a page that is kept is overwritten before any row reads it. */
void kv_cache_drop_drafted(kv_cache *self, block_table *table, size_t position) {
    for (size_t group = 0; group < self->groups; group++)
        while (table->end[group] > divide_up(position, PAGE_TOKENS))
            release_page(self, table, group, --table->end[group]);
    states_drop_drafted(&table->state, &self->pools[self->state_group]);
}

/* ---- A step's batch ------------------------------------------------------------------------ */

/* A table is indexed by absolute position. No row reads the entries of pages that have been freed,
 * so those are left as they are. */
void kv_cache_write_table(const kv_cache *self, const block_table *table, size_t group,
                          size_t first, size_t end, uint32_t *to) {
    if (is_recurrent(self, group)) {
        uint32_t snapshot = snapshot_after(self, table, first);
        *to = first == 0 ? NO_STATE : snapshot != NO_PAGE ? snapshot : table->state.live;
        return;
    }
    for (size_t index = table->first[group]; index < divide_up(end, PAGE_TOKENS); index++)
        to[index] = block_table_page(table, group, index);
}

uint32_t kv_cache_map_slot(const kv_cache *self, const block_table *table, size_t group,
                           size_t position, size_t end) {
    if (!is_recurrent(self, group))
        return block_table_slot(table, group, position);
    if (position >= end)
        return table->state.drafted[position - end];
    uint32_t snapshot = snapshot_after(self, table, position + 1);
    return snapshot != NO_PAGE ? snapshot : position + 1 == end ? table->state.live : NO_STATE;
}
