/* The kernels' own sources, over the stand-in for the device header. */
#include "device.cuh"

#include "backend/gpu/kernels/entries.cuh"

#define DESCRIBE_KERNEL(name, arguments, threads, ...)                                             \
    {[](const void *job) { kernel_##name(*(const arguments *)job); }, sizeof(arguments), threads},

const emulated_kernel emulated_kernels[] = {GPU_KERNELS(DESCRIBE_KERNEL)};
