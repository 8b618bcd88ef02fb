/* A stand-in for HIP, built as libamdhip64.so.7, which runs kernels on the emulation of waves.h. It
 * is a layer over the stand-in for NVIDIA's driver, whose machine, rules, trouble and counts it
 * shares; the card must be one of AMD's. It adds these ways of the real one:
 *
 *   - A thread has a current device in place of a stack of contexts.
 *   - A thread keeps its last error until it asks for it. That counts as an object.
 *   - hipMemMap reports no failure but a lack of memory.
 *   - As in ROCm 7.2, hipMemUnmap leaves a mapping of the memory for the CPU. */
#include <elf.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/gpu/vendor/hip_api.h"
#include "backend/gpu/vendor/shared_api.h"
#include "base/sizes.h"
#include "parts.h"
#include "waves.h"

#define AS_CONSTANT_OF_HIP(name, value, cuda, hip) hip = (value),
enum { SHARED_CONSTANTS(AS_CONSTANT_OF_HIP) hipErrorNoBinaryForGpu = 209, hipErrorNotFound = 500 };

#define DECLARE(field, cuda, hip, ...) int hip(__VA_ARGS__);
SHARED_CALLS(DECLARE)

static _Thread_local int last_error;

static void set_last_error(int error) {
    lock();
    counts.objects += (size_t)((error != hipSuccess) - (last_error != hipSuccess));
    unlock();
    last_error = error;
}

static int conclude(int result) {
    if (result != hipSuccess && result != hipErrorNotReady)
        set_last_error(result);
    return result;
}

#define AS(call, ...) return conclude((int)call(__VA_ARGS__))
#define AT(address) ((CUdeviceptr)(uintptr_t)(address))

int hipGetLastError(void) {
    int error = last_error;
    set_last_error(hipSuccess);
    return error;
}

const char *hipGetErrorString(int result) {
    const char *text = NULL;
    cuGetErrorString((CUresult)result, &text);
    return text;
}

/* ---- Devices ---- */

int hipRuntimeGetVersion(int *version) {
    *version = machine.driver_version ? (int)machine.driver_version : 70125424;
    return hipSuccess;
}

int hipInit(unsigned flags) {
    return conclude(model->chip ? (int)cuInit(flags) : hipErrorNoDevice);
}

int hipGetDevice(int *ordinal) {
    *ordinal = *thread_device();
    return hipSuccess;
}

int hipSetDevice(int ordinal) {
    require(ordinal >= 0 && (size_t)ordinal < machine.gpus, "the GPU exists");
    *thread_device() = ordinal;
    return hipSuccess;
}

int hipGetDevicePropertiesR0600(hipDeviceProp_tR0600 *properties, int ordinal) {
    memset(properties, 0xff, sizeof *properties);
    snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s:sramecc+:xnack-",
             model->chip);
    AS(cuDeviceGetName, properties->name, sizeof properties->name, ordinal);
}

int hipDeviceGetAttribute(int *value, int which, int ordinal) {
    static const CUdevice_attribute same[] = {
        [hipDeviceAttributeMultiprocessorCount] = CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        [hipDeviceAttributeMaxSharedMemoryPerBlock] =
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        [hipDeviceAttributeVirtualMemoryManagementSupported] =
            CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED};
    require((size_t)which < COUNT_OF(same), "the stand-in knows the card's attribute");
    AS(cuDeviceGetAttribute, value, same[which], ordinal);
}

/* ---- Kernels ---- */

enum { MOST_KERNELS = 256 };

typedef struct module {
    size_t count;
    struct CUfunc_st functions[MOST_KERNELS];
} module;

/* The low byte of a code object's flags names its chip. */
int hipModuleLoadData(void **loaded, const void *image) {
    Elf64_Ehdr header;
    memcpy(&header, image, sizeof header);
    require(header.e_machine == EM_AMDGPU && header.e_type == ET_DYN, "a module is a code object");
    if ((header.e_flags & 0xff) != model->chip_number)
        return conclude(hipErrorNoBinaryForGpu);
    CUresult fate = enter(true);
    if (fate == CUDA_SUCCESS)
        *loaded = make_object(sizeof(module));
    AS(leave, fate);
}

static void run_on_waves(const ptx_launch *launch) {
    waves_launch((const waves_kernel *)launch->kernel, launch->blocks, launch->threads,
                 launch->shared_bytes, launch->arguments);
}

int hipModuleGetFunction(void **function, void *loaded, const char *name) {
    module *self = loaded;
    const waves_kernel *kernel = waves_find_kernel(name);
    if (!kernel)
        return conclude(hipErrorNotFound);
    CUresult fate = enter(false);
    require(self->count < MOST_KERNELS, "a module has only so many kernels");
    self->functions[self->count] =
        (struct CUfunc_st){kernel, kernel->argument_bytes, run_on_waves, current_gpu(),
                           .shared_bytes = (int)(model->shared_kib * KIB)};
    *function = &self->functions[self->count++];
    AS(leave, fate);
}

int hipModuleLaunchKernel(void *kernel, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                          unsigned threads_x, unsigned threads_y, unsigned threads_z,
                          unsigned shared_bytes, void *stream, void **arguments, void **extra) {
    require((uint64_t)blocks_x * threads_x <= UINT32_MAX, "a grid has fewer than 2^32 threads");
    CUlaunchConfig shape = {blocks_x,  blocks_y,  blocks_z,     threads_x,
                            threads_y, threads_z, shared_bytes, .hStream = stream};
    AS(cuLaunchKernelEx, &shape, kernel, arguments, extra);
}

/* ---- Memory ---- */

int hipMemMap(void *address, size_t bytes, size_t offset, void *memory, unsigned long long flags) {
    CUresult result = cuMemMap(AT(address), bytes, offset, AT(memory), flags);
    return conclude(result == CUDA_ERROR_OUT_OF_MEMORY ? hipErrorOutOfMemory : hipSuccess);
}

int hipMemSetAccess(void *address, size_t bytes, const memory_access *access, size_t count) {
    lock();
    int owner = gpu_of(address);
    unlock();
    if (owner < 0)
        return conclude(hipErrorInvalidValue);
    AS(cuMemSetAccess, AT(address), bytes, (const CUmemAccessDesc *)access, count);
}

/* /proc/self/maps shows what is left, by its file's name. */
int hipMemUnmap(void *address, size_t bytes) {
    CUresult result = cuMemUnmap(AT(address), bytes);
    int file = memfd_create(FAKE_KEPT_MEMORY, MFD_CLOEXEC);
    require(file >= 0 && ftruncate(file, (off_t)bytes) == 0 &&
                mmap(address, bytes, PROT_NONE, MAP_FIXED | MAP_SHARED, file, 0) == address,
            "the host has memory");
    close(file);
    return conclude((int)result);
}

int hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *address) {
    _Static_assert(hipMemoryTypeHost == (int)CU_MEMORYTYPE_HOST &&
                       hipMemoryTypeDevice == (int)CU_MEMORYTYPE_DEVICE,
                   "the types of memory");
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    AS(cuPointerGetAttributes, 2, asked, (void *[]){&attributes->type, &attributes->device},
       AT(address));
}

int hipMemcpy(void *to, const void *from, size_t bytes, int kind) {
    require(kind == hipMemcpyDefault, "a copy's addresses give its direction");
    AS(cuMemcpy, AT(to), AT(from), bytes);
}

int hipMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream) {
    require(kind == hipMemcpyDefault, "a copy's addresses give its direction");
    AS(cuMemcpyAsync, AT(to), AT(from), bytes, stream);
}

int hipMemcpyPeerAsync(void *to, int target, const void *from, int source, size_t bytes,
                       void *stream) {
    AS(cuMemcpyPeerAsync, AT(to), context_of_gpu(target), AT(from), context_of_gpu(source), bytes,
       stream);
}

int hipIpcOpenMemHandle(void **address, ipc_handle handle, unsigned flags) {
    CUipcMemHandle same;
    memcpy(&same, &handle, sizeof same);
    AS(cuIpcOpenMemHandle, (void *)address, same, flags);
}

int hipIpcOpenEventHandle(gpu_event **event, ipc_handle handle) {
    CUipcEventHandle same;
    memcpy(&same, &handle, sizeof same);
    AS(cuIpcOpenEventHandle, (void *)event, same);
}

/* ---- The calls that differ from CUDA's only in their names and types ---- */

#define ANY(pointer) ((void *)(pointer))

/* clang-format off */
int hipGetDeviceCount(int *count) { AS(cuDeviceGetCount, count); }
int hipDeviceGet(int *device, int ordinal) { AS(cuDeviceGet, device, ordinal); }
int hipDeviceGetUuid(void *identity, int device) { AS(cuDeviceGetUuid, identity, device); }
int hipDeviceSynchronize(void) { return conclude((int)cuCtxSynchronize()); }
int hipModuleUnload(void *loaded) { AS(cuModuleUnload, loaded); }
int hipMemGetInfo(size_t *left, size_t *total) { AS(cuMemGetInfo, left, total); }
int hipMemGetAllocationGranularity(size_t *bytes, const allocation_kind *kind, int option) {
    AS(cuMemGetAllocationGranularity, bytes, ANY(kind), (CUmemAllocationGranularity_flags)option);
}
int hipMemAddressReserve(void **address, size_t bytes, size_t alignment, void *wished,
                         unsigned long long flags) {
    AS(cuMemAddressReserve, ANY(address), bytes, alignment, AT(wished), flags);
}
int hipMemAddressFree(void *address, size_t bytes) { AS(cuMemAddressFree, AT(address), bytes); }
int hipMemCreate(void **memory, size_t bytes, const allocation_kind *kind,
                 unsigned long long flags) {
    AS(cuMemCreate, ANY(memory), bytes, ANY(kind), flags);
}
int hipMemRelease(void *memory) { AS(cuMemRelease, AT(memory)); }
int hipHostMalloc(void **host, size_t bytes, unsigned flags) {
    AS(cuMemHostAlloc, host, bytes, flags);
}
int hipHostFree(void *host) { AS(cuMemFreeHost, host); }
int hipHostRegister(void *host, size_t bytes, unsigned flags) {
    AS(cuMemHostRegister, host, bytes, flags);
}
int hipHostUnregister(void *host) { AS(cuMemHostUnregister, host); }
int hipMemsetD8Async(void *to, unsigned char value, size_t bytes, gpu_stream *stream) {
    AS(cuMemsetD8Async, AT(to), value, bytes, ANY(stream));
}
int hipMemGetAddressRange(void **base, size_t *bytes, void *address) {
    AS(cuMemGetAddressRange, ANY(base), bytes, AT(address));
}
int hipIpcCloseMemHandle(void *address) { AS(cuIpcCloseMemHandle, AT(address)); }
int hipStreamCreateWithFlags(gpu_stream **stream, unsigned flags) {
    AS(cuStreamCreate, ANY(stream), flags);
}
int hipStreamDestroy(gpu_stream *stream) { AS(cuStreamDestroy, ANY(stream)); }
int hipStreamSynchronize(gpu_stream *stream) { AS(cuStreamSynchronize, ANY(stream)); }
int hipStreamQuery(gpu_stream *stream) { AS(cuStreamQuery, ANY(stream)); }
int hipStreamWaitEvent(gpu_stream *stream, gpu_event *event, unsigned flags) {
    AS(cuStreamWaitEvent, ANY(stream), ANY(event), flags);
}
int hipEventCreateWithFlags(gpu_event **event, unsigned flags) {
    AS(cuEventCreate, ANY(event), flags);
}
int hipEventDestroy(gpu_event *event) { AS(cuEventDestroy, ANY(event)); }
int hipEventRecord(gpu_event *event, gpu_stream *stream) {
    AS(cuEventRecord, ANY(event), ANY(stream));
}
int hipEventSynchronize(gpu_event *event) { AS(cuEventSynchronize, ANY(event)); }
int hipEventQuery(gpu_event *event) { AS(cuEventQuery, ANY(event)); }
int hipStreamBeginCapture(gpu_stream *stream, int mode) {
    AS(cuStreamBeginCapture, ANY(stream), (CUstreamCaptureMode)mode);
}
int hipStreamEndCapture(gpu_stream *stream, void **capture) {
    AS(cuStreamEndCapture, ANY(stream), ANY(capture));
}
int hipGraphDestroy(void *capture) { AS(cuGraphDestroy, capture); }
int hipGraphInstantiateWithFlags(gpu_graph **graph, void *capture, unsigned long long flags) {
    AS(cuGraphInstantiate, ANY(graph), capture, flags);
}
int hipGraphUpload(gpu_graph *graph, gpu_stream *stream) {
    AS(cuGraphUpload, ANY(graph), ANY(stream));
}
int hipGraphLaunch(gpu_graph *graph, gpu_stream *stream) {
    AS(cuGraphLaunch, ANY(graph), ANY(stream));
}
int hipGraphExecDestroy(gpu_graph *graph) { AS(cuGraphExecDestroy, ANY(graph)); }
/* clang-format on */
