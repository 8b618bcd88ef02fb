/* The public calls of ranks that have no engine of their own. */
#include <math.h>

#include "base/error.h"
#include "executor/follower.h"
#include "executor/invitation.h"

berth_status berth_follow(const berth_ranks *ranks, berth_error *error) {
    rank_link link = {.seconds = INFINITY};
    TRY(ranks_read(&link.table, ranks, error));
    TRY(ranks_check_role(&link.table, false, error));
    return follower_run(&link, error);
}

berth_status berth_dismiss(const berth_ranks *ranks, berth_error *error) {
    rank_link link = {.seconds = DEFAULT_RANK_TIMEOUT};
    TRY(ranks_read(&link.table, ranks, error));
    TRY(ranks_check_role(&link.table, true, error));
    berth_transfer room[BERTH_MAX_RANKS];
    return invitation_send(&(invitation){.dismissed = true}, &link, room, error);
}
