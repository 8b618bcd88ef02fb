/* Times the CPU's attention for a group of samples that decode after one long prompt.
 *
 *     build/bench_attention [SAMPLES [PROMPT_TOKENS]]
 *
 * The heads are Qwen3-30B-A3B's, the cache is float16, and each sample has 32 tokens of its own.
 * Layers take turns, so that keys and values come from memory. Rounds alternate between the FMA
 * peak, samples that share the prompt's pages, and samples that each have a copy. The medians are
 * printed as a line of JSON. */
#include <stdio.h>
#include <stdlib.h>

#include "app/cli/bench/limits.h"
#include "app/common/flags.h"
#include "backend/backend.h"
#include "backend/cpu/attention.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/random.h"
#include "base/system.h"

enum { HEADS = 32, KV_HEADS = 4, HEAD_SIZE = 128, OWN_TOKENS = 32, LAYERS = 4, ROUNDS = 15 };

typedef struct trial {
    size_t samples, prompt;
    const kernel_set *kernels;
    pool *threads;
    attention_op job;
    span *spans;
    uint32_t *pages;
} trial;

static size_t table_pages(const trial *self) {
    return divide_up(self->prompt + OWN_TOKENS, PAGE_TOKENS);
}

/* Returns FLOPs a second. */
static double time_layers(trial *self, bool shares) {
    size_t each = table_pages(self), common = shares ? self->prompt / PAGE_TOKENS : 0;
    batch_counts counts = {.rows = (uint32_t)self->samples, .spans = (uint32_t)self->samples};
    batch input = {.counts = &counts, .spans = self->spans, .pages = self->pages};
    double seconds = 0;
    for (size_t layer = 0; layer < LAYERS; layer++) {
        for (size_t i = 0; i < self->samples * each; i++)
            self->pages[i] =
                (uint32_t)(layer * self->samples * each + (i % each < common ? i % each : i));
        double start = clock_seconds();
        run_attention(self->threads, self->kernels, &self->job, &input);
        seconds += clock_seconds() - start;
    }
    size_t scores = LAYERS * self->samples * HEADS * (self->prompt + OWN_TOKENS);
    return (double)scores * 4 * HEAD_SIZE / seconds;
}

static void fill(void *to, berth_dtype dtype, size_t count) {
    for (size_t i = 0; i < count; i++)
        float_store(to, dtype, i, (float)(random_at(0, i) % 2001) / 1000 - 1);
}

static berth_status prepare(trial *self, berth_error *error) {
    backend device;
    TRY(cpu_backend(NULL, &device, error));
    self->kernels = device.kernel_set;
    TRY(pool_create(usable_cores(), kernels_workspace_bytes(0), &self->threads, error));
    size_t width = (size_t)HEADS * HEAD_SIZE, pages = self->samples * table_pages(self);
    size_t page_bytes = packed_kv_bytes(KV_HEADS, HEAD_SIZE, BERTH_FLOAT16);
    self->job = (attention_op){.queries = {calloc(self->samples * width, sizeof(float)), width},
                               .output = {calloc(self->samples * width, sizeof(float)), width},
                               .heads = HEADS,
                               .scale = 0.125F,
                               .cache = {.data = aligned_alloc(64, LAYERS * pages * page_bytes),
                                         .page_bytes = page_bytes,
                                         .heads = KV_HEADS,
                                         .head_size = HEAD_SIZE,
                                         .dtype = BERTH_FLOAT16}};
    self->spans = calloc(self->samples, sizeof *self->spans);
    self->pages = calloc(pages, sizeof *self->pages);
    char *cache = self->job.cache.data;
    if (!self->job.queries.data || !self->job.output.data || !cache || !self->spans || !self->pages)
        return fail_memory(error, "the cache");
    fill(self->job.queries.data, BERTH_FLOAT32, self->samples * width);
    fill(cache, BERTH_FLOAT16, page_bytes / 2);
    for (size_t page = 1; page < LAYERS * pages; page++)
        memcpy(cache + page * page_bytes, cache, page_bytes);
    for (uint32_t i = 0; i < self->samples; i++)
        self->spans[i] = (span){i, 1, (uint32_t)(self->prompt + OWN_TOKENS - 1),
                                i * (uint32_t)table_pages(self)};
    return BERTH_OK;
}

static berth_status measure(trial *self, berth_error *error) {
    limits machine = {.threads = pool_threads(self->threads)};
    double peaks[ROUNDS], shared[ROUNDS], apart[ROUNDS];
    for (size_t i = 0; i < ROUNDS; i++) {
        TRY(limits_measure(&machine, LIMIT_FMA, &peaks[i], error));
        shared[i] = time_layers(self, true) / peaks[i];
        apart[i] = time_layers(self, false) / peaks[i];
    }
    limits_close(&machine);
    printf("{\"kernels\": \"%s\", \"peak_gflops\": %.1f, \"shared\": %.3f, \"apart\": %.3f}\n",
           self->kernels->name, median_of(peaks, ROUNDS) * 1e-9, median_of(shared, ROUNDS),
           median_of(apart, ROUNDS));
    return BERTH_OK;
}

static berth_status run(trial *self, int count, char **words, berth_error *error) {
    if (count > 1)
        TRY(parse_size(&(flag){.name = "SAMPLES", .least = 1, .most = 1024}, words[1],
                       &self->samples, error));
    if (count > 2)
        TRY(parse_size(&(flag){.name = "PROMPT_TOKENS", .least = 1, .most = 1 << 20}, words[2],
                       &self->prompt, error));
    TRY(prepare(self, error));
    return measure(self, error);
}

int main(int count, char **words) {
    trial self = {.samples = 32, .prompt = 4096};
    berth_error error;
    berth_status status = run(&self, count, words, &error);
    if (status != BERTH_OK)
        fprintf(stderr, "bench_attention: %s\n", error.message);
    pool_destroy(self.threads);
    free(self.job.queries.data);
    free(self.job.output.data);
    free(self.job.cache.data);
    free(self.spans);
    free(self.pages);
    return status != BERTH_OK;
}
