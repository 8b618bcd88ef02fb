/* One rank's view of the job: the context of its `exchange`. */
#ifndef BERTH_APP_MPI_WORLD_H
#define BERTH_APP_MPI_WORLD_H

#include <mpi.h>

#include "app/mpi/pulse.h"
#include "berth.h"

enum { TAG_DATA, TAG_ROLL_CALL, TAG_PULSE };

typedef struct host_name {
    char text[MPI_MAX_PROCESSOR_NAME];
} host_name;

/* What one MPI request of an exchange is for. */
typedef struct errand {
    size_t rank;
    berth_transfer *receive; /* NULL in a send */
    bool announces;          /* it is the empty message before a large one */
    bool flowing;            /* it is a large message, and both ends have reached it */
} errand;

/* An exchange has at most a receive, a send and its announcement for each rank. */
enum { ERRANDS_PER_RANK = 3 };

typedef struct world {
    size_t rank, count;
    bool crowded; /* it has less than a core to itself */
    host_name *hosts;
    berth_error failure;
    pulse heart;

    size_t errand_count;
    errand *errands;
    MPI_Request *requests;
    MPI_Status *statuses;
    int *ended;
    MPI_Request *roll_call; /* one for each rank */
} world;

/* Receives every empty message that has come with this tag. False if there was none. */
bool world_take_signs(int tag);

berth_status world_exchange(void *context, const berth_transfer *sends, size_t send_count,
                            berth_transfer *receives, size_t receive_count, double seconds,
                            berth_error *error);

#endif
