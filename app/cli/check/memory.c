/* The trials of the engine's addresses and its peak memory. They come last, since both cover all
 * the earlier trials. */
#include "app/cli/check/drill.h"
#include "app/cli/footprint.h"
#include "app/common/output.h"

static berth_status fall_asleep(drill *self, int level, berth_error *error) {
    TRY(berth_sleep(self->engine, level, BERTH_DRAIN, error));
    drill_check_addresses(self);
    berth_report now = drill_report(self);
    size_t held = now.kv_bytes + (level == 2 ? now.weights_bytes : 0);
    if (now.state != BERTH_STATE_ASLEEP || held)
        return fail(error, BERTH_CONFLICT, "the engine is %s, and holds %s that it should drop",
                    now.state == BERTH_STATE_ASLEEP ? "asleep" : "awake", in_bytes(held).text);
    return BERTH_OK;
}

/* The prefix cache is not flushed first, so if an entry outlived its KV pages the logprobs would
 * differ. */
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
    for (size_t rank = 1; rank < self->info.ranks; rank++) {
        berth_rank_report report = {.size = sizeof report};
        TRY(berth_get_rank_reports(self->engine, rank, 1, &report, error));
        if (report.plans_captured != plans)
            return fail(error, BERTH_CONFLICT, "rank %zu has captured %zu plans, but rank 0 %zu",
                        rank, report.plans_captured, plans);
    }
    buffer_format(&result->summary,
                  "logprobs equal after both levels of sleep; the same addresses at %zu points of "
                  "the drill, and still %zu captured plan%s",
                  self->address_checks, plans, plans == 1 ? "" : "s");
    put_size(result->figures, "comparisons", self->address_checks);
    put_size(result->figures, "plans_captured", plans);
    return BERTH_OK;
}

/* Only rank 0 has the drill's own buffer. */
static berth_status read_footprint(const drill *self, size_t rank, footprint *memory,
                                   berth_error *error) {
    TRY(footprint_read(self->engine, rank, memory, error));
    if (rank > 0)
        return BERTH_OK;
    size_t own = size_min(self->staging_bytes, memory->resident);
    memory->peak = size_max(self->peak_before_staging, memory->peak - own);
    memory->resident -= own;
    return BERTH_OK;
}

berth_status try_one_copy(drill *self, finding *result, berth_error *error) {
    TRY(fall_asleep(self, 2, error));
    const berth_info *info = &self->info;
    bool is_whole = footprint_is_whole(info);
    size_t allowed = footprint_allowance(info) + (is_whole ? info->ranks * info->scratch_bytes : 0);
    size_t margin = footprint_margin(info), peak = 0, asleep = 0;
    json_object *peaks = put_list(result->figures, "rank_peak_bytes");
    for (size_t rank = 0; rank < info->ranks; rank += info->local_ranks) {
        footprint memory;
        berth_status status = read_footprint(self, rank, &memory, error);
        if (status == BERTH_UNSUPPORTED) {
            result->skipped = true;
            buffer_append_text(&result->summary, error->message);
            return BERTH_OK;
        }
        TRY(status);
        put_size(peaks, NULL, memory.peak);
        peak = size_max(peak, memory.peak);
        asleep = size_max(asleep, memory.resident);
    }
    put_size(result->figures, "peak_bytes", peak);
    put_size(result->figures, "allowed_bytes", allowed);
    put_size(result->figures, "asleep_bytes", asleep);
    put_size(result->figures, "allowed_asleep_bytes", margin);

    const char *where = is_whole ? "" : " on the fullest rank";
    buffer_format(&result->summary,
                  "peak memory%s %s of %s allowed for %s of weights; %s of %s in deep sleep", where,
                  in_bytes(peak).text, in_bytes(allowed).text,
                  in_bytes(info->local_ranks * info->weights_bytes).text, in_bytes(asleep).text,
                  in_bytes(margin).text);
    if (peak > allowed)
        return fail(error, BERTH_CONFLICT, "peak memory%s was %s, but only %s is allowed", where,
                    in_bytes(peak).text, in_bytes(allowed).text);
    if (asleep > margin)
        return fail(error, BERTH_CONFLICT, "%s is held in deep sleep%s, but only %s is allowed",
                    in_bytes(asleep).text, where, in_bytes(margin).text);
    return BERTH_OK;
}
