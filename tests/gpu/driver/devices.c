/* GPUs and their contexts, and the failing of calls. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "parts.h"

fake_machine machine;
const card *model;
fake_counts counts;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static fake_trouble trouble;
static const char *troubled_call;
static size_t calls_spared;

struct CUctx_st {
    size_t holders;
};

static struct CUctx_st contexts[MOST_FAKE_GPUS];
static _Thread_local CUcontext stack[4];
static _Thread_local size_t depth;

__attribute__((constructor)) static void read_environment(void) {
    const char *gpus = getenv("FAKE_GPUS"), *size = getenv("FAKE_GPU_MIB");
    fake_set_machine(&(fake_machine){.gpus = gpus ? strtoul(gpus, NULL, 10) : 0,
                                     .gpu_bytes = (size ? strtoul(size, NULL, 10) : 8192) << 20,
                                     .card = getenv("FAKE_CARD")});
}

int driver_version(void) {
    return machine.driver_version ? (int)machine.driver_version : CUDA_VERSION;
}

void lock(void) {
    pthread_mutex_lock(&mutex);
}

void unlock(void) {
    pthread_mutex_unlock(&mutex);
}

void break_rule(const char *rule) {
    fprintf(stderr, "A rule of the driver is broken: %s\n", rule);
    abort();
}

void *make_object(size_t bytes) {
    void *object = calloc(1, bytes);
    require(object, "the host has memory");
    counts.objects++;
    return object;
}

void free_object(void *object) {
    counts.objects--;
    free(object);
}

bool network_is_down(void) {
    return trouble == TROUBLE_NETWORK_DOWN;
}

CUresult enter_call(const char *name, bool takes_memory) {
    lock();
    counts.calls++;
    if (trouble == TROUBLE_NONE || network_is_down() ||
        (trouble == TROUBLE_NO_MEMORY && !takes_memory) ||
        (troubled_call && strcmp(name, troubled_call) != 0))
        return CUDA_SUCCESS;
    if (calls_spared > 0) {
        calls_spared--;
        return CUDA_SUCCESS;
    }
    CUresult result = trouble == TROUBLE_NO_MEMORY      ? CUDA_ERROR_OUT_OF_MEMORY
                      : trouble == TROUBLE_OLD_COMPILER ? CUDA_ERROR_UNSUPPORTED_PTX_VERSION
                                                        : CUDA_ERROR_ILLEGAL_ADDRESS;
    trouble = trouble == TROUBLE_FOR_GOOD ? trouble : TROUBLE_NONE;
    troubled_call = NULL;
    counts.failures++;
    return result;
}

CUresult leave(CUresult result) {
    unlock();
    return result;
}

void fake_set_machine(const fake_machine *wanted) {
    lock();
    machine = *wanted;
    model = card_named(wanted->card);
    unlock();
}

void fake_get_counts(fake_counts *now) {
    lock();
    *now = counts;
    unlock();
}

void fake_set_trouble(fake_trouble kind, const char *name, size_t spared) {
    lock();
    trouble = kind;
    troubled_call = name;
    calls_spared = spared;
    unlock();
}

int gpu_of_context(CUcontext context) {
    return (int)(context - contexts);
}

CUcontext context_of_gpu(int gpu) {
    return &contexts[gpu];
}

int *thread_device(void) {
    static _Thread_local int device;
    return &device;
}

int current_gpu(void) {
    if (model->chip && depth == 0)
        return *thread_device();
    require(depth > 0 && stack[depth - 1]->holders > 0, "the calling thread has a context");
    return gpu_of_context(stack[depth - 1]);
}

void note_threads(void) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    counts.unmasked_thread_starts += !sigismember(&blocked, SIGTERM);
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
            : error == CUDA_ERROR_NO_DEVICE   ? "no device"
                                              : "a planned failure";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    ENTER_OR_FAIL(false);
    *version = driver_version();
    return leave(CUDA_SUCCESS);
}

CUresult cuInit(unsigned flags) {
    ENTER_OR_FAIL(false);
    require(flags == 0, "cuInit has no flags");
    note_threads();
    return leave(machine.gpus > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE);
}

CUresult cuDeviceGetCount(int *count) {
    ENTER_OR_FAIL(false);
    *count = (int)machine.gpus;
    return leave(CUDA_SUCCESS);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER_OR_FAIL(false);
    *device = ordinal;
    return leave((size_t)ordinal < machine.gpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE);
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    ENTER_OR_FAIL(false);
    require((size_t)device < machine.gpus, "the GPU exists");
    snprintf(name, (size_t)room, "a stand-in for the %s", model->name);
    return leave(CUDA_SUCCESS);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    ENTER_OR_FAIL(false);
    require((size_t)device < machine.gpus, "the GPU exists");
    *bytes = machine.gpu_bytes;
    return leave(CUDA_SUCCESS);
}

CUresult cuDeviceGetUuid(CUuuid *identity, CUdevice device) {
    ENTER_OR_FAIL(false);
    memset(identity->bytes, 'a', sizeof identity->bytes);
    identity->bytes[15] = (char)device;
    return leave(CUDA_SUCCESS);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    ENTER_OR_FAIL(false);
    require((size_t)device < machine.gpus, "the GPU exists");
    const struct {
        CUdevice_attribute which;
        unsigned value;
    } known[] = {{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, model->capability / 10},
                 {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, model->capability % 10},
                 {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, model->sm_count},
                 {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, model->shared_kib * 1024},
                 {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1}};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (known[i].which == which) {
            *value = (int)known[i].value;
            return leave(CUDA_SUCCESS);
        }
    break_rule("the stand-in knows the card's attribute");
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER_OR_FAIL(true);
    *context = &contexts[device];
    if (contexts[device].holders++ == 0)
        note_threads();
    counts.objects++;
    return leave(CUDA_SUCCESS);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    CUresult fate = enter(false);
    require(contexts[device].holders-- > 0, "a context is released as often as it was retained");
    counts.objects--;
    return leave(fate);
}

CUresult cuCtxPushCurrent(CUcontext context) {
    require(context && depth < sizeof stack / sizeof(CUcontext), "every push has its pop");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    require(depth > 0, "every pop has its push");
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER_OR_FAIL(false);
    *context = depth > 0 ? stack[depth - 1] : NULL;
    return leave(CUDA_SUCCESS);
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER_OR_FAIL(false);
    *device = current_gpu();
    return leave(CUDA_SUCCESS);
}

CUresult cuCtxSynchronize(void) {
    ENTER_OR_FAIL(false);
    finish_gpu(current_gpu());
    return leave(CUDA_SUCCESS);
}
