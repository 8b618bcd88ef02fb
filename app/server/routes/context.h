/* What routes remember from one request to the next. Each part has its own lock and one file that
 * changes it. The state of an update is not here: the engine alone has that. */
#ifndef BERTH_SERVER_ROUTES_CONTEXT_H
#define BERTH_SERVER_ROUTES_CONTEXT_H

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>

#include "app/server/http/request.h"
#include "app/server/routes/sync/relay.h"

/* The engine has one pause. Clients have two ways to ask for it, and undo each separately. */
typedef enum pause_reason { PAUSED_BY_CLIENT, PAUSED_BY_LEVEL_0_SLEEP, PAUSE_REASONS } pause_reason;

typedef struct pause_state {
    pthread_mutex_t lock;                /* never held while a pause drains */
    atomic_uint reasons;                 /* a bit for each that is in force */
    atomic_uint draining[PAUSE_REASONS]; /* pauses that wait for running requests to finish */
} pause_state;

/* Where the latest whole model came from. */
typedef struct model_path {
    pthread_mutex_t lock;
    char text[PATH_MAX];
} model_path;

/* The digests that SGLang's weights checker compares with. */
typedef struct weights_snapshot {
    pthread_mutex_t lock;
    buffer digests;
} weights_snapshot;

typedef struct recorder {
    pthread_mutex_t lock;
    bool recording;
    uint64_t *counts; /* [layers][experts]: the totals at its start, or once stopped the record */
} recorder;

/* What a trainer's init call said about the calls to come. The engine has the groups. */
typedef struct transfer_state {
    pthread_mutex_t lock; /* for the next two */
    berth_framing framing;
    size_t buffer_bytes;
    atomic_bool missed_a_call; /* whose broadcasts may be waiting */
    relay_table relays;
} transfer_state;

typedef struct route_context {
    pause_state pause;         /* pause.c */
    model_path model_path;     /* updates.c */
    weights_snapshot snapshot; /* checker.c */
    recorder recorder;         /* recorder.c */
    transfer_state transfer;   /* sync/ */
} route_context;

void route_context_open(route_context *self, const service *served);
void route_context_close(route_context *self);

static inline route_context *context_of(const http_request *request) {
    return http_context(request);
}

#endif
