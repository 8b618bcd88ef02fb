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

/* Captures the plan. Its segments end wherever ranks would exchange rows: after a layer's routing,
 * and after its experts. Replaying them in order leaves the wanted rows' logits in scratch. */
berth_status forward_capture(const model_memory *memory, size_t max_rows, const backend *device,
                             pool *threads, plan **captured, size_t *segment_count,
                             berth_error *error);

#endif
