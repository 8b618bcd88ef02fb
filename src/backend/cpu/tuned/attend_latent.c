/* Latent attention and its indexer in SIMD. The cache holds each position once, as a line, which
 * suits a list of picked positions. The GEMM microkernel wants panels, and other ones for keys than
 * for values. So a few lines at a time are packed into panels in the workspace, where all of the
 * part's queries use them. The panels keep the cache's type, so that they fit in L1. */
#include <stdalign.h>

#include "backend/cpu/tuned/attend.h"

enum {
    QUAD_BYTES = 16,
    SCORES = (BLOCK_PAGES + MAX_TILE_PANELS) * PAGE_TOKENS /* of a query, with room to spare */
};

typedef struct latent_workspace {
    alignas(64) char panels[sizeof(float) * OUT_TILE * MAX_LATENT_KEY];
    float queries[MAX_INDEX_HEADS * MAX_INDEX_KEY]; /* each tile's in turn, */
    float scores[MAX_ATTENTION_QUERIES * SCORES];   /* and likewise, as [page][query][16] */
    float sums[MAX_ATTENTION_QUERIES][OUT_TILE];
    const char *lines[ATTENTION_BLOCK + PAGE_TOKENS];
    softmax blocks[MAX_ATTENTION_QUERIES];
} latent_workspace;

_Static_assert(MAX_INDEX_HEADS *MAX_INDEX_KEY >= MAX_ATTENTION_QUERIES * MAX_LATENT_KEY &&
                   MAX_INDEX_HEADS * OUT_TILE <= MAX_ATTENTION_QUERIES * SCORES &&
                   sizeof(latent_workspace) <= 384 * KIB,
               "attention and the indexer share a workspace, which every thread has room for");

/* Transposes the square of 2-byte or 4-byte units that lies in each 128 bits of the rows. */
INLINE void transpose_quads(size_t unit, vector rows[]) {
    size_t count = QUAD_BYTES / unit;
    UNROLL for (size_t done = 1; done < count; done *= 2) {
        vector zipped[QUAD_BYTES / 2];
        UNROLL for (size_t i = 0; i < count / 2; i++) {
            vector a = rows[i], b = rows[i + count / 2];
            zipped[2 * i] = unit == 2 ? ZIP_HALVES(a, b, LOW_HALVES) : ZIP(a, b, LOW_LANES);
            zipped[2 * i + 1] = unit == 2 ? ZIP_HALVES(a, b, HIGH_HALVES) : ZIP(a, b, HIGH_LANES);
        }
        UNROLL for (size_t i = 0; i < count; i++) rows[i] = zipped[i];
    }
}

/* Transposes `bytes` from `at` on, of as many lines as 128 bits have units. It prefetches the same
 * of the lines that are a panel later. */
INLINE void transpose_piece(size_t unit, char *to, const char *const *lines, size_t at,
                            size_t bytes) {
    size_t count = QUAD_BYTES / unit;
    vector rows[QUAD_BYTES / 2] = {0};
    UNROLL for (size_t i = 0; i < count; i++) {
        vector row = {0};
        memcpy(&row, lines[i] + at, bytes);
        rows[i] = row;
        if (at % 64 == 0)
            __builtin_prefetch(lines[PANEL + i] + at, 0, 2);
    }
    transpose_quads(unit, rows);
    UNROLL for (size_t quad = 0; quad < bytes; quad += QUAD_BYTES) {
        UNROLL for (size_t i = 0; i < count; i++) {
            memcpy(to + (at + quad + i * unit) * PANEL, (const char *)&rows[i] + quad, QUAD_BYTES);
        }
    }
}

/* Makes 16 lines into a panel whose outputs are their positions. A line of 16-bit values may end in
 * the middle of an AVX-512 vector. */
INLINE void transpose_lines(size_t unit, char *to, const char *const *lines, size_t bytes) {
    for (size_t first = 0; first < PANEL; first += QUAD_BYTES / unit, to += QUAD_BYTES) {
        size_t at = 0;
        for (; at + sizeof(vector) <= bytes; at += sizeof(vector))
            transpose_piece(unit, to, lines + first, at, sizeof(vector));
        if (LANES == 16 && at < bytes)
            transpose_piece(unit, to, lines + first, at, sizeof(vector) / 2);
    }
}

/* A panel of bfloat16 keeps two inputs together, so its unit is 4 bytes, as float32's is. */
static void pack_keys(berth_dtype dtype, char *to, const char *const *lines, size_t length) {
    if (dtype == BERTH_FLOAT16)
        transpose_lines(2, to, lines, length * 2);
    else
        transpose_lines(4, to, lines, length * dtype_size(dtype));
}

/* Makes a panel whose inputs are `count` lines, and whose outputs are 16 dimensions from `first`.
 */
static void pack_values(berth_dtype dtype, char *to, const char *const *lines, size_t count,
                        size_t first) {
    enum { HALVES = 2 * PANEL, WORDS = 4 * PANEL };
    if (dtype == BERTH_FLOAT16)
        for (size_t line = 0; line < count; line++)
            memcpy(to + line * HALVES, lines[line] + first * 2, HALVES);
    else if (dtype == BERTH_FLOAT32)
        for (size_t line = 0; line < count; line++)
            memcpy(to + line * WORDS, lines[line] + first * 4, WORDS);
    else
        for (size_t line = 0; line < count; line += 2)
            for (size_t at = first; at < first + PANEL; at += LANES, to += sizeof(vector)) {
                word_vector even = (word_vector)vector_load_bfloat16(lines[line] + at * 2);
                word_vector odd = (word_vector)vector_load_bfloat16(lines[line + 1] + at * 2);
                vector_store(to, (vector)(even >> 16 | odd));
            }
}

static void pack_query(latent_workspace *room, tiling cut, size_t index, size_t query,
                       const float *values, size_t size) {
    size_t first = tile_start(cut, index), k_tiles = divide_up(size, K_TILE);
    interleave_row(room->queries + (first * k_tiles + query - first) * K_TILE,
                   tile_start(cut, index + 1) - first, k_tiles, values, size, (rms_norm){0}, 1);
}

static char *panel_at(berth_dtype dtype, latent_workspace *room, size_t inputs, size_t index) {
    return room->panels + index * inputs * PANEL * dtype_size(dtype);
}

/* A tile over the workspace's panels. Past `count` of them, the last stands in. */
static tile tile_over(berth_dtype dtype, latent_workspace *room, size_t inputs, size_t count,
                      tiling cut) {
    tile work = {.dtype = dtype,
                 .panel_count = cut.panel_count,
                 .k_tiles = inputs / K_TILE,
                 .turn = SIZE_MAX};
    for (size_t p = 0; p < cut.panel_count; p++)
        work.panels[p] = panel_at(dtype, room, inputs, size_min(p, count - 1));
    return work;
}

/* Multiplies all the queries by as many of `pages` as a tile takes. A tile's results start at
 * `each` floats for every query before it, and then at page `first_page`. */
static void multiply_keys(const kv_layer *cache, latent_workspace *room, const char *const *lines,
                          size_t pages, tiling cut, size_t each, size_t first_page) {
    size_t length = LATENT_LINE(cache->head_size);
    pages = size_min(pages, cut.panel_count);
    for (size_t p = 0; p < pages; p++)
        pack_keys(cache->dtype, panel_at(cache->dtype, room, length, p), lines + p * PANEL, length);
    tile work = tile_over(cache->dtype, room, length, pages, cut);
    work.token_stride = K_TILE;
    for (size_t index = 0; index < cut.tiles; index++) {
        size_t first = tile_start(cut, index);
        work.tokens = tile_start(cut, index + 1) - first;
        work.input = room->queries + first * length;
        work.panel_stride = work.tokens * K_TILE;
        work.sums = room->scores + first * each + first_page * work.panel_stride;
        TUNED(run_tile)(&work);
    }
}

/* Weights times the block's values, for the dimensions of one output tile. */
static void multiply_values(const attention_op *job, latent_workspace *room, size_t pages,
                            tiling cut, size_t dimension) {
    size_t panels = divide_up(size_min(OUT_TILE, job->latent - dimension), PANEL);
    size_t lines = pages * PAGE_TOKENS;
    berth_dtype dtype = job->cache.dtype;
    for (size_t panel = 0; panel < panels; panel += cut.panel_count) {
        size_t count = size_min(cut.panel_count, panels - panel);
        for (size_t p = 0; p < count; p++)
            pack_values(dtype, panel_at(dtype, room, lines, p), room->lines, lines,
                        dimension + (panel + p) * PANEL);
        tile work = tile_over(dtype, room, lines, count, cut);
        work.token_stride = OUT_TILE;
        work.panel_stride = PANEL;
        for (size_t index = 0; index < cut.tiles; index++) {
            size_t first = tile_start(cut, index);
            work.tokens = tile_start(cut, index + 1) - first;
            work.input = room->scores + first * SCORES;
            work.sums = &room->sums[first][panel * PANEL];
            TUNED(run_tile)(&work);
        }
    }
}

void TUNED(attend_latent)(const shared_block *block, void *workspace) {
    latent_workspace *room = workspace;
    const attention_op *job = block->job;
    const query_place *places = block->places, *furthest = &places[block->queries - 1];
    tiling cut = tile_tokens(block->queries);
    for (size_t index = 0; index < cut.tiles; index++)
        for (size_t q = tile_start(cut, index); q < tile_start(cut, index + 1); q++)
            pack_query(room, cut, index, q, places[q].query, job->cache.head_size);
    size_t start = block->start;
    size_t pages = size_min((furthest->last - start) / PAGE_TOKENS + 1, BLOCK_PAGES);
    for (size_t i = 0; i < (pages + 1) * PAGE_TOKENS; i++)
        room->lines[i] = seen_line(&job->cache, furthest, size_min(start + i, furthest->last));
    for (size_t page = 0; page < pages; page += cut.panel_count)
        multiply_keys(&job->cache, room, room->lines + page * PAGE_TOKENS, pages - page, cut,
                      SCORES, page);
    for (size_t index = 0; index < cut.tiles; index++) {
        size_t first = tile_start(cut, index), queries = tile_start(cut, index + 1) - first;
        for (size_t q = first; q < first + queries; q++)
            room->blocks[q] = TUNED(block_softmax)(
                room->scores + first * SCORES + (q - first) * K_TILE, queries * K_TILE, pages, 0,
                (int32_t)places[q].last - (int32_t)start, job->scale);
    }
    for (size_t dimension = 0; dimension < job->latent; dimension += OUT_TILE) {
        size_t count = size_min(OUT_TILE, job->latent - dimension);
        multiply_values(job, room, pages, cut, dimension);
        for (size_t q = 0; q < block->queries; q++) {
            softmax all = block->merged[q];
            if (places[q].last >= start)
                softmax_merge(&all, places[q].output + dimension, room->blocks[q], room->sums[q],
                              count);
            if (dimension + count == job->latent)
                block->merged[q] = all;
        }
    }
}

/* One page's scores, from the heads' products with it. */
static void weigh_heads(float *restrict scores, const float *restrict weights,
                        const latent_workspace *room, tiling cut, size_t page) {
    memset(scores, 0, PAGE_TOKENS * sizeof *scores);
    for (size_t index = 0; index < cut.tiles; index++) {
        size_t first = tile_start(cut, index), heads = tile_start(cut, index + 1) - first;
        const float *restrict products = room->scores + first * OUT_TILE + page * heads * K_TILE;
        for (size_t head = 0; head < heads; head++)
#pragma GCC unroll 1
            for (size_t lane = 0; lane < PAGE_TOKENS; lane++)
                scores[lane] += weights[first + head] * relu(products[head * K_TILE + lane]);
    }
}

void TUNED(score)(const score_part *part, void *workspace) {
    latent_workspace *room = workspace;
    const pick_op *job = part->job;
    size_t size = job->cache.head_size, pages = divide_up(part->count, PAGE_TOKENS);
    tiling cut = tile_tokens(job->heads);
    for (size_t index = 0; index < cut.tiles; index++)
        for (size_t head = tile_start(cut, index); head < tile_start(cut, index + 1); head++)
            pack_query(room, cut, index, head, row_of(job->queries, NULL, part->row) + head * size,
                       size);
    for (size_t page = 0; page < pages; page += cut.panel_count) {
        for (size_t i = 0; i < (cut.panel_count + 1) * PAGE_TOKENS; i++) {
            size_t at = part->first + size_min(page * PAGE_TOKENS + i, part->count - 1);
            room->lines[i] =
                latent_line(&job->cache, part->pages[at / PAGE_TOKENS], at % PAGE_TOKENS);
        }
        multiply_keys(&job->cache, room, room->lines, pages - page, cut, OUT_TILE, 0);
        for (size_t p = 0; p < size_min(cut.panel_count, pages - page); p++)
            weigh_heads(part->scores + (page + p) * PAGE_TOKENS,
                        row_of(job->weights, NULL, part->row), room, cut, p);
    }
}
