/* The memory that this process holds, as the kernel counts it, and what it may hold. */
#ifndef BERTH_APP_FOOTPRINT_H
#define BERTH_APP_FOOTPRINT_H

#include "base/sizes.h"
#include "berth.h"

/* For code, stacks, staging buffers and the tokenizer, whatever the model's size. */
#define FOOTPRINT_MARGIN (64 * MIB)

typedef struct footprint {
    size_t resident; /* now */
    size_t peak;     /* since the program started */
} footprint;

/* BERTH_UNSUPPORTED, with the reason, where the figures are absent or would mean nothing. */
berth_status footprint_read(footprint *self, berth_error *error);

/* 1.02 times the weights, plus the KV cache and the margin. */
size_t footprint_allowance(const berth_info *info);

#endif
