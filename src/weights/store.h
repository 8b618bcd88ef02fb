/* The weights: their memory, which expert is in which slot, and what is valid.
 *
 * writer.c is the only code that writes weight memory or expert maps. Everyone else holds const
 * views. One thread uses a store at a time. */
#ifndef BERTH_WEIGHTS_STORE_H
#define BERTH_WEIGHTS_STORE_H

#include "balance/placement.h"
#include "weights/parcel.h"

typedef enum unit_state {
    UNIT_MISSING,
    UNIT_PRESENT,
    UNIT_TOUCHED /* by an update that has not finished */
} unit_state;

typedef struct weight_store {
    const layout *model;
    const backend *device;
    pool *threads;
    region memory;
    bool written; /* since the memory was last released */

    uint8_t *states; /* a unit_state for each unit; an expert's state is not its slot's */
    size_t missing, touched;
    bool head_unchecked; /* a tied head has come, and the embedding must have its digest */
    uint64_t head_digest;

    int32_t *placement; /* [layers][slots] */
    uint16_t *maps;     /* [layers][experts][map_stride], the host's copy of `device_maps` */
    uint16_t *device_maps;
    size_t map_stride;
    block_move *moves;
} weight_store;

/* Reserves the region, with everything missing. Destroy the store even if this fails. */
berth_status store_create(weight_store *self, const layout *model, const backend *device,
                          pool *threads, uint16_t *device_maps, size_t map_stride,
                          berth_error *error);
void store_destroy(weight_store *self);

/* The room that each thread needs for staging. */
size_t store_workspace_bytes(const layout *model);

/* Both make everything missing, and leave the placement. Dropping releases the memory too. */
void store_forget(weight_store *self);
void store_drop(weight_store *self);

/* Ends an update. Finishing can fail only on a tied head, and then it abandons. */
berth_status store_finish(weight_store *self, berth_error *error);
void store_abandon(weight_store *self);

/* ---- writer.c ---- */

/* Packs every unit of the parcel into every slot that holds it now. The memory must be held.
 * Whether this succeeds or not, the units count as touched until the update ends. */
berth_status store_write(weight_store *self, const parcel *tensors, berth_error *error);

/* Moves one layer's blocks, if they are held, and then its maps. `target` has been checked.
 * Returns the number of slots that changed. */
size_t store_place(weight_store *self, size_t layer, const int32_t *target);

/* ---- reader.c ---- */

/* The narrowest format that holds the tensor as its slots do. */
berth_dtype tensor_dtype(const layout *model, tensor_key key);

berth_status store_read(weight_store *self, tensor_key key, berth_dtype dtype, void *data,
                        berth_error *error);
berth_status store_digest(weight_store *self, tensor_key key, uint64_t *digest, berth_error *error);
berth_status store_digest_all(weight_store *self, uint64_t *unit_digests, berth_error *error);

/* ---- For the three of them ---- */

typedef struct slot_list {
    const uint16_t *slots;
    size_t count;
} slot_list;

/* A tensor that is not an expert's has the one slot 0. */
slot_list store_slots(const weight_store *self, tensor_key key);

/* The rows of a matrix that are staged at a time, as `dtype`. */
size_t piece_rows(const tensor_place *place, berth_dtype dtype);

#endif
