/* The header of a safetensors file. */
#ifndef BERTH_CHECKPOINT_SAFETENSORS_H
#define BERTH_CHECKPOINT_SAFETENSORS_H

#include "checkpoint/source.h"

enum { SAFETENSORS_LENGTH_BYTES = 8 }; /* the header's length comes first, little-endian */

/* As a header spells it; NULL for what is not a dtype. */
const char *stored_type_name(berth_dtype dtype);

/* The reverse; BERTH_DTYPE_AUTO for a type that Berth has no use for. */
berth_dtype stored_type_dtype(const char *name);

/* Lists the tensors of an open file of `size` bytes, in the order of their data, once it has
 * checked that they cover the file exactly. The names are in the same allocation as `*tensors`,
 * which the caller frees. */
berth_status safetensors_list(const source_file *file, size_t size, tensor_source **tensors,
                              size_t *count, berth_error *error);

/* The same for a header that is in memory. `size` may be SIZE_MAX if it is not known; `*end` gets
 * the size that the header implies. The tensors have neither data nor a file. */
berth_status safetensors_parse(const char *text, size_t length, const char *name, size_t size,
                               tensor_source **tensors, size_t *count, size_t *end,
                               berth_error *error);

#endif
