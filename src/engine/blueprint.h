/* Everything about an engine that is decided before its memory is allocated, and then never
 * changes. Any thread may read it. */
#ifndef BERTH_ENGINE_BLUEPRINT_H
#define BERTH_ENGINE_BLUEPRINT_H

#include "model/buffers.h"

/* It points into itself, so it must not be moved. */
typedef struct blueprint {
    berth_options options; /* with the defaults filled in, and without their strings */
    model_config config;
    backend device;
    layout weights;
    step_limits limits;
    size_t page_count;
    page_layout page;
    scratch_layout scratch;
    tables_layout tables;
    size_t workspace_bytes; /* for each thread */
    berth_info info;
} blueprint;

/* First the options and the config; then, given the checkpoint's tensors if there are any, the
 * rest. Destroy the blueprint even if either fails. */
berth_status blueprint_read(blueprint *self, const berth_options *options, berth_error *error);
berth_status blueprint_complete(blueprint *self, const tensor_source *stored, size_t stored_count,
                                berth_error *error);
void blueprint_destroy(blueprint *self);

#endif
