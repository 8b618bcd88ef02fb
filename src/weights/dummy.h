/* Seeded random weights: a function of a value's place in the model, and of nothing else. */
#ifndef BERTH_WEIGHTS_DUMMY_H
#define BERTH_WEIGHTS_DUMMY_H

#include "model/layout.h"

/* Gives values [first, first + count) of a unit, as bfloat16. */
void dummy_values(const layout *model, tensor_key key, size_t first, size_t count,
                  uint16_t *values);

/* The same as codes, for a slot in a checkpoint's format, which floats are slow to quantize into.
 * They go with the usual zero and one scale, which is returned. */
float dummy_codes(const layout *model, tensor_key key, size_t first, size_t count, uint8_t *codes);

#endif
