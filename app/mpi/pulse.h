/* Tells the other ranks that this one is computing, and so has not stalled, when it goes long
 * without an exchange. One thread does it, between the exchanges and never during one. */
#ifndef BERTH_APP_MPI_PULSE_H
#define BERTH_APP_MPI_PULSE_H

#include <pthread.h>
#include <time.h>

#include "berth.h"

typedef struct pulse {
    size_t rank, count;
    pthread_t thread;
    pthread_mutex_t lock; /* over the rest, and over every call to MPI */
    pthread_cond_t stopped;
    bool ended;
    uint64_t exchanges;
    clockid_t worker; /* the processor time of the thread that made the last one */
} pulse;

berth_status pulse_start(pulse *self, size_t rank, size_t count, berth_error *error);
void pulse_stop(pulse *self);

/* These go around an exchange. After one that failed, MPI is left alone for good. */
void pulse_hold(pulse *self);
void pulse_release(pulse *self, bool failed);

#endif
