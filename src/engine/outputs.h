/* Fetches what a step yields from the ranks into its samples: tokens, logprobs, and routed experts.
 */
#ifndef BERTH_ENGINE_OUTPUTS_H
#define BERTH_ENGINE_OUTPUTS_H

#include "executor/executor.h"
#include "schedule/dp_router.h"

/* Has the current step sampled. Each token goes after its sample's others, where no caller looks
 * yet. A sample whose results are not finite is marked as failed. With `starts_next_step`, the
 * batch of a MESSAGE_NEXT_STEP is run right behind the sampling. Only a lost rank fails this. */
berth_status outputs_fetch(const engine_config *config, executor *ranks, const dp_router *router,
                           bool starts_next_step);

/* Takes the step's rejected rows out of the experts' load, which counted them as they were routed.
 */
berth_status outputs_uncount_rejected(const engine_config *config, executor *ranks,
                                      const dp_router *router);

#endif
