/* Everything about an engine that is decided before its memory is allocated, and then never
 * changes. Any thread may read it. */
#ifndef BERTH_RANK_BLUEPRINT_H
#define BERTH_RANK_BLUEPRINT_H

#include "checkpoint/folder.h"
#include "model/buffers.h"

/* It points into itself, so it must not be moved. */
typedef struct blueprint {
    berth_options options; /* with the defaults filled in, and without their pointers */
    berth_ranks peers;
    model_config config;
    backend device;
    layout weights;
    step_limits limits;
    size_t page_count;
    page_layout page;
    scratch_layout scratch;
    tables_layout tables;
    size_t workspace_bytes; /* for each thread */
    size_t message_bytes;   /* room for any order or answer */
    berth_info info;
} blueprint;

/* Opens the model's checkpoint into `files`, unless its weights are dummies. For those, or with no
 * `files`, it makes do with the config if the checkpoint is not there. Destroy the blueprint and
 * close the files even if this fails. */
berth_status blueprint_create(blueprint *self, const berth_options *options, checkpoint *files,
                              berth_error *error);
void blueprint_destroy(blueprint *self);

#endif
