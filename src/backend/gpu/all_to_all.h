/* Expert parallelism: carries OP_DISPATCH's messages between the ranks. kernels/launch_dispatch.h
 * describes the two kinds. Any failure loses the GPU. */
#ifndef BERTH_BACKEND_GPU_ALL_TO_ALL_H
#define BERTH_BACKEND_GPU_ALL_TO_ALL_H

#include "backend/gpu/kernels/launch_dispatch.h"

typedef struct all_to_all {
    gpu_all_to_all hook; /* for a gpu_queue */
    /* With messages of fixed size it only queues work, which can be captured. That needs NCCL.
     * Otherwise the host waits for the GPU, and for the other ranks, in every OP_DISPATCH. */
    bool is_fixed;
    uint64_t bytes_sent; /* added to as transfers are queued or captured */

    const backend *device;
    dispatch_room room;
    traffic *sizes; /* as in dispatch_rounds; pinned, so that the tally writes them in place */
    record_place *starts;
    rank_messages *messages;
    berth_transfer *sends, *receives; /* two for each rank */
    size_t send_count, receive_count;
} all_to_all;

/* Destroy it even if this fails. Zeros can be destroyed too. */
berth_status all_to_all_create(all_to_all *self, const backend *device, dispatch_room room,
                               berth_error *error);
void all_to_all_destroy(all_to_all *self);

#endif
