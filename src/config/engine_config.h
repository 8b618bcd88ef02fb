/* Everything about an engine that is decided before its memory is allocated, and then never
 * changes. Any thread may read it. */
#ifndef BERTH_CONFIG_ENGINE_CONFIG_H
#define BERTH_CONFIG_ENGINE_CONFIG_H

#include "checkpoint/folder.h"
#include "model/forward.h"

/* It points into itself, so it must not be moved. */
typedef struct engine_config {
    berth_options options; /* with the defaults filled in, and without their pointers */
    berth_ranks peers;
    size_t local_ranks; /* of the peers, those that this one runs as threads, itself included */
    model_config model;
    backend device;
    layout weights;
    step_limits limits;
    cache_layout cache;
    scratch_layout scratch;
    tables_layout tables;
    size_t workspace_bytes; /* for each thread */
    size_t message_bytes;   /* room for any message or response */
    berth_info info;
} engine_config;

/* Opens the model's checkpoint into `files`, unless its weights are dummies. For those, or with no
 * `files`, it makes do with the config if the checkpoint is not there. Destroy the engine_config
 * and close the files even if this fails. */
berth_status engine_config_create(engine_config *self, const berth_options *options,
                                  checkpoint *files, berth_error *error);
void engine_config_destroy(engine_config *self);

/* The layouts of its four regions. Their bases are made up, for the caller to replace. */
model_memory engine_config_memory(const engine_config *self);

#endif
