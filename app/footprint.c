#include "app/footprint.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

static void read_kibibytes(const char *line, const char *key, size_t *bytes) {
    if (strncmp(line, key, strlen(key)) == 0)
        *bytes = (size_t)strtoull(line + strlen(key), NULL, 10) * KIB;
}

berth_status footprint_read(footprint *self, berth_error *error) {
    *self = (footprint){0};
    if (SANITIZED)
        return fail(error, BERTH_UNSUPPORTED,
                    "memory is not measurable under a sanitizer, whose own would be counted");
    FILE *file = fopen("/proc/self/status", "re");
    if (file) {
        char line[256];
        while (fgets(line, sizeof line, file)) {
            read_kibibytes(line, "VmRSS:", &self->resident);
            read_kibibytes(line, "VmHWM:", &self->peak);
        }
        fclose(file);
    }
    if (!self->resident || !self->peak)
        return fail(error, BERTH_UNSUPPORTED,
                    "memory is not measurable without VmRSS and VmHWM in /proc/self/status");
    return BERTH_OK;
}

size_t footprint_allowance(const berth_info *info) {
    return info->weights_bytes + info->weights_bytes / 50 + info->kv_bytes + FOOTPRINT_MARGIN;
}
