/* A stand-in for NCCL between Berth's ranks and a trainer in another process, for --nccl-library.
 * tests/python/support/trainer_gpu.py is the trainer's end, and listens on the abstract Unix socket
 * that the id names.
 *
 * A rank says hello, and is answered once all have. For each collective the trainer sends a header,
 * and then any bytes; the rank acknowledges them. Another version or count is an error. A trainer
 * that has gone is not: as over NVLink, the collective just never ends. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <nccl.h>

#include "parts.h"

enum { VERSION = 23007, HELLO = 0, BROADCAST = 1, ALL_REDUCE = 2 };

typedef struct header {
    uint64_t kind, rank;
    uint64_t number;     /* of bytes; in a hello, the version */
    uint64_t world_size; /* in a hello */
} header;

struct ncclComm {
    int socket, gpu;
    bool open, joined;
    bool launching; /* a non-blocking call has yet to queue its kernel */
    ncclResult_t failure;
    char warning[256];
    size_t queued;
    header hello;
    size_t hello_bytes;
};

typedef struct collective {
    ncclComm_t member;
    header wanted, sent;
    char *data;
    size_t header_bytes, data_bytes;
} collective;

static _Thread_local char last_warning[256];

static ncclResult_t conclude(ncclResult_t result) {
    leave(CUDA_SUCCESS);
    return result;
}

/* Says whether all has come. */
static bool take(ncclComm_t member, void *to, size_t *done, size_t bytes) {
    for (ssize_t got = 1; *done < bytes && got > 0; *done += got > 0 ? (size_t)got : 0)
        got = recv(member->socket, (char *)to + *done, bytes - *done, MSG_DONTWAIT);
    return *done == bytes;
}

ncclResult_t ncclGetVersion(int *version) {
    *version = VERSION;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclInvalidUsage ? "invalid usage" : "remote process exited or failed";
}

const char *ncclGetLastError(ncclComm_t member) {
    (void)member;
    return last_warning;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int count, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    enter(false);
    note_threads();
    ncclConfig_t usual = NCCL_CONFIG_INITIALIZER;
    require(config->magic == usual.magic && config->size >= offsetof(ncclConfig_t, cgaClusterSize),
            "a config has been initialized");
    require(config->version >= NCCL_VERSION(2, 14, 0) && config->blocking == 0,
            "a communicator that may have to be aborted while it connects is non-blocking");
    ncclComm_t member = *made = make_object(sizeof **made);
    *member = (struct ncclComm){.socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0),
                                .gpu = current_gpu(),
                                .open = true};
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strnlen(id.internal, sizeof address.sun_path - 1);
    memcpy(address.sun_path + 1, id.internal, length);
    header hello = {HELLO, (uint64_t)rank, VERSION, (uint64_t)count};
    if (connect(member->socket, (struct sockaddr *)&address,
                (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length)) != 0 ||
        send(member->socket, &hello, sizeof hello, MSG_NOSIGNAL) != sizeof hello) {
        snprintf(member->warning, sizeof member->warning, "socket: %s", strerror(errno));
        member->failure = ncclRemoteError;
    }
    return conclude(ncclInProgress);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t member, ncclResult_t *result) {
    enter(false);
    require(member && member->open, "a communicator is open while it is used");
    if (!member->joined && member->failure == ncclSuccess &&
        take(member, &member->hello, &member->hello_bytes, sizeof member->hello)) {
        member->joined = member->hello.number == VERSION;
        member->failure = member->joined ? ncclSuccess : ncclInvalidUsage;
        if (!member->joined)
            snprintf(member->warning, sizeof member->warning,
                     "Mismatched NCCL version detected : %d and %d", (int)member->hello.number,
                     VERSION);
    }
    bool is_busy = !member->joined || member->launching;
    *result = member->failure != ncclSuccess ? member->failure
              : is_busy                      ? ncclInProgress
                                             : ncclSuccess;
    memcpy(last_warning, member->warning, sizeof last_warning);
    member->launching = false;
    return conclude(ncclSuccess);
}

static void free_if_unused(ncclComm_t member) {
    if (!member->open && member->queued == 0)
        free_object(member);
}

ncclResult_t ncclCommAbort(ncclComm_t member) {
    enter(false);
    require(member->open && member->gpu == current_gpu(), "a communicator is left once");
    member->open = false;
    close(member->socket);
    free_if_unused(member);
    return conclude(ncclSuccess);
}

static bool try_collective(collective *self) {
    ncclComm_t member = self->member;
    if (member->failure != ncclSuccess ||
        !take(member, &self->sent, &self->header_bytes, sizeof self->sent))
        return false;
    if (memcmp(&self->sent, &self->wanted, sizeof self->sent) != 0) {
        member->failure = ncclRemoteError;
        snprintf(member->warning, sizeof member->warning,
                 "message truncated : receiving %zu bytes instead of %zu",
                 (size_t)self->sent.number, (size_t)self->wanted.number);
        return false;
    }
    require(place_of(self->data, self->wanted.number) == DEVICE, "NCCL carries device memory");
    if (!take(member, self->data, &self->data_bytes, self->wanted.number))
        return false;
    counts.bytes_by_network += self->wanted.number;
    send(member->socket, "", 1, MSG_NOSIGNAL);
    return true;
}

static bool advance(void *context, bool dropped) {
    collective *self = context;
    require(!dropped || !self->member->open, "a collective is aborted before it is waited for");
    if (self->member->open && !try_collective(self))
        return false;
    self->member->queued--;
    free_if_unused(self->member);
    return true;
}

static ncclResult_t launch(ncclComm_t member, header wanted, void *data, cudaStream_t stream) {
    enter(false);
    require(member && member->open && member->joined && !member->launching &&
                member->gpu == current_gpu(),
            "a communicator has finished its last call before it gets the next");
    collective *added = malloc(sizeof *added);
    require(added, "the host has memory");
    *added = (collective){member, wanted, .data = data};
    queue_callback(stream, advance, added);
    member->queued++;
    member->launching = true;
    return conclude(ncclInProgress);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t member, cudaStream_t stream) {
    (void)from;
    require(type == ncclUint8 && count > 0, "a broadcast is of some bytes");
    return launch(member, (header){BROADCAST, (uint64_t)root, count, 0}, to, stream);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t member, cudaStream_t stream) {
    require(from && type == ncclFloat32 && operation == ncclSum, "an all-reduce adds floats");
    return launch(member, (header){ALL_REDUCE, 0, count * sizeof(float), 0}, to, stream);
}
