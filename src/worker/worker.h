/* A worker holds one rank's share of the model: weights, KV cache, scratch, threads and the
 * captured graph. It decides nothing; handlers.c has it do what the executor's messages say. */
#ifndef BERTH_WORKER_WORKER_H
#define BERTH_WORKER_WORKER_H

#include "checkpoint/folder.h"
#include "worker/message.h"
#include "worker/token_dispatcher.h"
#include "worker/trainer_port.h"

/* It points into itself, so it must not be moved. */
typedef struct worker {
    const engine_config *config;
    rank_link link;
    pool *threads;
    backend device; /* the config's, opened */
    weight_store store;
    region kv, scratch;
    region tables; /* expert maps, loads and RoPE: no checkpoint holds them, so they never sleep */
    forward_graph *forward;
    size_t segments;
    token_dispatcher *dispatcher; /* only for a model with experts on several CPU ranks */
    berth_rank_report totals;

    message_buffer inbox, response;
    uint64_t messages_handled;
    sampling_job *sampling_jobs; /* room for those of one message */
    batch_counts counts;         /* of the latest batch */
    bool ahead; /* the device already runs the next step, which a MESSAGE_ROUTING need not wait for
                 */

    /* The weight batch that it reads for itself. Rank 0's is lent by the executor. On other ranks
     * it is `opened`, from the folder that `files` holds open. */
    weight_cursor writing;
    checkpoint files;
    weight_batch opened;
    weight_item *items; /* room for those of one message */
    trainer_port trainer;
} worker;

/* BERTH_NO_MEMORY, with the sizes, if this host's workers would not fit. It allocates nothing. */
berth_status worker_check_fit(const engine_config *config, berth_error *error);

/* Takes every address that the worker will ever use, and captures its graph unless it must connect
 * first. It starts awake, with no weights. Destroy it even if this fails. */
berth_status worker_create(worker *self, const engine_config *config, berth_error *error);
void worker_destroy(worker *self);

/* Accelerators capture their transfers with the rest of the graph. */
static inline bool worker_must_connect(const worker *self) {
    return self->device.accelerator && self->link.table.count > 1;
}

berth_status worker_capture(worker *self, berth_error *error);

/* The operations that it has captured. Give the list to forward_free, even if this fails. */
berth_status worker_list_graph(const worker *self, graph_source *source, berth_error *error);

/* The tags whose memory is held. */
unsigned worker_held(const worker *self);

/* On the device, or offloaded to the host. */
static inline bool worker_has_weights(const worker *self) {
    return self->store.memory.held || self->store.memory.saved;
}

/* Commits the memory of these tags, all or none. */
berth_status worker_wake(worker *self, unsigned tags, berth_error *error);
void worker_release(worker *self, release_message asked);

/* Has the next MESSAGE_OPEN and MESSAGE_WRITEs use a weight batch in this process, from its start.
 */
void worker_lend_weight_batch(worker *self, const weight_batch *tensors);

/* Closes the folder that a MESSAGE_OPEN opened, and forgets any weight batch. */
void worker_drop_weight_batch(worker *self);

/* [layers][experts]: the tokens that this rank has ever routed, or with a dispatcher all ranks. */
void worker_expert_load(const worker *self, uint64_t *load);

#endif
