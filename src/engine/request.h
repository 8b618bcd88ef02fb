/* A request, and its n samples. It reserves addresses for its longest possible output from the
 * start, so the arrays that a caller reads never move.
 *
 * The engine loop appends to a sample's arrays without a lock, and keeps their lengths in `live`.
 * Callers see only `shown`, to which it copies those under `lock`. That lock is taken before the
 * mailbox's, never after. */
#ifndef BERTH_ENGINE_REQUEST_H
#define BERTH_ENGINE_REQUEST_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/buffer.h"
#include "config/engine_config.h"
#include "engine/token_rules.h"
#include "schedule/scheduler.h"
#include "text/tokenizer.h"

/* A sample's trip to the threads that make masks: see guide_threads.h. */
typedef struct guide_errand {
    struct sample *next;
    uint64_t step;
    int32_t token;
    bool has_mask;
} guide_errand;

typedef struct sample {
    sequence sequence; /* first, so that the scheduler's pointer is the sample's */
    berth_request *request;
    size_t index;
    int32_t *tokens;
    float *logprobs;
    uint32_t *ranks;
    berth_token_value *top;
    char *text;
    size_t text_end; /* with what is held back, as the possible start of a stop string */
    uint16_t *routed;
    int32_t *mask_tokens;
    size_t *mask_starts;
    text_decoder decoder;
    size_t preemptions_counted;
    char kv_version[BERTH_VERSION_BYTES]; /* of the weights, when it was last admitted */
    bool failed;                          /* it gets no more results; its request says why */
    size_t charged;                       /* bytes of its arrays, to the request's meter */
    guide guide;                          /* another thread's, while the sequence is held */
    guide_errand errand;
    thinking thought;
    berth_sample live, shown;
} sample;

/* The sizes of a request's results. */
typedef struct result_shape {
    size_t token_bytes;   /* of one token's text, at most */
    size_t routing_bytes; /* of one position's routed experts */
    size_t mask_tokens;   /* in one token's sampling mask, at most */
    size_t page_bytes;    /* the system's, not a KV page */
} result_shape;

struct berth_request {
    berth_sampling params; /* with defaults filled in, and end tokens among its stop tokens */
    size_t bytes;          /* of the one block that holds it and all its arrays */
    result_shape shape;
    bool has_text;
    float *prompt_logprobs;
    uint32_t *prompt_ranks;
    berth_token_value *prompt_top;
    sample *samples;
    token_rules rules;
    berth_error guide_failure; /* these two are under the lock of the threads that make masks */
    double guide_debt;
    atomic_bool cancelled;
    atomic_int references; /* the caller's and the engine's */

    /* Only the engine loop uses these. */
    berth_request *before, *after;
    uint64_t ticket;   /* its place in the order of arrival */
    size_t unfinished; /* samples */
    berth_reply live;
    berth_error failure; /* the first, which `live` points to */
    bool refused;        /* by its meter, which ends all its samples */
    bool has_suffix_key; /* and its prompt is in the drafter's table */
    uint64_t suffix_key;

    pthread_mutex_t lock; /* for the rest, and the samples' `shown` */
    pthread_cond_t changed;
    struct mailbox *mailbox; /* valid until `shown` says that the request has ended */
    berth_reply shown;
    char first_version[BERTH_VERSION_BYTES];
    buffer later_versions; /* BERTH_VERSION_BYTES for each */
    bool closed;           /* by the caller, who is then not notified */
};

/* A queue that is linked through its requests. */
typedef struct request_list {
    berth_request *first, *last;
} request_list;

void request_list_append(request_list *self, berth_request *request);
void request_list_remove(request_list *self, berth_request *request);

/* Checks and copies everything that it is given, but for what `rules` are made of, which is left to
 * the caller. `tokenizer` may be NULL. The caller gets the only reference. */
berth_status request_create(const engine_config *config, const berth_tokenizer *tokenizer,
                            const int32_t *prompt, size_t count, const berth_sampling *sampling,
                            berth_request **created, berth_error *error);

/* Drops a reference. The last one frees the request. */
void request_unref(berth_request *self);

/* Marks a sample as failed. Its request keeps the reason, unless it has an earlier one. */
void sample_fail(sample *self, berth_status status, const char *reason);

/* Shows the caller what is new in one sample and in its request, and wakes or notifies the caller.
 */
void sample_show(sample *self);

#endif
