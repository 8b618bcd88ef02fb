/* The only code that writes weight memory or expert maps. */
#include <pthread.h>
#include <stdio.h>

#include "base/error.h"
#include "base/floats.h"
#include "weights/dummy.h"
#include "weights/quant_tensors.h"
#include "weights/store.h"

/* Some rows of one unit: what a thread stages at a time. */
typedef struct piece {
    const weight_item *item;
    const tensor_place *place;
    berth_dtype dtype; /* of the source */
    size_t first_row, rows;
    bool compared; /* with the rows that it replaces */
} piece;

typedef struct write_queue {
    const weight_store *store;
    pthread_mutex_t lock; /* for the rest */
    const weight_item *next_item, *end;
    size_t rows_taken; /* of the next item */
    bool unchanged;    /* so far; only while this holds are pieces compared */
    berth_status status;
    berth_error *error;
} write_queue;

static bool take_piece(write_queue *work, piece *taken) {
    pthread_mutex_lock(&work->lock);
    bool any = work->status == BERTH_OK && work->next_item < work->end;
    if (any) {
        const weight_item *item = work->next_item;
        const tensor_place *place = layout_find(work->store->model, item->key);
        berth_dtype dtype = item->source ? item->source->dtype : BERTH_BFLOAT16;
        size_t row = item->first_row + work->rows_taken;
        *taken = (piece){item,
                         place,
                         dtype,
                         row,
                         size_min(piece_rows(work->store->device, item->row_bytes, item->row_step),
                                  item->end_row - row),
                         .compared = work->unchanged};
        work->rows_taken = row + taken->rows < item->end_row ? work->rows_taken + taken->rows : 0;
        work->next_item += work->rows_taken == 0;
    }
    pthread_mutex_unlock(&work->lock);
    return any;
}

/* One slot's copy of a unit. */
typedef struct slot_copy {
    const backend *device;
    const tensor_place *place;
    char *address;
} slot_copy;

static slot_copy copy_in_slot(const weight_store *store, tensor_key unit, size_t slot) {
    return (slot_copy){store->device, layout_find(store->model, unit),
                       store->memory.base + layout_offset(store->model, unit, slot)};
}

static bool put_slice(void *context, const quant_slice *where, const void *values) {
    const slot_copy *to = context;
    matrix shape = place_matrix(to->place, NULL);
    return to->device->write_slice(to->device, to->address, &shape, where, values);
}

static bool put_stored(void *context, const quant_slice *where, stored_form form,
                       const void *bytes) {
    const slot_copy *to = context;
    matrix shape = place_matrix(to->place, NULL);
    return to->device->accelerator->write_stored(to->device, to->address, &shape, where, form,
                                                 bytes);
}

static void put_operands(void *context, size_t first, size_t count, const float *values) {
    const slot_copy *to = context;
    to->device->upload(to->device,
                       to->address + to->place->operands_offset + first * sizeof *values, values,
                       count * sizeof *values);
}

static berth_status write_values(const weight_store *store, slot_copy *to, const piece *part,
                                 const void *values, float *staging, berth_error *error) {
    const tensor_place *place = part->place;
    const quant_tensor *quant = weight_item_quant(store->model, part->item);
    if (part->item->is_packed) {
        to->device->upload(to->device, to->address + part->first_row, values, part->rows);
        return BERTH_OK;
    }
    if (quant) {
        staging_sizes sizes = to->device->staging;
        char *end = (char *)staging + store_workspace_bytes(store->model, to->device);
        const char *problem = quant_decode(
            &(quant_rows){place, quant, part->dtype, part->first_row, part->rows, values},
            &(quant_sink){put_slice, put_operands, to, sizes, end - quant_room_bytes(sizes),
                          to->device->accelerator ? put_stored : NULL});
        return problem ? fail_on_item(store->model, part->item, problem, error) : BERTH_OK;
    }
    matrix shape = place_matrix(place, NULL);
    if (place->is_vector
            ? to->device->write_vector(to->device, (float *)to->address, place->columns,
                                       place->format.dtype, values, part->dtype)
            : to->device->pack(to->device, to->address, &shape, part->first_row, part->rows, values,
                               part->dtype))
        return BERTH_OK;
    char problem[128];
    snprintf(problem, sizeof problem, "holds NaN or infinity, or a value too large for %s",
             place_format_name(place));
    return fail_on_item(store->model, part->item, problem, error);
}

/* FP4 has no scale for just any spread, so it is quantized from dummy floats instead. */
static void write_dummy_codes(const weight_store *store, const piece *part, uint8_t *codes) {
    const tensor_place *place = part->place;
    tensor_key unit = part->item->key;
    float scale = 0;
    float_store(&scale, place->format.dtype, 0,
                dummy_codes(store->model, unit, part->first_row * place->columns,
                            part->rows * place->columns, codes));
    uint8_t zero = place->format.codes == CODES_UINT4 ? 8 : 0;
    size_t groups = place->format.group ? divide_up(place->columns, place->format.group) : 1;
    slot_list slots = store_slots(store, unit, store->link->table.rank);
    for (size_t i = 0; i < slots.count; i++) {
        slot_copy to = copy_in_slot(store, unit, slots.slots[i]);
        put_slice(&to,
                  &(quant_slice){PART_CODES, part->first_row, part->rows, 0, place->columns,
                                 place->columns, 1},
                  codes);
        put_slice(&to, &(quant_slice){PART_SCALES, part->first_row, part->rows, 0, groups, 0, 0},
                  &scale);
        if (place->format.has_zeros)
            put_slice(&to, &(quant_slice){PART_ZEROS, part->first_row, part->rows, 0, groups, 0, 0},
                      &zero);
    }
}

static berth_status write_piece(const weight_store *store, const piece *part, float *staging,
                                berth_error *error) {
    const weight_item *item = part->item;
    if (!item->source && part->place->stored && !CODES_ARE_FP4(part->place->format.codes)) {
        write_dummy_codes(store, part, (uint8_t *)staging);
        return BERTH_OK;
    }
    size_t columns = part->place->columns;
    size_t offset = item->offset + part->first_row * item->row_bytes;
    const quant_tensor *quant = weight_item_quant(store->model, item);
    const void *values = staging;
    if (item->source && item->source->fetch && !item->staged && item->line_values == 0 &&
        (!quant || quant_passes_through(quant)))
        values = (const char *)item->source->data + offset; /* it stays on the device */
    else if (item->source)
        TRY(weight_item_read(item, part->first_row, part->rows, staging, &values, error));
    else
        dummy_values(store->model, item->key, part->first_row * columns, part->rows * columns,
                     (uint16_t *)staging);

    slot_list slots = store_slots(store, item->key, store->link->table.rank);
    for (size_t i = 0; i < slots.count; i++) {
        slot_copy to = copy_in_slot(store, item->key, slots.slots[i]);
        TRY(write_values(store, &to, part, values, staging, error));
    }
    return BERTH_OK;
}

/* Ascend W8A8's deq_scale / input_scale. This follows the threads' work, because two of them may
 * have had the two operands. */
static berth_status derive_scales(const weight_store *store, const weight_item *item,
                                  berth_error *error) {
    const quant_tensor *quant = weight_item_quant(store->model, item);
    if (!quant || (quant->use != USE_DEQ_SCALES && quant->use != USE_INPUT_SCALE))
        return BERTH_OK;
    slot_list slots = store_slots(store, item->key, store->link->table.rank);
    for (size_t i = 0; i < slots.count; i++) {
        slot_copy to = copy_in_slot(store, item->key, slots.slots[i]);
        const float *operands = to.device->view(to.device, to.address + to.place->operands_offset,
                                                (to.place->rows + 1) * sizeof *operands,
                                                pool_workspace(store->threads));
        const char *problem = quant_derive_scales(
            to.place, operands, &(quant_sink){.slice = put_slice, .context = &to});
        if (problem)
            return fail_on_item(store->model, item, problem, error);
    }
    return BERTH_OK;
}

static uint64_t hash_piece(const weight_store *store, const piece *part, void *workspace) {
    return part->compared
               ? store_hash_rows(store, part->item->key, part->first_row, part->rows, workspace)
               : 0;
}

static void write_pieces(void *context, void *workspace) {
    write_queue *work = context;
    berth_error error;
    for (piece part; take_piece(work, &part);) {
        uint64_t before = hash_piece(work->store, &part, workspace);
        berth_status status = write_piece(work->store, &part, workspace, &error);
        if (status == BERTH_OK && hash_piece(work->store, &part, workspace) == before)
            continue;
        pthread_mutex_lock(&work->lock);
        work->unchanged = false;
        if (work->status == BERTH_OK && status != BERTH_OK && work->error)
            *work->error = error;
        if (work->status == BERTH_OK)
            work->status = status;
        pthread_mutex_unlock(&work->lock);
    }
}

/* Floats are compared piece by piece, unless the device can do so without the host. */
static bool is_compared_whole(const weight_store *self, const weight_item *item) {
    return item->quant || self->device->accelerator;
}

/* Writes some items on all threads. An item whose whole unit is hashed before and after must be the
 * only one. */
static berth_status write_run(weight_store *self, const weight_item *first, const weight_item *end,
                              bool *unchanged, berth_error *error) {
    void *workspace = pool_workspace(self->threads);
    bool whole = *unchanged && is_compared_whole(self, first);
    uint64_t before = whole ? store_hash_unit(self, first->key, first->quant, workspace) : 0;
    write_queue work = {.store = self,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .next_item = first,
                        .end = end,
                        .unchanged = *unchanged && !whole,
                        .error = error};
    pool_run(self->threads, write_pieces, &work);
    pthread_mutex_destroy(&work.lock);
    TRY(work.status);
    for (const weight_item *item = first; item < end; item++)
        TRY(derive_scales(self, item, error));
    *unchanged = whole ? store_hash_unit(self, first->key, first->quant, workspace) == before
                       : work.unchanged;
    return BERTH_OK;
}

static berth_status write_repeat(weight_store *self, const weight_item *item, berth_error *error) {
    bool unchanged = true;
    TRY(write_run(self, item, item + 1, &unchanged, error));
    if (unchanged)
        return BERTH_OK;
    bool tied = self->model->tied && item->key.tensor == self->model->config->tensors.embedding;
    return fail_on_unit(self->model, item->key, BERTH_CONFLICT,
                        tied ? "was written twice in one update, with other values; the model was "
                               "started with lm_head.weight tied to it, so the two must be equal"
                             : "was written twice in one update, with other values",
                        error);
}

static bool goes_alone(const weight_store *self, const weight_item *item, bool unchanged) {
    return item->repeats || (unchanged && is_compared_whole(self, item));
}

berth_status store_write(weight_store *self, const weight_item *items, size_t count,
                         bool *unchanged, berth_error *error) {
    const weight_item *end = items + count;
    self->written = true;
    for (const weight_item *item = items; item < end; item++)
        if (item->source && item->source->file)
            self->read_bytes += (item->end_row - item->first_row) * item->row_bytes;
    for (const weight_item *first = items, *next; first < end; first = next) {
        next = first + 1;
        while (!goes_alone(self, first, *unchanged) && next < end &&
               !goes_alone(self, next, *unchanged))
            next++;
        TRY(first->repeats ? write_repeat(self, first, error)
                           : write_run(self, first, next, unchanged, error));
    }
    return BERTH_OK;
}

static size_t part_bytes(const backend *device) {
    return device->staging.source_bytes / 2;
}

typedef struct block_copy {
    const backend *device;
    char *to, *from;
    size_t bytes;
    bool swap;
} block_copy;

static void copy_part(void *context, size_t index, void *workspace) {
    (void)workspace;
    const block_copy *work = context;
    size_t most = part_bytes(work->device);
    size_t at = index * most, bytes = size_min(most, work->bytes - at);
    if (work->swap)
        work->device->swap(work->device, work->to + at, work->from + at, bytes);
    else
        work->device->copy(work->device, work->to + at, work->from + at, bytes);
}

/* Sends an expert to another rank, receives one, or both, a part at a time. Each part has left
 * before the one that takes its place is written. */
static berth_status exchange_block(weight_store *self, char *block, size_t block_bytes, size_t rank,
                                   bool gives, bool takes, berth_error *error) {
    const backend *device = self->device;
    for (size_t at = 0; at < block_bytes; at += TRANSIT_BYTES) {
        size_t bytes = size_min(TRANSIT_BYTES, block_bytes - at);
        berth_transfer leaving = {rank, block + at, bytes};
        berth_transfer arriving = {rank, self->transit.base, bytes};
        TRY(device->exchange(device, self->link, &leaving, gives, &arriving, takes, error));
        if (takes)
            device->copy(device, block + at, self->transit.base, bytes);
    }
    self->sent_bytes += gives ? block_bytes : 0;
    return BERTH_OK;
}

static berth_status move_block(weight_store *self, const layer_layout *layer, block_move move,
                               berth_error *error) {
    size_t each = self->model->rank_slots, rank = self->link->table.rank;
    size_t bytes = layer->block_bytes;
    char *to = self->memory.base + layer->slots_offset + move.to % each * bytes;
    char *from = self->memory.base + layer->slots_offset + move.from % each * bytes;
    if (move.to / each == rank && move.from / each == rank)
        pool_for(self->threads, divide_up(bytes, part_bytes(self->device)), copy_part,
                 &(block_copy){self->device, to, from, bytes, move.swap});
    else if (move.to / each == rank)
        return exchange_block(self, to, bytes, move.from / each, move.swap, true, error);
    else if (move.from / each == rank)
        return exchange_block(self, from, bytes, move.to / each, true, move.swap, error);
    return BERTH_OK;
}

berth_status store_move(weight_store *self, size_t layer, const block_move *moves, size_t count,
                        berth_error *error) {
    size_t slots = self->model->slots, experts = self->model->config->experts;
    int32_t *row = self->placement + layer * slots;
    for (size_t i = 0; i < count; i++) {
        if (self->written)
            TRY(move_block(self, &self->model->layers[layer], moves[i], error));
        placement_make_move(row, moves[i]);
    }
    size_t entries = experts * self->map_stride;
    uint16_t *map = self->maps + layer * entries;
    placement_invert(row, slots, experts, map, self->map_stride);
    self->device->upload(self->device, self->device_maps + layer * entries, map,
                         entries * sizeof *map);
    return BERTH_OK;
}

berth_status store_place_first(weight_store *self, berth_error *error) {
    const layout *model = self->model;
    size_t experts = model->config->experts;
    for (size_t layer = 0; experts > 0 && layer < model->config->layers; layer++) {
        for (size_t slot = 0; slot < model->slots; slot++)
            self->placement[layer * model->slots + slot] = (int32_t)(slot % experts);
        TRY(store_move(self, layer, NULL, 0, error));
    }
    return BERTH_OK;
}
