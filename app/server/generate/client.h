/* Whether anyone still waits for the answer. */
#ifndef BERTH_SERVER_GENERATE_CLIENT_H
#define BERTH_SERVER_GENERATE_CLIENT_H

#include "app/server/http.h"

/* Fails once the client has hung up, so that the rest of a batch is not prepared for nobody. */
berth_status client_check(const exchange *call, berth_error *error);

#endif
