/* Paged attention in SIMD, as in FlashAttention: for each block of positions, queries times keys, a
 * softmax, and weights times values, with both matmuls on the GEMM microkernel.
 *
 * Tiles always cover whole pages. A masked position gets the weight 0, whatever its key. Cached
 * values are always finite, so what it happens to hold changes no sum. */
#include "backend/cpu/softmax.h"
#include "backend/cpu/tuned/tile.h"

enum { BLOCK_PAGES = ATTENTION_BLOCK / PAGE_TOKENS };

typedef struct attention_workspace {
    float queries[MAX_ATTENTION_QUERIES * MAX_HEAD_SIZE];                 /* each tile's in turn */
    float scores[(BLOCK_PAGES + MAX_TILE_PANELS) * TILE_TOKENS * K_TILE]; /* [page][query][16] */
    float block_sums[TILE_TOKENS][MAX_HEAD_SIZE];
    softmax merged[MAX_ATTENTION_QUERIES];
    query_place places[MAX_ATTENTION_QUERIES];
} attention_workspace;

/* One tile's queries, and the pages of one block that any of them sees. */
typedef struct attention_tile {
    const attention_part *part;
    size_t panel_count, first_query, queries;
    size_t first_page, pages;
} attention_tile;

static void score(const attention_tile *at, attention_workspace *room) {
    const kv_layer *cache = &at->part->job->cache;
    size_t k_tiles = divide_up(cache->head_size, K_TILE);
    tile work = {.dtype = cache->dtype,
                 .panel_count = at->panel_count,
                 .tokens = at->queries,
                 .k_tiles = k_tiles,
                 .input = room->queries + at->first_query * k_tiles * K_TILE,
                 .token_stride = K_TILE,
                 .panel_stride = at->queries * K_TILE,
                 .ahead = (ptrdiff_t)keys_bytes(cache->head_size, cache->dtype), /* the values */
                 .ahead_step = 64,
                 .turn = SIZE_MAX};
    for (size_t page = 0; page < at->pages; page += at->panel_count) {
        for (size_t p = 0; p < at->panel_count; p++) {
            size_t index = at->first_page + size_min(page + p, at->pages - 1);
            work.panels[p] = cached_keys(cache, at->part->pages[index], at->part->kv_head);
        }
        work.sums = room->scores + page * work.panel_stride;
        TUNED(run_tile)(&work);
    }
}

static void sum_values(const attention_tile *at, attention_workspace *room) {
    const kv_layer *cache = &at->part->job->cache;
    size_t offsets[BLOCK_PAGES];
    for (size_t page = 0; page < at->pages; page++)
        offsets[page] = at->part->pages[at->first_page + page] * cache->page_bytes;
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
            work.panels[p] = cached_values(cache, 0, at->part->kv_head) +
                             size_min(panel + p, panels - 1) * k_tile_bytes(cache->dtype);
        work.sums = &room->block_sums[0][panel * PANEL];
        TUNED(run_tile)(&work);
    }
}

static void attend_block(attention_tile at, size_t block_start, attention_workspace *room) {
    const attention_op *job = at.part->job;
    const query_place *places = room->places + at.first_query;
    size_t first = size_max(places[0].first, block_start);
    size_t last = size_min(places[at.queries - 1].last, block_start + ATTENTION_BLOCK - 1);
    if (first > last)
        return;
    at.first_page = first / PAGE_TOKENS;
    at.pages = last / PAGE_TOKENS + 1 - at.first_page;
    score(&at, room);
    softmax blocks[TILE_TOKENS];
    int32_t origin = (int32_t)(at.first_page * PAGE_TOKENS);
    for (size_t q = 0; q < at.queries; q++)
        blocks[q] = TUNED(block_softmax)(room->scores + q * K_TILE, at.queries * K_TILE, at.pages,
                                         (int32_t)places[q].first - origin,
                                         (int32_t)places[q].last - origin, job->scale);
    sum_values(&at, room);
    for (size_t q = 0; q < at.queries; q++)
        if (places[q].first <= last && places[q].last >= first)
            softmax_merge(&room->merged[at.first_query + q], places[q].output, blocks[q],
                          room->block_sums[q], job->cache.head_size);
}

void TUNED(attend)(const attention_part *part, void *workspace) {
    if (part->job->latent) {
        TUNED(attend_latent)(part, workspace);
        return;
    }
    attention_workspace *room = workspace;
    size_t head_size = part->job->cache.head_size, k_tiles = divide_up(head_size, K_TILE);
    tiling cut = tile_tokens(part->queries);
    for (size_t index = 0; index < cut.tiles; index++) {
        size_t first = tile_start(cut, index), queries = tile_start(cut, index + 1) - first;
        for (size_t q = first; q < first + queries; q++) {
            room->places[q] = place_query(part, q);
            room->merged[q] = room->places[q].start;
            memset(room->places[q].output, 0, head_size * sizeof(float));
            interleave_row(room->queries + (first * k_tiles + q - first) * K_TILE, queries, k_tiles,
                           room->places[q].query, head_size, (rms_norm){0}, 1);
        }
    }
    /* Blocks outermost: one block's keys and values stay in cache for all the tiles. */
    size_t start = room->places[0].first / ATTENTION_BLOCK * ATTENTION_BLOCK;
    for (; start <= room->places[part->queries - 1].last; start += ATTENTION_BLOCK) {
        for (size_t index = 0; index < cut.tiles; index++) {
            attention_tile at = {part, cut.panel_count, .first_query = tile_start(cut, index)};
            at.queries = tile_start(cut, index + 1) - at.first_query;
            attend_block(at, start, room);
        }
    }
    for (size_t q = 0; q < part->queries; q++)
        finish_query(part, q, room->places[q].output, room->merged[q]);
}
