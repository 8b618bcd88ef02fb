/* The shapes that each API gives to an error. A route's row names one, or gets OpenAI's. */
#ifndef BERTH_SERVER_ROUTES_DIALECTS_H
#define BERTH_SERVER_ROUTES_DIALECTS_H

#include "app/server/http/route.h"

error_format
    openai_error; /* {"error": {"message", "type", "param", "code"}}; vLLM's and Berth's too */
error_format anthropic_error; /* {"type": "error", "error": {"type", "message"}} */
error_format sglang_error;    /* {"error": {"message"}} */
error_format success_false;   /* {"success": false, "message"}, from SGLang's weight routes */
error_format plain_error;     /* {"error": "message"}, from vLLM's pause and resume */

/* SGLang's {"success": true, "message"}, for the caller to add to. */
json_object *success_object(const char *message);

#endif
