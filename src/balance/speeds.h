/* Each rank's speed at running experts, relative to the others', estimated from the times that the
 * ranks report. Pure: ranks that see the same reports get the same speeds, to the bit.
 *
 * Ranks are only ever compared within one layer of one step. There they do the same kind of work,
 * so the estimate does not change with the batch size, or with the load of the whole host. */
#ifndef BERTH_BALANCE_SPEEDS_H
#define BERTH_BALANCE_SPEEDS_H

#include "berth.h"

/* No estimate is further than this factor from 1, the mean. */
enum { SPEED_RANGE = 4 };

/* What a rank's experts did in one layer. A rank with no work or no time was not measured. */
typedef struct rank_timing {
    uint32_t work; /* as dispatch_work counts it */
    uint32_t microseconds;
} rank_timing;

/* Moves `speeds`, which start at 1, towards what `timings` show. Both have one for each rank. */
void speeds_update(double *speeds, const rank_timing *timings, size_t ranks);

#endif
