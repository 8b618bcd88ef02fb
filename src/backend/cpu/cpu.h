/* The CPU back end. */
#ifndef BERTH_BACKEND_CPU_CPU_H
#define BERTH_BACKEND_CPU_CPU_H

#include "backend/backend.h"

berth_status cpu_backend(const char *kernels, backend *chosen, berth_error *error);

#endif
