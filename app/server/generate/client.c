#include "app/server/generate/client.h"

#include "app/server/core.h"
#include "base/error.h"

berth_status client_check(const exchange *call, berth_error *error) {
    return atomic_load(&call->hung_up) ? fail(error, BERTH_IO, "the client hung up") : BERTH_OK;
}
