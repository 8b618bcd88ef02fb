/* The weights of a model folder: one safetensors file, or the shards that an index names. */
#ifndef BERTH_CHECKPOINT_FOLDER_H
#define BERTH_CHECKPOINT_FOLDER_H

#include "checkpoint/source.h"

typedef struct shard {
    source_file file;
    tensor_source *listed; /* holds the names */
} shard;

typedef struct checkpoint {
    shard *shards;
    size_t shard_count;
    tensor_source *tensors;
    size_t count;
} checkpoint;

/* Opens every file and checks its header. The files stay readable until the close, even if the
 * folder is deleted. A failure leaves nothing to close, though closing is harmless. */
berth_status checkpoint_open(const char *folder, checkpoint *opened, berth_error *error);
void checkpoint_close(checkpoint *self);

#endif
