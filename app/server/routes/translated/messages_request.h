/* A request of Anthropic's Messages API, as a chat request. */
#ifndef BERTH_SERVER_ROUTES_TRANSLATED_MESSAGES_REQUEST_H
#define BERTH_SERVER_ROUTES_TRANSLATED_MESSAGES_REQUEST_H

#include "app/server/http/request.h"

/* Rewrites the body in place. */
berth_status messages_translate(http_request *request, berth_error *error);

#endif
