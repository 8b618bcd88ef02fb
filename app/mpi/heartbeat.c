#include "app/mpi/heartbeat.h"

#include <stdlib.h>
#include <string.h>

#include "app/mpi/tags.h"
#include "base/error.h"

enum { BEAT_NANOSECONDS = 250 * 1000 * 1000, SECOND = 1000 * 1000 * 1000 };

typedef struct progress {
    uint64_t exchanges;
    struct timespec computed;
} progress;

static progress progress_of(const heartbeat *self) {
    progress now = {.exchanges = self->exchanges};
    if (self->exchanges > 0)
        clock_gettime(self->worker, &now.computed); /* stays 0 if that thread has ended */
    return now;
}

/* A beat is a synchronous send, which ends only when it has been received. Until then its rank
 * needs no other. */
static void beat(const heartbeat *self) {
    for (size_t rank = 0; rank < self->count; rank++) {
        int is_received = 0;
        MPI_Test(&self->beats[rank], &is_received, MPI_STATUS_IGNORE);
        if (is_received && rank != self->rank)
            MPI_Issend(NULL, 0, MPI_BYTE, (int)rank, TAG_HEARTBEAT, MPI_COMM_WORLD,
                       &self->beats[rank]);
    }
    receive_empty_messages(TAG_HEARTBEAT); /* which also has MPI send ours */
}

static void receive_beats_until(MPI_Request *requests, size_t count) {
    int have_ended = 0;
    while (MPI_Testall((int)count, requests, &have_ended, MPI_STATUSES_IGNORE) == MPI_SUCCESS &&
           !have_ended) {
        receive_empty_messages(TAG_HEARTBEAT);
        nanosleep(&(struct timespec){.tv_nsec = SECOND / 1000}, NULL);
    }
}

/* A rank enters the barrier once its own beats have been received, so at its end all have. */
static void settle_beats(heartbeat *self) {
    receive_beats_until(self->beats, self->count);
    if (MPI_Ibarrier(MPI_COMM_WORLD, &self->beats[self->rank]) == MPI_SUCCESS)
        receive_beats_until(&self->beats[self->rank], 1);
}

static void wait_a_beat(heartbeat *self) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec += (until.tv_nsec + BEAT_NANOSECONDS) / SECOND;
    until.tv_nsec = (until.tv_nsec + BEAT_NANOSECONDS) % SECOND;
    pthread_cond_clockwait(&self->stopped, &self->lock, CLOCK_MONOTONIC, &until);
}

static void *run_heartbeat(void *context) {
    heartbeat *self = context;
    pthread_mutex_lock(&self->lock);
    for (progress before = {0}; !self->ended; wait_a_beat(self)) {
        progress now = progress_of(self);
        if (now.exchanges == before.exchanges &&
            memcmp(&now.computed, &before.computed, sizeof now.computed) != 0)
            beat(self);
        before = now;
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

berth_status heartbeat_start(heartbeat *self, size_t rank, size_t count, berth_error *error) {
    *self = (heartbeat){.rank = rank,
                        .count = count,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .stopped = PTHREAD_COND_INITIALIZER,
                        .beats = calloc(count, sizeof(MPI_Request))};
    if (!self->beats)
        return fail_memory(error, "the list of ranks");
    for (size_t other = 0; other < count; other++)
        self->beats[other] = MPI_REQUEST_NULL;
    int code = pthread_create(&self->thread, NULL, run_heartbeat, self);
    return code ? fail(error, BERTH_NO_MEMORY, "can't start a thread: %s", strerror(code))
                : BERTH_OK;
}

void heartbeat_stop(heartbeat *self) {
    pthread_mutex_lock(&self->lock);
    self->ended = true;
    pthread_cond_signal(&self->stopped);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
    settle_beats(self);
    free((void *)self->beats);
}

void heartbeat_suspend(heartbeat *self) {
    pthread_mutex_lock(&self->lock);
}

void heartbeat_resume(heartbeat *self, bool failed) {
    self->exchanges++;
    self->ended |= failed;
    pthread_getcpuclockid(pthread_self(), &self->worker);
    pthread_mutex_unlock(&self->lock);
}
