#include "executor/readback.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/floats.h"

static const size_t read_bytes = MIB;

/* A call ends after about this much, so that a long digest is not taken for a stall. */
static const size_t digest_values_in_a_call = 256 * MIB;
enum { MOST_DIGESTS = 4096 };

typedef void piece_sink(void *context, const void *values, size_t bytes);

static size_t holder_of(const executor *self, tensor_key unit) {
    size_t rank = 0;
    while (store_slots(&self->local.store, unit, rank).count == 0)
        rank++;
    return rank;
}

berth_status executor_read_slot(executor *self, tensor_key unit, char *bytes, berth_error *error) {
    size_t all = place_extent(layout_find(self->local.store.model, unit));
    size_t rank = holder_of(self, unit);
    for (size_t at = 0; at < all; at += read_bytes) {
        read_message asked = {unit, at, size_min(read_bytes, all - at), BERTH_DTYPE_AUTO};
        message_put(executor_begin(self, rank, MESSAGE_READ), &asked, sizeof asked);
        TRY(executor_call(self, error));
        memcpy(bytes + at, message_take(executor_response(self, rank), asked.rows), asked.rows);
    }
    return BERTH_OK;
}

static berth_status read_unit(executor *self, tensor_key unit, berth_dtype dtype, piece_sink *sink,
                              void *context, berth_error *error) {
    const weight_store *store = &self->local.store;
    const tensor_place *place = layout_find(store->model, unit);
    size_t row_bytes = place->columns * dtype_size(dtype), rank = holder_of(self, unit);
    size_t most_rows = round_up(divide_up(read_bytes, row_bytes), PACK_ROWS);
    for (size_t row = 0; row < place->rows; row += most_rows) {
        read_message asked = {unit, row, size_min(most_rows, place->rows - row), dtype};
        message_put(executor_begin(self, rank, MESSAGE_READ), &asked, sizeof asked);
        TRY(executor_call(self, error));
        size_t bytes = asked.rows * row_bytes;
        sink(context, message_take(executor_response(self, rank), bytes), bytes);
    }
    return BERTH_OK;
}

static void append_piece(void *context, const void *values, size_t bytes) {
    char **end = context;
    *end = mempcpy(*end, values, bytes);
}

/* It has no whole line until all of its rows have been read. */
static berth_status read_transposed(executor *self, tensor_key unit, berth_dtype dtype,
                                    piece_sink *sink, void *context, berth_error *error) {
    enum { LINES = 64 };
    const tensor_place *place = layout_find(self->local.store.model, unit);
    size_t size = dtype_size(dtype), bytes = place->rows * place->columns * size;
    char *rows = malloc(bytes + LINES * place->rows * size), *end = rows;
    berth_status status = rows ? read_unit(self, unit, dtype, append_piece, (void *)&end, error)
                               : fail_memory(error, "transposing an expert");
    for (size_t first = 0; status == BERTH_OK && first < place->columns; first += LINES) {
        source_columns wanted = {first * size, size_min(LINES, place->columns - first), place->rows,
                                 place->columns * size};
        status = source_read_columns(&(tensor_source){.dtype = dtype, .data = rows}, wanted,
                                     rows + bytes, error);
        sink(context, rows + bytes, wanted.count * place->rows * size);
    }
    free(rows);
    return status;
}

static berth_status read_tensor(executor *self, tensor_key key, berth_dtype dtype, piece_sink *sink,
                                void *context, berth_error *error) {
    for (size_t i = 0; i < layout_unit_count(self->local.store.model, key); i++)
        TRY((key.orientation == AS_TRANSPOSED_EXPERTS ? read_transposed : read_unit)(
            self, layout_unit_key(key, i), dtype, sink, context, error));
    return BERTH_OK;
}

berth_status executor_read(executor *self, tensor_key key, berth_dtype dtype, void *data,
                           berth_error *error) {
    char *end = data;
    return read_tensor(self, key, dtype, append_piece, (void *)&end, error);
}

static berth_status digest_range(executor *self, unit_range units, uint64_t *digests,
                                 berth_error *error) {
    const weight_store *store = &self->local.store;
    TRY(executor_broadcast(self, MESSAGE_DIGEST, &units, sizeof units, error));
    for (size_t i = 0; i < units.count; i++) {
        tensor_key unit = layout_key(store->model, units.first + i);
        bool found = false;
        for (size_t rank = 0; rank < self->ranks; rank++) {
            const uint64_t *digest = message_take(executor_response(self, rank), sizeof *digest);
            if (store_slots(store, unit, rank).count == 0)
                continue;
            if (found && *digest != digests[i])
                return fail_replicas_differ(store->model, unit, error);
            digests[i] = *digest;
            found = true;
        }
    }
    return BERTH_OK;
}

berth_status executor_digest_all(executor *self, uint64_t *unit_digests, berth_error *error) {
    const layout *model = self->local.store.model;
    for (unit_range units = {0}; units.first < model->units; units.first += units.count) {
        size_t values = 0, most = size_min(MOST_DIGESTS, model->units - units.first);
        for (units.count = 0; units.count < most && values < digest_values_in_a_call;) {
            const tensor_place *place =
                layout_find(model, layout_key(model, units.first + units.count++));
            values += place->rows * place->columns;
        }
        TRY(digest_range(self, units, unit_digests + units.first, error));
    }
    return BERTH_OK;
}

static void hash_piece(void *context, const void *values, size_t bytes) {
    XXH3_64bits_update(context, values, bytes);
}

berth_status executor_digest(executor *self, tensor_key key, uint64_t *digest, berth_error *error) {
    const layout *model = self->local.store.model;
    for (size_t i = 0; i < layout_unit_count(model, key); i++)
        TRY(digest_range(self, (unit_range){layout_unit(model, layout_unit_key(key, i)), 1}, digest,
                         error));
    if (key.orientation == AS_LINEAR)
        return BERTH_OK;
    XXH3_state_t *hash = XXH3_createState();
    if (!hash)
        return fail_memory(error, "a digest");
    XXH3_64bits_reset(hash);
    berth_status status = read_tensor(self, key, tensor_dtype(model, key), hash_piece, hash, error);
    *digest = XXH3_64bits_digest(hash);
    XXH3_freeState(hash);
    return status;
}
