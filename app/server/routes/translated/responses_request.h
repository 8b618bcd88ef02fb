/* A request of OpenAI's Responses API, as a chat request. */
#ifndef BERTH_SERVER_ROUTES_TRANSLATED_RESPONSES_REQUEST_H
#define BERTH_SERVER_ROUTES_TRANSLATED_RESPONSES_REQUEST_H

#include "app/server/http/request.h"

/* Rewrites the body in place. */
berth_status responses_translate(http_request *request, berth_error *error);

/* Whether the body, before that, asks for logprobs in its `output_text`. */
bool responses_wants_text_logprobs(json_object *body);

#endif
