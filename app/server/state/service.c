#include "app/server/state/service.h"

#include <string.h>

#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"

const char *const state_names[STATE_KINDS] = {
    [BERTH_STATE_SERVING] = "serving",       [BERTH_STATE_PAUSED] = "paused",
    [BERTH_STATE_ASLEEP] = "asleep",         [BERTH_STATE_UPDATING] = "updating",
    [BERTH_STATE_INCOMPLETE] = "incomplete", [BERTH_STATE_FAILED] = "failed"};

berth_report service_report(const service *served) {
    berth_report report = {.size = sizeof report};
    berth_get_report(served->engine, &report);
    return report;
}

bool service_has_name(const service *served, const char *name) {
    for (size_t i = 0; i < served->other_name_count; i++)
        if (strcmp(name, served->other_names[i]) == 0)
            return true;
    return strcmp(name, served->name) == 0 || strcmp(name, served->model) == 0;
}

void service_seed(const service *served, berth_sampling *sampling) {
    if (sampling->has_seed || !served->seeds_drawn)
        return;
    sampling->has_seed = true;
    sampling->seed = random_at(served->seed, atomic_fetch_add(served->seeds_drawn, 1));
}

size_t waiting_samples(const berth_report *report) {
    return size_max(report->running + report->waiting, report->requests) - report->running;
}

size_t kv_capacity(const berth_info *info) {
    return info->max_total_tokens * info->ranks;
}

berth_status require_experts(const berth_info *info, berth_error *error) {
    if (info->experts > 0)
        return BERTH_OK;
    return fail(error, BERTH_INVALID, "this %s model is dense, so it has no experts", info->family);
}
