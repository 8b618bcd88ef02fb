/* The logical view of a tensor, unpacked from its slot when someone asks for it. */
#include <stdatomic.h>

#include <xxhash.h>

#include "base/error.h"
#include "base/floats.h"
#include "base/sizes.h"
#include "weights/store.h"

berth_dtype tensor_dtype(const layout *model, tensor_key key) {
    berth_dtype first = layout_find(model, key)->dtype;
    size_t last = layout_unit_count(model, key) - 1;
    return layout_find(model, layout_unit_key(key, last))->dtype == first ? first : BERTH_FLOAT32;
}

static berth_status fail_on_unit(const weight_store *self, tensor_key key, berth_status status,
                                 const char *problem, berth_error *error) {
    char name[BERTH_NAME_BYTES];
    name_format(self->model->config->family->names, key, name);
    return fail(error, status, "%s %s", name, problem);
}

static berth_status check_present(const weight_store *self, tensor_key key, berth_error *error) {
    for (size_t i = 0; i < layout_unit_count(self->model, key); i++) {
        tensor_key unit = layout_unit_key(key, i);
        if (self->states[layout_unit(self->model, unit)] == UNIT_MISSING)
            return fail_on_unit(self, unit, BERTH_INCOMPLETE, "is missing", error);
    }
    return BERTH_OK;
}

static const char *address_in(const weight_store *self, tensor_key unit, size_t replica) {
    return self->memory.base +
           layout_offset(self->model, unit, store_slots(self, unit).slots[replica]);
}

static void unpack(const weight_store *self, tensor_key unit, size_t first_row, size_t rows,
                   void *to, berth_dtype dtype) {
    const tensor_place *place = layout_find(self->model, unit);
    matrix packed = {
        address_in(self, unit, 0), place->rows, place->columns, {.dtype = place->dtype}, NULL};
    if (place->is_vector)
        floats_convert(to, dtype, self->device->view(packed.data, place->columns * sizeof(float)),
                       BERTH_FLOAT32, place->columns);
    else
        self->device->unpack(&packed, first_row, rows, to, dtype);
}

berth_status store_read(weight_store *self, tensor_key key, berth_dtype dtype, void *data,
                        berth_error *error) {
    TRY(check_present(self, key, error));
    const tensor_place *place = layout_find(self->model, key);
    size_t unit_bytes = place->rows * place->columns * dtype_size(dtype);
    for (size_t i = 0; i < layout_unit_count(self->model, key); i++)
        unpack(self, layout_unit_key(key, i), 0, place->rows, (char *)data + i * unit_bytes, dtype);
    return BERTH_OK;
}

static bool replicas_agree(const weight_store *self, tensor_key unit) {
    const tensor_place *place = layout_find(self->model, unit);
    size_t bytes = self->device->matrix_bytes(place->rows, place->columns,
                                              (weight_format){.dtype = place->dtype});
    for (size_t replica = 1; replica < store_slots(self, unit).count; replica++)
        if (memcmp(self->device->view(address_in(self, unit, 0), bytes),
                   self->device->view(address_in(self, unit, replica), bytes), bytes) != 0)
            return false;
    return true;
}

static berth_status digest_in(const weight_store *self, tensor_key key, void *staging,
                              uint64_t *digest, berth_error *error) {
    TRY(check_present(self, key, error));
    size_t units = layout_unit_count(self->model, key);
    for (size_t i = 0; i < units; i++)
        if (!replicas_agree(self, layout_unit_key(key, i)))
            return fail_on_unit(self, layout_unit_key(key, i), BERTH_CONFLICT,
                                "differs between its replicas", error);
    XXH3_state_t *hash = XXH3_createState();
    if (!hash)
        return fail_memory(error, "a digest");
    XXH3_64bits_reset(hash);
    const tensor_place *place = layout_find(self->model, key);
    berth_dtype dtype = tensor_dtype(self->model, key);
    for (size_t i = 0; i < units; i++) {
        for (size_t row = 0, rows; row < place->rows; row += rows) {
            rows = size_min(piece_rows(place, dtype), place->rows - row);
            unpack(self, layout_unit_key(key, i), row, rows, staging, dtype);
            XXH3_64bits_update(hash, staging, rows * place->columns * dtype_size(dtype));
        }
    }
    *digest = XXH3_64bits_digest(hash);
    XXH3_freeState(hash);
    return BERTH_OK;
}

berth_status store_digest(weight_store *self, tensor_key key, uint64_t *digest,
                          berth_error *error) {
    return digest_in(self, key, pool_workspace(self->threads), digest, error);
}

typedef struct survey {
    const weight_store *store;
    uint64_t *digests;
    atomic_flag failed;
    berth_error first_error;
} survey;

static void digest_unit(void *context, size_t unit, void *workspace) {
    survey *work = context;
    berth_error error;
    tensor_key key = layout_key(work->store->model, unit);
    if (digest_in(work->store, key, workspace, &work->digests[unit], &error) != BERTH_OK &&
        !atomic_flag_test_and_set(&work->failed))
        work->first_error = error;
}

berth_status store_digest_all(weight_store *self, uint64_t *unit_digests, berth_error *error) {
    if (name_absent_units(self->model, self->states, BERTH_INCOMPLETE, "tensors are missing",
                          error))
        return BERTH_INCOMPLETE;
    survey work = {self, unit_digests, .failed = ATOMIC_FLAG_INIT};
    pool_for(self->threads, self->model->units, digest_unit, &work);
    if (error && work.first_error.status != BERTH_OK)
        *error = work.first_error;
    return work.first_error.status;
}
