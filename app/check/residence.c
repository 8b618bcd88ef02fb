/* The trials of where memory is, and how much of it. They come last, since they judge all that
 * went before. */
#include "app/check/drill.h"
#include "app/footprint.h"
#include "app/output.h"

static berth_status fall_asleep(drill *self, int level, berth_error *error) {
    TRY(berth_sleep(self->engine, level, BERTH_DRAIN, error));
    drill_look(self);
    berth_report now = drill_report(self);
    size_t held = now.kv_bytes + (level == 2 ? now.weights_bytes : 0);
    if (now.state != BERTH_STATE_ASLEEP || held)
        return fail(error, BERTH_CONFLICT, "the engine is %s, and holds %s that it should drop",
                    now.state == BERTH_STATE_ASLEEP ? "asleep" : "awake", in_bytes(held).text);
    return BERTH_OK;
}

/* The cache is warm and is not flushed, so a prefix that outlived its pages would show. */
static berth_status sleep_and_return(drill *self, int level, berth_error *error) {
    TRY(fall_asleep(self, level, error));
    TRY(berth_wake(self->engine, 0, error));
    if (level == 2)
        TRY(berth_update_folder(self->engine, NULL, NULL, error));
    TRY(drill_expect_placement(self, error));
    return drill_expect_fresh(self, error);
}

berth_status try_one_address(drill *self, finding *result, berth_error *error) {
    STAGE("through a level-1 sleep", sleep_and_return(self, 1, error));
    STAGE("through a level-2 sleep", sleep_and_return(self, 2, error));
    STAGE("through a level-2 sleep", drill_expect_fresh_digest(self, error));
    if (self->moved.status != BERTH_OK)
        return fail(error, self->moved.status, "%s", self->moved.message);
    size_t plans = self->at_start.plans_captured;
    buffer_format(&result->summary,
                  "logprobs equal after both levels of sleep; the same addresses at %zu points of "
                  "the drill, and still %zu captured plan%s",
                  self->looks, plans, plans == 1 ? "" : "s");
    put_size(result->figures, "comparisons", self->looks);
    put_size(result->figures, "plans_captured", plans);
    return BERTH_OK;
}

berth_status try_one_copy(drill *self, finding *result, berth_error *error) {
    TRY(fall_asleep(self, 2, error));
    footprint memory;
    if (footprint_read(&memory, error) != BERTH_OK) {
        result->skipped = true;
        buffer_append_text(&result->summary, error->message);
        return BERTH_OK;
    }
    size_t own = size_min(self->staging_bytes, memory.resident);
    size_t peak = size_max(self->peak_before_staging, memory.peak - own);
    size_t asleep = memory.resident - own;
    size_t allowed = footprint_allowance(&self->info) + self->info.scratch_bytes;
    put_size(result->figures, "peak_bytes", peak);
    put_size(result->figures, "allowed_bytes", allowed);
    put_size(result->figures, "asleep_bytes", asleep);
    put_size(result->figures, "allowed_asleep_bytes", FOOTPRINT_MARGIN);

    buffer_format(
        &result->summary, "peak memory %s of %s allowed for %s of weights; %s of %s in deep sleep",
        in_bytes(peak).text, in_bytes(allowed).text, in_bytes(self->info.weights_bytes).text,
        in_bytes(asleep).text, in_bytes(FOOTPRINT_MARGIN).text);
    if (peak > allowed)
        return fail(error, BERTH_CONFLICT, "peak memory was %s, but only %s is allowed",
                    in_bytes(peak).text, in_bytes(allowed).text);
    if (asleep > FOOTPRINT_MARGIN)
        return fail(error, BERTH_CONFLICT, "%s is held in deep sleep, but only %s is allowed",
                    in_bytes(asleep).text, in_bytes(FOOTPRINT_MARGIN).text);
    return BERTH_OK;
}
