/* A command is anything but a request that another thread asks of the engine loop. It lives on its
 * caller's stack, and the caller waits until it is done. command_table.c says what each kind does.
 */
#ifndef BERTH_ENGINE_COMMAND_H
#define BERTH_ENGINE_COMMAND_H

#include "weights/batch.h"

typedef enum command_kind {
    COMMAND_PAUSE,
    COMMAND_RESUME,
    COMMAND_SLEEP,
    COMMAND_WAKE,
    COMMAND_ABORT,
    COMMAND_FLUSH,
    COMMAND_RETRACT,
    COMMAND_START, /* from here to COMMAND_FORGET, they are about weight updates */
    COMMAND_WRITE,
    COMMAND_REFUSE, /* a write that failed its checks */
    COMMAND_FINISH,
    COMMAND_ABANDON,
    COMMAND_UPLOAD_JOIN,  /* when an upload opens: it joins an update that has been started */
    COMMAND_UPLOAD_START, /* if it joined none: once its header has been checked */
    COMMAND_UPLOAD_WRITE,
    COMMAND_UPLOAD_END, /* a failure, if the command's error is set */
    COMMAND_ASK_PORTS,  /* the ranks' ends of a transport from a trainer */
    COMMAND_SET_VERSION,
    COMMAND_FORGET,
    COMMAND_READ,
    COMMAND_DIGEST,
    COMMAND_GET_PLACEMENT,
    COMMAND_MOVE,
    COMMAND_GET_LOAD,
    COMMAND_GET_RECENT_LOAD,
    COMMAND_GET_RANKS,
    COMMAND_MEASURE
} command_kind;

typedef struct command command;

struct command {
    command_kind kind;
    union {
        struct {
            berth_pause_mode mode;
            unsigned tags;
            unsigned dropped; /* the tags whose memory a sleep gives back */
        } suspend;
        struct {
            berth_update call;
            const weight_batch *tensors;
            const weight_batch *optional; /* real tensors to write over dummy ones, or NULL */
            const char *folder;           /* that holds the whole model, or NULL */
            const char *reason;           /* for an abandon, or NULL */
            uint64_t update; /* the id that a start got, or that an upload is part of */
            const struct staged_tensors *staged; /* if the tensors are on the ranks' GPUs */
            const struct port_query *query;
            int cuts; /* at an upload's end: tensors that it began and left, less those it ended */
        } write;
        struct {
            const tensor_key *key; /* NULL for the digests of all */
            berth_dtype dtype;
            void *data;
        } read;
        struct {
            const int32_t *target; /* NULL to plan for the recent load */
            bool sampled;         /* that load is noisy, so ignore imbalance that chance explains */
            bool first;           /* the initial placement, which is not counted as moves */
            size_t layer;         /* that is moving */
            bool planned;         /* that layer's target is known */
            size_t changing;      /* and differs in this many slots */
            double before, after; /* balancedness */
        } move;
        struct {
            void *data;
            bool reset;
            size_t first, count; /* ranks */
        } table;
        struct {
            berth_limit limit;
            double *rate;
        } measure;
    };
    size_t count;      /* a result: requests aborted, or slots moved */
    berth_error error; /* the outcome */

    /* The mailbox's and the loop's. */
    command *next;
    uint64_t ticket; /* requests with a lower ticket were posted before it */
    bool unfinished; /* it has done a part, and wants another turn after the next step */
    bool superseded; /* a later command undid it while it waited */
    bool done;
};

static inline void command_append(command **list, command *more) {
    while (*list)
        list = &(*list)->next;
    *list = more;
}

#endif
