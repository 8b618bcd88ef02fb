/* PyTorch keeps a tensor that it has shared by CUDA IPC until a counter in a shared-memory file
 * falls to zero. The receiver lowers it, or the trainer's memory would never be freed. */
#ifndef BERTH_TRANSPORT_IPC_COUNTER_H
#define BERTH_TRANSPORT_IPC_COUNTER_H

#include "berth.h"

typedef struct ipc_counter {
    char file[64]; /* empty if there is no counter */
    size_t index;
} ipc_counter;

/* The name comes from a request and is written to, so only one such as PyTorch makes is taken. */
berth_status ipc_counter_name(ipc_counter *self, const char *file, size_t length, size_t index,
                              berth_error *error);

/* Does nothing if the file has gone, is not one of counters, or the count is zero already. */
void ipc_counter_release(const ipc_counter *self);

#endif
