/* The executor is the engine's one way to its workers. It lives on rank 0, whose worker it runs on
 * the calling thread. In a call, each rank gets at most one message, and all handle theirs at once.
 *
 * One thread uses it at a time. Once a rank is lost, every call fails with the same error. */
#ifndef BERTH_EXECUTOR_EXECUTOR_H
#define BERTH_EXECUTOR_EXECUTOR_H

#include "worker/worker.h"

typedef struct rank_channel {
    message_buffer *message, *response;
    message_buffer buffers[2]; /* for those two, except on rank 0, whose worker has them */
    uint64_t messages_sent;
    bool joined, has_message;
    weight_cursor relayed; /* through a weight batch that only rank 0 can read */
} rank_channel;

/* Code outside this folder reads only `ranks`, `ping_due` and `lost`. */
typedef struct executor {
    size_t ranks;
    double ping_due;  /* an idle engine must make a call by then, even with no message */
    berth_error lost; /* BERTH_OK until a rank has died or stalled */

    worker local;
    rank_channel *channels;
    berth_transfer *transfers;
    weight_item *relay_items; /* room for those of one message */
    uint64_t *load;           /* [layers][experts], as it was last read */
    uint64_t *uncounted;      /* likewise: what rejected drafts added to the workers' load */
} executor;

/* Starts a worker on every rank, or on none. `options` are as the caller gave them, so that each
 * rank takes its own defaults. Destroy the executor even if this fails. */
berth_status executor_create(executor *self, const engine_config *config,
                             const berth_options *options, berth_error *error);
void executor_destroy(executor *self);

/* ---- Calls ---- */

/* Begins a rank's message for the next call. The caller adds its body. */
message_buffer *executor_begin(executor *self, size_t rank, message_kind kind);

/* The message that has been begun for a rank, or NULL. */
static inline message_buffer *executor_message(const executor *self, size_t rank) {
    return self->channels[rank].has_message ? self->channels[rank].message : NULL;
}

/* Sends the messages, and waits for every response. Gives the failure of the lowest rank that had
 * one. */
berth_status executor_call(executor *self, berth_error *error);

/* After a call: the body of a rank's response, to be taken from. */
static inline message_buffer *executor_response(const executor *self, size_t rank) {
    return self->channels[rank].response;
}

/* A call with the same message for every rank. */
berth_status executor_broadcast(executor *self, message_kind kind, const void *body, size_t bytes,
                                berth_error *error);

/* For work that may not fit in one message. Has `ask` begin each rank's message, makes the call,
 * and has `take` read each response, until `ask` begins none. */
typedef void rank_visitor(void *context, size_t rank);
berth_status executor_fetch(executor *self, rank_visitor *ask, rank_visitor *take, void *context);

/* ---- The experts' load ---- */

/* [layers][experts]: the tokens that all ranks have ever routed, less the uncounted. Accelerators
 * each count their own, so this may make a call. After a lost rank it gives the last count. */
void executor_expert_load(executor *self, uint64_t *load);

/* Takes one row out of that. `routed` is its record: [layers][per_token]. */
void executor_uncount(executor *self, const uint16_t *routed);

/* ---- What is the same on every rank, and so is read from rank 0's worker without a call ---- */

/* Any thread may use this, for what backend.h allows any thread. */
const backend *executor_device(const executor *self);

/* [layers][slots]: the expert in each slot. */
const int32_t *executor_placement(const executor *self);

/* The most rows that a rank may have in a step that runs with no help from the host; 0 on a CPU. */
size_t executor_most_queued_rows(const executor *self);

/* On the devices, or offloaded to the hosts. */
bool executor_has_weights(const executor *self);

/* Fills in the report's memory, addresses and count of captures. */
void executor_describe(const executor *self, berth_report *report);

#endif
