#include "backend/backend.h"

#include <string.h>

#include "backend/gpu/gpu.h"
#include "base/error.h"

bool kernels_are_auto(const char *name) {
    return !name || strcmp(name, "auto") == 0;
}

berth_status backend_choose(berth_options *options, const berth_ranks *peers, backend *chosen,
                            berth_error *error) {
    berth_device device = options->device;
    /* The GPU back end has never run on hardware, so it must be asked for. */
    if (device == BERTH_DEVICE_AUTO || device == BERTH_CPU)
        return cpu_backend(options->kernels, chosen, error);
    if (device != BERTH_CUDA)
        return fail(error, BERTH_INVALID, "device is %d, which is not a berth_device", (int)device);
#ifdef BERTH_HAVE_CUDA
    return gpu_backend(options, peers, chosen, error);
#else
    (void)peers;
    return fail(error, BERTH_UNSUPPORTED,
                "device cuda: this build has no CUDA, since nvcc was not found");
#endif
}
