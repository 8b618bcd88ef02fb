#include "app/cli/footprint.h"

#include "base/error.h"

/* GCC has a macro for each sanitizer, and Clang a feature. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED true
#elif defined(__has_feature)
#define SANITIZED                                                                                  \
    (__has_feature(address_sanitizer) || __has_feature(thread_sanitizer) ||                        \
     __has_feature(memory_sanitizer))
#else
#define SANITIZED false
#endif

berth_status footprint_read(berth_engine *engine, size_t rank, footprint *self,
                            berth_error *error) {
    *self = (footprint){0};
    if (SANITIZED)
        return fail(error, BERTH_UNSUPPORTED,
                    "memory is not measurable under a sanitizer, whose own would be counted");
    berth_info info = {.size = sizeof info};
    berth_get_info(engine, &info);
    if (info.device != BERTH_CPU)
        return fail(error, BERTH_UNSUPPORTED, "a GPU's memory is measured by bench/gpu.py");
    berth_rank_report report = {.size = sizeof report};
    TRY(berth_get_rank_reports(engine, rank, 1, &report, error));
    *self = (footprint){.resident = report.resident_bytes, .peak = report.peak_bytes};
    if (!self->resident || !self->peak)
        return fail(error, BERTH_UNSUPPORTED,
                    "memory is not measurable without VmRSS and VmHWM in /proc/self/status");
    return BERTH_OK;
}

bool footprint_is_whole(const berth_info *info) {
    return info->local_ranks == info->ranks;
}

size_t footprint_margin(const berth_info *info) {
    return (footprint_is_whole(info) ? 64 * info->ranks : 128) * MIB;
}

size_t footprint_allowance(const berth_info *info) {
    size_t each = info->weights_bytes + info->weights_bytes / 50 + info->kv_bytes;
    return info->local_ranks * each + footprint_margin(info);
}
