/* The GPU back end. See backend.h. */
#ifndef BERTH_BACKEND_GPU_GPU_H
#define BERTH_BACKEND_GPU_GPU_H

#include "backend/backend.h"

berth_status gpu_backend(berth_options *options, const berth_ranks *peers, backend *chosen,
                         berth_error *error);

#endif
