/* This rank's transport to the other ranks: the caller's berth_ranks table, whose `exchange` sends
 * and receives bytes (by MPI, for example), and its timeout. */
#ifndef BERTH_BASE_LINK_H
#define BERTH_BASE_LINK_H

#include "berth.h"

typedef struct rank_link {
    berth_ranks table; /* with its defaults filled in; one process is rank 0 of 1 */
    double seconds;
    /* For a rank that waits for the others elsewhere than in an exchange: fails once the transport
     * knows that one is lost. Any thread may call it. May be NULL. */
    berth_status (*health)(const berth_ranks *table, berth_error *error);
} rank_link;

enum { DEFAULT_RANK_TIMEOUT = 30 };

/* Checks and copies a caller's table. NULL is one process. */
berth_status ranks_read(berth_ranks *table, const berth_ranks *given, berth_error *error);

/* Refuses a table that can't exchange, or whose rank is wrong for the call: only rank 0 `leads`. */
berth_status ranks_check_role(const berth_ranks *table, bool leads, berth_error *error);

/* Every failure is BERTH_RANK_LOST: the ranks no longer agree on what has been said. */
berth_status link_exchange(const rank_link *self, const berth_transfer *sends, size_t send_count,
                           berth_transfer *receives, size_t receive_count, berth_error *error);

#endif
