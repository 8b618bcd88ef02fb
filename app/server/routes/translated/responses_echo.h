/* A response repeats its request's settings: the instructions, the tools and so on. */
#ifndef BERTH_SERVER_ROUTES_TRANSLATED_RESPONSES_ECHO_H
#define BERTH_SERVER_ROUTES_TRANSLATED_RESPONSES_ECHO_H

#include "app/server/http/request.h"

/* Writes those members of the body, before it is translated, each with a comma in front. Their
 * memory is reserved until the handler returns. */
berth_status responses_echo(buffer *out, http_request *request, berth_error *error);

#endif
