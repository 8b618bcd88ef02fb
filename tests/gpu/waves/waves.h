/* Runs the sources of AMD's kernels on the host, over an emulation of the builtins that they use,
 * with waves of 64 lanes. Global memory is the host's, at the same addresses.
 *
 * It stops where lanes disagree about a shuffle, a barrier or an MFMA, and at a write past a
 * launch's shared memory. It can't see what the compiler makes of the sources, nor caches, nor
 * time. */
#ifndef BERTH_TESTS_GPU_WAVES_WAVES_H
#define BERTH_TESTS_GPU_WAVES_WAVES_H

#include <stddef.h>
#include <stdint.h>

typedef struct waves_kernel {
    const char *name;
    size_t argument_bytes;
    uint32_t most_threads;
    void (*body)(void);
} waves_kernel;

/* NULL if there is no kernel of that name. */
const waves_kernel *waves_find_kernel(const char *name);

/* Returns when the kernel has ended. Any thread may call it. A fault aborts, with a message. */
void waves_launch(const waves_kernel *kernel, uint32_t blocks, uint32_t threads,
                  uint32_t shared_bytes, const void *argument);

#endif
