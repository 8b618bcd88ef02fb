/* The CPU back end. */
#ifndef BERTH_BACKEND_CPU_CPU_H
#define BERTH_BACKEND_CPU_CPU_H

#include <string.h>

#include "backend/backend.h"

/* The fastest kernel set among those that give the same bits on every processor. */
#define PORTABLE_KERNELS "portable"

static inline bool kernels_are_auto(const char *name) {
    return !name || strcmp(name, "auto") == 0;
}

berth_status cpu_backend(const char *kernels, backend *chosen, berth_error *error);

/* Whether it is a CPU back end whose kernel set has other bits than the portable ones. */
bool cpu_rounds_inputs(const backend *self);

#endif
