/* Paged attention: one sequence against sums in double, and sequences with common pages against
 * each by itself. */
#include "trial.h"

/* Keys and values as [position][head][dimension]. Pages are used backward, and what lies beyond
 * the sequence is finite garbage. */
static uint32_t *fill_cache(trial *self, kv_layer *cache, size_t length, const float **keys,
                            const float **values) {
    size_t pages = divide_up(length, PAGE_TOKENS), width = cache->heads * cache->head_size;
    cache->page_bytes = packed_kv_bytes(cache->heads, cache->head_size, cache->dtype) + 64;
    cache->data =
        memset(room_for(self, pages * cache->page_bytes), 0x5a, pages * cache->page_bytes);
    uint32_t *table = room_for(self, pages * sizeof *table);
    for (size_t page = 0; page < pages; page++)
        table[page] = (uint32_t)(pages - 1 - page);
    *keys = random_floats(self, length * width, cache->dtype);
    *values = random_floats(self, length * width, cache->dtype);
    for (size_t i = 0; i < length * width; i++) {
        size_t at = i / width, head = i % width / cache->head_size,
               dimension = i % cache->head_size;
        float_store(cached_keys(cache, table[at / PAGE_TOKENS], head), cache->dtype,
                    key_index(cache->dtype, at % PAGE_TOKENS, dimension), (*keys)[i]);
        float_store(cached_values(cache, table[at / PAGE_TOKENS], head), cache->dtype,
                    value_index(cache->dtype, at % PAGE_TOKENS, dimension), (*values)[i]);
    }
    return table;
}

static void check_head(const trial *self, const attention_op *job, size_t row, size_t position,
                       size_t head, const float *keys, const float *values) {
    size_t size = job->cache.head_size, kv_head = head / (job->heads / job->cache.heads);
    const float *query = row_of(job->queries, NULL, row) + head * size;
    double sums[MAX_HEAD_SIZE] = {0}, total = job->sinks ? exp((double)job->sinks[head]) : 0;
    for (size_t at = 0; at <= position; at++) {
        if (job->window > 0 && position - at >= job->window)
            continue;
        size_t start = (at * job->cache.heads + kv_head) * size;
        double score = 0;
        for (size_t i = 0; i < size; i++)
            score += (double)query[i] * keys[start + i];
        double weight = exp(score * job->scale);
        total += weight;
        for (size_t i = 0; i < size; i++)
            sums[i] += weight * values[start + i];
    }
    for (size_t i = 0; i < size; i++)
        require_close(self, row_of(job->output, NULL, row)[head * size + i], sums[i] / total,
                      "bad attention");
}

void try_attention(trial *self, size_t round) {
    attention_op job = {.scale = 1.25F, .cache = {.heads = pick(self, 1, 2)}};
    job.cache.head_size = round == 0 ? MAX_HEAD_SIZE : 2 * pick(self, 1, 40);
    job.cache.dtype = pick_dtype(self);
    size_t group = pick(self, 1, 7), size = job.cache.head_size;
    job.heads = job.cache.heads * group;
    job.window = round % 3 ? 0 : pick(self, 1, round % 2 ? 20 : 300);
    job.sinks = round % 2 ? random_floats(self, job.heads, BERTH_FLOAT32) : NULL;
    span rows = {.rows = round % 4 ? (uint32_t)pick(self, 1, 12) : 1};
    /* Near the end of a block or a page, so that a tile's rows differ in what they see. */
    size_t edge = round % 5 ? pick(self, 0, 2) * ATTENTION_BLOCK : pick(self, 0, 30) * PAGE_TOKENS;
    rows.first_position = (uint32_t)(edge - size_min(edge, pick(self, 0, 8)));
    const float *keys, *values;
    const uint32_t *table =
        fill_cache(self, &job.cache, rows.first_position + rows.rows, &keys, &values);
    job.queries = random_rows(self, rows.rows, job.heads * size);

    const float *expected = NULL;
    for (size_t set = 0; set < self->set_count; set++) {
        job.output = job.queries;
        job.output.data = room_for(self, rows.rows * job.output.stride * sizeof(float));
        attention_part part = {.job = &job, .spans = &rows, .pages = table};
        for (; part.kv_head < job.cache.heads; part.kv_head++) {
            size_t total = rows.rows * group;
            for (part.first_query = 0; part.first_query < total; part.first_query += part.queries) {
                part.queries = size_min(MAX_ATTENTION_QUERIES, total - part.first_query);
                self->sets[set]->attend(&part, self->workspace);
            }
        }
        expected = set == 0 ? job.output.data : expected;
        record(self, set, job.output, expected, rows.rows, job.heads * size);
    }
    for (size_t i = 0; i < rows.rows * job.heads; i++)
        check_head(self, &job, i / job.heads, rows.first_position + i / job.heads, i % job.heads,
                   keys, values);
}

enum { FAMILY = 7, FAMILY_BLOCKS = 3, TABLE_PAGES = FAMILY_BLOCKS * BLOCK_PAGES };

/* Each sequence has the pages of the one before it up to some point, and then pages of its own. */
static void draw_family(trial *self, span spans[FAMILY], uint32_t *tables, size_t cache_pages) {
    for (uint32_t i = 0, row = 0; i < FAMILY; row += spans[i++].rows) {
        size_t edge = pick(self, 1, FAMILY_BLOCKS - 1) * ATTENTION_BLOCK;
        spans[i] = (span){row, (uint32_t)pick(self, 1, 3),
                          (uint32_t)pick(self, edge - 4, edge + 20), i * TABLE_PAGES};
        size_t common = i == 0 ? 0 : pick(self, 1, FAMILY_BLOCKS) * BLOCK_PAGES - pick(self, 0, 1);
        for (size_t page = 0; page < TABLE_PAGES; page++, tables++)
            *tables =
                page < common ? tables[-TABLE_PAGES] : (uint32_t)pick(self, 0, cache_pages - 1);
    }
}

void try_shared_prefixes(trial *self, size_t round) {
    enum { CACHE_PAGES = 9 };
    attention_op job = {.heads = pick(self, 1, 5), .scale = 0.5F};
    job.cache =
        (kv_layer){.heads = 1, .head_size = 2 * pick(self, 2, 9), .dtype = pick_dtype(self)};
    job.latent = round % 2 ? job.cache.head_size - 2 : 0;
    job.cache.page_bytes = packed_kv_bytes(1, LATENT_LINE(job.cache.head_size), job.cache.dtype);
    size_t values = CACHE_PAGES * job.cache.page_bytes / dtype_size(job.cache.dtype);
    job.cache.data = room_for(self, CACHE_PAGES * job.cache.page_bytes);
    floats_convert(job.cache.data, job.cache.dtype, random_floats(self, values, job.cache.dtype),
                   BERTH_FLOAT32, values);
    span spans[FAMILY];
    uint32_t tables[FAMILY * TABLE_PAGES];
    draw_family(self, spans, tables, CACHE_PAGES);
    size_t rows = spans[FAMILY - 1].first_row + spans[FAMILY - 1].rows, total = rows * job.heads;
    job.queries = random_rows(self, rows, job.heads * job.cache.head_size);

    const float *expected = NULL;
    for (size_t set = 0; set < self->set_count; set++) {
        job.output = job.queries;
        job.output.data = room_for(self, rows * job.output.stride * sizeof(float));
        attention_part part = {.job = &job, .spans = spans, .pages = tables};
        for (; part.first_query < total; part.first_query += part.queries) {
            part.queries = set == 0 ? 1 : size_min(MAX_ATTENTION_QUERIES, total - part.first_query);
            self->sets[set]->attend(&part, self->workspace);
        }
        expected = set == 0 ? job.output.data : expected;
        record(self, set, job.output, expected, rows, job.heads * attention_value_size(&job));
    }
}
