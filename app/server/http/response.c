#include "app/server/http/response.h"

#include <stdlib.h>
#include <string.h>

#include "app/common/output.h"

void response_free(http_response *self) {
    response_clear(self);
    free(self->error_message);
}

void response_clear(http_response *self) {
    buffer_free(&self->bytes);
    self->sent = 0;
    reservation_clear(&self->memory);
}

void response_set(http_response *self, unsigned code, const char *type, buffer *body) {
    buffer_free(&self->bytes);
    self->bytes = *body;
    *body = (buffer){0};
    self->code = code;
    self->type = type;
}

static void append_json(buffer *text, json_object *value) {
    const char *json =
        value ? json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE) : NULL;
    if (json)
        buffer_append_text(text, json);
    else
        text->failed = true;
    json_object_put(value);
}

void response_set_json(http_response *self, unsigned code, json_object *value) {
    buffer text = {0};
    append_json(&text, value);
    response_set(self, code, JSON_TYPE, &text);
}

void response_note_error(http_response *self, const char *message) {
    free(self->error_message);
    self->error_message = strdup(message);
}

static unsigned usual_code(berth_status status) {
    switch (status) {
    case BERTH_CONFLICT:
        return HTTP_CONFLICT;
    case BERTH_BUSY:
        return HTTP_TOO_MANY_REQUESTS;
    case BERTH_INCOMPLETE:
    case BERTH_RANK_LOST:
        return HTTP_UNAVAILABLE;
    case BERTH_NO_MEMORY:
        return HTTP_INTERNAL_ERROR;
    default:
        return HTTP_BAD_REQUEST;
    }
}

static unsigned code_of(const http_response *self, const berth_error *error) {
    return self->error_code ? self->error_code : usual_code(error->status);
}

void response_set_error(http_response *self, error_format *format, const berth_error *error) {
    unsigned code = code_of(self, error);
    response_clear(self);
    response_set_json(self, code, format(code, error->message, self->error_parameter));
    response_note_error(self, error->message);
    self->status = error->status;
    self->streamed = false;
}

/* The headers have gone, so the status is in the event. */
json_object *response_error_event(http_response *self, error_format *format,
                                  const berth_error *error) {
    json_object *event = format(code_of(self, error), error->message, self->error_parameter);
    put_size(event, "berth_status", error->status);
    response_note_error(self, error->message);
    return event;
}

void response_add_event(http_response *self, json_object *event) {
    buffer_append_text(&self->bytes, "data: ");
    append_json(&self->bytes, event);
    buffer_append_text(&self->bytes, "\n\n");
}
