/* Streams, and the copies, kernels and graphs that wait in them. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "parts.h"

typedef enum task_kind { COPY, FILL, KERNEL, GRAPH, EVENT, CALLBACK } task_kind;

typedef struct task {
    task_kind kind;
    void *to; /* or an event, or a callback's context */
    const void *from;
    size_t bytes; /* or of a kernel's argument */
    int value;
    ptx_launch launch;
    CUgraphExec graph;
    bool (*advance)(void *context, bool dropped);
    struct task *next;
    _Alignas(16) char argument[];
} task;

typedef struct task_list {
    task *first, **end;
} task_list;

struct CUgraph_st {
    task_list kernels;
};

struct CUgraphExec_st {
    int gpu;
    task_list kernels;
    size_t queued;
};

struct CUstream_st {
    int gpu;
    task_list waiting;
    size_t callbacks;
    CUgraph capturing;
    CUstream next;
};

struct CUevent_st {
    CUstream queued_in; /* or NULL, once it has been passed */
    bool keeps_time;
    double passed; /* by the host's clock */
};

static CUstream streams;

static task *append(task_list *list, task added) {
    task *made = malloc(sizeof *made + (added.kind == KERNEL ? added.bytes : 0));
    require(made, "the host has memory");
    *made = added;
    made->next = NULL;
    if (added.kind == KERNEL)
        made->launch.arguments = memcpy(made->argument, added.launch.arguments, added.bytes);
    *(list->first ? list->end : &list->first) = made;
    list->end = &made->next;
    return made;
}

static void remove_first(task_list *list) {
    task *gone = list->first;
    list->first = gone->next;
    free(gone);
}

static void queue(CUstream stream, task added) {
    require(!stream->capturing || added.kind == KERNEL, "a graph holds only kernels");
    append(stream->capturing ? &stream->capturing->kernels : &stream->waiting, added);
}

static void require_own(CUstream stream) {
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
        run_kernel(&work->launch);
    } else {
        for (const task *each = work->graph->kernels.first; each; each = each->next)
            run_kernel(&each->launch);
    }
}

/* Gets as far as it can, or just past `goal`. A stream that has failed drops its work. */
static void advance(CUstream stream, bool dropped, CUevent goal) {
    for (task *work; (work = stream->waiting.first) && (!goal || goal->queued_in);
         remove_first(&stream->waiting)) {
        if (work->kind == EVENT) {
            ((CUevent)work->to)->queued_in = NULL;
            ((CUevent)work->to)->passed = clock_seconds();
        } else if (work->kind == CALLBACK) {
            if (!work->advance(work->to, dropped))
                return;
            stream->callbacks--;
            free(work->to);
        } else if (!dropped) {
            run(work);
        }
        if (work->kind == GRAPH)
            work->graph->queued--;
    }
}

/* Says whether it is done. Streams that it may be waiting for go on meanwhile. */
static bool try_to_finish(CUstream stream, bool dropped) {
    require(!stream->capturing, "nobody waits for a stream that is being captured");
    if (!stream->waiting.first)
        return true;
    open_device_memory(true);
    advance(stream, dropped, NULL);
    for (CUstream other = streams; other && stream->waiting.first; other = other->next)
        if (other->callbacks > 0)
            advance(other, false, NULL);
    open_device_memory(false);
    return !stream->waiting.first;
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
    free_object(stream);
    return leave(fate);
}

CUresult cuStreamSynchronize(CUstream stream) {
    CUresult fate = enter(false);
    require_own(stream);
    counts.waits++;
    finish(stream, fate != CUDA_SUCCESS);
    return leave(fate);
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    return leave(try_to_finish(stream, false) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER_OR_FAIL(false);
    require(flags == CU_EVENT_DEFAULT || flags == CU_EVENT_DISABLE_TIMING, "an event is plain");
    *event = make_object(sizeof **event);
    (*event)->keeps_time = flags == CU_EVENT_DEFAULT;
    return leave(CUDA_SUCCESS);
}

CUresult cuEventDestroy(CUevent event) {
    CUresult fate = enter(false);
    require(!event->queued_in, "an event is destroyed after it has been passed");
    free_object(event);
    return leave(fate);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    require(!event->queued_in, "an event is in one place at a time");
    queue(stream, (task){.kind = EVENT, .to = event});
    event->queued_in = stream;
    return leave(CUDA_SUCCESS);
}

CUresult cuEventSynchronize(CUevent event) {
    CUresult fate = enter(false);
    counts.waits++;
    open_device_memory(true);
    if (event->queued_in)
        advance(event->queued_in, fate != CUDA_SUCCESS, event);
    open_device_memory(false);
    require(!event->queued_in, "nobody waits for an event behind another rank");
    return leave(fate);
}

/* Another process's event is a shared-memory file, named by its handle. It has been passed if the
 * file is not empty. */
CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle handle) {
    ENTER_OR_FAIL(false);
    handle.reserved[sizeof handle.reserved - 1] = '\0';
    int file = current_gpu() >= 0 ? shm_open(handle.reserved, O_RDONLY, 0) : -1;
    if (file < 0)
        return leave(CUDA_ERROR_INVALID_HANDLE);
    *event = make_object(sizeof **event);
    (*event)->passed = lseek(file, 0, SEEK_END) > 0 ? clock_seconds() : 0;
    close(file);
    return leave(CUDA_SUCCESS);
}

CUresult cuEventQuery(CUevent event) {
    ENTER_OR_FAIL(false);
    return leave(event->passed > 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    ENTER_OR_FAIL(false);
    require(start->keeps_time && end->keeps_time && start->passed > 0 && end->passed > 0 &&
                !start->queued_in && !end->queued_in,
            "only events that keep time, and have been passed, are compared");
    *milliseconds = (float)((end->passed - start->passed) * 1000);
    return leave(CUDA_SUCCESS);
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
    queue(shape->hStream, (task){.kind = KERNEL,
                                 .bytes = ptx_argument_bytes(function->kernel),
                                 .launch = {.kernel = function->kernel,
                                            .blocks = shape->gridDimX,
                                            .threads = shape->blockDimX,
                                            .shared_bytes = shape->sharedMemBytes,
                                            .arguments = parameters[0],
                                            .is_early = shape->numAttrs > 0,
                                            .tensor_cores = model->tensor_cores}});
    return leave(CUDA_SUCCESS);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    require(!stream->capturing && mode != CU_STREAM_CAPTURE_MODE_GLOBAL,
            "a capture is the stream's only one, and forbids other threads nothing");
    stream->capturing = make_object(sizeof *stream->capturing);
    return leave(CUDA_SUCCESS);
}

static void free_graph(void *graph, task_list *kernels) {
    while (kernels->first)
        remove_first(kernels);
    free_object(graph);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    CUresult fate = enter(false);
    if (!stream->capturing)
        return leave(CUDA_ERROR_ILLEGAL_STATE);
    *graph = fate == CUDA_SUCCESS ? stream->capturing : NULL;
    if (!*graph)
        free_graph(stream->capturing, &stream->capturing->kernels);
    stream->capturing = NULL;
    return leave(fate);
}

CUresult cuGraphInstantiate(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    ENTER_OR_FAIL(false);
    require(graph && flags == 0, "a graph is instantiated plainly");
    *made = make_object(sizeof **made);
    (*made)->gpu = current_gpu();
    for (const task *each = graph->kernels.first; each; each = each->next)
        append(&(*made)->kernels, *each);
    counts.graphs_made++;
    return leave(CUDA_SUCCESS);
}

CUresult cuGraphDestroy(CUgraph graph) {
    CUresult fate = enter(false);
    free_graph(graph, &graph->kernels);
    return leave(fate);
}

CUresult cuGraphUpload(CUgraphExec graph, CUstream stream) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    require(graph->gpu == stream->gpu, "a graph goes to its own GPU");
    return leave(CUDA_SUCCESS);
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    require(graph && graph->gpu == stream->gpu, "a graph runs on its own GPU");
    const task *earlier = stream->waiting.first;
    while (earlier && earlier->kind != GRAPH)
        earlier = earlier->next;
    counts.graph_runs_ahead += earlier != NULL;
    queue(stream, (task){.kind = GRAPH, .graph = graph});
    graph->queued++;
    counts.graph_runs++;
    return leave(CUDA_SUCCESS);
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
    CUresult fate = enter(false);
    require(graph->queued == 0, "a graph is destroyed after it has run");
    free_graph(graph, &graph->kernels);
    return leave(fate);
}
