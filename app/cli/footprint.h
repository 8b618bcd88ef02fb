/* The memory that a rank's process holds, as the kernel counts it, and what it may hold. */
#ifndef BERTH_CLI_FOOTPRINT_H
#define BERTH_CLI_FOOTPRINT_H

#include "base/sizes.h"
#include "berth.h"

typedef struct footprint {
    size_t resident; /* now */
    size_t peak;     /* since the program started */
} footprint;

/* BERTH_UNSUPPORTED, with the reason, where the figures are absent or would mean nothing. */
berth_status footprint_read(berth_engine *engine, size_t rank, footprint *self, berth_error *error);

/* Whether one process holds all the ranks, and so every rank's footprint is that of them all. */
bool footprint_is_whole(const berth_info *info);

/* For code, stacks, staging buffers, the tokenizer and MPI, whatever the model's size. */
size_t footprint_margin(const berth_info *info);

/* 1.02 times the weights of a process's ranks, plus their KV cache and the margin. */
size_t footprint_allowance(const berth_info *info);

#endif
