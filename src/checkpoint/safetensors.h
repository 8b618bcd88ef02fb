/* The header of a safetensors file. */
#ifndef BERTH_CHECKPOINT_SAFETENSORS_H
#define BERTH_CHECKPOINT_SAFETENSORS_H

#include "checkpoint/source.h"

/* Lists the tensors of an open file of `size` bytes, in the order of their data, once it has
 * checked that they cover the file exactly. The names are in the same allocation as `*tensors`,
 * which the caller frees. */
berth_status safetensors_list(const source_file *file, size_t size, tensor_source **tensors,
                              size_t *count, berth_error *error);

#endif
