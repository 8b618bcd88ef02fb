/* Checks the reference kernels against sums in double, and every other set that this processor runs
 * against the reference, bit for bit, on seeded shapes. Prints each set's name and a hash of its
 * results, which must also be the same on every processor. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cpu/kernels.h"
#include "backend/cpu/pack.h"
#include "base/random.h"

enum { MAX_SETS = 4, MAX_COLUMNS = 700, ARENA_BYTES = 16 << 20 };

typedef struct trial {
    uint64_t draws;
    char *arena;
    size_t used;
    void *workspace;
    const kernel_set *sets[MAX_SETS]; /* the reference is first */
    uint64_t hashes[MAX_SETS];
    size_t set_count;
} trial;

static void require(const trial *self, bool holds, const char *who, const char *what) {
    if (holds)
        return;
    fprintf(stderr, "%s: %s, after %llu draws\n", who, what, (unsigned long long)self->draws);
    exit(1);
}

static size_t pick(trial *self, size_t least, size_t most) {
    return least + random_at(1, self->draws++) % (most - least + 1);
}

static berth_dtype pick_dtype(trial *self) {
    return (berth_dtype)pick(self, BERTH_BFLOAT16, BERTH_FLOAT32);
}

/* Filled with NaN, which spoils any result that reads what was never written. */
static void *room_for(trial *self, size_t bytes) {
    char *start = self->arena + carve(&self->used, bytes);
    require(self, self->used <= ARENA_BYTES, "the test", "out of room");
    return memset(start, 0xff, bytes);
}

static void randomise(trial *self, float *values, size_t count, berth_dtype dtype) {
    for (size_t i = 0; i < count; i++) {
        float rounded = 0;
        float_store(&rounded, dtype, 0, (float)pick(self, 0, 2000000) * 1e-6F - 1);
        values[i] = float_load(&rounded, dtype, 0);
    }
}

static float *random_floats(trial *self, size_t count, berth_dtype dtype) {
    float *values = room_for(self, count * sizeof *values);
    randomise(self, values, count, dtype);
    return values;
}

static activations random_rows(trial *self, size_t rows, size_t width) {
    size_t stride = round_up(width, WIDTH_MULTIPLE);
    activations made = {room_for(self, rows * stride * sizeof(float)), stride};
    for (size_t row = 0; row < rows; row++)
        randomise(self, row_of(made, NULL, row), width, BERTH_FLOAT32);
    return made;
}

static void record(trial *self, size_t set, activations output, const float *expected, size_t rows,
                   size_t width) {
    for (size_t at = 0; at < rows * output.stride; at++) {
        if (at % output.stride >= width)
            continue;
        require(self, float_bits(output.data[at]) == float_bits(expected[at]),
                self->sets[set]->name, "differs from the reference");
        self->hashes[set] = random_at(self->hashes[set], float_bits(output.data[at]));
    }
}

static void require_close(const trial *self, float found, double expected, const char *what) {
    require(self, fabs(found - expected) <= 2e-4 * (1 + fabs(expected)), "reference", what);
}

static matrix random_matrix(trial *self, size_t rows, size_t columns, const float **plain) {
    matrix made = {.rows = rows, .columns = columns, .format.dtype = pick_dtype(self)};
    *plain = random_floats(self, rows * columns, made.format.dtype);
    berth_dtype source_dtype = pick(self, 0, 1) ? made.format.dtype : BERTH_FLOAT32;
    char *source = (char *)room_for(self, rows * columns * 4 + 1) + 1; /* files may misalign */
    floats_convert(source, source_dtype, *plain, BERTH_FLOAT32, rows * columns);
    void *packed = room_for(self, packed_matrix_bytes(rows, columns, made.format));
    made.data = packed;

    size_t size = dtype_size(source_dtype), spot = pick(self, 0, rows * columns - 1);
    float_store(source, source_dtype, spot, pick(self, 0, 1) ? NAN : -INFINITY);
    require(self, !pack_rows(packed, &made, 0, rows, source, source_dtype), "pack", "missed a NaN");
    float_store(source, source_dtype, spot, (*plain)[spot]);
    memset(packed, 0xff, packed_matrix_bytes(rows, columns, made.format));
    for (size_t row = 0; row < rows; row += 32)
        require(self,
                pack_rows(packed, &made, row, size_min(32, rows - row),
                          source + row * columns * size, source_dtype),
                "pack", "refused finite values");
    float *back = room_for(self, rows * columns * sizeof *back);
    unpack_rows(&made, 0, rows, back, BERTH_FLOAT32);
    for (size_t i = 0; i < rows * columns; i++)
        require(self, float_bits(back[i]) == float_bits((*plain)[i]), "unpack", "changed a value");
    if (pick(self, 0, 1))
        made.bias = random_floats(self, round_up(rows, BAND), BERTH_FLOAT32);
    return made;
}

static double exact_dot(const product *job, const matrix *weights, const float *plain, size_t token,
                        size_t row) {
    const float *input = row_of(job->input, job->input_rows, token);
    double sum = 0, squares = 0;
    for (size_t i = 0; i < weights->columns; i++) {
        double gain = job->norm.weight ? job->norm.weight[i] : 1;
        sum += gain * input[i] * plain[row * weights->columns + i];
        squares += (double)input[i] * input[i];
    }
    if (job->norm.weight)
        sum /= sqrt(squares / (double)weights->columns + job->norm.epsilon);
    return sum + (weights->bias ? weights->bias[row] : 0);
}

/* The reference takes the job whole, and the others in random parts. */
static void multiply_in_parts(trial *self, size_t set, const product *job) {
    size_t bands = divide_up(job->weights.rows, BAND);
    product_part part = {.job = job};
    for (; part.first_token < job->tokens; part.first_token += part.tokens) {
        size_t left = job->tokens - part.first_token;
        part.tokens = set == 0 || random_at(set, self->draws) % 2 ? left : divide_up(left, 2);
        for (part.first_band = 0; part.first_band < bands; part.first_band += part.bands) {
            part.bands = set == 0 ? bands : size_min(2, bands - part.first_band);
            part.same_tokens = part.first_band > 0;
            self->sets[set]->multiply(&part, self->workspace);
        }
    }
}

static void try_product(trial *self, size_t tokens) {
    size_t rows = pick(self, 1, 150), columns = pick(self, 1, tokens % 8 ? 90 : MAX_COLUMNS);
    const float *plain, *plain_up;
    product job = {.tokens = tokens, .scale = 0.75F};
    job.weights = random_matrix(self, rows, columns, &plain);
    job.up = random_matrix(self, rows, columns, &plain_up);
    job.finish = (linear_finish)pick(self, FINISH_STORE, FINISH_GATE);
    job.input = random_rows(self, tokens, columns);
    if (pick(self, 0, 1))
        job.norm = (rms_norm){random_floats(self, columns, BERTH_FLOAT32), 1e-3F};
    uint32_t *reversed = room_for(self, tokens * sizeof *reversed);
    for (size_t i = 0; i < tokens; i++)
        reversed[i] = (uint32_t)(tokens - 1 - i);
    job.input_rows = pick(self, 0, 1) ? reversed : NULL;
    job.output_rows = pick(self, 0, 1) ? reversed : NULL;

    activations before = random_rows(self, tokens, rows), expected = before;
    size_t bytes = tokens * before.stride * sizeof(float);
    for (size_t set = 0; set < self->set_count; set++) {
        job.output =
            (activations){memcpy(room_for(self, bytes), before.data, bytes), before.stride};
        multiply_in_parts(self, set, &job);
        expected = set == 0 ? job.output : expected;
        record(self, set, job.output, expected.data, tokens, rows);
    }
    for (size_t i = 0; i < tokens * rows; i++) {
        size_t token = i / rows, row = i % rows;
        double sum = exact_dot(&job, &job.weights, plain, token, row), exact = sum * job.scale;
        if (job.finish == FINISH_ADD)
            exact += row_of(before, job.output_rows, token)[row];
        if (job.finish == FINISH_GATE)
            exact = sum / (1 + exp(-sum)) * exact_dot(&job, &job.up, plain_up, token, row);
        require_close(self, row_of(expected, job.output_rows, token)[row], exact, "a bad product");
    }
}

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

static void check_head(const trial *self, const attend_op *job, size_t row, size_t position,
                       size_t head, const float *keys, const float *values) {
    size_t size = job->cache.head_size, kv_head = head / (job->heads / job->cache.heads);
    const float *query = row_of(job->queries, NULL, row) + head * size;
    double sums[MAX_HEAD_SIZE] = {0}, total = 0;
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
    attend_op job = {.scale = 1.25F, .cache = {.heads = pick(self, 1, 2)}};
    job.cache.head_size = round == 0 ? MAX_HEAD_SIZE : 2 * pick(self, 1, 40);
    job.cache.dtype = pick_dtype(self);
    size_t group = pick(self, 1, 7), size = job.cache.head_size;
    job.heads = job.cache.heads * group;
    job.window = round % 3 ? 0 : pick(self, 1, round % 2 ? 20 : 300);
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

extern const kernel_set emulated_kernels;

int main(void) {
    trial self = {.arena = aligned_alloc(64, ARENA_BYTES),
                  .workspace = aligned_alloc(64, kernels_workspace_bytes(MAX_COLUMNS)),
                  .sets = {&reference_kernels},
                  .set_count = 1};
    require(&self, self.arena && self.workspace, "the test", "out of memory");
    for (size_t i = 0; kernels_available(i) != &reference_kernels; i++)
        self.sets[self.set_count++] = kernels_available(i);
#ifdef WITH_EMULATED_KERNELS
    kernel_set emulated = emulated_kernels;
    emulated.name = "emulated-avx512";
    self.sets[self.set_count++] = &emulated;
#endif
    for (size_t round = 0; round < 150; round++, self.used = 0)
        try_product(&self, round < 140 ? 1 + round % 14 : pick(&self, 15, 60));
    for (size_t round = 0; round < 60; round++, self.used = 0)
        try_attention(&self, round);
    for (size_t set = 0; set < self.set_count; set++)
        printf("%s %016llx\n", self.sets[set]->name, (unsigned long long)self.hashes[set]);
    free(self.arena);
    free(self.workspace);
    return 0;
}
