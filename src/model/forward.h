/* The forward pass, as a list of operations: the family's parts, layer by layer. One list serves
 * prefill and decode, and a back end captures it once, as a CUDA graph where it has those. */
#ifndef BERTH_MODEL_FORWARD_H
#define BERTH_MODEL_FORWARD_H

#include "model/builder.h"

/* Lays out scratch and the pages of each cache group, for the memory's device, limits and weights.
 * The rest of `memory` is not read. How many pages a group has is left to cache_layout_size. */
berth_status forward_measure(const model_memory *memory, berth_dtype kv_dtype, cache_layout *cache,
                             scratch_layout *scratch, berth_error *error);

/* Lists the operations. The last segment leaves the logits in scratch. It is the only one, but
 * for expert parallelism on the CPU. Free the list even if this fails. */
berth_status forward_list(const model_memory *memory, graph_source *source, berth_error *error);
void forward_free(graph_source *source);

#endif
