/* The forward pass, written once, as a list of operations. */
#ifndef BERTH_MODEL_FORWARD_H
#define BERTH_MODEL_FORWARD_H

#include "model/buffers.h"

/* The model's four regions, and what is where in each. */
typedef struct model_memory {
    const layout *weights;
    const page_layout *page;
    const scratch_layout *scratch;
    const tables_layout *tables;
    const char *weights_base;
    char *kv_base, *scratch_base, *tables_base;
} model_memory;

/* With several ranks, each layer that has experts ends three segments, between which rows travel.
 */
enum { SEGMENT_ROUTE, SEGMENT_DEAL, SEGMENT_EXPERTS, SEGMENTS_IN_A_LAYER };

/* Captures the plan. Its last segment, in one process its only one, leaves the wanted rows' logits
 * in scratch. */
berth_status forward_capture(const model_memory *memory, size_t max_rows, const backend *device,
                             pool *threads, plan **captured, size_t *segment_count,
                             berth_error *error);

#endif
