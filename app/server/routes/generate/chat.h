/* The chat request, for the routes that translate their own dialect into it. */
#ifndef BERTH_SERVER_ROUTES_GENERATE_CHAT_H
#define BERTH_SERVER_ROUTES_GENERATE_CHAT_H

#include "app/server/routes/generate/delta.h"

/* Renders and submits the chat in the request's body, to be answered in `format`. The request owns
 * the job, even after a failure. */
berth_status chat_submit(http_request *request, const generate_params *params,
                         const reply_format *format, job **created, berth_error *error);

/* Parses the choice's new text, and gives all of its answer so far. Call it once for each delta. */
berth_status chat_read_answer(const choice_delta *delta, berth_answer *answer, berth_error *error);

#endif
