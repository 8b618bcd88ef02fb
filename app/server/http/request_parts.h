/* What a request is made of. This is private to http/: routes use request.h.
 *
 * A request belongs to the event loop, which lends it to a thread pool to run a route's code and
 * gets it back through the mailbox. Meanwhile the loop touches only its atomics, its mailbox entry
 * and its streamed body. Its connection is not here, but in connection.c. */
#ifndef BERTH_SERVER_HTTP_REQUEST_PARTS_H
#define BERTH_SERVER_HTTP_REQUEST_PARTS_H

#include "app/server/http/admission.h"
#include "app/server/http/body.h"
#include "app/server/http/head.h"
#include "app/server/http/mailbox.h"
#include "app/server/http/options.h"
#include "app/server/http/response.h"
#include "app/server/state/state.h"

/* What the requests of one event loop share. Only the loop changes it, but for the mailbox. */
typedef struct http_server {
    const http_app *app;
    server_state *state;
    const server_options *options;
    bool on_loopback;
    mailbox mailbox;
    admission admission;
    size_t open_sockets;
    bool draining; /* it is shutting down, and admits only requests of LANE_INSTANT */
} http_server;

typedef struct deferral {
    const deferred_reply *type; /* NULL if there is none, or once `state` has been released */
    void *state;
    bool pending; /* it has more to write */
} deferral;

struct http_request {
    http_server *server;
    const route *route; /* NULL if none matched */
    bool admitted;
    failure_hook *on_failure; /* at first the route's, or NULL */

    http_head head;
    http_body body;
    http_response response;
    deferral deferred;
    submissions submissions;

    account memory;
    reservation scratch; /* until the handler returns */

    mailbox_entry mail;
    atomic_bool hung_up, wants_cancel;
};

/* Has the event loop look at the request soon. From any thread. */
static inline void request_wake_loop(http_request *self) {
    mailbox_post(&self->server->mailbox, &self->mail, false);
}

#endif
