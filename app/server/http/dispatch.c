#include "app/server/http/dispatch.h"

#include "app/server/http/access.h"
#include "app/server/http/request.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/system.h"

#define LARGE_BODY_BYTES (2 * MIB)

/* A refused chunked body is read and dropped, up to this many times the limit, so that its client
 * gets the answer. */
enum { BODIES_SKIPPED = 4 };

static void on_engine_progress(void *request) {
    request_wake_loop(request);
}

void request_open(http_request *self, http_server *server, http_head head, void *owner) {
    *self = (http_request){.server = server, .head = head};
    body_open(&self->body, &self->memory, head_content_length(&head));
    self->scratch = http_reservation(self, STAGE_QUEUEING);
    self->response.memory = http_reservation(self, STAGE_ANSWERING);
    submissions_init(&self->submissions, &server->state->registry, on_engine_progress, self);
    list_init(&self->mail.node, owner);
}

static error_format *error_format_of(const http_request *self) {
    bool has_own = self->route && self->route->format_error;
    return has_own ? self->route->format_error : self->server->app->format_error;
}

void request_fail(http_request *self, const berth_error *error) {
    if (self->on_failure)
        self->on_failure(self, error);
    self->on_failure = NULL;
    self->deferred.pending = false;
    response_set_error(&self->response, error_format_of(self), error);
}

/* ---- Admission ----------------------------------------------------------------------------- */

static bool reads_json(const http_request *self) {
    return self->route && self->route->body == BODY_JSON && self->route->lane != LANE_INSTANT;
}

static size_t body_limit(const http_request *self) {
    return http_service(self)->limits.body_bytes;
}

static berth_status refuse_large(http_request *self, berth_error *error) {
    http_describe_error(self, HTTP_CONTENT_TOO_LARGE, NULL);
    return fail(error, BERTH_INVALID, "the body has more than %zu bytes (--max-body-bytes)",
                body_limit(self));
}

static berth_status refuse_unrouted(http_request *self, unsigned allowed, berth_error *error) {
    http_describe_error(self, allowed ? HTTP_METHOD_NOT_ALLOWED : HTTP_NOT_FOUND, NULL);
    if (!allowed)
        return fail(error, BERTH_NOT_FOUND, "there is no route %.200s; / lists those there are",
                    http_path(self));
    self->response.allowed = names_of_methods(allowed);
    return fail(error, BERTH_INVALID, "%.200s takes %s, not %.20s", http_path(self),
                self->response.allowed.text, head_method(&self->head));
}

static berth_status check_access(http_request *self, berth_error *error) {
    unsigned code = 0;
    berth_status status =
        access_check(self->server->options, self->server->on_loopback, &self->head,
                     self->route ? self->route->access : ACCESS_USER, &code, error);
    if (status != BERTH_OK)
        http_describe_error(self, code, NULL);
    return status;
}

berth_status request_admit(http_request *self, berth_error *error) {
    http_server *server = self->server;
    unsigned allowed = 0;
    const route *row =
        router_find(server->app->tables, head_method(&self->head), http_path(self), &allowed);
    self->route = row;
    TRY(check_access(self, error));
    if (!row)
        return refuse_unrouted(self, allowed, error);
    self->on_failure = row->on_failure;
    if (self->head.has_nul)
        return fail(error, BERTH_INVALID, "the path or the query has %%00 in it");
    if (row->lane != LANE_INSTANT)
        TRY(http_check_running(self, error));
    size_t declared = self->body.declared_bytes;
    if (reads_json(self) && declared != SIZE_MAX && declared > body_limit(self))
        return refuse_large(self, error);
    TRY(admission_enter(&server->admission, row, error));
    self->admitted = true;
    /* Admin routes are outside the budget: users must not lock them out, and a tensor that is read
     * may be larger than all of it. */
    self->memory.budget = row->access == ACCESS_ADMIN ? NULL : &server->state->memory;
    return BERTH_OK;
}

/* ---- The body ------------------------------------------------------------------------------ */

bool request_count_body(http_request *self, size_t count) {
    http_body *body = &self->body;
    body->received_bytes += count;
    if (body->declared_bytes != SIZE_MAX || request_is_upload(self) ||
        body->received_bytes <= size_multiply(body_limit(self), BODIES_SKIPPED))
        return true;
    berth_error error;
    refuse_large(self, &error);
    request_fail(self, &error);
    return false;
}

void request_keep_body(http_request *self, const char *bytes, size_t count) {
    if (self->response.code != 0 || !reads_json(self))
        return;
    berth_error error;
    berth_status status = self->body.received_bytes > body_limit(self)
                              ? refuse_large(self, &error)
                              : body_append(&self->body, bytes, count, &error);
    if (status == BERTH_OK)
        return;
    body_release_text(&self->body);
    request_fail(self, &error);
}

static berth_status parse_body(http_request *self, berth_error *error) {
    buffer *text = &self->body.text;
    if (text->length == 0)
        buffer_append_text(text, "{}");
    if (text->failed)
        return fail_memory(error, "the body");
    TRY(http_reserve_json_tree(self, json_tree_bytes(text->data, text->length), "the body", error));
    size_t mark = byte_order_mark(text->data); /* curl sends a file as it was saved */
    return json_load_text(text->data + mark, text->length - mark, "the body", &self->body.json,
                          error);
}

/* ---- Running the route --------------------------------------------------------------------- */

static void finish_reply(http_request *self, berth_status status, berth_error *error) {
    if (status == BERTH_OK && self->response.bytes.failed)
        status = fail_memory(error, "the reply");
    if (status == BERTH_OK)
        status = http_reserve_reply(self, self->response.bytes.length, error);
    if (status == BERTH_OK)
        return;
    error->status = status;
    request_fail(self, error);
}

void request_run_handler(http_request *self) {
    berth_error error = {0};
    bool large = self->body.text.length >= LARGE_BODY_BYTES;
    berth_status status = reads_json(self) ? parse_body(self, &error) : BERTH_OK;
    body_release_text(&self->body);
    if (status == BERTH_OK)
        status = self->route->handle(self, &error);
    body_release_json(&self->body);
    /* A parsed list of ids is many times its text, and malloc would keep those pages. */
    if (large)
        trim_heap();
    reservation_clear(&self->scratch);
    atomic_store(&self->submissions.has_progress, true);
    finish_reply(self, status, &error);
}

static bool names_events(const http_request *self) {
    return self->deferred.type && self->deferred.type->complete_error;
}

static void end_stream(http_request *self) {
    if (!names_events(self))
        buffer_append_text(&self->response.bytes, "data: [DONE]\n\n");
    self->deferred.pending = false;
}

void request_fail_stream(http_request *self, const berth_error *error) {
    json_object *event = response_error_event(&self->response, error_format_of(self), error);
    if (names_events(self)) {
        buffer_append_text(&self->response.bytes, "event: error\n");
        self->deferred.type->complete_error(self->deferred.state, event);
    }
    response_add_event(&self->response, event);
    end_stream(self);
}

void request_run_deferred(http_request *self) {
    deferral *deferred = &self->deferred;
    berth_error error = {0};
    if (!self->response.streamed) {
        deferred->pending = false;
        finish_reply(self, deferred->type->reply(self, deferred->state, &error), &error);
        return;
    }
    /* Cleared before reading, so that tokens which come meanwhile cause another call. */
    atomic_store(&self->submissions.has_progress, false);
    bool last = submissions_have_ended(&self->submissions);
    buffer *events = &self->response.bytes;
    error.status = deferred->type->stream(self, deferred->state, last, events, &error);
    if (error.status != BERTH_OK)
        request_fail_stream(self, &error);
    else if (last)
        end_stream(self);
}

/* ---- The end ------------------------------------------------------------------------------- */

void request_release_deferred(http_request *self) {
    atomic_store(&self->submissions.has_progress, false);
    if (!submissions_have_ended(&self->submissions)) {
        submissions_cancel(&self->submissions);
        return;
    }
    self->deferred.type->release(self->deferred.state);
    self->deferred.type = NULL;
    submissions_close(&self->submissions, &self->server->state->stats);
}

static void log_access(const http_request *self, unsigned code) {
    const char *summary = self->submissions.summary.data, *message = self->response.error_message;
    bool quiet = self->server->options->quiet || (self->route && self->route->polled);
    if (quiet && code != HTTP_CLIENT_LEFT && !message)
        return;
    log_queue_add(self->server->state->log, "%s %.20s %.200s %u %.1f ms%s%s%s",
                  self->head.client.text, head_method(&self->head), http_path(self), code,
                  (clock_seconds() - self->submissions.began) * 1e3, summary ? summary : "",
                  message ? ": " : "", message ? message : "");
}

void request_close(http_request *self, bool delivered) {
    http_server *server = self->server;
    unsigned code = delivered ? self->response.code : HTTP_CLIENT_LEFT;
    log_access(self, code);
    stats_count_reply(&server->state->stats, code);
    if (self->admitted)
        admission_leave(&server->admission, self->route);
    /* With its engine requests closed and no thread pool running it, nothing can post it again. */
    mailbox_withdraw(&server->mailbox, &self->mail);
    body_close(&self->body);
    response_free(&self->response);
    buffer_free(&self->submissions.summary);
    buffer_free(&self->head.text);
}
