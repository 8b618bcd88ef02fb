/* The table of backend/trainer_calls.h. The vendor's files do the work. */
#include <string.h>

#include "backend/gpu/device.h"

static berth_status open_group(const backend *self, const char *library, broadcast_group **group,
                               berth_error *error) {
    return broadcast_open(self->state->card, self->state->properties.page_bytes, library, group,
                          error);
}

static gpu_uuid identify(const backend *self) {
    gpu_uuid uuid;
    memcpy(uuid.bytes, self->state->properties.identity, sizeof uuid.bytes);
    return uuid;
}

static berth_status map(const backend *self, const shared_memory *memory, char **allocation,
                        berth_error *error) {
    return vendor_map_shared(self->state->card, memory, allocation, error);
}

static void unmap(const backend *self, char *allocation) {
    main_drain(self->state);
    vendor_unmap_shared(self->state->card, allocation);
}

const trainer_calls gpu_trainer_calls = {
    .open_group = open_group,
    .join = broadcast_join,
    .warm_up = broadcast_warm_up,
    .receive = broadcast_receive,
    .poll = broadcast_poll,
    .close_group = broadcast_close,
    .identify = identify,
    .map = map,
    .unmap = unmap,
};
