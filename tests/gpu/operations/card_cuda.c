/* NVIDIA's card. This calls the driver itself, so that a fault in Berth's runtime can't hide the
 * kernels'. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "card_driver.h"

static CUdevice device;
static CUmodule module;
static CUstream stream;
static CUgraph outline;
static bool can_overlap;

static void require(CUresult result, const char *what) {
    const char *cause = "an unknown error";
    if (result == CUDA_SUCCESS)
        return;
    cuGetErrorString(result, &cause);
    fprintf(stderr, "%s: %s\n", what, cause);
    exit(1);
}

static uint32_t attribute(CUdevice_attribute which) {
    int value = 0;
    require(cuDeviceGetAttribute(&value, which, device), "asking about the card");
    return (uint32_t)value;
}

static CUfunction kernel_numbered(size_t number) {
    CUfunction kernel = NULL;
    require(cuModuleGetFunction(&kernel, module, gpu_kernel_name(number)), gpu_kernel_name(number));
    return kernel;
}

void card_launch(const gpu_launch *work) {
    CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig shape = {work->blocks,
                            1,
                            1,
                            work->threads,
                            1,
                            1,
                            work->shared_bytes,
                            stream,
                            &early,
                            work->overlaps && can_overlap};
    require(cuLaunchKernelEx(&shape, kernel_numbered(work->kernel),
                             (void *[]){(void *)work->argument}, NULL),
            gpu_kernel_name(work->kernel));
}

static void load_kernels(uint32_t shared_bytes) {
    require(cuModuleLoad(&module, GPU_FATBIN), GPU_FATBIN);
    for (size_t i = 0; gpu_kernel_name(i); i++)
        if (gpu_has_kernel(GPU_NVIDIA, i))
            require(cuFuncSetAttribute(kernel_numbered(i),
                                       CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                       (int)shared_bytes),
                    gpu_kernel_name(i));
}

gpu_queue card_start(void) {
    CUcontext context = NULL;
    require(cuInit(0), "starting the driver");
    require(cuDeviceGet(&device, 0), "finding the card");
    require(cuDevicePrimaryCtxRetain(&context, device), "opening the card");
    require(cuCtxPushCurrent(context), "opening the card");
    require(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "making a stream");
    can_overlap = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9;
    gpu_queue queue = {.sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                       .shared_bytes =
                           attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
    queue.is_hopper = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) == 9 &&
                      attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) == 0;
    load_kernels(queue.shared_bytes);
    return queue;
}

void *card_take(size_t bytes, bool on_card) {
    void *host = NULL;
    CUdeviceptr address = 0;
    require(on_card ? cuMemAlloc(&address, bytes)
                    : cuMemHostAlloc(&host, bytes, CU_MEMHOSTALLOC_DEVICEMAP),
            "allocating");
    return on_card ? (void *)(uintptr_t)address : host; /* NOLINT(performance-no-int-to-ptr) */
}

void card_give_back(void *memory, size_t bytes, bool on_card) {
    (void)bytes;
    require(on_card ? cuMemFree((uintptr_t)memory) : cuMemFreeHost(memory), "freeing");
}

void card_copy(void *to, const void *from, size_t bytes) {
    require(cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, bytes, stream), "copying");
}

void card_wait(void) {
    require(cuStreamSynchronize(stream), "running the kernels");
}

void card_begin_capture(void) {
    require(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "starting a graph");
}

void card_end_capture(void) {
    require(cuStreamEndCapture(stream, &outline), "ending a graph");
}

void card_replay(void) {
    CUgraphExec graph = NULL;
    require(cuGraphInstantiate(&graph, outline, 0), "making a graph");
    require(cuGraphLaunch(graph, stream), "starting a graph");
    card_wait();
    require(cuGraphExecDestroy(graph), "destroying a graph");
    require(cuGraphDestroy(outline), "destroying a graph");
}
