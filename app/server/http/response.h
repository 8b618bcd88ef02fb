/* The reply to one request, until it has been sent. */
#ifndef BERTH_SERVER_HTTP_RESPONSE_H
#define BERTH_SERVER_HTTP_RESPONSE_H

#include "app/server/http/router.h"
#include "app/server/state/budget.h"

typedef struct http_response {
    unsigned code;       /* 0 until there is a reply */
    berth_status status; /* of an error reply */
    const char *type;
    const char *policy;   /* the Content-Security-Policy of a page */
    method_names allowed; /* the Allow header of a 405 */
    bool streamed;        /* as server-sent events */
    buffer bytes;         /* the whole body, or the events not yet sent */
    size_t sent;          /* of those */
    reservation memory;

    unsigned error_code;         /* for the next error, or 0 for its status's usual one */
    const char *error_parameter; /* the field at fault */
    char *error_message;         /* for the access log */
} http_response;

void response_free(http_response *self);

/* Frees the bytes, and gives their memory back to the budget. */
void response_clear(http_response *self);

/* Takes the bytes of `body`. */
void response_set(http_response *self, unsigned code, const char *type, buffer *body);

/* Releases `value`, where NULL stands for an allocation that failed. */
void response_set_json(http_response *self, unsigned code, json_object *value);

/* Replaces the reply. */
void response_set_error(http_response *self, error_format *format, const berth_error *error);

/* For a stream that has begun. The first gives the JSON of an error, and the second takes it. */
json_object *response_error_event(http_response *self, error_format *format,
                                  const berth_error *error);
void response_add_event(http_response *self, json_object *event);

/* Tells the access log why the request failed. */
void response_note_error(http_response *self, const char *message);

#endif
