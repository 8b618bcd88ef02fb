/* Runs the GPU's kernels on the host. It proves their logic, and nothing about a device. */
#ifndef BERTH_TESTS_GPU_EMULATION_EMULATION_H
#define BERTH_TESTS_GPU_EMULATION_EMULATION_H

#include "backend/gpu/kernels/launch.h"

/* Returns when the kernel has ended. Any thread may call it; launches take turns. A kernel that
 * breaks a rule of the device aborts the program, with a message. */
void emulated_launch(const gpu_launch *launch);

#endif
