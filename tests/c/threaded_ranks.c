#include "threaded_ranks.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

typedef struct node {
    berth_ranks table;
    network *net;
    pthread_cond_t changed;
    size_t exchanges_left;
    const berth_transfer *sends[MOST_THREADED_RANKS];
    berth_transfer *receives[MOST_THREADED_RANKS];
} node;

struct network {
    pthread_mutex_t lock;
    size_t count;
    bool cut;
    node nodes[MOST_THREADED_RANKS];
};

/* A breach of what berth.h promises the exchange is a fault in Berth. */
static void require(bool promise) {
    if (!promise)
        abort();
}

static void match(node *from, node *to) {
    const berth_transfer *sent = from->sends[to->table.rank];
    berth_transfer *room = to->receives[from->table.rank];
    if (!sent || !room)
        return;
    require(sent->bytes <= room->bytes);
    memcpy(room->data, sent->data, sent->bytes);
    room->bytes = sent->bytes;
    from->sends[to->table.rank] = to->receives[from->table.rank] = NULL;
    pthread_cond_signal(&from->changed);
    pthread_cond_signal(&to->changed);
}

static size_t first_awaited(const node *self) {
    size_t rank = 0;
    while (rank < self->net->count && !self->sends[rank] && !self->receives[rank])
        rank++;
    return rank;
}

static bool is_sound(const node *self, const berth_transfer *transfer) {
    return transfer->rank < self->net->count && transfer->rank != self->table.rank &&
           transfer->bytes > 0 && transfer->bytes <= INT32_MAX;
}

static berth_status exchange(void *context, const berth_transfer *sends, size_t send_count,
                             berth_transfer *receives, size_t receive_count, double seconds,
                             berth_error *error) {
    node *self = context;
    network *net = self->net;
    double deadline = clock_seconds() + seconds;
    pthread_mutex_lock(&net->lock);
    while (self->exchanges_left == 0 && !net->cut)
        pthread_cond_wait(&self->changed, &net->lock);
    self->exchanges_left--;
    for (const berth_transfer *send = sends; send < sends + send_count; send++) {
        require(is_sound(self, send) && !self->sends[send->rank]);
        self->sends[send->rank] = send;
        match(self, &net->nodes[send->rank]);
    }
    for (berth_transfer *receive = receives; receive < receives + receive_count; receive++) {
        require(is_sound(self, receive) && !self->receives[receive->rank]);
        self->receives[receive->rank] = receive;
        match(&net->nodes[receive->rank], self);
    }
    while (first_awaited(self) < net->count && !net->cut && clock_seconds() < deadline)
        condition_wait_until(&self->changed, &net->lock, deadline);
    size_t awaited = first_awaited(self);
    bool failed = awaited < net->count || net->cut;
    for (size_t rank = 0; rank < net->count; rank++)
        self->sends[rank] = self->receives[rank] = NULL;
    pthread_mutex_unlock(&net->lock);
    if (failed)
        snprintf(error->message, sizeof error->message, "rank %zu is silent", awaited);
    return failed ? BERTH_IO : BERTH_OK;
}

network *network_create(size_t count) {
    network *self = calloc(1, sizeof *self);
    require(self && count <= MOST_THREADED_RANKS);
    self->count = count;
    pthread_mutex_init(&self->lock, NULL);
    for (size_t rank = 0; rank < count; rank++) {
        node *at = &self->nodes[rank];
        at->table = (berth_ranks){sizeof at->table, rank, count, count, count, exchange, at, rank};
        at->net = self;
        at->exchanges_left = SIZE_MAX;
        condition_init(&at->changed);
    }
    return self;
}

void network_destroy(network *self) {
    for (size_t rank = 0; rank < self->count; rank++)
        pthread_cond_destroy(&self->nodes[rank].changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

const berth_ranks *network_rank(network *self, size_t rank) {
    return &self->nodes[rank].table;
}

void network_stall(network *self, size_t rank, size_t exchanges) {
    pthread_mutex_lock(&self->lock);
    self->nodes[rank].exchanges_left = exchanges;
    pthread_mutex_unlock(&self->lock);
}

void network_cut(network *self) {
    pthread_mutex_lock(&self->lock);
    self->cut = true;
    for (size_t rank = 0; rank < self->count; rank++)
        pthread_cond_signal(&self->nodes[rank].changed);
    pthread_mutex_unlock(&self->lock);
}
