#include "backend/backend.h"

#include "backend/gpu/gpu.h"
#include "base/error.h"

berth_status backend_choose(berth_options *options, const berth_ranks *peers, backend *chosen,
                            berth_error *error) {
    berth_device device = options->device;
    /* The GPU back end has never run on hardware, so it must be asked for. */
    if (device == BERTH_DEVICE_AUTO || device == BERTH_CPU)
        return cpu_backend(options->kernels, chosen, error);
    (void)peers; /* in a build for the CPU alone */
    if (device == BERTH_CUDA)
#ifdef BERTH_HAVE_CUDA
        return gpu_backend(options, peers, chosen, error);
#else
        return fail(error, BERTH_UNSUPPORTED,
                    "device cuda: this build has no CUDA, since nvcc was not found");
#endif
    if (device == BERTH_ROCM)
#ifdef BERTH_HAVE_ROCM
        return gpu_backend(options, peers, chosen, error);
#else
        return fail(error, BERTH_UNSUPPORTED,
                    "device rocm: this build has no ROCm, since clang-19 or lld-19 was not found");
#endif
    return fail(error, BERTH_INVALID, "device is %d, which is not a berth_device", (int)device);
}
