/* How an accelerator gets weights from a trainer in another process: by NCCL's broadcast, or by
 * mapping the trainer's own memory (CUDA IPC).
 *
 * What fails here is the trainer's fault or the network's, so it does not lose the device. No call
 * waits for the trainer: the caller polls, and keeps the time. */
#ifndef BERTH_BACKEND_TRAINER_CALLS_H
#define BERTH_BACKEND_TRAINER_CALLS_H

#include "backend/backend.h"

enum { UUID_BYTES = 16, IPC_HANDLE_BYTES = 64 };

/* An NCCL communicator that is shared with a trainer, and a stream for it. One thread uses it. */
typedef struct broadcast_group broadcast_group;

typedef struct gpu_uuid {
    char bytes[UUID_BYTES];
} gpu_uuid;

/* Some bytes of an allocation that another process has exported. */
typedef struct shared_memory {
    char handle[IPC_HANDLE_BYTES];
    size_t offset, bytes;
    bool has_event; /* that passes once the bytes have been written */
    char event[IPC_HANDLE_BYTES];
} shared_memory;

struct trainer_calls {
    /* `library` is NCCL's path or name, or empty for the usual one. Close the group even if this
     * fails. */
    berth_status (*open_group)(const backend *self, const char *library, broadcast_group **group,
                               berth_error *error);
    /* Each of these three only starts its work. Poll until that is done before the next. */
    berth_status (*join)(broadcast_group *group, const char id[BERTH_UNIQUE_ID_BYTES], size_t rank,
                         size_t world_size, berth_error *error);
    /* The all-reduce of one float with which vLLM tries a new communicator. */
    berth_status (*warm_up)(broadcast_group *group, berth_error *error);
    berth_status (*receive)(broadcast_group *group, void *address, size_t bytes, size_t root,
                            berth_error *error);
    berth_status (*poll)(broadcast_group *group, bool *done, berth_error *error);
    /* Aborts what is under way. No address is written after this. */
    void (*close_group)(broadcast_group *group);

    gpu_uuid (*identify)(const backend *self);
    /* Maps the whole allocation, and gives its start; NULL if the bytes are not written yet. */
    berth_status (*map)(const backend *self, const shared_memory *memory, char **allocation,
                        berth_error *error);
    void (*unmap)(const backend *self, char *allocation);
};

#endif
