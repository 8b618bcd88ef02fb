/* The messages that the executor sends to a worker, and the worker's responses.
 *
 * A worker keeps no request and decides nothing: it handles a numbered stream of messages, and
 * responds to each. Rank 0's gets its messages the same way, so one process runs the code that many
 * do. All ranks are the same build on the same kind of processor, so structs travel as they are. */
#ifndef BERTH_WORKER_MESSAGE_H
#define BERTH_WORKER_MESSAGE_H

#include <string.h>

#include "base/sizes.h"
#include "weights/batch.h"

/* Each comment gives the message's body, and after "->" the response's. */
typedef enum message_kind {
    MESSAGE_PING,
    MESSAGE_CLOSE,
    MESSAGE_CONNECT,   /* has the ranks' accelerators connect, and then capture their graphs */
    MESSAGE_WAKE,      /* tags */
    MESSAGE_RELEASE,   /* release_message */
    MESSAGE_SAVE,      /* offloads the weights to the host */
    MESSAGE_RESTORE,   /* brings them back, if they were offloaded */
    MESSAGE_STEP,      /* batch_counts, and the batch's arrays */
    MESSAGE_NEXT_STEP, /* the same, only uploaded: a MESSAGE_SAMPLE will start it, */
    MESSAGE_START,     /* or else this will */
    MESSAGE_SAMPLE,    /* sample_message, and sampling_rows -> a sampling_result for each */
    MESSAGE_ROUTING,   /* uint32_t KV slots -> routed experts, uint16_t [layers][per_token] each */
    MESSAGE_OPEN,      /* a folder's path, empty for dummy weights -> weight_batch_identity */
    MESSAGE_FINGERPRINT, /* -> weight_batch_fingerprint of the folder that is open */
    MESSAGE_WRITE,       /* write_progress, and any relayed_items -> write_progress */
    MESSAGE_DROP,        /* closes the folder that is open */
    MESSAGE_READ,        /* read_message -> the values */
    MESSAGE_DIGEST,      /* unit_range -> a digest for each */
    MESSAGE_MOVE,        /* move_message, and its block_moves */
    MESSAGE_TRAINER,     /* trainer_message, and what worker/trainer_port.h says */
    MESSAGE_LOAD,        /* -> worker_expert_load */
    MESSAGE_REPORT       /* -> berth_rank_report */
} message_kind;

typedef struct message_header {
    uint64_t number;
    message_kind kind;
} message_header;

/* After a failure, a berth_error follows in place of the body. */
typedef struct response_header {
    uint64_t number;
    berth_status status;
} response_header;

typedef struct release_message {
    unsigned tags;
    bool keeps_saved; /* the offloaded copy of the weights stays */
} release_message;

typedef struct sample_message {
    bool starts_next_step;
} sample_message;

/* A sampling_job without its pointers. Followed by the logit_bias, stop_tokens and logprob_tokens
 * of its parameters, by `history_length` tokens, and by `allowed_bytes` of the mask of allowed
 * tokens. */
typedef struct sampling_row {
    berth_sampling params; /* its pointers mean nothing */
    size_t row, sample_index;
    size_t prompt_length, length, history_length, allowed_bytes;
    int32_t given;    /* the token to score, or -1 to sample one */
    int32_t next_row; /* of the next step, which reads the sampled token; or -1 */
} sampling_row;

typedef struct write_progress {
    bool unchanged;  /* as store_write has it */
    bool is_relayed; /* the message holds the items, even if the worker has a folder open */
    bool has_more;   /* of the weight batch that the worker reads for itself */
} write_progress;

/* Followed by its rows' bytes. The pointers mean nothing. */
typedef struct relayed_item {
    weight_item item;
    tensor_source source;
    char name[BERTH_NAME_BYTES];
} relayed_item;

typedef struct read_message {
    tensor_key unit;
    size_t first_row, rows;
    berth_dtype dtype; /* BERTH_DTYPE_AUTO for the slot's bytes, each of which is then a row */
} read_message;

typedef struct unit_range {
    size_t first, count;
} unit_range;

typedef struct move_message {
    size_t layer, count;
} move_message;

enum { MOST_WRITE_ITEMS = 1024 }; /* that a worker writes for one message */

/* A message or a response. It is written and read from front to back, in 8-byte aligned pieces. */
typedef struct message_buffer {
    char *data;
    size_t capacity, length, read;
} message_buffer;

/* Only reserves addresses: memory is taken as it is first written. */
berth_status message_create(message_buffer *self, size_t capacity, berth_error *error);
void message_destroy(message_buffer *self);

/* Gives back the memory past its present length. */
void message_trim(message_buffer *self);

static inline size_t padded(size_t bytes) {
    return (bytes + 7) / 8 * 8;
}

/* The caller has seen to it that there is room. */
static inline void *message_add(message_buffer *self, size_t bytes) {
    void *room = self->data + self->length;
    self->length += padded(bytes);
    return room;
}

static inline void message_put(message_buffer *self, const void *data, size_t bytes) {
    if (bytes > 0)
        memcpy(message_add(self, bytes), data, bytes);
}

static inline void *message_take(message_buffer *self, size_t bytes) {
    void *piece = self->data + self->read;
    self->read += padded(bytes);
    return piece;
}

/* What follows the message_header. */
static inline void *message_body(const message_buffer *self) {
    return self->data + padded(sizeof(message_header));
}

static inline bool message_has_more(const message_buffer *self) {
    return self->read < self->length;
}

static inline size_t sampling_row_bytes(const sampling_row *row) {
    return padded(sizeof *row) + row->params.logit_bias_count * sizeof(berth_token_value) +
           padded(row->params.stop_token_count * sizeof(int32_t)) +
           padded(row->params.logprob_token_count * sizeof(int32_t)) +
           padded(row->history_length * sizeof(int32_t)) + padded(row->allowed_bytes);
}

/* A sampling_result is followed by top_logprobs entries, and by the mask's tokens. */
static inline size_t sampling_result_bytes(const berth_sampling *params, size_t mask_count) {
    return padded(sizeof(sampling_result)) + params->top_logprobs * sizeof(berth_token_value) +
           padded(mask_count * sizeof(int32_t));
}

#endif
