/* A worker's end of the transports from a trainer: its receivers, the staging that they fill, and
 * the trainer's memory that it has mapped. It is driven by MESSAGE_TRAINER, and like all else in a
 * worker it decides nothing.
 *
 * Addresses in these messages are the device's, on the rank that gave them. Rank 0 only computes
 * with them. */
#ifndef BERTH_WORKER_TRAINER_PORT_H
#define BERTH_WORKER_TRAINER_PORT_H

#include "transport/ipc_counter.h"
#include "transport/receiver.h"
#include "weights/store.h"
#include "worker/message.h"

/* A channel is one group with its staging. The last has staging alone, for CUDA IPC. */
enum { MOST_GROUPS = 64, IMPORT_CHANNEL = MOST_GROUPS };

/* Each comment gives what follows the trainer_message, and after "->" the response. */
typedef enum trainer_action {
    TRAINER_JOIN,     /* group_address */
    TRAINER_RECEIVE,  /* receive_job, into the channel's staging */
    TRAINER_POLL,     /* -> receiver_state */
    TRAINER_LEAVE,    /* -> receiver_state. Repeat it until the receiver has ended */
    TRAINER_STAGE,    /* size_t bytes, or 0 to free it -> the staging's address */
    TRAINER_COPY,     /* device_copy */
    TRAINER_FETCH,    /* device_copy, with no `to` -> those bytes */
    TRAINER_IDENTIFY, /* -> gpu_uuid */
    TRAINER_MAP,      /* map_list -> mapped_list */
    TRAINER_UNMAP,    /* counter_list, to release once all that was mapped is unmapped */
    TRAINER_WRITE     /* write_progress, and staged_rows -> write_progress */
} trainer_action;

typedef struct trainer_message {
    trainer_action action;
    size_t channel;
} trainer_message;

typedef struct device_copy {
    char *to, *from;
    size_t bytes;
} device_copy;

enum { MOST_LISTED = 256 };

typedef struct map_list {
    size_t count;
    shared_memory entries[MOST_LISTED];
} map_list;

/* It stops short at memory that the trainer has not written yet. */
typedef struct mapped_list {
    size_t count;
    char *addresses[MOST_LISTED];
} mapped_list;

typedef struct counter_list {
    size_t count;
    ipc_counter entries[MOST_LISTED];
} counter_list;

/* Some rows of a tensor, for the `writer` rank. If the `holder` is another, both ranks get this and
 * make the copy between them. On the writer a relayed_item follows, without any bytes. */
typedef struct staged_rows {
    size_t holder, writer;
    device_copy copy;
} staged_rows;

/* A zeroed one is ready. */
typedef struct trainer_port {
    receiver *receivers[MOST_GROUPS];
    region staging[MOST_GROUPS + 1];
    buffer mapped; /* the address of each allocation */
} trainer_port;

/* `items` has room for MOST_WRITE_ITEMS. */
berth_status trainer_port_handle(trainer_port *self, weight_store *store, weight_item *items,
                                 message_buffer *inbox, message_buffer *response,
                                 berth_error *error);

void trainer_port_close(trainer_port *self, const backend *device);

#endif
