/* Events: places in a stream that the host, or another stream, waits for. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "streams.h"

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER_OR_FAIL(false);
    require(flags == CU_EVENT_DEFAULT || flags == CU_EVENT_DISABLE_TIMING, "an event is plain");
    *event = make_object(sizeof **event);
    (*event)->keeps_time = flags == CU_EVENT_DEFAULT;
    return leave(CUDA_SUCCESS);
}

CUresult cuEventDestroy(CUevent event) {
    CUresult fate = enter(false);
    require(event->records == 0, "an event is destroyed after it has been passed");
    free_object(event);
    return leave(fate);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    queue(stream, (task){.kind = EVENT, .to = event});
    event->records++;
    event->stream = stream;
    event->place = stream->queued;
    return leave(CUDA_SUCCESS);
}

/* A later record of the event does not change what is waited for. */
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    require(flags == 0 && event->stream, "a stream waits plainly, for a recorded event");
    queue(stream, (task){.kind = WAIT, .to = event->stream, .bytes = event->place});
    stream->followed = event->stream;
    stream->followed_to = event->place;
    return leave(CUDA_SUCCESS);
}

static bool try_to_pass(CUevent event, bool dropped) {
    return event->records == 0 || try_to_reach(event->stream, dropped, event->place);
}

CUresult cuEventSynchronize(CUevent event) {
    CUresult fate = enter(false);
    counts.waits++;
    require(try_to_pass(event, fate != CUDA_SUCCESS), "a wait for another rank has a time limit");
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
    if (event->stream)
        return leave(end_of_poll(try_to_pass(event, false)));
    return leave(event->passed > 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    ENTER_OR_FAIL(false);
    require(start->keeps_time && end->keeps_time && start->passed > 0 && end->passed > 0 &&
                start->records == 0 && end->records == 0,
            "only events that keep time, and have been passed, are compared");
    *milliseconds = (float)((end->passed - start->passed) * 1000);
    return leave(CUDA_SUCCESS);
}
