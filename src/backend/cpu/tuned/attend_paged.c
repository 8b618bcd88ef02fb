/* Paged attention in SIMD, as in FlashAttention: for each block of positions, queries times keys, a
 * softmax, and weights times values, with both matmuls on the GEMM microkernel.
 *
 * Tiles always cover whole pages. A masked position gets the weight 0, whatever its key. Cached
 * values are always finite, so what it happens to hold changes no sum. */
#include "backend/cpu/tuned/attend.h"

typedef struct attention_workspace {
    float queries[TILE_TOKENS * MAX_HEAD_SIZE];
    float scores[(BLOCK_PAGES + MAX_TILE_PANELS) * TILE_TOKENS * K_TILE]; /* [page][query][16] */
    float block_sums[TILE_TOKENS][MAX_HEAD_SIZE];
} attention_workspace;

/* One tile's queries, and the pages of the block that any of them sees. */
typedef struct attention_tile {
    const shared_block *block;
    size_t panel_count, first_query, queries;
    const uint32_t *table;
    size_t pages;
} attention_tile;

static void score(const attention_tile *at, attention_workspace *room) {
    const kv_layer *cache = &at->block->job->cache;
    size_t k_tiles = divide_up(cache->head_size, K_TILE);
    tile work = {.dtype = cache->dtype,
                 .panel_count = at->panel_count,
                 .tokens = at->queries,
                 .k_tiles = k_tiles,
                 .input = room->queries,
                 .token_stride = K_TILE,
                 .panel_stride = at->queries * K_TILE,
                 .ahead = (ptrdiff_t)keys_bytes(cache->head_size, cache->dtype), /* the values */
                 .ahead_step = 64,
                 .turn = SIZE_MAX};
    for (size_t page = 0; page < at->pages; page += at->panel_count) {
        for (size_t p = 0; p < at->panel_count; p++) {
            size_t index = size_min(page + p, at->pages - 1);
            work.panels[p] = cached_keys(cache, at->table[index], at->block->kv_head);
        }
        work.sums = room->scores + page * work.panel_stride;
        TUNED(run_tile)(&work);
    }
}

static void sum_values(const attention_tile *at, attention_workspace *room) {
    const kv_layer *cache = &at->block->job->cache;
    size_t offsets[BLOCK_PAGES];
    for (size_t page = 0; page < at->pages; page++)
        offsets[page] = at->table[page] * cache->page_bytes;
    tile work = {.dtype = cache->dtype,
                 .panel_count = at->panel_count,
                 .tokens = at->queries,
                 .k_tiles = at->pages,
                 .k_tile_offsets = offsets,
                 .input = room->scores,
                 .token_stride = MAX_HEAD_SIZE,
                 .panel_stride = PANEL,
                 .ahead = (ptrdiff_t)offsets[0],
                 .turn = SIZE_MAX};
    size_t panels = divide_up(cache->head_size, PANEL);
    for (size_t panel = 0; panel < panels; panel += at->panel_count) {
        for (size_t p = 0; p < at->panel_count; p++)
            work.panels[p] = cached_values(cache, 0, at->block->kv_head) +
                             size_min(panel + p, panels - 1) * k_tile_bytes(cache->dtype);
        work.sums = &room->block_sums[0][panel * PANEL];
        TUNED(run_tile)(&work);
    }
}

static void attend_tile(attention_tile at, attention_workspace *room) {
    const attention_op *job = at.block->job;
    const query_place *places = at.block->places + at.first_query;
    size_t first = size_max(places[0].first, at.block->start);
    size_t last = size_min(places[at.queries - 1].last, at.block->start + ATTENTION_BLOCK - 1);
    if (first > last)
        return;
    size_t first_page = first / PAGE_TOKENS, head_size = job->cache.head_size;
    at.table = places[at.queries - 1].pages + first_page;
    at.pages = last / PAGE_TOKENS + 1 - first_page;
    for (size_t q = 0; q < at.queries; q++)
        interleave_row(room->queries + q * K_TILE, at.queries, divide_up(head_size, K_TILE),
                       places[q].query, head_size, (rms_norm){0}, 1);
    score(&at, room);
    softmax blocks[TILE_TOKENS];
    int32_t origin = (int32_t)(first_page * PAGE_TOKENS);
    for (size_t q = 0; q < at.queries; q++)
        blocks[q] = TUNED(block_softmax)(room->scores + q * K_TILE, at.queries * K_TILE, at.pages,
                                         (int32_t)places[q].first - origin,
                                         (int32_t)places[q].last - origin, job->scale);
    sum_values(&at, room);
    for (size_t q = 0; q < at.queries; q++)
        if (places[q].first <= last && places[q].last >= first)
            softmax_merge(&at.block->merged[at.first_query + q], places[q].output, blocks[q],
                          room->block_sums[q], head_size);
}

/* The block's keys and values stay in cache for all the tiles. */
void TUNED(attend_paged)(const shared_block *block, void *workspace) {
    tiling cut = tile_tokens(block->queries);
    for (size_t index = 0; index < cut.tiles; index++) {
        attention_tile at = {block, cut.panel_count, .first_query = tile_start(cut, index)};
        at.queries = tile_start(cut, index + 1) - at.first_query;
        attend_tile(at, workspace);
    }
}
