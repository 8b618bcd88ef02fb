/* All that a route sees of an HTTP request: what the client sent, memory from the server's budget,
 * the engine, and the ways to answer. What these calls return is lent until the request ends. */
#ifndef BERTH_SERVER_HTTP_REQUEST_H
#define BERTH_SERVER_HTTP_REQUEST_H

#include "app/server/http/route.h"
#include "app/server/state/state.h"

/* ---- The server ---------------------------------------------------------------------------- */

server_state *http_state(const http_request *request);
const service *http_service(const http_request *request);

/* The `context` of the http_app. */
void *http_context(const http_request *request);

/* These three are for LANE_INSTANT. The second fails once the server is shutting down, and the
 * third while a new request would be refused for lack of memory or connections. */
size_t http_connection_count(const http_request *request);
berth_status http_check_running(http_request *request, berth_error *error);
berth_status http_check_capacity(const http_request *request, berth_error *error);

/* ---- Reading the request ------------------------------------------------------------------- */

const char *http_path(const http_request *request);

/* NULL if absent. `index` counts a query parameter's repeats. */
const char *http_query(const http_request *request, const char *name, size_t index);

/* For BODY_JSON. It is released when the handler returns: json_object_get what must outlive it. */
json_object *http_body_json(const http_request *request);

/* False for an empty body, which also parses as {}. */
bool http_had_body(const http_request *request);

/* For BODY_STREAMED: the length that the client declared, or SIZE_MAX. */
size_t http_content_length(const http_request *request);

/* For BODY_STREAMED. Waits for the next piece, which is lent until the next call; `*count` is 0
 * after the last. BERTH_IO if the client went away first. */
berth_status http_read_body(http_request *request, const void **bytes, size_t *count,
                            berth_error *error);

/* Fails once the client has hung up, so that long work is not done for nobody. */
berth_status http_check_client(const http_request *request, berth_error *error);

/* ---- Memory. What grows with a request is reserved before it is allocated. ----------------- */

/* A new, empty reservation, which its owner must clear before the request ends. */
reservation http_reservation(http_request *request, request_stage stage);

/* For memory that is free again when the handler returns. */
berth_status http_reserve_scratch(http_request *request, size_t bytes, berth_error *error);

/* For parsing the body, given `needed` from json_tree_bytes. A 413 if no body may take so much. */
berth_status http_reserve_json_tree(http_request *request, size_t needed, const char *subject,
                                    berth_error *error);

/* For a reply, or the events to send next, that will have `bytes` in all. A large one also fails
 * once its client has hung up. */
berth_status http_reserve_reply(http_request *request, size_t bytes, berth_error *error);

/* ---- Replying ------------------------------------------------------------------------------ */

/* Takes the bytes of `body`; if that buffer has failed, the reply is a 500. `type` is static. */
void http_reply(http_request *request, unsigned code, const char *type, buffer *body);

/* The same for HTML. `policy`, its Content-Security-Policy, is static. */
void http_reply_page(http_request *request, const char *policy, buffer *page);

/* Each is a 200, and gives BERTH_OK for the handler to return. The first releases `reply`, where
 * NULL stands for an allocation that failed. */
berth_status http_reply_json(http_request *request, json_object *reply);
berth_status http_reply_text(http_request *request, const char *type, const char *text);

/* Chooses the HTTP status (or 0 for the usual one) and the field at fault (static, or NULL) of the
 * error that is about to be returned. */
void http_describe_error(http_request *request, unsigned code, const char *parameter);

/* From here on, a failure does not call the route's on_failure. */
void http_skip_on_failure(http_request *request);

/* From here on, it calls `hook` instead. */
void http_set_on_failure(http_request *request, failure_hook *hook);

/* ---- Generating ---------------------------------------------------------------------------- */

/* berth_submit, for an engine request that `request` owns: it is cancelled if the client hangs up
 * or an abort names `id`, counted in the log and the metrics, and closed when `request` ends.
 * Several may share an id. `sampling->notify` is replaced. Only a handler may call this, and only
 * after http_defer. */
berth_status http_submit(http_request *request, const char *id, const int32_t *prompt, size_t count,
                         const berth_sampling *sampling, berth_request **engine_request,
                         berth_error *error);

/* Has all its engine requests cancelled soon. From any thread, also from a berth_meter. */
void http_cancel_submissions(http_request *request);

/* Hands `state` over, even if the handler goes on to fail. `type` is static. A stream's 200 and
 * headers are sent when the handler returns. */
void http_defer(http_request *request, const deferred_reply *type, void *state, bool streamed);

#endif
