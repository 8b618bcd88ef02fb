#include "executor/staged_transfer.h"

#include "base/error.h"

/* For all ranks together, so that one which passes rows on to all has room in its message. */
enum { MOST_ROUND_ITEMS = 65536, TRANSIT_ALIGNMENT = 256 };

berth_status executor_ask_ports(executor *self, const port_query *query, berth_error *error) {
    size_t ranks = query->asks_rank_0_alone ? 1 : self->ranks;
    for (size_t rank = 0; rank < ranks; rank++) {
        message_buffer *message = executor_begin(self, rank, MESSAGE_TRAINER);
        message_put(message, &query->message, sizeof query->message);
        size_t own = query->has_body_for_each ? rank * query->body_bytes : 0;
        if (query->body)
            message_put(message, (const char *)query->body + own, query->body_bytes);
    }
    TRY(executor_call(self, error));
    for (size_t rank = 0; query->responses && rank < ranks; rank++)
        memcpy((char *)query->responses + rank * query->response_bytes,
               message_take(executor_response(self, rank), query->response_bytes),
               query->response_bytes);
    return BERTH_OK;
}

/* A transposed expert has no row without all of it. */
static size_t bytes_of_rows(const weight_item *item, size_t rows) {
    return item->line_values > 0 ? weight_item_expert_bytes(item) : rows * item->row_bytes;
}

size_t staged_transit_bytes(const weight_batch *tensors) {
    size_t all = 0, piece = 0;
    for (const weight_item *item = tensors->items; item < tensors->items + tensors->count; item++) {
        all += bytes_of_rows(item, item->end_row) + TRANSIT_ALIGNMENT;
        piece = size_max(piece, bytes_of_rows(item, size_min(item->row_step, item->end_row)));
    }
    return size_min(all, STAGED_ROUND_BYTES) + piece;
}

/* Adds the rows to the messages of the rank that writes them, and of the one that has them. Gives
 * their bytes. */
static size_t send_rows(executor *self, const weight_item *item, const staged_tensors *where,
                        size_t writer, size_t transit_used) {
    size_t skipped = item->line_values > 0 ? 0 : item->first_row * item->row_bytes;
    staged_rows rows = {writer, writer,
                        .copy.bytes = bytes_of_rows(item, item->end_row - item->first_row)};
    while (!(rows.copy.from =
                 where->locate(where->context, item->source, item->offset + skipped, rows.holder)))
        rows.holder = (rows.holder + 1) % self->ranks;
    rows.copy.to = rows.holder == writer ? rows.copy.from : where->transit[writer] + transit_used;
    if (rows.holder != writer)
        message_put(executor_message(self, rows.holder), &rows, sizeof rows);

    relayed_item relayed = {.item = *item, .source = *item->source};
    /* The source's data will start at these rows, so the writer's sum must come to 0 for them. */
    relayed.item.offset = 0 - skipped;
    memccpy(relayed.name, item->source->name, '\0', sizeof relayed.name - 1);
    message_put(executor_message(self, writer), &rows, sizeof rows);
    message_put(executor_message(self, writer), &relayed, sizeof relayed);
    return rows.copy.bytes;
}

/* Says whether the rank has more to come. */
static bool send_round(executor *self, const staged_tensors *where, size_t rank,
                       weight_cursor *cursor) {
    size_t most = size_min(MOST_WRITE_ITEMS, MOST_ROUND_ITEMS / self->ranks), used = 0;
    weight_item item;
    for (size_t count = 0;
         count < most && used < STAGED_ROUND_BYTES &&
         store_next_items(&self->local.store, rank, cursor, STAGED_ROUND_BYTES - used, &item, 1);
         count++)
        used += round_up(send_rows(self, &item, where, rank, used), TRANSIT_ALIGNMENT);
    return cursor->item < cursor->tensors->count;
}

berth_status executor_write_staged(executor *self, const weight_batch *tensors,
                                   const staged_tensors *where, bool *unchanged,
                                   berth_error *error) {
    weight_cursor cursors[BERTH_MAX_RANKS];
    for (size_t rank = 0; rank < self->ranks; rank++)
        cursors[rank] = (weight_cursor){.tensors = tensors};
    for (bool has_more = true; has_more;) {
        for (size_t rank = 0; rank < self->ranks; rank++) {
            message_buffer *message = executor_begin(self, rank, MESSAGE_TRAINER);
            message_put(message, &(trainer_message){TRAINER_WRITE, IMPORT_CHANNEL},
                        sizeof(trainer_message));
            message_put(message, &(write_progress){.unchanged = *unchanged},
                        sizeof(write_progress));
        }
        has_more = false;
        for (size_t rank = 0; rank < self->ranks; rank++)
            has_more |= send_round(self, where, rank, &cursors[rank]);
        TRY(executor_call(self, error));
        for (size_t rank = 0; rank < self->ranks; rank++) {
            const write_progress *response =
                message_take(executor_response(self, rank), sizeof *response);
            *unchanged &= response->unchanged;
        }
    }
    return BERTH_OK;
}
