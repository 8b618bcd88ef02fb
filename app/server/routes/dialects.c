#include "app/server/routes/dialects.h"

#include "app/common/output.h"

/* The names of the openai client's exceptions. */
static const char *error_type(unsigned code) {
    switch (code) {
    case HTTP_UNAUTHORIZED:
        return "AuthenticationError";
    case HTTP_FORBIDDEN:
        return "PermissionDeniedError";
    case HTTP_NOT_FOUND:
        return "NotFoundError";
    case HTTP_CONFLICT:
        return "ConflictError";
    case HTTP_TOO_MANY_REQUESTS:
        return "RateLimitError";
    default:
        return code < HTTP_INTERNAL_ERROR ? "BadRequestError" : "InternalServerError";
    }
}

json_object *openai_error(unsigned code, const char *message, const char *parameter) {
    json_object *reply = json_object_new_object(), *details = put_object(reply, "error");
    put_text(details, "message", message);
    put_text(details, "type", error_type(code));
    put_text(details, "param", parameter);
    put_size(details, "code", code);
    return reply;
}

static const char *anthropic_error_type(unsigned code) {
    switch (code) {
    case HTTP_UNAUTHORIZED:
        return "authentication_error";
    case HTTP_FORBIDDEN:
        return "permission_error";
    case HTTP_NOT_FOUND:
        return "not_found_error";
    case HTTP_CONTENT_TOO_LARGE:
        return "request_too_large";
    case HTTP_TOO_MANY_REQUESTS:
        return "rate_limit_error";
    default:
        return code < HTTP_INTERNAL_ERROR ? "invalid_request_error" : "api_error";
    }
}

json_object *anthropic_error(unsigned code, const char *message, const char *parameter) {
    (void)parameter;
    json_object *reply = json_object_new_object();
    put_text(reply, "type", "error");
    json_object *details = put_object(reply, "error");
    put_text(details, "type", anthropic_error_type(code));
    put_text(details, "message", message);
    return reply;
}

json_object *sglang_error(unsigned code, const char *message, const char *parameter) {
    (void)code, (void)parameter;
    json_object *reply = json_object_new_object();
    put_text(put_object(reply, "error"), "message", message);
    return reply;
}

json_object *plain_error(unsigned code, const char *message, const char *parameter) {
    (void)code, (void)parameter;
    json_object *reply = json_object_new_object();
    put_text(reply, "error", message);
    return reply;
}

static json_object *with_success(bool success, const char *message) {
    json_object *reply = json_object_new_object();
    put_boolean(reply, "success", success);
    put_text(reply, "message", message);
    return reply;
}

json_object *success_false(unsigned code, const char *message, const char *parameter) {
    (void)code, (void)parameter;
    return with_success(false, message);
}

json_object *success_object(const char *message) {
    return with_success(true, message);
}
