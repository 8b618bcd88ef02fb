/* Every table of routes. A route is a handler and a row in the table at the end of its file. A new
 * file's table is declared here and listed in index.c. */
#ifndef BERTH_SERVER_ROUTES_TABLES_H
#define BERTH_SERVER_ROUTES_TABLES_H

#include "app/server/http/route.h"

/* For a row whose route changes state or reads weights. */
#define COMMAND .access = ACCESS_ADMIN, .lane = LANE_CONTROL

extern const route completion_routes[], chat_routes[], sglang_generate_routes[], tokenize_routes[];
extern const route responses_routes[], messages_routes[];
extern const route info_routes[], discovery_routes[], metrics_routes[], history_routes[];
extern const route vllm_routes[], sglang_routes[], vllm_sync_routes[], sglang_sync_routes[];
extern const route checker_routes[];
extern const route weights_routes[], tensor_routes[], experts_routes[], recorder_routes[];

extern const route_table route_tables[];

#endif
