#include "app/server/routes/context.h"

#include <stdio.h>
#include <stdlib.h>

void route_context_open(route_context *self, const service *served) {
    *self = (route_context){.pause.lock = PTHREAD_MUTEX_INITIALIZER,
                            .model_path.lock = PTHREAD_MUTEX_INITIALIZER,
                            .snapshot.lock = PTHREAD_MUTEX_INITIALIZER,
                            .recorder.lock = PTHREAD_MUTEX_INITIALIZER,
                            .transfer = {.lock = PTHREAD_MUTEX_INITIALIZER,
                                         .relays = {.lock = PTHREAD_MUTEX_INITIALIZER,
                                                    .released = PTHREAD_COND_INITIALIZER}}};
    snprintf(self->model_path.text, sizeof self->model_path.text, "%s", served->model);
}

void route_context_close(route_context *self) {
    relay_leave(&self->transfer.relays, NULL);
    buffer_free(&self->snapshot.digests);
    free(self->recorder.counts);
}
