#include "executor/thread_transport.h"

#include <math.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"

/* A few times what it takes to wake a thread, so that sleeping adds little to a longer wait. */
static const double spin_seconds = 200e-6;

/* How often rank 0 looks at the ranks that keep it waiting. A much longer gap means that the whole
 * process was stopped, as by Ctrl-Z, which is no rank's fault. */
static const double look_seconds = 0.1, longest_gap = 1;

/* A rank that is computing puts the timeout off, but only this many times: it may be in a loop. */
static const double timeouts_while_computing = 10;

/* A send, from when its sender posts it until its receiver has copied it; or NULL. */
typedef _Atomic(const berth_transfer *) offer;

/* Stands in an offer during the copy, when the sender can't withdraw it. */
static const berth_transfer being_copied;

typedef struct endpoint {
    alignas(64) atomic_uint news; /* counts what has happened that this rank may be waiting for */
    atomic_bool sleeping;
    pthread_mutex_t lock;
    pthread_cond_t woken;

    atomic_bool away;        /* it has been in an exchange, and is now in none */
    _Atomic clockid_t clock; /* the CPU time of its thread, once it has been away */
    atomic_bool stalled;

    berth_ranks table;
    thread_transport *transport;
} endpoint;

struct thread_transport {
    size_t count;
    bool spins;
    endpoint *endpoints;
    offer *offers;  /* [receiver][sender] */
    bool *received; /* [receiver][its receives], in its present exchange */
    pthread_mutex_t failing;
    atomic_bool failed;
    berth_error failure; /* written once, before `failed` */
};

typedef struct transfers {
    const berth_transfer *sends;
    berth_transfer *receives;
    size_t send_count, receive_count;
} transfers;

static offer *offer_between(const thread_transport *self, size_t sender, size_t receiver) {
    return &self->offers[receiver * self->count + sender];
}

static void notify(endpoint *rank) {
    atomic_fetch_add(&rank->news, 1);
    if (!atomic_load(&rank->sleeping))
        return;
    pthread_mutex_lock(&rank->lock);
    pthread_cond_signal(&rank->woken);
    pthread_mutex_unlock(&rank->lock);
}

/* Returns when the count of news is no longer `seen`, or after `seconds`. */
static void await_news(endpoint *self, unsigned seen, double seconds) {
    double start = clock_seconds();
    while (self->transport->spins && clock_seconds() < start + spin_seconds)
        if (atomic_load(&self->news) != seen)
            return;
    pthread_mutex_lock(&self->lock);
    atomic_store(&self->sleeping, true);
    if (atomic_load(&self->news) == seen)
        condition_wait_until(&self->woken, &self->lock, start + seconds);
    atomic_store(&self->sleeping, false);
    pthread_mutex_unlock(&self->lock);
}

void thread_transport_fail(thread_transport *self, const char *reason) {
    pthread_mutex_lock(&self->failing);
    if (!atomic_load(&self->failed))
        error_set(&self->failure, BERTH_RANK_LOST, "%s", reason);
    atomic_store(&self->failed, true);
    pthread_mutex_unlock(&self->failing);
    for (size_t rank = 0; rank < self->count; rank++)
        notify(&self->endpoints[rank]);
}

static bool try_receive(endpoint *self, berth_transfer *room) {
    thread_transport *all = self->transport;
    offer *posted = offer_between(all, room->rank, self->table.rank);
    const berth_transfer *sent = atomic_load(posted);
    if (!sent || !atomic_compare_exchange_strong(posted, &sent, &being_copied))
        return false;
    bool fits = sent->bytes <= room->bytes;
    if (fits)
        memcpy(room->data, sent->data, room->bytes = sent->bytes);
    else
        thread_transport_fail(all, "a message between ranks is longer than its receiver expects");
    atomic_store(posted, NULL);
    notify(&all->endpoints[room->rank]);
    return fits;
}

/* Takes what has been sent to this rank. Gives a rank that it still waits for, or SIZE_MAX. */
static size_t advance(endpoint *self, const transfers *work) {
    thread_transport *all = self->transport;
    bool *received = all->received + self->table.rank * all->count;
    size_t awaited = SIZE_MAX;
    for (size_t i = 0; i < work->receive_count; i++)
        if (!received[i] && !(received[i] = try_receive(self, &work->receives[i])))
            awaited = work->receives[i].rank;
    for (size_t i = 0; i < work->send_count; i++)
        if (atomic_load(offer_between(all, self->table.rank, work->sends[i].rank)))
            awaited = work->sends[i].rank;
    return awaited;
}

/* After this, no other rank reads the sender's memory. */
static void withdraw(offer *posted, const berth_transfer *send) {
    for (const berth_transfer *found = send;
         !atomic_compare_exchange_strong(posted, &found, NULL) && found; found = send)
        sched_yield();
}

/* ---- Rank 0's timeout */

typedef struct watch {
    double looked_at;
    double waited, silent; /* in all, and since a rank was last seen to compute */
    double computed;
} watch;

/* The CPU time of the ranks that are away. It changes if any of them works. */
static double computed_seconds(const thread_transport *self) {
    double sum = 0;
    for (size_t rank = 1; rank < self->count; rank++) {
        struct timespec used;
        if (atomic_load(&self->endpoints[rank].away) &&
            clock_gettime(atomic_load(&self->endpoints[rank].clock), &used) == 0)
            sum += (double)used.tv_sec + (double)used.tv_nsec * 1e-9;
    }
    return sum;
}

/* The rank that is awaited may itself be waiting for another, so one that is away is to blame. */
static void fail_stalled(thread_transport *self, size_t awaited, const char *fault,
                         double seconds) {
    size_t blamed = awaited;
    for (size_t rank = 1; rank < self->count; rank++) {
        endpoint *other = &self->endpoints[rank];
        atomic_store(&other->stalled, atomic_load(&other->away));
        if (atomic_load(&other->stalled) && !atomic_load(&self->endpoints[blamed].away))
            blamed = rank;
    }
    char reason[128];
    snprintf(reason, sizeof reason, "rank %zu has been %s for %g s", blamed, fault, seconds);
    thread_transport_fail(self, reason);
}

static void look(thread_transport *self, watch *so_far, size_t awaited, double seconds) {
    double now = clock_seconds(), gap = fmin(now - so_far->looked_at, longest_gap);
    if (gap < look_seconds / 2)
        return;
    double computed = computed_seconds(self);
    *so_far = (watch){.looked_at = now,
                      .waited = so_far->waited + gap,
                      .silent = computed == so_far->computed ? so_far->silent + gap : 0,
                      .computed = computed};
    if (so_far->silent > seconds)
        fail_stalled(self, awaited, "silent", seconds);
    else if (so_far->waited > timeouts_while_computing * seconds)
        fail_stalled(self, awaited, "computing without a word", timeouts_while_computing * seconds);
}

/* ---- The exchange */

static bool complete(endpoint *self, const transfers *work, double seconds) {
    thread_transport *all = self->transport;
    bool leads = self->table.rank == 0;
    watch so_far = {.looked_at = clock_seconds()};
    for (;;) {
        unsigned seen = atomic_load(&self->news);
        if (atomic_load(&all->failed))
            return false;
        size_t awaited = advance(self, work);
        if (awaited == SIZE_MAX)
            return true;
        if (leads)
            look(all, &so_far, awaited, seconds);
        await_news(self, seen, leads ? look_seconds : INFINITY);
    }
}

static berth_status exchange(void *context, const berth_transfer *sends, size_t send_count,
                             berth_transfer *receives, size_t receive_count, double seconds,
                             berth_error *error) {
    endpoint *self = context;
    thread_transport *all = self->transport;
    size_t own = self->table.rank;
    atomic_store(&self->away, false);
    memset(all->received + own * all->count, false, receive_count * sizeof *all->received);
    for (const berth_transfer *send = sends; send < sends + send_count; send++) {
        atomic_store(offer_between(all, own, send->rank), send);
        notify(&all->endpoints[send->rank]);
    }
    bool done = complete(self, &(transfers){sends, receives, send_count, receive_count}, seconds);
    for (size_t i = 0; !done && i < send_count; i++)
        withdraw(offer_between(all, own, sends[i].rank), &sends[i]);
    clockid_t clock = 0;
    pthread_getcpuclockid(pthread_self(), &clock);
    atomic_store(&self->clock, clock);
    atomic_store(&self->away, true);
    return done ? BERTH_OK : fail(error, BERTH_RANK_LOST, "%s", all->failure.message);
}

berth_status thread_transport_health(const berth_ranks *table, berth_error *error) {
    const endpoint *self = table->context;
    if (table->exchange != exchange || !atomic_load(&self->transport->failed))
        return BERTH_OK;
    return fail(error, BERTH_RANK_LOST, "%s", self->transport->failure.message);
}

thread_transport *thread_transport_create(size_t count, bool spins) {
    thread_transport *self = malloc(sizeof *self);
    if (!self)
        return NULL;
    *self = (thread_transport){
        .spins = spins,
        .endpoints = aligned_alloc(alignof(endpoint), count * sizeof *self->endpoints),
        .offers = (offer *)calloc(count * count, sizeof(offer)),
        .received = calloc(count * count, sizeof *self->received)};
    pthread_mutex_init(&self->failing, NULL);
    if (!self->endpoints || !self->offers || !self->received) {
        thread_transport_destroy(self);
        return NULL;
    }
    for (; self->count < count; self->count++) {
        endpoint *each = &self->endpoints[self->count];
        *each = (endpoint){.transport = self,
                           .table = {.size = sizeof each->table,
                                     .rank = self->count,
                                     .count = count,
                                     .on_this_host = count,
                                     .on_its_cores = count,
                                     .exchange = exchange,
                                     .context = each,
                                     .index_on_host = self->count}};
        pthread_mutex_init(&each->lock, NULL);
        condition_init(&each->woken);
    }
    return self;
}

void thread_transport_destroy(thread_transport *self) {
    if (!self)
        return;
    for (size_t rank = 0; self->endpoints && rank < self->count; rank++) {
        pthread_cond_destroy(&self->endpoints[rank].woken);
        pthread_mutex_destroy(&self->endpoints[rank].lock);
    }
    pthread_mutex_destroy(&self->failing);
    free(self->endpoints);
    free((void *)self->offers);
    free(self->received);
    free(self);
}

const berth_ranks *thread_transport_table(const thread_transport *self, size_t rank) {
    return &self->endpoints[rank].table;
}

bool thread_transport_has_stalled(const thread_transport *self, size_t rank) {
    return atomic_load(&self->endpoints[rank].stalled);
}
