/* Where every weight lives in the weights region. Fixed at start, and never changed.
 *
 * A unit is the smallest thing that can be written, present or missing: one tensor, or one matrix
 * of one logical expert. */
#ifndef BERTH_MODEL_LAYOUT_H
#define BERTH_MODEL_LAYOUT_H

#include "backend/backend.h"
#include "checkpoint/source.h"
#include "model/config.h"

typedef struct tensor_place {
    size_t rows, columns; /* 0 columns if the layer has no such tensor */
    bool is_vector;       /* held as float32, with values that `dtype` can hold */
    berth_dtype dtype;
    size_t offset; /* in the region; for an expert's matrix, in its block */
    size_t first_unit;
} tensor_place;

typedef struct layer_layout {
    tensor_place places[ROLE_COUNT];
    /* An expert is one block, and a slot is room for one. */
    size_t slots_offset, block_bytes;
} layer_layout;

typedef struct layout {
    const model_config *config;
    layer_layout *layers;
    bool tied; /* the head is the embedding, and has no place of its own */
    size_t ranks;
    size_t slots, rank_slots; /* in each layer that has experts: on all ranks, and on one */
    size_t units, bytes;
    size_t most_columns;
} layout;

/* Slots take the format `dtype`; for BERTH_DTYPE_AUTO, that of their tensors among `stored`, or
 * failing that the config's. `config` must outlive the layout. */
berth_status layout_create(layout *self, const model_config *config, const backend *device,
                           size_t ranks, size_t redundant_experts, berth_dtype dtype,
                           const tensor_source *stored, size_t stored_count, berth_error *error);
void layout_destroy(layout *self);

/* Equal for two layouts of one config if their slots have the same formats. */
uint64_t layout_digest(const layout *self);

/* For a tied head, the embedding's. NULL if the model has no such tensor. */
const tensor_place *layout_find(const layout *self, tensor_key key);

/* The shape that a checkpoint gives the tensor, and its rank. */
size_t layout_shape(const layout *self, tensor_key key, size_t shape[MAX_RANK]);

/* A tensor's units, in the order of its bytes. */
size_t layout_unit_count(const layout *self, tensor_key key);
tensor_key layout_unit_key(tensor_key key, size_t index);

/* Between a unit's number and its key, which is never fused. */
size_t layout_unit(const layout *self, tensor_key key);
tensor_key layout_key(const layout *self, size_t unit);

/* Where a unit starts in the region; `slot`, one of this rank's, matters only for an expert's. */
size_t layout_offset(const layout *self, tensor_key key, size_t slot);

#endif
