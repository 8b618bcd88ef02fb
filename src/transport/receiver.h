/* One rank's membership of a trainer's NCCL group. A thread of its own meets the trainer, joins,
 * and receives broadcasts, so a worker never waits for a trainer. It keeps the time too: whatever
 * the worker does meanwhile, it aborts a wait that lasts too long.
 *
 * After a failure nobody knows which broadcast comes next, so the receiver ends. */
#ifndef BERTH_TRANSPORT_RECEIVER_H
#define BERTH_TRANSPORT_RECEIVER_H

#include <limits.h>

#include "backend/trainer_calls.h"
#include "transport/manifest.h"

enum { MOST_HOST_BYTES = 256, MOST_JOB_BROADCASTS = 1024 };

/* A berth_group without pointers, so that it can travel to every rank. */
typedef struct group_address {
    berth_rendezvous rendezvous;
    char name[BERTH_NAME_BYTES], host[MOST_HOST_BYTES], library[PATH_MAX];
    unsigned port;
    bool has_id; /* and so needs no store */
    char id[BERTH_UNIQUE_ID_BYTES];
    size_t rank_offset, world_size;
    double seconds; /* that any one wait may last */
} group_address;

/* Some broadcasts in a row. Their starts are offsets into the memory that receives them. */
typedef struct receive_job {
    size_t root, count;
    berth_framing framing; /* for messages */
    stream_span broadcasts[MOST_JOB_BROADCASTS];
} receive_job;

typedef struct receiver_state {
    bool is_ready;  /* for a job: the trainer need not wait for it, and it has none */
    bool has_ended; /* so closing it takes no time */
    berth_error failure;
} receiver_state;

typedef struct receiver receiver;

/* `rank` is the engine's. The device must outlive the receiver. */
berth_status receiver_open(const backend *device, const group_address *address, size_t rank,
                           receiver **opened, berth_error *error);

/* Only while it is ready. `memory` must last until it is so again, or has ended. */
void receiver_start_job(receiver *self, const receive_job *job, char *memory);

receiver_state receiver_poll(receiver *self);

/* Has it abort and end soon. */
void receiver_stop(receiver *self);
void receiver_close(receiver *self);

#endif
