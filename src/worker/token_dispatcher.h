/* Expert parallelism on the CPU: the all-to-all exchanges of a step. In each MoE layer it
 * dispatches every token's row to the ranks that hold its experts, and brings their outputs back to
 * be combined. Floats are only copied on the way, never added, so no result depends on the ranks.
 */
#ifndef BERTH_WORKER_TOKEN_DISPATCHER_H
#define BERTH_WORKER_TOKEN_DISPATCHER_H

#include "config/engine_config.h"
#include "weights/store.h"

typedef struct token_dispatcher token_dispatcher;

/* `store` and `totals`, to which it adds its rows, bytes and times, must outlive it. Destroy it
 * even if this fails. */
berth_status token_dispatcher_create(const engine_config *config, const weight_store *store,
                                     char *scratch, berth_rank_report *totals,
                                     token_dispatcher **created, berth_error *error);
void token_dispatcher_destroy(token_dispatcher *self);

/* Replays all but the graph's last segment. Every rank must, also one with no rows of its own. */
berth_status token_dispatcher_run(token_dispatcher *self, forward_graph *forward,
                                  batch_counts counts, berth_error *error);

/* [layers][experts]: the tokens that all ranks have routed. */
const uint64_t *token_dispatcher_load(const token_dispatcher *self);

#endif
