/* The device's code, as one module. */
#include "backend/gpu/vendor/device.cuh"

#include "backend/gpu/kernels/entries.cuh"
