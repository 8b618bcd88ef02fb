/* What a layer part lists its operations with.
 *
 * A part asks for scratch and for room in the KV cache as it goes. The list is built once with
 * made-up addresses, which measures both, and then again to be captured. So what a part has been
 * given can't differ from what it uses. A failure is kept, and shows at the end. */
#ifndef BERTH_MODEL_BUILDER_H
#define BERTH_MODEL_BUILDER_H

#include "base/buffer.h"
#include "model/buffers.h"

/* The model's four regions: what is where in each, and where each starts. */
typedef struct model_memory {
    const backend *device;
    const step_limits *limits;
    const layout *weights;
    const cache_layout *cache;
    const scratch_layout *scratch;
    const tables_layout *tables;
    const char *weights_base, *kv_base, *scratch_base, *tables_base;
    size_t rank;
} model_memory;

struct graph_builder {
    model_memory memory;
    const model_config *model;
    activations hidden, cos_sin;

    /* The part that is being built. */
    size_t layer, first_tensor;
    size_t scratch_used;
    bool is_last; /* of all the layers' parts */
    op_rows rows;

    /* What the parts have asked for so far. */
    scratch_layout scratch;
    cache_layout cache;
    buffer ops, segment_ends;
    bool has_too_many_groups;
};

/* ---- Weights: `tensor` is one of the part's own, in this layer. An expert's are slot 0's ---- */

#define NO_TENSOR SIZE_MAX

/* A bias or a norm that the model lacks is left out. */
matrix builder_matrix(const graph_builder *self, size_t tensor, size_t bias);
rms_norm builder_norm(const graph_builder *self, size_t tensor);
const float *builder_vector(const graph_builder *self, size_t tensor);

/* ---- Scratch, which the next part reuses ---- */

area builder_area(graph_builder *self, size_t rows, size_t width);
size_t builder_carve(graph_builder *self, size_t bytes);
void *builder_scratch_at(const graph_builder *self, size_t offset);
activations builder_rows_at(const graph_builder *self, area where);

/* With a row for each of the step's. */
activations builder_rows(graph_builder *self, size_t width);

/* The same rows, from one of their values on. */
activations builder_columns(activations rows, size_t first);

/* ---- The other regions ---- */

/* Takes room for one layer's keys and values, in every page of the cache group that `need` names.
 */
kv_layer builder_kv_layer(graph_builder *self, cache_need need, size_t heads, size_t head_size);

/* The same for a latent cache, whose pages are those of full attention. */
kv_layer builder_latent_layer(graph_builder *self, size_t key_size);

/* Takes room for so many floats in every state slot. */
state_layer builder_state(graph_builder *self, size_t floats);

void *builder_kv_at(const graph_builder *self, size_t offset);
void *builder_table_at(const graph_builder *self, size_t offset);

/* ---- Operations ---- */

void builder_add(graph_builder *self, op step);
void builder_linear(graph_builder *self, linear_op job);

/* Gives new rows with `weights` times the normed `input`. */
activations builder_project(graph_builder *self, activations input, rms_norm norm, matrix weights);

/* Adds `weights` times `input` to the hidden state. */
void builder_add_residual(graph_builder *self, matrix weights, activations input);

/* A SwiGLU's first half: silu(gate x) * (up x), where x is the normed hidden state. */
activations builder_swiglu(graph_builder *self, rms_norm norm, matrix gate, matrix up);

/* The first half of an MLP with no gate: relu(up x) squared. */
activations builder_relu2(graph_builder *self, rms_norm norm, matrix up);

/* Says that the rest of the part leaves nothing behind but each row's hidden state. In the model's
 * last part, it then runs only for the rows whose logits are wanted. */
void builder_skip_unused_rows(graph_builder *self);

/* Ends a segment: the host exchanges rows with other ranks before the next operation. */
void builder_end_segment(graph_builder *self);

#endif
