/* Rank 0's side of the transports from a trainer. A channel is a group, or the one way in for CUDA
 * IPC. One call holds it at a time, and drives the ranks' ports from its own thread, by short
 * commands. So the engine loop never waits for a trainer. */
#ifndef BERTH_API_TRAINER_CHANNEL_H
#define BERTH_API_TRAINER_CHANNEL_H

#include "api/part.h"
#include "transport/shared_tensors.h"

/* A stream of BERTH_PACKED_CHUNKS by CUDA IPC, which goes on from one call to the next. */
typedef struct chunk_stream {
    bool is_open;
    uint64_t update;
    size_t capacity;
    size_t next_chunk, end; /* places: where that starts, and where the latest tensor ends */
    manifest cut;           /* the tensor that runs into the next chunk, if any */
    size_t half;            /* of the staging, which has that tensor's bytes so far */
    shared_tensors shared;  /* the sender's buffer on each rank */
} chunk_stream;

typedef struct channel {
    /* Under the table's lock. */
    char name[BERTH_NAME_BYTES];
    bool is_open, is_held;
    uint64_t serial;     /* tells a group from a later one of the same name */
    atomic_bool evicted; /* another call wants to leave its group, so the holder must end */

    /* The holder's. */
    berth_rendezvous rendezvous;
    size_t senders;
    uint64_t last_update; /* that its broadcasts were part of, or 0 */
    manifest *last_lists; /* of each sender in a vLLM group */
} channel;

typedef struct channel_table {
    pthread_mutex_t lock;
    uint64_t serials;
    channel channels[MOST_GROUPS + 1];
    chunk_stream chunks; /* for the holder of IMPORT_CHANNEL */
} channel_table;

berth_status channel_table_create(channel_table **created, berth_error *error);
void channel_table_destroy(channel_table *self);

/* One call's use of a channel. */
typedef struct channel_call {
    berth_engine *engine;
    berth_watch watch;
    size_t ranks;
    size_t index;
    channel *held;
    bool lacks_group; /* which is why channel_take has failed */
    uint64_t update;  /* that must not time out meanwhile, or 0 */
    char *staging[BERTH_MAX_RANKS];
} channel_call;

void channel_call_init(channel_call *self, berth_engine *engine, berth_watch watch);

/* Waits for its turn on a group, or with no name on IMPORT_CHANNEL. */
berth_status channel_take(channel_call *self, const char *name, berth_error *error);

/* Does nothing if the call holds none. */
void channel_give_back(channel_call *self);

/* Has every rank leave the group, which is then forgotten, and gives the channel back. */
berth_status channel_leave(channel_call *self, berth_error *error);

/* A call to the ranks' ports on this channel. */
berth_status channel_ask(channel_call *self, trainer_action action, port_query query,
                         berth_error *error);

/* Fills in `staging`, with at least so many bytes on each rank; 0 frees them. What they held is
 * kept unless they grow. */
berth_status channel_stage(channel_call *self, size_t bytes, berth_error *error);

/* Lets a little time pass in a wait that began at `since`, unless the call is to end. */
berth_status channel_linger(const channel_call *self, double since, berth_error *error);

/* Waits until every rank's receiver is ready, or one has failed. */
berth_status channel_await(channel_call *self, berth_error *error);

/* Some bytes of a stream, which every rank has: the one at `start` is at bases[rank] + offset. */
typedef struct device_window {
    size_t start, end;
    char *const *bases;
    size_t offset;
} device_window;

/* Writes what is whole by the window's end. Bytes before its start must lie before it in memory. */
berth_status channel_write(update_part *part, device_window window);

/* Copies the window's bytes from `first` on, to `offset` in the staging. */
berth_status channel_copy(channel_call *self, device_window window, size_t first, size_t offset,
                          berth_error *error);

#endif
