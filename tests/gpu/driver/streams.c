/* Streams, and the copies and kernels that wait in them. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "streams.h"

static CUstream streams;

void append(task_list *list, task added) {
    task *made = malloc(sizeof *made + (added.kind == KERNEL ? added.bytes : 0));
    require(made, "the host has memory");
    *made = added;
    made->next = NULL;
    if (added.kind == KERNEL)
        made->launch.arguments = memcpy(made->argument, added.launch.arguments, added.bytes);
    *(list->first ? list->end : &list->first) = made;
    list->end = &made->next;
}

void remove_first(task_list *list) {
    task *gone = list->first;
    list->first = gone->next;
    free(gone);
}

void queue(CUstream stream, task added) {
    bool is_kernel = added.kind == KERNEL;
    require(!stream->capturing || is_kernel || added.kind == NODE,
            "a graph holds only kernels, and NCCL's transfers");
    require(!is_kernel || !added.launch.is_early || !stream->follows_transfer,
            "an early launch follows a kernel, and not a transfer");
    stream->follows_transfer = added.kind == NODE || added.kind == CALLBACK || added.kind == WAIT;
    append(stream->capturing ? &stream->capturing->nodes : &stream->waiting, added);
    stream->queued += !stream->capturing;
}

void require_own(CUstream stream) {
    require(stream && stream->gpu == current_gpu(), "a stream is used in its own context");
}

static void copy_now(void *to, const void *from, size_t bytes) {
    place target = place_of(to, bytes), source = place_of(from, bytes);
    counts.bytes_to_device += target == DEVICE && source != DEVICE ? bytes : 0;
    counts.bytes_to_host += target != DEVICE && source == DEVICE ? bytes : 0;
    memcpy(to, from, bytes);
}

static void run(const task *work) {
    if (work->kind == COPY) {
        copy_now(work->to, work->from, work->bytes);
    } else if (work->kind == FILL) {
        require(place_of(work->to, work->bytes) == DEVICE, "only device memory is filled");
        memset(work->to, work->value, work->bytes);
    } else if (work->kind == KERNEL) {
        work->run(&work->launch);
    }
}

static bool advance(CUstream stream, bool dropped, size_t goal);

/* Gives false if it must wait for another stream. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static bool try_task(CUstream stream, task *work, bool dropped) {
    if (work->kind == WAIT)
        return advance(work->to, dropped, work->bytes);
    if (work->kind == CALLBACK) {
        if (!work->advance(work->to, dropped))
            return false;
        stream->callbacks--;
        free(work->to);
    } else if (work->kind == EVENT) {
        ((CUevent)work->to)->records--;
        ((CUevent)work->to)->passed = clock_seconds();
    } else if (!dropped) {
        run(work);
    }
    return true;
}

/* Says whether it has done its first `goal` tasks. A stream that has failed drops its work. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static bool advance(CUstream stream, bool dropped, size_t goal) {
    for (; stream->done < goal; stream->done++) {
        if (!try_task(stream, stream->waiting.first, dropped))
            return false;
        remove_first(&stream->waiting);
    }
    return true;
}

bool try_to_reach(CUstream stream, bool dropped, size_t goal) {
    if (stream->done >= goal)
        return true;
    open_device_memory(true);
    bool reached = advance(stream, dropped, goal);
    for (CUstream other = streams; other && !reached; other = other->next)
        if (other != stream && other->callbacks > 0)
            advance(other, false, other->queued);
    open_device_memory(false);
    return reached;
}

static bool try_to_finish(CUstream stream, bool dropped) {
    require(!stream->capturing, "nobody waits for a stream that is being captured");
    return try_to_reach(stream, dropped, stream->queued);
}

static void finish(CUstream stream, bool dropped) {
    require(try_to_finish(stream, dropped), "a wait for another rank has a time limit");
}

void finish_gpu(int gpu) {
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->gpu == gpu)
            try_to_finish(stream, false);
}

void queue_callback(CUstream stream, bool (*step)(void *context, bool dropped), void *context) {
    require_own(stream);
    queue(stream, (task){.kind = CALLBACK, .to = context, .advance = step});
    stream->callbacks++;
    stream->last_callback = stream->queued;
}

void queue_copy(CUstream stream, void *to, const void *from, size_t bytes) {
    queue(stream, (task){.kind = COPY, .to = to, .from = from, .bytes = bytes});
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER_OR_FAIL(false);
    require(flags == CU_STREAM_NON_BLOCKING, "a stream does not wait for the default one");
    *stream = make_object(sizeof **stream);
    **stream = (struct CUstream_st){.gpu = current_gpu(), .next = streams};
    streams = *stream;
    return leave(CUDA_SUCCESS);
}

CUresult cuStreamDestroy(CUstream stream) {
    CUresult fate = enter(false);
    finish(stream, false);
    CUstream *link = &streams;
    while (*link != stream)
        link = &(*link)->next;
    *link = stream->next;
    for (CUstream other = streams; other; other = other->next)
        other->followed = other->followed == stream ? NULL : other->followed;
    free_object(stream);
    return leave(fate);
}

CUresult cuStreamSynchronize(CUstream stream) {
    CUresult fate = enter(false);
    require_own(stream);
    counts.waits++;
    for (CUstream other = streams; other; other = other->next)
        counts.waits_beside_transfers +=
            other != stream && other->gpu == stream->gpu && other->callbacks > 0;
    finish(stream, fate != CUDA_SUCCESS);
    return leave(fate);
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    return leave(end_of_poll(try_to_finish(stream, false)));
}

static void require_reach(CUdeviceptr to, CUdeviceptr from) {
    int target = gpu_of(as_pointer(to)), source = gpu_of(as_pointer(from));
    require((target < 0 || target == current_gpu()) && (source < 0 || source == current_gpu()),
            "only a peer copy reaches memory that another GPU has mapped");
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    ENTER_OR_FAIL(false);
    require_reach(to, from);
    open_device_memory(current_gpu() >= 0);
    copy_now(as_pointer(to), as_pointer(from), bytes);
    open_device_memory(false);
    return leave(CUDA_SUCCESS);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    require_reach(to, from);
    require(place_of(as_pointer(to), bytes) != PAGEABLE &&
                place_of(as_pointer(from), bytes) != PAGEABLE,
            "a queued copy has no pageable memory, which would be slow and would wait");
    queue_copy(stream, as_pointer(to), as_pointer(from), bytes);
    return leave(CUDA_SUCCESS);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source,
                           size_t bytes, CUstream stream) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    require(gpu_of(as_pointer(to)) == gpu_of_context(target) &&
                gpu_of(as_pointer(from)) == gpu_of_context(source),
            "a peer copy names the context of each end");
    queue_copy(stream, as_pointer(to), as_pointer(from), bytes);
    return leave(CUDA_SUCCESS);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    queue(stream, (task){.kind = FILL, .to = as_pointer(to), .value = value, .bytes = bytes});
    return leave(CUDA_SUCCESS);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *shape, CUfunction function, void **parameters,
                          void **extra) {
    ENTER_OR_FAIL(false);
    require_own(shape->hStream);
    require(function->gpu == current_gpu(), "a kernel runs in its own context");
    require(shape->gridDimX > 0 && shape->gridDimX <= INT32_MAX &&
                shape->gridDimY * shape->gridDimZ * shape->blockDimY * shape->blockDimZ == 1,
            "a launch has a shape");
    require(shape->sharedMemBytes <= (unsigned)function->shared_bytes,
            "a kernel has been allowed its shared memory");
    require(shape->numAttrs == 0 || model->capability >= 90, "an early launch needs sm_90");
    require(parameters && !extra, "a kernel's one argument is given by its address");
    counts.early_launches += shape->numAttrs;
    CUstream side = shape->hStream->followed;
    counts.launches_beside_transfers += side && side->last_callback > shape->hStream->followed_to;
    queue(shape->hStream, (task){.kind = KERNEL,
                                 .bytes = function->argument_bytes,
                                 .run = function->run,
                                 .launch = {.kernel = function->kernel,
                                            .blocks = shape->gridDimX,
                                            .threads = shape->blockDimX,
                                            .shared_bytes = shape->sharedMemBytes,
                                            .arguments = parameters[0],
                                            .is_early = shape->numAttrs > 0,
                                            .tensor_cores = model->tensor_cores}});
    return leave(CUDA_SUCCESS);
}
