/* A stand-in for NCCL, built as libnccl.so.2 and librccl.so.1, between ranks that are threads of
 * one process. A send ends only when its receive has, and the stand-in driver's trouble reaches
 * these calls too.
 *
 * Groups can be captured in graphs. It holds them to these rules of NCCL 2.30, from its manual's
 * page on CUDA graphs, and from commDestroySync and ncclRegisterP2pIpcBuffer in its source:
 *
 *   - Both ends of a transfer are captured or neither is, and they launch the same capture.
 *   - One thread does not launch the graphs of two ranks, since a launch may block.
 *   - An abort waits until every graph that captured a transfer has been destroyed.
 *   - A captured transfer registers its memory with the peer, for as long as the graph lives. */
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include <nccl.h>

#include "parts.h"

/* nccl.h leaves their parameters open. */
ncclResult_t ncclGroupStart(void), ncclGroupEnd(void); /* NOLINT(*-redundant-declaration) */

typedef struct transfer {
    void *data;
    size_t bytes;
    int peer;
    bool sends, posted, done;
    size_t capture; /* which of its rank's captured groups it is in, from 1; or 0 */
} transfer;

typedef struct world {
    size_t arrived;
    bool has_gpu[MOST_FAKE_GPUS];
    transfer *offers[MOST_FAKE_GPUS][MOST_FAKE_GPUS]; /* [from][to] */
} world;

/* Queued groups may outlast theirs, so none is freed. The oldest is used again. */
enum { MOST_WORLDS = 16 };
static world worlds[MOST_WORLDS];
static size_t worlds_made;

static struct ncclComm {
    world *all;
    int rank, gpu;
    bool open;
    size_t captures, live_captures;
    bool has_launched;
    pthread_t launcher;
} members[MOST_WORLDS][MOST_FAKE_GPUS];

typedef struct group {
    graph_node node;
    ncclComm_t member;
    CUstream stream;
    size_t count;
    transfer list[4 * MOST_FAKE_GPUS];
} group;

static _Thread_local group *gathering;

static ncclResult_t conclude(CUresult fate) {
    return leave(fate) == CUDA_SUCCESS ? ncclSuccess : ncclSystemError;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclSuccess ? "no error" : "a planned failure";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *key) {
    CUresult fate = enter(false);
    note_threads();
    size_t index = worlds_made++ % MOST_WORLDS;
    worlds[index] = (world){0};
    memset(key->internal, (int)index + 1, sizeof key->internal);
    return conclude(fate);
}

ncclResult_t ncclCommInitRank(ncclComm_t *member, int count, ncclUniqueId key, int rank) {
    CUresult fate = enter(false);
    note_threads();
    int index = key.internal[sizeof key.internal - 1] - 1;
    require(index >= 0 && index < MOST_WORLDS, "every rank has the one key");
    world *all = &worlds[index];
    require(!all->has_gpu[current_gpu()], "no two ranks have the same GPU");
    all->has_gpu[current_gpu()] = true;
    for (all->arrived++; all->arrived < (size_t)count; lock()) {
        unlock();
        sched_yield();
    }
    *member = &members[index][rank];
    **member = (struct ncclComm){all, rank, current_gpu(), .open = fate == CUDA_SUCCESS};
    counts.objects += (*member)->open;
    return conclude(fate);
}

ncclResult_t ncclCommAbort(ncclComm_t member) {
    CUresult fate = enter(false);
    require(member->open, "a communicator is left once");
    require(member->live_captures == 0, "graphs are destroyed before their communicator is left");
    member->open = false;
    memset(member->all->offers[member->rank], 0, sizeof *member->all->offers);
    counts.objects--;
    return conclude(fate);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t member, ncclResult_t *result) {
    CUresult fate = enter(false);
    require(member && member->open, "a communicator is open while it is used");
    *result = ncclSuccess;
    return conclude(fate);
}

static void try_transfer(ncclComm_t member, transfer *own) {
    transfer **offer = own->sends ? &member->all->offers[member->rank][own->peer]
                                  : &member->all->offers[own->peer][member->rank];
    if (own->sends && !own->posted && !*offer) {
        *offer = own;
        own->posted = true;
    } else if (!own->sends && *offer) {
        require((*offer)->bytes == own->bytes, "a send and its receive are equally long");
        require((*offer)->capture == own->capture, "a send and its receive have the same capture");
        memcpy(own->data, (*offer)->data, own->bytes);
        counts.bytes_by_network += own->bytes;
        (*offer)->done = own->done = true;
        *offer = NULL;
    }
}

static bool advance_group(void *context, bool dropped) {
    group *self = context;
    require(!dropped || !self->member->open, "transfers are aborted before they are waited for");
    bool done = true;
    for (transfer *each = self->list; each < self->list + self->count; each++) {
        if (each->done)
            continue;
        require(place_of(each->data, each->bytes) == DEVICE, "NCCL carries device memory");
        if (self->member->open && !network_is_down())
            try_transfer(self->member, each);
        else if (!self->member->open && !each->sends) /* an abort leaves anything there */
            memset(each->data, 0x7f, each->bytes);
        done &= each->done || !self->member->open;
    }
    return done;
}

static void launch_captured(graph_node *node, CUstream stream) {
    group *launched = malloc(sizeof *launched);
    require(launched, "the host has memory");
    *launched = *(group *)node;
    ncclComm_t member = launched->member, first = member - member->rank;
    member->has_launched = true;
    member->launcher = pthread_self();
    for (ncclComm_t other = first; other < first + member->all->arrived; other++)
        require(other == member || !other->has_launched ||
                    !pthread_equal(other->launcher, member->launcher),
                "each rank's graphs are launched by a thread of its own");
    queue_callback(stream, advance_group, launched);
}

static void destroy_captured(graph_node *node) {
    group *self = (group *)node;
    for (transfer *each = self->list; each < self->list + self->count; each++)
        register_mapping(each->data, -1);
    self->member->live_captures--;
    free(self);
}

static void capture(group *self) {
    self->member->captures++;
    self->member->live_captures++;
    for (transfer *each = self->list; each < self->list + self->count; each++) {
        each->capture = self->member->captures;
        register_mapping(each->data, 1);
    }
    self->node = (graph_node){.launch = launch_captured, .destroy = destroy_captured};
    capture_node(self->stream, &self->node);
}

ncclResult_t ncclGroupStart(void) {
    CUresult fate = enter(false);
    require(!gathering, "groups are not nested");
    gathering = fate == CUDA_SUCCESS ? calloc(1, sizeof *gathering) : NULL;
    return conclude(fate);
}

static ncclResult_t add(ncclComm_t member, CUstream stream, ncclDataType_t type, transfer added) {
    CUresult fate = enter_call(added.sends ? "ncclSend" : "ncclRecv", false);
    require(gathering && type == ncclUint8, "bytes travel in a group");
    require(member && member->open && member->gpu == current_gpu(), "the communicator is usable");
    gathering->member = member;
    gathering->stream = stream;
    if (fate == CUDA_SUCCESS)
        gathering->list[gathering->count++] = added;
    return conclude(fate);
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t member, cudaStream_t stream) {
    return add(member, stream, type, (transfer){(void *)data, count, peer, .sends = true});
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t member,
                      cudaStream_t stream) {
    return add(member, stream, type, (transfer){data, count, peer, .sends = false});
}

ncclResult_t ncclGroupEnd(void) {
    CUresult fate = enter(false);
    require(gathering, "a group ends after it starts");
    if (fate != CUDA_SUCCESS || gathering->count == 0)
        free(gathering);
    else if (is_capturing(gathering->stream))
        capture(gathering);
    else
        queue_callback(gathering->stream, advance_group, gathering);
    gathering = NULL;
    return conclude(fate);
}
