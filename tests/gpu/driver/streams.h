/* What streams.c, events.c and graphs.c share. */
#ifndef BERTH_TESTS_GPU_DRIVER_STREAMS_H
#define BERTH_TESTS_GPU_DRIVER_STREAMS_H

#include "parts.h"

/* A launch of a graph queues its tasks, and then a GRAPH_END. A NODE is only in a graph. */
typedef enum task_kind { COPY, FILL, KERNEL, EVENT, WAIT, CALLBACK, NODE, GRAPH_END } task_kind;

typedef struct task {
    task_kind kind;
    void *to; /* or an event, the stream that is waited for, a callback's context, or a node */
    const void *from;
    size_t bytes; /* or of a kernel's argument; or the tasks that are waited for */
    int value;
    ptx_launch launch;
    void (*run)(const ptx_launch *launch);
    bool (*advance)(void *context, bool dropped);
    struct task *next;
    _Alignas(16) char argument[];
} task;

typedef struct task_list {
    task *first, **end;
} task_list;

struct CUgraph_st {
    task_list nodes;
};

/* A place in a stream is the number of tasks up to there. */
struct CUstream_st {
    int gpu;
    task_list waiting;
    size_t queued, done;
    size_t callbacks, last_callback;
    CUstream followed; /* the stream that it last waited for, */
    size_t followed_to;
    bool follows_transfer;
    CUgraph capturing;
    CUstream next;
};

struct CUevent_st {
    size_t records; /* that have yet to be passed */
    CUstream stream;
    size_t place; /* of the latest */
    bool keeps_time;
    double passed; /* by the host's clock */
};

void append(task_list *list, task added);
void remove_first(task_list *list);
void require_own(CUstream stream);
void queue(CUstream stream, task added);

/* Says whether the stream has got to that place. Those that it may be waiting for go on meanwhile.
 */
bool try_to_reach(CUstream stream, bool dropped, size_t goal);

/* Polling until something is done counts as one wait. */
static inline CUresult end_of_poll(bool is_done) {
    counts.waits += is_done;
    return is_done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

#endif
