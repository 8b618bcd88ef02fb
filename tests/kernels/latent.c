/* Latent attention, over all positions or picked ones; the absorbed queries; the indexer's scores.
 */
#include "trial.h"

typedef struct known_cache {
    kv_layer layer;
    const uint32_t *pages;
    const float *keys; /* [position][size] */
} known_cache;

/* Pages are used backward, and what lies beyond the sequence is NaN. */
static known_cache random_cache(trial *self, size_t size, size_t length) {
    size_t pages = divide_up(length, PAGE_TOKENS), line = LATENT_LINE(size);
    kv_layer layer = {.heads = 1, .head_size = size, .dtype = pick_dtype(self)};
    layer.page_bytes = PAGE_TOKENS * line * dtype_size(layer.dtype) + 64;
    layer.data = room_for(self, pages * layer.page_bytes - 64); /* it ends with its last line */
    uint32_t *table = room_for(self, pages * sizeof *table);
    for (size_t page = 0; page < pages; page++)
        table[page] = (uint32_t)(pages - 1 - page);
    const float *keys = random_floats(self, length * size, layer.dtype);
    for (size_t at = 0; at < length; at++)
        for (size_t i = 0; i < line; i++)
            float_store(latent_line(&layer, table[at / PAGE_TOKENS], at % PAGE_TOKENS), layer.dtype,
                        i, i < size ? keys[at * size + i] : 0);
    return (known_cache){layer, table, keys};
}

static double dot(const float *a, const float *b, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static position_lists random_picks(trial *self, const span *rows) {
    position_lists picks = {.most = pick(self, 1, 300)};
    picks.data = room_for(self, rows->rows * picks.most * sizeof *picks.data);
    for (size_t row = 0; row < rows->rows; row++) {
        size_t seen = rows->first_position + row + 1, count = 0;
        for (uint32_t at = 0; at < seen; at++)
            if (pick(self, 1, seen - at) <= picks.most - count)
                picks.data[row * picks.most + count++] = at;
    }
    return picks;
}

static void check_head(const trial *self, const attention_op *job, const float *keys, size_t row,
                       size_t position, size_t head) {
    size_t size = job->cache.head_size;
    size_t count = job->picks.data ? size_min(position + 1, job->picks.most) : position + 1;
    double sums[MAX_HEAD_SIZE] = {0}, total = 0;
    for (size_t i = 0; i < count; i++) {
        const float *key =
            keys + (job->picks.data ? job->picks.data[row * job->picks.most + i] : i) * size;
        double weight =
            exp(job->scale * dot(row_of(job->queries, NULL, row) + head * size, key, size));
        total += weight;
        for (size_t j = 0; j < job->latent; j++)
            sums[j] += weight * key[j];
    }
    for (size_t j = 0; j < job->latent; j++)
        require_close(self, row_of(job->output, NULL, row)[head * job->latent + j], sums[j] / total,
                      "bad latent attention");
}

void try_latent_attention(trial *self, size_t round) {
    attention_op job = {.heads = round == 1 ? 53 : pick(self, 1, 7), .scale = 0.75F};
    job.latent = round == 0 ? MAX_HEAD_SIZE : pick(self, 1, 90);
    size_t size = round == 0 ? MAX_LATENT_KEY : job.latent + 2 * pick(self, 1, 10);
    span rows = {.rows = round < 2 ? 2 : (uint32_t)pick(self, 1, 9)};
    size_t edge = round < 2 ? 40 : pick(self, 0, round % 4 ? 1 : 2) * ATTENTION_BLOCK;
    rows.first_position = (uint32_t)(edge - size_min(edge, pick(self, 0, 8)));
    known_cache cache = random_cache(self, size, rows.first_position + rows.rows);
    job.cache = cache.layer;
    job.queries = random_rows(self, rows.rows, job.heads * size);
    if (round % 2)
        job.picks = random_picks(self, &rows);

    const float *expected = NULL;
    size_t total = rows.rows * job.heads, run = job.picks.data ? job.heads : total;
    for (size_t set = 0; set < self->set_count; set++) {
        job.output = job.queries;
        job.output.data = room_for(self, rows.rows * job.output.stride * sizeof(float));
        attention_part part = {.job = &job, .spans = &rows, .pages = cache.pages};
        for (; part.first_query < total; part.first_query += part.queries) {
            part.queries = size_min(MAX_ATTENTION_QUERIES, run - part.first_query % run);
            self->sets[set]->attend(&part, self->workspace);
        }
        expected = set == 0 ? job.output.data : expected;
        record(self, set, job.output, expected, rows.rows, job.heads * job.latent);
    }
    for (size_t i = 0; i < total; i++)
        check_head(self, &job, cache.keys, i / job.heads, rows.first_position + i / job.heads,
                   i % job.heads);
}

void try_absorb(trial *self, size_t round) {
    size_t columns = pick(self, 1, 100), rows = round == 0 ? MAX_ABSORB_ROWS : pick(self, 1, 3);
    per_head_op job = {.heads = 2, .rows = round == 1 ? MAX_HEAD_SIZE : pick(self, 1, 50)};
    job.head_rows = job.rows + pick(self, 1, 20);
    known_matrix weights = random_matrix(self, job.heads * job.head_rows, columns,
                                         (weight_codes)(round % (CODES_NVFP4 + 1)), false);
    job.weights = weights.packed;
    job.input_stride = job.rows + 3;
    job.output_stride = columns;
    job.input = random_rows(self, rows, job.heads * job.input_stride);
    const float *expected = NULL;
    for (size_t set = 0; set < self->set_count; set++) {
        job.output = (activations){room_for(self, rows * 2 * columns * sizeof(float)), 2 * columns};
        for (size_t head = job.heads; head-- > 0;)
            self->sets[set]->absorb(&(absorb_part){&job, head, 0, rows}, self->workspace);
        expected = set == 0 ? job.output.data : expected;
        record(self, set, job.output, expected, rows, job.heads * columns);
    }
    for (size_t at = 0; expected && at < rows * job.heads * columns; at++) {
        size_t head = at / columns % job.heads;
        const float *query =
            row_of(job.input, NULL, at / columns / job.heads) + head * job.input_stride;
        double sum = 0;
        for (size_t i = 0; i < job.rows; i++)
            sum += (double)query[i] *
                   weights.plain[(head * job.head_rows + i) * columns + at % columns];
        require_close(self, expected[at], sum, "a badly absorbed query");
    }
}

void try_scores(trial *self, size_t round) {
    size_t size = round == 0 ? MAX_INDEX_KEY : pick(self, 2, 40);
    pick_op job = {.heads = round == 0 ? MAX_INDEX_HEADS : pick(self, 1, 20)};
    score_part part = {.job = &job, .row = 1, .first = pick(self, 0, 2) * PAGE_TOKENS};
    part.count = pick(self, 1, round == 0 ? 20 : 150);
    known_cache cache = random_cache(self, size, part.first + part.count);
    job.cache = cache.layer;
    job.queries = random_rows(self, 2, job.heads * size);
    job.weights = random_rows(self, 2, job.heads);
    part.pages = cache.pages;
    const float *expected = NULL;
    for (size_t set = 0; set < self->set_count; set++) {
        part.scores = room_for(self, round_up(part.count, PAGE_TOKENS) * sizeof(float));
        self->sets[set]->score(&part, self->workspace);
        expected = set == 0 ? part.scores : expected;
        record(self, set, (activations){part.scores, part.count}, expected, 1, part.count);
    }
    for (size_t at = 0; expected && at < part.count; at++) {
        double total = 0;
        for (size_t head = 0; head < job.heads; head++)
            total += row_of(job.weights, NULL, 1)[head] *
                     fmax(0, dot(row_of(job.queries, NULL, 1) + head * size,
                                 cache.keys + (part.first + at) * size, size));
        require_close(self, expected[at], total, "a bad score");
    }
}
