/* Tensors that a trainer shares by CUDA IPC, as its pickles describe them. Each pickled tensor is a
 * buffer on one GPU, which holds one of the model's tensors or many. */
#ifndef BERTH_TRANSPORT_SHARED_TENSORS_H
#define BERTH_TRANSPORT_SHARED_TENSORS_H

#include "backend/trainer_calls.h"
#include "transport/ipc_counter.h"
#include "transport/manifest.h"

typedef struct shared_buffer {
    shared_memory memory;
    ipc_counter counter;
    size_t rank;   /* of the engine, on whose GPU it is */
    size_t pickle; /* that it came in */
    char *address; /* on that rank, while it is mapped */
} shared_buffer;

/* Set the first two members, and zero the rest. */
typedef struct shared_tensors {
    const gpu_uuid *gpus; /* of each rank */
    size_t ranks;

    buffer buffers; /* of shared_buffer */
    /* A tensor is listed once for each buffer that holds it, with its `offset` in that buffer. */
    manifest copies;
    buffer holders; /* a size_t for each copy: the index of its buffer */
    size_t visited; /* entries of dicts */
} shared_tensors;

static inline size_t shared_buffer_count(const shared_tensors *self) {
    return self->buffers.length / sizeof(shared_buffer);
}

static inline shared_buffer *shared_buffer_at(const shared_tensors *self, size_t index) {
    return (shared_buffer *)self->buffers.data + index;
}

static inline shared_buffer *shared_holder(const shared_tensors *self, size_t copy) {
    return shared_buffer_at(self, ((const size_t *)self->holders.data)[copy]);
}

/* SGLang's pickle number `index`, which is meant for that rank: a flattened bucket, or a list of
 * names and tensors. */
berth_status shared_read_sglang(shared_tensors *self, const pickle_value *root, size_t index,
                                berth_error *error);

/* vLLM's and SkyRL's {GPU's UUID: tensor}. Adds a buffer for each rank whose GPU is there, and with
 * `listed`, those tensors end to end in each. Other GPUs are other engines'. */
berth_status shared_read_by_gpu(shared_tensors *self, const pickle_value *root,
                                const manifest *listed, berth_error *error);

/* vLLM's list of those, one for each listed tensor. */
berth_status shared_read_each(shared_tensors *self, const pickle_value *root,
                              const manifest *listed, berth_error *error);

void shared_tensors_free(shared_tensors *self);

#endif
