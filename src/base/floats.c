#include "base/floats.h"

/* Inlined with constant types, so that each pair of formats gets a vectorized loop. */
__attribute__((always_inline)) static inline void convert(void *restrict to, berth_dtype to_dtype,
                                                          const void *restrict from,
                                                          berth_dtype from_dtype, size_t count) {
    for (size_t i = 0; i < count; i++)
        float_store(to, to_dtype, i, float_load(from, from_dtype, i));
}

void floats_convert(void *restrict to, berth_dtype to_dtype, const void *restrict from,
                    berth_dtype from_dtype, size_t count) {
    if (to_dtype == from_dtype)
        memcpy(to, from, count * dtype_size(to_dtype));
    else if (from_dtype == BERTH_FLOAT32 && to_dtype == BERTH_BFLOAT16)
        convert(to, BERTH_BFLOAT16, from, BERTH_FLOAT32, count);
    else if (from_dtype == BERTH_FLOAT32)
        convert(to, BERTH_FLOAT16, from, BERTH_FLOAT32, count);
    else if (from_dtype == BERTH_BFLOAT16 && to_dtype == BERTH_FLOAT32)
        convert(to, BERTH_FLOAT32, from, BERTH_BFLOAT16, count);
    else if (from_dtype == BERTH_BFLOAT16)
        convert(to, BERTH_FLOAT16, from, BERTH_BFLOAT16, count);
    else if (to_dtype == BERTH_FLOAT32)
        convert(to, BERTH_FLOAT32, from, BERTH_FLOAT16, count);
    else
        convert(to, BERTH_BFLOAT16, from, BERTH_FLOAT16, count);
}
