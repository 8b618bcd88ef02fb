/* This reaches the card by NVIDIA's own runtime, so that a fault in Berth's can't hide the
 * kernels'. */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "card.h"

static cudaLibrary_t library;
static cudaStream_t stream;
static bool can_overlap;

static void require(cudaError_t status, const char *what) {
    if (status == cudaSuccess)
        return;
    fprintf(stderr, "%s: %s\n", what, cudaGetErrorString(status));
    exit(1);
}

static int attribute(enum cudaDeviceAttr which) {
    int value = 0;
    require(cudaDeviceGetAttribute(&value, which, 0), "asking about the card");
    return value;
}

static cudaKernel_t kernel_named(const char *name) {
    cudaKernel_t kernel = NULL;
    require(cudaLibraryGetKernel(&kernel, library, name), name);
    return kernel;
}

static void launch(void *context, const gpu_launch *work) {
    (void)context;
    const char *name = gpu_kernel_name(work->kernel);
    cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                   .val.programmaticStreamSerializationAllowed = 1};
    cudaLaunchConfig_t config = {.gridDim = {work->blocks, 1, 1},
                                 .blockDim = {work->threads, 1, 1},
                                 .dynamicSmemBytes = work->shared_bytes,
                                 .stream = stream,
                                 .attrs = &overlap,
                                 .numAttrs = work->overlaps && can_overlap};
    require(cudaLaunchKernelExC(&config, kernel_named(name), (void *[]){(void *)work->argument}),
            name);
}

gpu_queue card_open(void) {
    require(cudaSetDevice(0), "opening the card");
    require(cudaLibraryLoadFromFile(&library, GPU_FATBIN, NULL, NULL, 0, NULL, NULL, 0),
            GPU_FATBIN);
    for (size_t i = 0; gpu_kernel_name(i); i++)
        require(cudaKernelSetAttributeForDevice(kernel_named(gpu_kernel_name(i)),
                                                cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                GPU_SHARED_BYTES, 0),
                gpu_kernel_name(i));
    require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
    can_overlap = attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
    return (gpu_queue){launch, NULL, (uint32_t)attribute(cudaDevAttrMultiProcessorCount)};
}

/* Not managed memory, which can hang a card that other processes have filled. */
void *card_allocate(size_t bytes) {
    void *memory = NULL;
    require(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), "allocating");
    return memory;
}

void card_free(void *memory) {
    require(cudaFreeHost(memory), "freeing");
}

void card_wait(void) {
    require(cudaStreamSynchronize(stream), "running the kernels");
}
