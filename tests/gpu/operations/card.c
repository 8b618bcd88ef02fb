/* This calls the driver itself, so that a fault in Berth's runtime can't hide the kernels'. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "card.h"

typedef struct allocation {
    char *host;
    size_t bytes;
    CUdeviceptr twin; /* in the card's memory, once a graph has used it */
    bool is_in_graph;
    struct allocation *next;
} allocation;

static CUdevice device;
static CUmodule module;
static CUstream stream;
static bool can_overlap, is_capturing;
static size_t launches;
static allocation *allocations;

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

/* Any word that is an address within an allocation is taken for a pointer. */
static void point_to_twins(uintptr_t *words, size_t count) {
    for (allocation *each = allocations; each; each = each->next)
        for (size_t i = 0; i < count; i++) {
            size_t offset = words[i] - (uintptr_t)each->host;
            if (offset >= each->bytes)
                continue;
            if (!each->twin)
                require(cuMemAlloc(&each->twin, each->bytes), "allocating on the card");
            each->is_in_graph = true;
            words[i] = each->twin + offset;
        }
}

static void launch(void *context, const gpu_launch *work) {
    (void)context;
    uintptr_t argument[4096 / sizeof(uintptr_t)]; /* the most that a kernel takes */
    memcpy(argument, work->argument, work->argument_bytes);
    launches++;
    if (is_capturing)
        point_to_twins(argument, work->argument_bytes / sizeof *argument);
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
    require(cuLaunchKernelEx(&shape, kernel_numbered(work->kernel), (void *[]){argument}, NULL),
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

gpu_queue card_open(void) {
    CUcontext context = NULL;
    require(cuInit(0), "starting the driver");
    require(cuDeviceGet(&device, 0), "finding the card");
    require(cuDevicePrimaryCtxRetain(&context, device), "opening the card");
    require(cuCtxPushCurrent(context), "opening the card");
    require(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "making a stream");
    can_overlap = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9;
    gpu_queue queue = {launch, NULL, attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                       .shared_bytes =
                           attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
    queue.is_hopper = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) == 9 &&
                      attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) == 0;
    load_kernels(queue.shared_bytes);
    return queue;
}

/* Not managed memory, which can hang a card that other processes have filled. */
void *card_allocate(size_t bytes) {
    allocation *made = calloc(1, sizeof *made);
    require(made ? cuMemHostAlloc((void **)&made->host, bytes, CU_MEMHOSTALLOC_DEVICEMAP)
                 : CUDA_ERROR_OUT_OF_MEMORY,
            "allocating");
    made->bytes = bytes;
    made->next = allocations;
    allocations = made;
    return made->host;
}

void card_free(void *memory) {
    allocation **link = &allocations;
    while ((*link)->host != memory)
        link = &(*link)->next;
    allocation *gone = *link;
    *link = gone->next;
    if (gone->twin)
        require(cuMemFree(gone->twin), "freeing on the card");
    require(cuMemFreeHost(memory), "freeing");
    free(gone);
}

void card_wait(void) {
    require(cuStreamSynchronize(stream), "running the kernels");
}

void card_begin_graph(void) {
    require(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "starting a graph");
    is_capturing = true;
    launches = 0;
}

static void copy_twins(bool to_card) {
    for (allocation *each = allocations; each; each = each->next) {
        CUdeviceptr host = (uintptr_t)each->host;
        if (each->is_in_graph)
            require(cuMemcpyAsync(to_card ? each->twin : host, to_card ? host : each->twin,
                                  each->bytes, stream),
                    "copying");
        each->is_in_graph &= to_card;
    }
}

size_t card_run_graph(void) {
    CUgraph outline = NULL;
    CUgraphExec graph = NULL;
    is_capturing = false;
    require(cuStreamEndCapture(stream, &outline), "ending a graph");
    require(cuGraphInstantiate(&graph, outline, 0), "making a graph");
    copy_twins(true);
    require(cuGraphLaunch(graph, stream), "starting a graph");
    copy_twins(false);
    card_wait();
    require(cuGraphExecDestroy(graph), "destroying a graph");
    require(cuGraphDestroy(outline), "destroying a graph");
    return launches;
}
