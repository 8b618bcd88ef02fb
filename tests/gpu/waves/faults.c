/* Runs the kernel that is named, which has a fault that the emulation must report. */
#include <signal.h>
#include <stdlib.h>

#include "lanes.h"

enum { THREADS = 2 * WAVE, SHARED_BYTES = 16 };

extern unsigned char dynamic_lds[];

static void split_warp(void) {
    if (running.thread != 5)
        lane_execute(WAVE_BARRIER);
}

static void split_wave(void) {
    if (running.thread % WAVE < WAVE / 2)
        lane_execute(MFMA_16X16X16);
}

static void split_block(void) {
    if (running.thread < WAVE)
        lane_execute(BLOCK_BARRIER);
}

static void stray_write(void) {
    dynamic_lds[SHARED_BYTES + 100] = 0;
}

const waves_kernel waves_kernels[] = {
    {"split_warp", 0, THREADS, split_warp},   {"split_wave", 0, THREADS, split_wave},
    {"split_block", 0, THREADS, split_block}, {"stray_write", 0, THREADS, stray_write},
    {"small_block", 0, WAVE, split_block},    {0}};

int main(int count, char **arguments) {
    const waves_kernel *kernel = count == 2 ? waves_find_kernel(arguments[1]) : NULL;
    if (!kernel)
        return 2;
    signal(SIGABRT, _Exit); /* CTest fails a program that aborts, whatever it has said */
    waves_launch(kernel, 1, THREADS, SHARED_BYTES, NULL);
    return 0;
}
