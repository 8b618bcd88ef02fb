#include "transport/receiver.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/system.h"
#include "transport/tcp_store.h"

static const double spinning_seconds = 200e-6, longest_nap = 0.02;
/* A trainer may end as soon as it has sent its last byte, which is then still on its way. */
static const double dying_seconds = 1;
static const double courtesy_seconds = 2;

enum { KEY_BYTES = 4 * BERTH_NAME_BYTES, MOST_TORCH_RANKS = 128 };

struct receiver {
    const backend *device;
    const trainer_calls *calls; /* NULL on a CPU */
    group_address address;
    size_t rank; /* in the group */
    pthread_t thread;

    /* The thread's own. */
    tcp_store store;
    broadcast_group *group;
    char overdue[512]; /* what to say if the present wait lasts too long */
    double waiting_since, store_gone_at;
    bool watches_store;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    receiver_state state;
    bool stops, has_job;
    double job_started;
    receive_job job;
    char *memory;
};

/* ---- Waiting ------------------------------------------------------------------------------- */

#define BEGIN_WAIT(self, ...)                                                                      \
    (snprintf((self)->overdue, sizeof(self)->overdue, __VA_ARGS__),                                \
     (self)->waiting_since = clock_seconds())

static bool trainer_has_died(receiver *self, double now) {
    if (self->watches_store && self->store_gone_at == 0 && tcp_store_has_gone(&self->store))
        self->store_gone_at = now;
    return self->watches_store && self->store_gone_at > 0 &&
           now > self->store_gone_at + dying_seconds;
}

/* One turn of any wait. It naps for a sixteenth of the time so far, so a short wait costs little
 * latency and a long one little work. No time counts while the receiver is ready for a job. */
static berth_status linger(void *context, berth_error *error) {
    receiver *self = context;
    double now = clock_seconds();
    pthread_mutex_lock(&self->lock);
    double waited = now - fmax(self->waiting_since, self->job_started);
    bool stops = self->stops, is_timed = !self->state.is_ready;
    if (!stops && waited > spinning_seconds)
        condition_wait_until(&self->changed, &self->lock, now + fmin(waited / 16, longest_nap));
    pthread_mutex_unlock(&self->lock);
    if (stops)
        return fail(error, BERTH_CONFLICT, "the trainer's group was left");
    if (trainer_has_died(self, now))
        return fail(error, BERTH_IO, "the trainer has died: its store closed the connection");
    if (is_timed && waited > self->address.seconds)
        return fail(error, BERTH_IO, "after %g seconds, %s", self->address.seconds, self->overdue);
    if (waited <= spinning_seconds)
        sched_yield();
    return BERTH_OK;
}

static berth_status await_nccl(receiver *self, berth_error *error) {
    for (bool done = false;;) {
        TRY(self->calls->poll(self->group, &done, error));
        if (done)
            return BERTH_OK;
        TRY(linger(self, error));
    }
}

/* Unless a job has come already. */
static void become_ready(receiver *self) {
    pthread_mutex_lock(&self->lock);
    self->state.is_ready = !self->has_job;
    pthread_mutex_unlock(&self->lock);
}

/* ---- The rendezvous ------------------------------------------------------------------------ */

static berth_status connect_to_store(receiver *self, berth_error *error) {
    BEGIN_WAIT(self, "the trainer's store at %s, port %u, has not answered", self->address.host,
               self->address.port);
    return tcp_store_connect(&self->store, self->address.host, self->address.port, error);
}

/* Waits for any of the keys, and reads its value. */
static berth_status await_key(receiver *self, char (*keys)[KEY_BYTES], size_t count, size_t *found,
                              char *value, size_t *bytes, berth_error *error) {
    for (;;) {
        for (*found = 0; *found < count; ++*found) {
            bool present = false;
            TRY(tcp_store_has(&self->store, keys[*found], &present, error));
            if (present)
                return tcp_store_get(&self->store, keys[*found], value, *bytes, bytes, error);
        }
        TRY(linger(self, error));
    }
}

/* vLLM pickles its ncclUniqueId, a ctypes structure, whose only bytes are the id. */
static berth_status find_vllm_id(receiver *self, berth_error *error) {
    char key[1][KEY_BYTES] = {"broadcast_from/0/0"}, value[4096];
    size_t found = 0, bytes = sizeof value;
    BEGIN_WAIT(self, "the trainer has left no NCCL id in its store: it has stalled, or waits for "
                     "more ranks than have come");
    TRY(await_key(self, key, 1, &found, value, &bytes, error));
    pickle id;
    berth_status status = pickle_read(&id, value, bytes, error);
    const pickle_value *each = id.latest;
    while (each && !(each->kind == PICKLE_BYTES && each->count == BERTH_UNIQUE_ID_BYTES))
        each = each->earlier;
    if (status == BERTH_OK && each)
        memcpy(self->address.id, each->bytes, BERTH_UNIQUE_ID_BYTES);
    else if (status == BERTH_OK)
        status = fail(error, BERTH_INVALID, "what the trainer left in its store is no NCCL id");
    pickle_free(&id);
    return status;
}

/* torch may make its id only at the first broadcast, and goes on to that only when the init call
 * has been answered. So the receiver is ready before it has joined. */
static berth_status find_torch_id(receiver *self, berth_error *error) {
    enum { OLD_BACKEND, NCCL2_BACKEND, ONE_OF_SEVERAL, KEYS };
    const char *name = self->address.name;
    char keys[KEYS][KEY_BYTES];
    snprintf(keys[OLD_BACKEND], KEY_BYTES, "%s/%s//cuda//0", name, name);
    snprintf(keys[NCCL2_BACKEND], KEY_BYTES, "%s/%s//cuda//%s/nccl_storekey_0", name, name, name);
    snprintf(keys[ONE_OF_SEVERAL], KEY_BYTES, "%s/%s//cuda//%s/nccl_storekey_0_0", name, name,
             name);
    static const char remedy[] =
        "Set TORCH_NCCL_RANKS_PER_ROOT to the world size in the trainer's environment";
    BEGIN_WAIT(self,
               "the trainer has left no NCCL id for the group %s: it has stalled, or gives "
               "the group another name. %s",
               name, self->address.world_size > MOST_TORCH_RANKS ? remedy : "");
    become_ready(self);
    size_t found = 0, bytes = BERTH_UNIQUE_ID_BYTES;
    TRY(await_key(self, keys, KEYS, &found, self->address.id, &bytes, error));
    if (found == ONE_OF_SEVERAL)
        return fail(error, BERTH_UNSUPPORTED, "the trainer's group has several NCCL ids. %s",
                    remedy);
    if (bytes != BERTH_UNIQUE_ID_BYTES)
        return fail(error, BERTH_INVALID, "what the trainer left in its store is no NCCL id");
    return BERTH_OK;
}

/* A torch trainer reads the init call's reply only once every rank has come to its store, which it
 * would wait for for half an hour. So a rank that can't join still goes there. */
static berth_status open_group(receiver *self, berth_error *error) {
    berth_status status =
        self->calls
            ? self->calls->open_group(self->device, self->address.library, &self->group, error)
            : fail(error, BERTH_UNSUPPORTED,
                   "NCCL needs an engine on a GPU, and this one is on the CPU. Send the weights by "
                   "gloo, as a folder or as an upload");
    if (status != BERTH_OK && self->address.rendezvous == BERTH_TORCH_GROUP) {
        self->address.seconds = fmin(self->address.seconds, courtesy_seconds);
        connect_to_store(self, NULL);
    }
    return status;
}

static berth_status join(receiver *self, berth_error *error) {
    const group_address *address = &self->address;
    bool is_vllm = address->rendezvous == BERTH_VLLM_GROUP;
    TRY(open_group(self, error));
    if (!address->has_id) {
        TRY(connect_to_store(self, error));
        TRY(is_vllm ? find_vllm_id(self, error) : find_torch_id(self, error));
    }
    self->watches_store = true;
    BEGIN_WAIT(self,
               "the NCCL group has not formed: the trainer has stalled, or not all of its "
               "%zu ranks have come",
               address->world_size);
    TRY(self->calls->join(self->group, address->id, self->rank, address->world_size, error));
    TRY(await_nccl(self, error));
    if (is_vllm) {
        TRY(self->calls->warm_up(self->group, error));
        TRY(await_nccl(self, error));
    }
    become_ready(self);
    return BERTH_OK;
}

/* ---- Broadcasts ---------------------------------------------------------------------------- */

/* False once it is to stop. */
static bool await_job(receiver *self) {
    pthread_mutex_lock(&self->lock);
    while (!self->has_job && !self->stops)
        pthread_cond_wait(&self->changed, &self->lock);
    bool goes_on = !self->stops;
    pthread_mutex_unlock(&self->lock);
    return goes_on;
}

/* NCCL does not compare the two sides' counts, so most mismatches look like a stall. */
static berth_status run_job(receiver *self, berth_error *error) {
    const receive_job *job = &self->job;
    bool is_packed = job->framing == BERTH_PACKED_BUCKETS || job->framing == BERTH_PACKED_CHUNKS;
    /* A trainer may close its store and live on. */
    self->watches_store = !tcp_store_has_gone(&self->store);
    for (const stream_span *next = job->broadcasts; next < job->broadcasts + job->count; next++) {
        BEGIN_WAIT(self,
                   "a broadcast of %zu bytes has not come: the trainer has %s, or sends "
                   "other counts than it announced%s",
                   next->bytes,
                   self->watches_store && self->store.socket >= 0 ? "stalled" : "died or stalled",
                   is_packed ? ", as with another packed_layout" : "");
        TRY(self->calls->receive(self->group, self->memory + next->start, next->bytes, job->root,
                                 error));
        TRY(await_nccl(self, error));
    }
    pthread_mutex_lock(&self->lock);
    self->has_job = false;
    self->state.is_ready = true;
    pthread_mutex_unlock(&self->lock);
    return BERTH_OK;
}

static void *run(void *context) {
    receiver *self = context;
    berth_error failure = {0};
    berth_status status = join(self, &failure);
    while (status == BERTH_OK && await_job(self))
        status = run_job(self, &failure);
    if (status == BERTH_OK)
        error_set(&failure, BERTH_CONFLICT, "the trainer's group was left");
    pthread_mutex_lock(&self->lock);
    self->state = (receiver_state){.failure = failure};
    pthread_mutex_unlock(&self->lock);

    if (self->calls)
        self->calls->close_group(self->group);
    tcp_store_close(&self->store);
    pthread_mutex_lock(&self->lock);
    self->state.has_ended = true;
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

/* ---- From the worker's thread -------------------------------------------------------------- */

static void destroy(receiver *self) {
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

berth_status receiver_open(const backend *device, const group_address *address, size_t rank,
                           receiver **opened, berth_error *error) {
    receiver *self = calloc(1, sizeof *self);
    if (!self)
        return fail_memory(error, "a trainer's group");
    self->device = device;
    self->calls = device->accelerator ? device->accelerator->trainer : NULL;
    self->address = *address;
    self->rank = address->rank_offset + rank;
    self->store = (tcp_store){.socket = -1, .linger = {linger, self}};
    pthread_mutex_init(&self->lock, NULL);
    condition_init(&self->changed);
    if (!start_thread(&self->thread, run, self)) {
        destroy(self);
        return fail(error, BERTH_NO_MEMORY, "can't start a thread for the trainer's group");
    }
    *opened = self;
    return BERTH_OK;
}

void receiver_start_job(receiver *self, const receive_job *job, char *memory) {
    pthread_mutex_lock(&self->lock);
    self->job = *job;
    self->memory = memory;
    self->has_job = true;
    self->job_started = clock_seconds();
    self->state.is_ready = false;
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

receiver_state receiver_poll(receiver *self) {
    pthread_mutex_lock(&self->lock);
    receiver_state state = self->state;
    pthread_mutex_unlock(&self->lock);
    return state;
}

void receiver_stop(receiver *self) {
    pthread_mutex_lock(&self->lock);
    self->stops = true;
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

void receiver_close(receiver *self) {
    if (!self)
        return;
    receiver_stop(self);
    pthread_join(self->thread, NULL);
    destroy(self);
}
