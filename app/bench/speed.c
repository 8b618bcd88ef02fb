/* Prefill and decode, each run right after a measurement of the limit that it is held to. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <xxhash.h>

#include "app/bench/bench.h"
#include "app/bench/loops.h"
#include "app/output.h"
#include "app/workload.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/sizes.h"

enum { DECODE_PROMPT_TOKENS = 8 };

/* `batch` sequences of `prompt` random tokens, each of which draws `outputs` more. */
typedef struct traffic {
    size_t batch, prompt, outputs;
} traffic;

typedef struct timing {
    double start;
    double first_tokens; /* when the last sequence got its first token */
    double end;
    uint64_t hash; /* of the logprobs */
} timing;

/* The engine's own thread reads the clock. One that was woken to do it might wait for a core, and
 * the decode would look shorter than it was. */
static void note_first_news(void *context) {
    double *when = context;
    if (*when == 0)
        *when = clock_seconds();
}

static berth_status run_jobs(bench *self, job *jobs, size_t count, timing *result,
                             berth_error *error) {
    TRY(berth_flush_cache(self->engine, error));
    result->start = clock_seconds();
    TRY(jobs_start(self->engine, jobs, count, error));
    TRY(jobs_wait(jobs, count, INFINITY, error));
    result->end = clock_seconds();
    for (const job *each = jobs; each < jobs + count; each++) {
        if (each->reply.cached_tokens || each->reply.preemptions)
            return fail(error, BERTH_CONFLICT,
                        "a timed request had %zu cached tokens and %zu preemptions, but must have "
                        "none",
                        each->reply.cached_tokens, each->reply.preemptions);
        result->hash = XXH3_64bits_withSeed(each->sample.logprobs,
                                            each->sample.token_count * sizeof(float), result->hash);
    }
    return BERTH_OK;
}

/* The tokens depend on the traffic's shape and on `repeat` alone, so hashes can be compared. */
static berth_status run_traffic(bench *self, traffic shape, size_t repeat, timing *result,
                                berth_error *error) {
    *result = (timing){0};
    job *jobs = calloc(shape.batch, sizeof *jobs);
    double *first_news = calloc(shape.batch, sizeof *first_news);
    int32_t *tokens = calloc(shape.batch * shape.prompt, sizeof *tokens);
    berth_status status = BERTH_OK;
    if (jobs && first_news && tokens) {
        uint64_t random = (shape.batch << 40) + (shape.prompt << 8) + repeat;
        random_tokens(&random, self->info.vocabulary, tokens, shape.batch * shape.prompt);
        for (size_t i = 0; i < shape.batch; i++) {
            jobs[i] = (job){.prompt = tokens + i * shape.prompt,
                            .length = shape.prompt,
                            .sampling = workload_sampling(random_next(&random), shape.outputs)};
            jobs[i].sampling.notify = note_first_news;
            jobs[i].sampling.notify_context = &first_news[i];
        }
        status = run_jobs(self, jobs, shape.batch, result, error);
        jobs_close(jobs, shape.batch);
        for (size_t i = 0; i < shape.batch; i++)
            result->first_tokens = fmax(result->first_tokens, first_news[i]);
    } else {
        status = fail_memory(error, "the requests");
    }
    free(tokens);
    free(first_news);
    free(jobs);
    return status;
}

static berth_status time_traffic(bench *self, traffic shape, size_t repeat, timing *result,
                                 berth_error *error) {
    TRY(run_traffic(self, shape, repeat, result, error));
    self->hash = XXH3_64bits_withSeed(&result->hash, sizeof result->hash, self->hash);
    return BERTH_OK;
}

berth_status bench_exercise(bench *self, size_t length, berth_error *error) {
    traffic shape = {1, size_min(length, self->info.max_model_len - 1), 1};
    timing unused;
    return run_traffic(self, shape, 0, &unused, error);
}

berth_status measure_prefill(bench *self, berth_error *error) {
    const berth_info *info = &self->info;
    size_t length = self->settings->prefill;
    if (length >= info->max_model_len)
        return fail(error, BERTH_INVALID,
                    "--prefill is %zu, but must be less than the longest sequence, %zu", length,
                    info->max_model_len);
    double peaks[MOST_REPEATS] = {0}, durations[MOST_REPEATS];
    for (size_t i = 0; i < self->settings->repeats; i++) {
        timing run;
        if (bench_has_limits(self))
            TRY(limits_measure(&self->machine, LIMIT_FMA, &peaks[i], error));
        TRY(time_traffic(self, (traffic){1, length, 1}, i, &run, error));
        durations[i] = run.end - run.start;
    }
    double peak = bench_median(self, peaks), seconds = bench_median(self, durations);
    double tokens = (double)length, positions = tokens * (tokens + 1) / 2;
    double flops = tokens * (double)info->token_flops + (double)info->logits_flops +
                   positions * (double)info->position_flops;

    char label[48];
    snprintf(label, sizeof label, "prefill %zu", length);
    json_object *entry = put_object(self->reply, "prefill");
    put_size(entry, "tokens", length);
    put_real(entry, "tokens_per_second", tokens / seconds);
    if (!bench_has_limits(self)) {
        bench_print(self, label, "%.1f tokens/s", tokens / seconds);
        return BERTH_OK;
    }
    bench_print(self, label, "%.1f tokens/s: %.1f GFLOP/s, %.1f%% of the %s FMA peak of %.1f",
                tokens / seconds, flops / seconds * 1e-9, 100 * flops / seconds / peak,
                widest_loops()->name, peak * 1e-9);
    put_real(entry, "flops_per_second", flops / seconds);
    put_real(entry, "peak_flops_per_second", peak);
    put_text(entry, "peak_instructions", widest_loops()->name);
    put_real(entry, "share_of_peak", flops / seconds / peak);
    return BERTH_OK;
}

/* Every prompt goes into the first step, so that each later step decodes the whole batch. */
static berth_status fit_decode(const bench *self, size_t batch, traffic *shape,
                               berth_error *error) {
    const berth_info *info = &self->info;
    size_t largest = size_min(info->max_num_seqs, info->max_batch_tokens);
    if (batch < 1 || batch > largest)
        return fail(error, BERTH_INVALID, "--batches has %zu, but a step holds 1 to %zu sequences",
                    batch, largest);
    /* A power of two is a whole number of KV pages, whatever their size. */
    size_t room = 1;
    while (2 * room * batch <= info->max_total_tokens)
        room *= 2;
    room = size_min(room, info->max_model_len);
    size_t prompt = size_max(1, size_min(DECODE_PROMPT_TOKENS, info->max_batch_tokens / batch));
    if (room < prompt + 2)
        return fail(error, BERTH_INVALID,
                    "at batch %zu a sequence has room for %zu tokens, but decode needs %zu "
                    "(--max-total-tokens)",
                    batch, room, prompt + 2);
    *shape = (traffic){batch, prompt, size_min(self->settings->decode + 1, room - prompt)};
    return BERTH_OK;
}

static berth_status measure_batch(bench *self, size_t batch, json_object *entry,
                                  berth_error *error) {
    traffic shape;
    TRY(fit_decode(self, batch, &shape, error));
    /* In a batch, the bytes that a step reads depend on how many experts its tokens share. */
    bool against_bandwidth = batch == 1 && bench_has_limits(self);
    double bandwidths[MOST_REPEATS], durations[MOST_REPEATS];
    for (size_t i = 0; i < self->settings->repeats; i++) {
        timing run;
        if (against_bandwidth)
            TRY(limits_measure(&self->machine, LIMIT_READ, &bandwidths[i], error));
        TRY(time_traffic(self, shape, i, &run, error));
        durations[i] = run.end - run.first_tokens;
    }
    size_t steps = shape.outputs - 1;
    double speed = (double)(batch * steps) / bench_median(self, durations);

    char label[64];
    snprintf(label, sizeof label, "decode %zu, batch %zu", steps, batch);
    put_size(entry, "batch", batch);
    put_size(entry, "tokens", steps);
    put_real(entry, "tokens_per_second", speed);
    if (!against_bandwidth) {
        bench_print(self, label, "%.1f tokens/s", speed);
        return BERTH_OK;
    }
    double bandwidth = bench_median(self, bandwidths);
    double read = speed * (double)self->info.decode_bytes;
    bench_print(self, label, "%.1f tokens/s: %.1f GB/s, %.1f%% of the read bandwidth of %.1f",
                speed, read * 1e-9, 100 * read / bandwidth, bandwidth * 1e-9);
    put_real(entry, "bytes_per_second", read);
    put_real(entry, "peak_bytes_per_second", bandwidth);
    put_real(entry, "share_of_peak", read / bandwidth);
    return BERTH_OK;
}

berth_status measure_decode(bench *self, berth_error *error) {
    json_object *list = put_list(self->reply, "decode");
    const batch_sizes *batches = &self->settings->batches;
    for (size_t i = 0; i < batches->count; i++)
        TRY(measure_batch(self, batches->sizes[i], put_object(list, NULL), error));
    return BERTH_OK;
}
