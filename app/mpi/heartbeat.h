/* A heartbeat tells the other ranks that this one is computing, and so has not stalled, when it
 * goes long without an exchange. A thread sends it between exchanges, for as long as the worker's
 * CPU time advances. */
#ifndef BERTH_APP_MPI_HEARTBEAT_H
#define BERTH_APP_MPI_HEARTBEAT_H

#include <pthread.h>
#include <time.h>

#include <mpi.h>

#include "berth.h"

typedef struct heartbeat {
    size_t rank, count;
    pthread_t thread;
    pthread_mutex_t lock; /* over the rest, and over every call to MPI */
    pthread_cond_t stopped;
    bool ended;
    MPI_Request *beats; /* the latest to each rank */
    uint64_t exchanges;
    clockid_t worker; /* the processor time of the thread that made the last one */
} heartbeat;

berth_status heartbeat_start(heartbeat *self, size_t rank, size_t count, berth_error *error);

/* Every rank calls it. It returns once every heartbeat of every rank has been received, as
 * MPI_Finalize requires. */
void heartbeat_stop(heartbeat *self);

/* These go around an exchange. After one that failed, MPI is left alone for good. */
void heartbeat_suspend(heartbeat *self);
void heartbeat_resume(heartbeat *self, bool failed);

#endif
