/* What the stand-in for the device header needs of the threads that it runs on. */
#ifndef BERTH_TESTS_GPU_EMULATION_FIBERS_H
#define BERTH_TESTS_GPU_EMULATION_FIBERS_H

#include "backend/gpu/vendor/warp.h"
#include "berth.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct emulated_place {
    uint32_t thread, threads, block, blocks;
    char *shared;
    size_t shared_bytes;
    bool has_waited; /* some thread of the block has, for the kernel ahead */
} emulated_place;

/* Of the thread that is running. */
extern emulated_place emulated;

typedef struct emulated_kernel {
    void (*body)(const void *job);
    size_t job_bytes;
    uint32_t most_threads;
} emulated_kernel;

extern const emulated_kernel emulated_kernels[];

void emulated_require(bool holds, const char *fault);

/* Waits for the warp's other lanes, which must come with the same `work`. That is then called once,
 * with the operands of every lane. */
typedef void warp_work(void *const operands[WARP]);
void emulated_meet(warp_work *work, void *operands);
void emulated_barrier(void);

/* The operands are the lane's value and the lane that it reads, then room for the result. */
warp_work emulated_shuffle, emulated_max;
/* The operands are the lane's unit, then room for the result. */
warp_work emulated_transpose;

typedef struct emulated_product {
    float (*sums)[4];
    const uint32_t *a, *b;
    berth_dtype dtype;
    /* For the wide instruction: its lines, in place of `b`. */
    const char *lines;
} emulated_product;

warp_work emulated_multiply, emulated_multiply_wide;

/* A copy spoils its destination at once, and lands only when its thread waits for it. */
void emulated_copy(void *to, const void *from);
void emulated_commit(void);
void emulated_await(uint32_t pending);

uint32_t emulated_pair_fma(uint32_t a, uint32_t b, uint32_t c);

#ifdef __cplusplus
}
#endif

#endif
