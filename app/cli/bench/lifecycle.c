/* What a reload and a sleep cost, in memory and in time. */
#include "app/cli/bench/bench.h"
#include "app/cli/footprint.h"
#include "app/common/output.h"
#include "base/clock.h"
#include "base/error.h"

/* Enough for a sleep to have KV and scratch to give back. */
enum { TOKENS_BEFORE_SLEEP = 32 };

/* The stages of one cycle. Each is measured from the one before. */
enum { LIGHT_SLEEP, LIGHT_WAKE, DEEP_SLEEP, DEEP_WAKE, REFILL, MOMENTS };

static berth_status reload(bench *self, berth_error *error) {
    return berth_update_folder(self->engine, NULL, NULL, error);
}

static berth_status pass_moment(bench *self, int moment, berth_error *error) {
    switch (moment) {
    case LIGHT_SLEEP:
        return berth_sleep(self->engine, 1, BERTH_DRAIN, error);
    case DEEP_SLEEP:
        return berth_sleep(self->engine, 2, BERTH_DRAIN, error);
    case REFILL:
        return reload(self, error);
    default:
        return berth_wake(self->engine, 0, error);
    }
}

static berth_status read_fullest(const bench *self, footprint *fullest, berth_error *error) {
    *fullest = (footprint){0};
    for (size_t rank = 0; rank < self->info.ranks; rank++) {
        footprint own;
        TRY(footprint_read(self->engine, rank, &own, error));
        fullest->resident = size_max(fullest->resident, own.resident);
        fullest->peak = size_max(fullest->peak, own.peak);
    }
    return BERTH_OK;
}

/* This phase is the first, before the benchmark has any large buffer of its own, so the peak since
 * the program started is the engine's. */
berth_status measure_memory(bench *self, berth_error *error) {
    json_object *entry = put_object(self->reply, "memory");
    footprint asleep = {0}, end;
    if (read_fullest(self, &end, error) == BERTH_UNSUPPORTED) {
        bench_print(self, "memory", "%s", error->message);
        put_text(entry, "skipped", error->message);
        return BERTH_OK;
    }
    TRY(bench_exercise(self, self->settings->prefill, error));
    TRY(reload(self, error));
    for (int moment = 0; moment < MOMENTS; moment++) {
        TRY(pass_moment(self, moment, error));
        if (moment == DEEP_SLEEP)
            TRY(read_fullest(self, &asleep, error));
    }
    TRY(read_fullest(self, &end, error));

    size_t allowed = footprint_allowance(&self->info);
    bench_print(self, footprint_is_whole(&self->info) ? "peak memory" : "peak memory of a rank",
                "%s, %.1f%% of 1.02 x weights + KV + %zu MiB = %s", in_bytes(end.peak).text,
                100 * (double)end.peak / (double)allowed, footprint_margin(&self->info) / MIB,
                in_bytes(allowed).text);
    bench_print(self, "held in deep sleep", "%s", in_bytes(asleep.resident).text);
    put_size(entry, "peak_bytes", end.peak);
    put_size(entry, "allowed_bytes", allowed);
    put_size(entry, "asleep_bytes", asleep.resident);
    return BERTH_OK;
}

berth_status measure_reload(bench *self, berth_error *error) {
    json_object *entry = put_object(self->reply, "reload");
    if (self->settings->engine.options.dummy_weights) {
        static const char reason[] = "dummy weights have no file to be read from";
        bench_print(self, "reload", "%s", reason);
        put_text(entry, "skipped", reason);
        return BERTH_OK;
    }
    double rates[MOST_REPEATS] = {0}, durations[MOST_REPEATS];
    for (size_t i = 0; i < self->settings->repeats; i++) {
        if (bench_has_limits(self))
            TRY(bench_limit(self, LIMIT_COPY, &rates[i], error));
        double start = clock_seconds();
        TRY(reload(self, error));
        durations[i] = clock_seconds() - start;
    }
    double rate = bench_median(self, rates), seconds = bench_median(self, durations);
    put_real(entry, "seconds", seconds);
    if (!bench_has_limits(self)) {
        bench_print(self, "reload", "%s", in_seconds(seconds).text);
        return BERTH_OK;
    }
    double bytes = (double)self->info.checkpoint_bytes;
    bench_print(self, "reload", "%s: %.1f GB/s, %.2f times as long as a %s at %.1f",
                in_seconds(seconds).text, bytes / seconds * 1e-9, seconds * rate / bytes,
                self->info.device == BERTH_CPU ? "memcpy" : "pinned copy", rate * 1e-9);
    put_real(entry, "memcpy_seconds", bytes / rate);
    put_real(entry, "times_memcpy", seconds * rate / bytes);
    return BERTH_OK;
}

berth_status measure_sleep(bench *self, berth_error *error) {
    static const char *const keys[MOMENTS] = {"level_1_sleep_seconds", "level_1_wake_seconds",
                                              "level_2_sleep_seconds", "level_2_wake_seconds",
                                              "level_2_reload_seconds"};
    double durations[MOMENTS][MOST_REPEATS];
    for (size_t i = 0; i < self->settings->repeats; i++)
        for (int moment = 0; moment < MOMENTS; moment++) {
            if (moment == LIGHT_SLEEP || moment == DEEP_SLEEP)
                TRY(bench_exercise(self, TOKENS_BEFORE_SLEEP, error));
            double start = clock_seconds();
            TRY(pass_moment(self, moment, error));
            durations[moment][i] = clock_seconds() - start;
        }

    json_object *entry = put_object(self->reply, "sleep");
    phrase took[MOMENTS];
    for (int moment = 0; moment < MOMENTS; moment++) {
        double seconds = bench_median(self, durations[moment]);
        put_real(entry, keys[moment], seconds);
        took[moment] = in_seconds(seconds);
    }
    bench_print(self, "sleep, level 1", "%s; wake %s", took[LIGHT_SLEEP].text,
                took[LIGHT_WAKE].text);
    bench_print(self, "sleep, level 2", "%s; wake %s; reload into new pages %s",
                took[DEEP_SLEEP].text, took[DEEP_WAKE].text, took[REFILL].text);
    return BERTH_OK;
}
