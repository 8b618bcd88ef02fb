#include "base/link.h"

#include "base/sized.h"

berth_status ranks_read(berth_ranks *table, const berth_ranks *given, berth_error *error) {
    *table = (berth_ranks){.size = sizeof *table};
    if (given)
        TRY(sized_read(table, sizeof *table, given, "berth_ranks", error));
    table->size = sizeof *table;
    table->count = size_max(table->count, 1);
    table->on_this_host = size_max(table->on_this_host, 1);
    table->on_its_cores = size_max(table->on_its_cores, 1);
    if (table->count > BERTH_MAX_RANKS)
        return fail(error, BERTH_INVALID, "there are %zu ranks, but can be at most %d",
                    table->count, BERTH_MAX_RANKS);
    if (table->rank >= table->count)
        return fail(error, BERTH_INVALID, "this is rank %zu, but there are only %zu", table->rank,
                    table->count);
    return BERTH_OK;
}

berth_status ranks_check_role(const berth_ranks *table, bool leads, berth_error *error) {
    if (table->count > 1 && !table->exchange)
        return fail(error, BERTH_INVALID, "there are %zu ranks, but no exchange", table->count);
    if (leads != (table->rank == 0))
        return fail(error, BERTH_INVALID,
                    "this is rank %zu, but rank 0 opens engines and the others call berth_follow",
                    table->rank);
    return BERTH_OK;
}

berth_status link_exchange(const rank_link *self, const berth_transfer *sends, size_t send_count,
                           berth_transfer *receives, size_t receive_count, berth_error *error) {
    if (send_count + receive_count == 0)
        return BERTH_OK;
    berth_error cause = {.message = "the exchange failed"};
    if (self->table.exchange(self->table.context, sends, send_count, receives, receive_count,
                             self->seconds, &cause) == BERTH_OK)
        return BERTH_OK;
    return fail(error, BERTH_RANK_LOST, "%.*s", (int)sizeof cause.message, cause.message);
}
