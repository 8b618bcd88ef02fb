/* Has the ranks map the buffers that a trainer has shared, and let them go. */
#ifndef BERTH_API_TRAINER_MAPPING_H
#define BERTH_API_TRAINER_MAPPING_H

#include "api/trainer/channel.h"

/* Sets each buffer's address, once the trainer has written it. */
berth_status map_buffers(channel_call *call, shared_tensors *shared, berth_error *error);

/* Unmaps all that is mapped. The trainer may then free the buffers of `released`, or NULL. */
void unmap_buffers(channel_call *call, const shared_tensors *released);

#endif
