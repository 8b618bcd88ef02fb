/* What the emulated builtins ask of lanes.c, which runs each thread of a block as a fiber. */
#ifndef BERTH_TESTS_GPU_WAVES_LANES_H
#define BERTH_TESTS_GPU_WAVES_LANES_H

#include "backend/gpu/vendor/wave.h"
#include "waves.h"

/* It ends with a row of zeros. */
extern const waves_kernel waves_kernels[];

/* Of the fiber that is running. */
typedef struct lane_state {
    uint32_t thread, threads, block, blocks;
    const void *argument;
} lane_state;

extern lane_state running;

/* A lane's registers for one instruction. */
typedef struct lane_registers {
    float sums[4], a[4], b[4];
    uint32_t value, source, result;
} lane_registers;

/* For the wave that is running. */
extern lane_registers wave_registers[WAVE];

typedef enum lane_instruction {
    /* Half a wave may execute these, while the other half is masked. */
    WAVE_BARRIER,
    PERMUTE, /* if all of its sources are in that half */
    /* These need every lane. */
    READ_FIRST_LANE,
    MFMA_16X16X16,
    MFMA_16X16X4,
    BLOCK_BARRIER,
    END_PROGRAM,
    RETURN /* from the kernel, which one half may do long before the other */
} lane_instruction;

/* Returns when the other lanes have come to it too, and it has been carried out. */
void lane_execute(lane_instruction instruction);

#endif
