/* vLLM's comparison of the weights with a baseline, which the finish of an update may ask for. */
#ifndef BERTH_SERVER_ROUTES_CHECKER_H
#define BERTH_SERVER_ROUTES_CHECKER_H

#include "app/server/http/request.h"

/* The body's {name: checksum}, as /weight_checker gave it, or NULL. */
berth_status checker_read_baseline(http_request *request, json_object **baseline,
                                   berth_error *error);

/* Adds `match` and `mismatches` to `reply`, and sends it. It releases `reply` in any case. */
berth_status checker_reply_with_comparison(http_request *request, json_object *baseline,
                                           json_object *reply, berth_error *error);

#endif
