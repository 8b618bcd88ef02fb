/* The tensors that a trainer says it will send, and its framing: how it lays their bytes end to end
 * in one stream, and cuts that into broadcasts. */
#ifndef BERTH_TRANSPORT_MANIFEST_H
#define BERTH_TRANSPORT_MANIFEST_H

#include "base/buffer.h"
#include "checkpoint/source.h"
#include "transport/pickle.h"

enum {
    MOST_SENT_TENSORS = 1 << 18, /* in one call, counting each rank's copy */
    MOST_SENT_RANK = 8,
    CHUNK_ALIGNMENT = 16 /* of each tensor in BERTH_PACKED_CHUNKS */
};

/* A zeroed one is empty. It owns its tensors' names. They have no data; once they are laid out,
 * their `offset` is their place in the stream. */
typedef struct manifest {
    tensor_source *tensors;
    size_t count, capacity;
} manifest;

berth_status manifest_add(manifest *self, const berth_sent_tensor *tensors, size_t count,
                          berth_error *error);
berth_status manifest_add_copy(manifest *self, const tensor_source *tensor, berth_error *error);

/* From a str, a torch.dtype and a torch.Size. */
berth_status manifest_add_pickled(manifest *self, const pickle_value *name,
                                  const pickle_value *dtype, const pickle_value *shape,
                                  berth_error *error);
void manifest_free(manifest *self);

/* The bytes of one value of a pickled torch.dtype; 0 if it is not one. */
size_t pickled_dtype_bytes(const pickle_value *dtype);

/* Reads a torch.Size, a tuple or a list. */
bool pickled_shape(const pickle_value *value, size_t shape[MOST_SENT_RANK], size_t *rank);

/* The bytes of the stream that one broadcast carries. */
typedef struct stream_span {
    size_t start, bytes;
} stream_span;

/* Lays out the tensors, and appends a stream_span to `broadcasts` for each that the sender will
 * make. `buffer_bytes` is for the two packed framings. */
berth_status manifest_lay_out(manifest *self, berth_framing framing, size_t buffer_bytes,
                              buffer *broadcasts, berth_error *error);

/* Lays out prime-rl's description of a layer, {dtype: [(name, shape, elements)]}, in the same way.
 * It sends one broadcast for each dtype. */
berth_status manifest_from_prime_rl(manifest *self, const pickle_value *layer, buffer *broadcasts,
                                    berth_error *error);

#endif
