#include "executor/local_ranks.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/system.h"
#include "executor/core_shares.h"
#include "executor/follower.h"
#include "executor/invitation.h"
#include "executor/thread_transport.h"

typedef struct rank_thread {
    local_ranks *all;
    size_t rank;
    pthread_t thread;
    bool has_ended;
} rank_thread;

struct local_ranks {
    thread_transport *transport;
    cpu_set_t *cores; /* of each rank; NULL if they are not bound */
    double timeout;
    size_t started; /* with rank 0, whose entry below is not used */

    pthread_mutex_t lock; /* over `has_ended` and `holders` */
    pthread_cond_t ended;
    size_t holders; /* the engine, and each thread that runs; the last frees all this */
    rank_thread threads[];
};

/* Called with the lock held. */
static void let_go(local_ranks *self) {
    bool is_last = --self->holders == 0;
    pthread_cond_signal(&self->ended);
    pthread_mutex_unlock(&self->lock);
    if (!is_last)
        return;
    thread_transport_destroy(self->transport);
    pthread_cond_destroy(&self->ended);
    pthread_mutex_destroy(&self->lock);
    free(self->cores);
    free(self);
}

static void *run_rank(void *argument) {
    rank_thread *self = argument;
    local_ranks *all = self->all;
    char name[16]; /* for top and debuggers. The threads that it starts inherit both of these */
    snprintf(name, sizeof name, "berth-rank-%u", (unsigned)(self->rank % BERTH_MAX_RANKS));
    pthread_setname_np(pthread_self(), name);
    if (all->cores)
        sched_setaffinity(0, sizeof *all->cores, &all->cores[self->rank]);

    rank_link link = {*thread_transport_table(all->transport, self->rank), .seconds = INFINITY};
    berth_error error = {0};
    follower_run(&link, &error);
    /* Unless the engine is closing, it has failed, and the others must not wait for it. */
    error_prefix(&error, "rank %zu", self->rank);
    thread_transport_fail(all->transport, error.message);

    pthread_mutex_lock(&all->lock);
    self->has_ended = true;
    let_go(all);
    return NULL;
}

static berth_status start_threads(local_ranks *self, size_t count, berth_error *error) {
    for (; self->started < count; self->started++) {
        rank_thread *next = &self->threads[self->started];
        *next = (rank_thread){.all = self, .rank = self->started};
        pthread_mutex_lock(&self->lock);
        bool runs = start_thread(&next->thread, run_rank, next);
        self->holders += runs;
        pthread_mutex_unlock(&self->lock);
        if (!runs)
            return fail(error, BERTH_NO_MEMORY, "can't start the thread of rank %zu", next->rank);
    }
    return BERTH_OK;
}

berth_status local_ranks_start(engine_config *config, local_ranks **started, berth_error *error) {
    size_t count = config->peers.count;
    local_ranks *self = *started = malloc(sizeof *self + count * sizeof *self->threads);
    if (!self)
        return fail_memory(error, "the ranks");
    *self = (local_ranks){.transport = thread_transport_create(count, count <= usable_cores()),
                          .cores = calloc(count, sizeof *self->cores),
                          .timeout = config->options.rank_timeout_seconds,
                          .started = 1,
                          .holders = 1};
    pthread_mutex_init(&self->lock, NULL);
    condition_init(&self->ended);
    if (!self->transport || !self->cores)
        return fail_memory(error, "the ranks");
    /* An accelerator's threads mostly wait, and its driver knows better where they belong. */
    if (config->device.accelerator || !share_cores(count, config->options.threads, self->cores)) {
        free(self->cores);
        self->cores = NULL;
    }
    config->peers = *thread_transport_table(self->transport, 0);
    return start_threads(self, count, error);
}

const cpu_set_t *local_ranks_first_cores(const local_ranks *self) {
    return self->cores;
}

void local_ranks_stop(local_ranks *self) {
    if (!self)
        return;
    if (self->transport)
        thread_transport_fail(self->transport, "the engine has closed");
    double now = clock_seconds();
    pthread_mutex_lock(&self->lock);
    for (rank_thread *each = self->threads + 1; each < self->threads + self->started; each++) {
        bool has_stalled = thread_transport_has_stalled(self->transport, each->rank);
        double deadline = now + (has_stalled ? 1 : STARTUP_TIMEOUTS * self->timeout);
        while (!each->has_ended && clock_seconds() < deadline)
            condition_wait_until(&self->ended, &self->lock, deadline);
        if (each->has_ended)
            pthread_join(each->thread, NULL);
        else
            pthread_detach(each->thread);
    }
    let_go(self);
}
