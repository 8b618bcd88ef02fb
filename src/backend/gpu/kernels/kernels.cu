/* All the kernels for NVIDIA's GPUs, as one module. jobs.h lists them. */
#include "backend/gpu/vendor/device.cuh"

#include "backend/gpu/kernels/attention.cuh"
#include "backend/gpu/kernels/bytes.cuh"
#include "backend/gpu/kernels/dispatch.cuh"
#include "backend/gpu/kernels/gemm.cuh"
#include "backend/gpu/kernels/gemm_inputs.cuh"
#include "backend/gpu/kernels/gemv.cuh"
#include "backend/gpu/kernels/indexer.cuh"
#include "backend/gpu/kernels/latent.cuh"
#include "backend/gpu/kernels/mma_loop.cuh"
#include "backend/gpu/kernels/pack.cuh"
#include "backend/gpu/kernels/recurrent.cuh"
#include "backend/gpu/kernels/rope.cuh"
#include "backend/gpu/kernels/route.cuh"
#include "backend/gpu/kernels/rows.cuh"
#include "backend/gpu/kernels/sampler.cuh"

#define DEFINE_KERNEL(name, arguments, threads, blocks, ...)                                       \
    KERNEL(kernel_##name, arguments, threads, blocks) {                                            \
        __VA_ARGS__(job);                                                                          \
    }

NVIDIA_KERNELS(DEFINE_KERNEL)
