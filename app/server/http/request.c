#include "app/server/http/request.h"

#include "app/server/http/request_parts.h"
#include "base/error.h"

/* A reply up to this size is not counted, so errors and metrics are sent even when memory is short.
 */
#define FREE_REPLY_BYTES (32 * KIB)

server_state *http_state(const http_request *request) {
    return request->server->state;
}

const service *http_service(const http_request *request) {
    return &http_state(request)->served;
}

void *http_context(const http_request *request) {
    return request->server->app->context;
}

size_t http_connection_count(const http_request *request) {
    return request->server->open_sockets;
}

berth_status http_check_running(http_request *request, berth_error *error) {
    if (!request->server->draining)
        return BERTH_OK;
    http_describe_error(request, HTTP_UNAVAILABLE, NULL);
    return fail(error, BERTH_CONFLICT, "the server is shutting down");
}

berth_status http_check_capacity(const http_request *request, berth_error *error) {
    TRY(budget_check_room(&http_state(request)->memory, error));
    return admission_check_work(&request->server->admission, error);
}

const char *http_path(const http_request *request) {
    return head_path(&request->head);
}

const char *http_query(const http_request *request, const char *name, size_t index) {
    return head_query(&request->head, name, index);
}

json_object *http_body_json(const http_request *request) {
    return request->body.json;
}

bool http_had_body(const http_request *request) {
    return request->body.received_bytes > 0;
}

size_t http_content_length(const http_request *request) {
    return request->body.declared_bytes;
}

berth_status http_read_body(http_request *request, const void **bytes, size_t *count,
                            berth_error *error) {
    bool was_full = false;
    berth_status status = body_stream_read(&request->body.stream, bytes, count, &was_full, error);
    if (was_full)
        request_wake_loop(request);
    return status;
}

berth_status http_check_client(const http_request *request, berth_error *error) {
    return atomic_load(&request->hung_up) ? fail(error, BERTH_IO, "the client hung up") : BERTH_OK;
}

reservation http_reservation(http_request *request, request_stage stage) {
    return (reservation){.owner = &request->memory, .stage = stage};
}

berth_status http_reserve_scratch(http_request *request, size_t bytes, berth_error *error) {
    return reservation_add(&request->scratch, bytes, error);
}

berth_status http_reserve_json_tree(http_request *request, size_t needed, const char *subject,
                                    berth_error *error) {
    size_t most = json_tree_budget(http_service(request)->limits.body_bytes);
    /* json-c also has a copy of the text that it is reading or has written. */
    if (needed <= most)
        return reservation_raise(&request->body.for_json, needed + request->body.received_bytes,
                                 error);
    http_describe_error(request, HTTP_CONTENT_TOO_LARGE, NULL);
    return fail(error, BERTH_INVALID,
                "the values in %s would take %zu bytes to parse; the limit is %zu, and grows with "
                "--max-body-bytes",
                subject, needed, most);
}

berth_status http_reserve_reply(http_request *request, size_t bytes, berth_error *error) {
    if (bytes <= FREE_REPLY_BYTES)
        return BERTH_OK;
    TRY(http_check_client(request, error));
    return reservation_raise(&request->response.memory, round_up(bytes, FREE_REPLY_BYTES), error);
}

void http_reply(http_request *request, unsigned code, const char *type, buffer *body) {
    response_set(&request->response, code, type, body);
}

void http_reply_page(http_request *request, const char *policy, buffer *page) {
    request->response.policy = policy;
    http_reply(request, HTTP_OK, "text/html; charset=utf-8", page);
}

berth_status http_reply_json(http_request *request, json_object *reply) {
    response_set_json(&request->response, HTTP_OK, reply);
    return BERTH_OK;
}

berth_status http_reply_text(http_request *request, const char *type, const char *text) {
    buffer body = {0};
    buffer_append_text(&body, text);
    http_reply(request, HTTP_OK, type, &body);
    return BERTH_OK;
}

void http_describe_error(http_request *request, unsigned code, const char *parameter) {
    request->response.error_code = code;
    request->response.error_parameter = parameter;
}

void http_skip_on_failure(http_request *request) {
    request->on_failure = NULL;
}

void http_set_on_failure(http_request *request, failure_hook *hook) {
    request->on_failure = hook;
}

berth_status http_submit(http_request *request, const char *id, const int32_t *prompt, size_t count,
                         const berth_sampling *sampling, berth_request **engine_request,
                         berth_error *error) {
    return submissions_add(&request->submissions, id, prompt, count, sampling, engine_request,
                           error);
}

void http_cancel_submissions(http_request *request) {
    atomic_store(&request->wants_cancel, true);
    request_wake_loop(request);
}

void http_defer(http_request *request, const deferred_reply *type, void *state, bool streamed) {
    request->deferred = (deferral){.type = type, .state = state, .pending = true};
    request->response.streamed = streamed;
}
