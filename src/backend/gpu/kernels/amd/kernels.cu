/* All the kernels for AMD's GPUs, as one module. jobs.h lists them. Those in this folder use whole
 * waves and MFMA, and the rest are the same as NVIDIA's. */
#include "backend/gpu/vendor/amd/device.cuh"

#include "backend/gpu/kernels/amd/attention.cuh"
#include "backend/gpu/kernels/amd/gemm.cuh"
#include "backend/gpu/kernels/amd/latent.cuh"
#include "backend/gpu/kernels/dispatch.cuh"
#include "backend/gpu/kernels/gemm_inputs.cuh"
#include "backend/gpu/kernels/pack.cuh"
#include "backend/gpu/kernels/recurrent.cuh"
#include "backend/gpu/kernels/rope.cuh"
#include "backend/gpu/kernels/route.cuh"
#include "backend/gpu/kernels/rows.cuh"
#include "backend/gpu/kernels/sampler.cuh"

#define DEFINE_KERNEL(name, arguments, threads, blocks, body)                                      \
    KERNEL(kernel_##name, arguments, threads, body)

AMD_KERNELS(DEFINE_KERNEL)
