#include "backend/backend.h"

#include "backend/cpu/cpu.h"
#include "base/error.h"

berth_status backend_choose(berth_options *options, const berth_ranks *peers, backend *chosen,
                            berth_error *error) {
    (void)peers;
    berth_device device = options->device;
    if (device == BERTH_DEVICE_AUTO || device == BERTH_CPU)
        return cpu_backend(options->kernels, chosen, error);
    if (device == BERTH_CUDA)
        return fail(error, BERTH_UNSUPPORTED, "device cuda: this build runs on the CPU only");
    return fail(error, BERTH_INVALID, "device is %d, which is not a berth_device", (int)device);
}
