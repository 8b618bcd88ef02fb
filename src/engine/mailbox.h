/* All that the engine loop shares with other threads. They post requests and commands here, and
 * read the report that the loop publishes here. */
#ifndef BERTH_ENGINE_MAILBOX_H
#define BERTH_ENGINE_MAILBOX_H

#include <limits.h>

#include "engine/command.h"
#include "engine/request.h"
#include "weights/update_state.h"

/* What has been posted for the loop. */
typedef struct mail {
    request_list arrivals;
    command *commands;
    bool has_cancels; /* some request's `cancelled` has been set */
    bool closing;
    uint64_t failed_id; /* the latest update that a caller has failed, and why */
    berth_error failure;
} mail;

/* What the loop last published. */
typedef struct engine_status {
    berth_report report;
    berth_error refusal; /* for new requests, while the report's state is incomplete or failed */
    update_record update;
} engine_status;

typedef struct mailbox {
    size_t max_requests;
    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t posted, command_done;
    bool has_mail;
    mail pending;
    uint64_t next_ticket;
    size_t requests, samples; /* of the requests that have been posted and have not ended */
    engine_status status;
    char folder[PATH_MAX]; /* the latest that was loaded; empty for dummy weights */
} mailbox;

void mailbox_init(mailbox *self, size_t max_requests);
void mailbox_destroy(mailbox *self);

/* ---- From any thread ---- */

/* Takes a reference to the request, unless it is refused: the queue is full, weights are missing,
 * or the engine has failed. */
berth_status mailbox_post_request(mailbox *self, berth_request *request, berth_error *error);

/* Has the loop abort a request that was posted. Once it has ended this does nothing, and its engine
 * may be gone. */
void mailbox_cancel_request(berth_request *request);

/* Waits until the command is done, and gives its outcome. */
berth_status mailbox_post_command(mailbox *self, command *cmd, berth_error *error);

/* Has the loop fail the update that `call` belongs to, if any. This never waits. */
void mailbox_post_failure(mailbox *self, const berth_update *call, const berth_error *cause);

void mailbox_post_close(mailbox *self);

/* Has the loop take a turn. */
void mailbox_wake(mailbox *self);

berth_report mailbox_report(mailbox *self);
void mailbox_folder(mailbox *self, char folder[PATH_MAX]);

/* ---- From the engine loop ---- */

/* Takes what has been posted. If nothing has, it waits for something until `deadline`. */
mail mailbox_collect(mailbox *self, double deadline);

/* Lets the command's caller go on, so the command may be gone at once. */
void mailbox_finish_command(mailbox *self, command *cmd);

/* Gives up the request's place in the queue. */
void mailbox_finish_request(mailbox *self, const berth_request *request);

void mailbox_publish(mailbox *self, const engine_status *status);
void mailbox_set_folder(mailbox *self, const char *folder);

#endif
