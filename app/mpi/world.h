/* One rank's view of the job: the context of its `exchange`. */
#ifndef BERTH_APP_MPI_WORLD_H
#define BERTH_APP_MPI_WORLD_H

#include <mpi.h>

#include "app/mpi/heartbeat.h"
#include "berth.h"

typedef struct host_name {
    char text[MPI_MAX_PROCESSOR_NAME];
} host_name;

/* What one MPI request of an exchange is for. */
typedef struct message {
    size_t rank;
    berth_transfer *receive;         /* NULL in a send */
    const berth_transfer *announced; /* a large send, while the empty message before it is open */
    bool in_transit;                 /* it is a large message, and both ends have reached it */
} message;

/* An exchange has at most a receive and a send for each rank. */
enum { MESSAGES_PER_RANK = 2 };

/* A send can't be cancelled, so one that the other rank may never match must not borrow the
 * caller's memory. A message of up to this size is sent from a copy. A larger one is announced by
 * an empty message, and starts when that has been matched.
 *
 * The match also tells both ends to stay awake. Over TCP, or shared memory without single copy, a
 * large message moves only while both poll, and MPI doesn't say when one is under way. */
enum { SMALL_BYTES = 64 * 1024 };

typedef struct world {
    size_t rank, count;
    bool oversubscribed; /* it has less than a core to itself */
    host_name *hosts;
    berth_error failure;
    heartbeat heartbeat;
    void (*give_up)(const berth_error *failure);
    char *copies; /* [ranks][SMALL_BYTES] */

    size_t message_count;
    message *messages;
    MPI_Request *requests;
    MPI_Status *statuses;
    int *ended;
    MPI_Request *roll_call; /* one for each rank */
} world;

berth_status world_exchange(void *context, const berth_transfer *sends, size_t send_count,
                            berth_transfer *receives, size_t receive_count, double seconds,
                            berth_error *error);

#endif
