/* The types by which a program tells the HTTP layer what to serve. That layer names no route.
 *
 * One thread, the event loop, runs every socket and never waits. A route's code runs on the threads
 * that its `lane` names, and never on two at once for one request, so it needs no locks for that
 * request. */
#ifndef BERTH_SERVER_HTTP_ROUTE_H
#define BERTH_SERVER_HTTP_ROUTE_H

#include "base/buffer.h"
#include "base/json.h"
#include "berth.h"

typedef struct http_request http_request;

enum { GET = 1, POST = 2, PUT = 4 };

enum {
    HTTP_OK = 200,
    HTTP_BAD_REQUEST = 400,
    HTTP_UNAUTHORIZED = 401,
    HTTP_FORBIDDEN = 403,
    HTTP_NOT_FOUND = 404,
    HTTP_METHOD_NOT_ALLOWED = 405,
    HTTP_CONFLICT = 409,
    HTTP_CONTENT_TOO_LARGE = 413,
    HTTP_TOO_MANY_REQUESTS = 429,
    HTTP_CLIENT_LEFT = 499, /* nginx's code for a reply that was not taken; it is never sent */
    HTTP_INTERNAL_ERROR = 500,
    HTTP_UNAVAILABLE = 503
};

#define JSON_TYPE "application/json"
#define TEXT_TYPE "text/plain; charset=utf-8"

typedef enum access_class {
    ACCESS_USER,  /* needs --api-key, if there is one */
    ACCESS_ADMIN, /* changes state or reads weights */
    ACCESS_OPEN
} access_class;

/* Where a handler runs. Each lane has its own threads and its own limit on requests. */
typedef enum lane {
    LANE_WORK,    /* may compute for long, but never waits; counts against `limits.connections` */
    LANE_CONTROL, /* may wait for the engine, so each request gets a thread of its own */
    LANE_INSTANT  /* runs on the event loop, and any body is ignored */
} lane;

typedef enum body_kind {
    BODY_JSON,    /* an object; an empty body reads as {} */
    BODY_IGNORED, /* read and dropped */
    BODY_STREAMED /* the handler runs at once, and pulls it with http_read_body */
} body_kind;

/* On BERTH_OK it has replied or called http_defer; with neither, the reply is an empty 200.
 * Any other status becomes an error reply, and cancels what was submitted:
 * 400 for INVALID, UNSUPPORTED, NOT_FOUND and IO, 409 for CONFLICT, 429 for BUSY, 503 for
 * INCOMPLETE and RANK_LOST, and 500 for NO_MEMORY, unless http_describe_error has chosen another.
 */
typedef berth_status route_handler(http_request *request, berth_error *error);

/* Builds the body of an error reply. `parameter`, the field at fault, may be NULL. */
typedef json_object *error_format(unsigned code, const char *message, const char *parameter);

typedef void failure_hook(const http_request *request, const berth_error *cause);

/* The defaults, as for a generation route, are ACCESS_USER, LANE_WORK and BODY_JSON. Rows give the
 * first fields by position, hence their order.
 * NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding) */
typedef struct route {
    unsigned methods;
    const char *path; /* NULL ends a table; a last `*` matches any rest */
    route_handler *handle;
    const char *summary;        /* a few words for the page at / */
    error_format *format_error; /* NULL for the http_app's */
    access_class access;
    lane lane;
    body_kind body;
    bool unblocks; /* other control requests may be waiting for it, so threads are kept for it */
    bool polled;   /* by the dashboard, so only its failures are logged */

    /* Told, on any thread, when an authorised request fails, even before its handler. May be NULL.
     */
    failure_hook *on_failure;
} route;

typedef struct route_table {
    const char *title; /* for the page at /; NULL continues the table before */
    const route *rows; /* NULL ends a list of tables */
} route_table;

typedef struct http_app {
    const route_table *tables;
    error_format *format_error;
    void *context; /* what http_context gives the handlers */
} http_app;

/* A reply that is written after its handler has returned. It holds no thread in between. */
typedef struct deferred_reply {
    /* For a whole reply. Called once, when every engine request has ended, to answer like a
     * handler. */
    berth_status (*reply)(http_request *request, void *state, berth_error *error);

    /* For server-sent events. Appends whole events ("data: ...\n\n"), or nothing, to `events`. It
     * is called when the engine has made progress and the client has taken the earlier events, so a
     * slow client gets fewer and larger calls. `last` says that every engine request had ended
     * before this call, which is then the final one; the server adds "data: [DONE]". An error is
     * sent as an event, after `events`, and ends the stream. */
    berth_status (*stream)(http_request *request, void *state, bool last, buffer *events,
                           berth_error *error);

    /* For a stream whose events have names ("event: ..."), and otherwise NULL. Such a stream has no
     * "[DONE]", and an error is the event `error`, whose JSON this may add to. */
    void (*complete_error)(void *state, json_object *event);

    /* Called exactly once, whatever happens: after the engine requests have ended, and before they
     * are closed. */
    void (*release)(void *state);
} deferred_reply;

#endif
