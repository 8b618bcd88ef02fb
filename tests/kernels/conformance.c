/* Checks the reference kernels against sums in double, and every other set that this processor runs
 * against the reference, bit for bit, on seeded shapes. Prints each set's name and a hash of its
 * results, which must also be the same on every processor. */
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

static void try_attention(trial *self, size_t round) {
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
        attention_part part = {.job = &job, .rows = &rows, .pages = table};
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

extern const kernel_set emulated_avx512_kernels, emulated_avx512_vnni_kernels,
    emulated_avx2_vnni_kernels;

int main(void) {
    trial self = {.arena = aligned_alloc(64, ARENA_BYTES),
                  .workspace = aligned_alloc(64, kernels_workspace_bytes(MAX_COLUMNS)),
                  .sets = {&reference_kernels},
                  .set_count = 1};
    require(&self, self.arena && self.workspace, "the test", "out of memory");
    for (size_t i = 0; kernels_available(i) != &reference_kernels; i++)
        self.sets[self.set_count++] = kernels_available(i);
    size_t first_rounding = self.set_count;
#ifdef WITH_EMULATED_KERNELS
    self.sets[self.set_count++] = &emulated_avx512_kernels;
    self.sets[self.set_count++] = &emulated_avx512_vnni_kernels;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) /* for its float kernels */
        self.sets[self.set_count++] = &emulated_avx2_vnni_kernels;
#endif
    try_minifloats(&self);
    for (size_t round = 0; round < 12; round++, self.used = 0)
        try_quantizing_fp4(&self, round);
    for (size_t round = 0; round < 63; round++, self.used = 0)
        try_quantizing(&self, round);
    for (size_t round = 0; round < 324; round++, self.used = 0)
        try_matmul(&self, round, round < 308 ? 1 + round % 14 : pick(&self, 15, 50));
    for (size_t round = 0; round < 60; round++, self.used = 0)
        try_attention(&self, round);
    for (size_t round = 0; round < 32; round++, self.used = 0) {
        try_latent_attention(&self, round);
        try_absorb(&self, round);
        try_scores(&self, round);
        try_conv(&self, round);
        try_recurrence(&self, round);
    }
    for (size_t i = first_rounding; kernels_available(i); i++) {
        const kernel_set *set = kernels_available(i);
        if (!kernels_enable(set)) {
            fprintf(stderr, "%s is skipped, since the system does not allow it\n", set->name);
            continue;
        }
        for (size_t round = 0; round < 120; round++, self.used = 0)
            try_rounding_set(&self, set, 1 + round % 60);
    }
    for (size_t set = 0; set < self.set_count; set++)
        printf("%s %016llx\n", self.sets[set]->name, (unsigned long long)self.hashes[set]);
    free(self.arena);
    free(self.workspace);
    return 0;
}
