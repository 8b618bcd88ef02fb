/* Prefill and decode, each run right after measuring the hardware limit that it is compared with.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <xxhash.h>

#include "app/cli/bench/bench.h"
#include "app/cli/bench/loops.h"
#include "app/cli/workload.h"
#include "app/common/output.h"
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
    uint64_t hash;  /* of the logprobs */
    double experts; /* that a decode step reaches in a layer, on average */
} timing;

/* A notify callback, so the engine's own thread reads the clock. Another thread, woken to do it,
 * might wait for a core, and the decode would look shorter than it was. */
static void note_first_token(void *context) {
    double *when = context;
    if (*when == 0)
        *when = clock_seconds();
}

static berth_status count_experts(const berth_info *info, const workload_request *requests,
                                  traffic shape, double *mean, berth_error *error) {
    /* For each expert, the number of the last (step, layer) that routed to it, so nothing is
     * cleared in between. */
    size_t *last_visit = calloc(info->experts, sizeof *last_visit);
    if (!last_visit)
        return fail_memory(error, "counting the experts");
    size_t visits = 0, reached = 0, chosen = info->experts_per_token;
    for (size_t row = shape.prompt; row < requests->sample.routed_rows; row++)
        for (size_t layer = 0; layer < info->layers; layer++) {
            if (!info->has_experts[layer])
                continue;
            visits++;
            for (const workload_request *each = requests; each < requests + shape.batch; each++) {
                const uint16_t *experts =
                    each->sample.routed + (row * info->layers + layer) * chosen;
                for (size_t i = 0; i < chosen; i++) {
                    reached += last_visit[experts[i]] != visits;
                    last_visit[experts[i]] = visits;
                }
            }
        }
    free(last_visit);
    *mean = (double)reached / (double)visits;
    return BERTH_OK;
}

static berth_status run_jobs(bench *self, workload_request *requests, size_t count, timing *result,
                             berth_error *error) {
    TRY(berth_flush_cache(self->engine, error));
    result->start = clock_seconds();
    TRY(workload_start(self->engine, requests, count, error));
    TRY(workload_wait(requests, count, INFINITY, error));
    result->end = clock_seconds();
    for (const workload_request *each = requests; each < requests + count; each++) {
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
    workload_request *requests = calloc(shape.batch, sizeof *requests);
    double *first_news = calloc(shape.batch, sizeof *first_news);
    int32_t *tokens = calloc(shape.batch * shape.prompt, sizeof *tokens);
    bool routed = self->info.experts && shape.outputs > 1;
    berth_status status = BERTH_OK;
    if (requests && first_news && tokens) {
        uint64_t random = (shape.batch << 40) + (shape.prompt << 8) + repeat;
        random_tokens(&random, self->info.vocabulary, tokens, shape.batch * shape.prompt);
        for (size_t i = 0; i < shape.batch; i++) {
            requests[i] = (workload_request){
                .prompt = tokens + i * shape.prompt,
                .length = shape.prompt,
                .sampling = workload_sampling(random_next(&random), shape.outputs)};
            requests[i].sampling.routed_experts = routed;
            requests[i].sampling.notify = note_first_token;
            requests[i].sampling.notify_context = &first_news[i];
        }
        status = run_jobs(self, requests, shape.batch, result, error);
        if (status == BERTH_OK && routed)
            status = count_experts(&self->info, requests, shape, &result->experts, error);
        workload_close(requests, shape.batch);
        for (size_t i = 0; i < shape.batch; i++)
            result->first_tokens = fmax(result->first_tokens, first_news[i]);
    } else {
        status = fail_memory(error, "the requests");
    }
    free(tokens);
    free(first_news);
    free(requests);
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
    bool on_gpu = info->device != BERTH_CPU;
    /* FP8 weights are widened, and multiplied as floats. */
    bool integers = is_quantized(info) && !strcasestr(info->quantization, "fp8") && !on_gpu;
    const char *instructions = on_gpu     ? "BF16"
                               : integers ? widest_integer_loop()->name
                                          : widest_loops()->name;
    double peaks[MOST_REPEATS] = {0}, durations[MOST_REPEATS];
    for (size_t i = 0; i < self->settings->repeats; i++) {
        timing run;
        if (bench_has_limits(self))
            TRY(bench_limit(self, integers ? LIMIT_INT8 : LIMIT_FMA, &peaks[i], error));
        TRY(time_traffic(self, (traffic){1, length, 1}, i, &run, error));
        durations[i] = run.end - run.start;
    }
    double peak = bench_median(self, peaks), seconds = bench_median(self, durations);
    double tokens = (double)length, positions = tokens * (tokens + 1) / 2;
    double beyond = (double)(length - size_min(length, info->reach));
    double flops = tokens * (double)info->token_flops + (double)info->logits_flops +
                   positions * (double)info->position_flops -
                   beyond * (beyond + 1) / 2 * (double)info->reach_flops;

    char label[48];
    snprintf(label, sizeof label, "prefill %zu", length);
    json_object *entry = put_object(self->reply, "prefill");
    put_size(entry, "tokens", length);
    put_real(entry, "tokens_per_second", tokens / seconds);
    if (!bench_has_limits(self)) {
        bench_print(self, label, "%.1f tokens/s", tokens / seconds);
        return BERTH_OK;
    }
    bench_print(self, label, "%.1f tokens/s: %.1f %s, %.1f%% of the %s %s peak of %.1f",
                tokens / seconds, flops / seconds * 1e-9, integers ? "Gop/s" : "GFLOP/s",
                100 * flops / seconds / peak, instructions,
                integers ? "int8"
                : on_gpu ? "matrix"
                         : "FMA",
                peak * 1e-9);
    put_real(entry, "flops_per_second", flops / seconds);
    put_real(entry, "peak_flops_per_second", peak);
    put_text(entry, "peak_instructions", instructions);
    put_text(entry, "peak_type", integers ? "int8" : "float32");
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

static berth_status fit_depth(const bench *self, traffic *shape, berth_error *error) {
    size_t depth = self->settings->depth, longest = self->info.max_model_len;
    if (depth + 2 > longest)
        return fail(error, BERTH_INVALID,
                    "--depth %zu needs room for %zu tokens, but the longest sequence is %zu "
                    "(--max-total-tokens)",
                    depth, depth + 2, longest);
    *shape = (traffic){1, depth, size_min(self->settings->decode + 1, longest - depth)};
    return BERTH_OK;
}

/* The weights that an average step needs, each read once, its sequences' keys and values, and their
 * recurrent states, which are read and written. */
static double step_bytes(const berth_info *info, traffic shape, double experts) {
    double bytes = (double)info->decode_bytes;
    for (size_t layer = 0; layer < info->layers; layer++)
        if (info->has_experts[layer])
            bytes += (experts - (double)info->experts_per_token) * (double)info->expert_bytes;
    size_t depth = shape.prompt + shape.outputs / 2, beyond = depth - size_min(depth, info->reach);
    size_t cached = depth * info->position_bytes - beyond * info->reach_bytes;
    return bytes + (double)shape.batch * (double)(cached + 2 * info->state_bytes);
}

static berth_status measure_steps(bench *self, traffic shape, const char *joint, size_t size,
                                  json_object *entry, berth_error *error) {
    double bandwidths[MOST_REPEATS] = {0}, durations[MOST_REPEATS], reached[MOST_REPEATS];
    for (size_t i = 0; i < self->settings->repeats; i++) {
        timing run;
        if (bench_has_limits(self))
            TRY(bench_limit(self, LIMIT_READ, &bandwidths[i], error));
        TRY(time_traffic(self, shape, i, &run, error));
        durations[i] = run.end - run.first_tokens;
        reached[i] = run.experts;
    }
    size_t steps = shape.outputs - 1;
    double step_rate = (double)steps / bench_median(self, durations);
    double speed = (double)shape.batch * step_rate, experts = bench_median(self, reached);
    double read = step_rate * step_bytes(&self->info, shape, experts);
    double bandwidth = bench_median(self, bandwidths);

    char label[64];
    snprintf(label, sizeof label, "decode %zu%s %zu", steps, joint, size);
    put_size(entry, "batch", shape.batch);
    put_size(entry, "depth", shape.prompt);
    put_size(entry, "tokens", steps);
    put_real(entry, "tokens_per_second", speed);
    put_real(entry, "experts_reached", experts);
    if (!bench_has_limits(self)) {
        bench_print(self, label, "%.1f tokens/s", speed);
        return BERTH_OK;
    }
    bench_print(self, label, "%.1f tokens/s: %.1f GB/s, %.1f%% of the read bandwidth of %.1f",
                speed, read * 1e-9, 100 * read / bandwidth, bandwidth * 1e-9);
    put_real(entry, "bytes_per_second", read);
    put_real(entry, "peak_bytes_per_second", bandwidth);
    put_real(entry, "share_of_peak", read / bandwidth);
    return BERTH_OK;
}

berth_status measure_decode(bench *self, berth_error *error) {
    traffic shape, deep = {0};
    if (self->settings->depth)
        TRY(fit_depth(self, &deep, error));
    json_object *list = put_list(self->reply, "decode");
    const batch_sizes *batches = &self->settings->batches;
    for (size_t i = 0; i < batches->count; i++) {
        TRY(fit_decode(self, batches->sizes[i], &shape, error));
        TRY(measure_steps(self, shape, ", batch", shape.batch, put_object(list, NULL), error));
    }
    if (deep.prompt)
        TRY(measure_steps(self, deep, " after", deep.prompt, put_object(list, NULL), error));
    return BERTH_OK;
}
