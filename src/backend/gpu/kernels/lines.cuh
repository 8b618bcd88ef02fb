/* Multiplies A fragments by lines in shared memory, which is the inner step of both matmul and
 * attention. A line is 64 inputs of one column of B, and the sums are in runs of eight columns. */
#ifndef BERTH_BACKEND_GPU_KERNELS_LINES_CUH
#define BERTH_BACKEND_GPU_KERNELS_LINES_CUH

#include "backend/gpu/kernels/common.cuh"

enum { LINE_VECS = LINE_BYTES / VEC_BYTES, RUN_BYTES = MMA_N * LINE_BYTES };

/* Vector `index` of a line, with the 128-byte swizzle of warp.h. */
DEVICE uint32_t swizzled_offset(uint32_t line, uint32_t index) {
    return line * LINE_BYTES + (index ^ line % 8) * VEC_BYTES;
}

/* By mma.sync. `place(run, index)` is the address of vector `index` of this lane's line of a run.
 */
template <berth_dtype DTYPE, uint32_t RUNS, uint32_t ROOM, typename Place>
DEVICE void multiply_placed(float (&sums)[ROOM][4], const line_fragments &a, Place place) {
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        vec128 b[RUNS];
        UNROLLED (uint32_t run = 0; run < RUNS; run++)
            b[run] = load_fragments(place(run, half * 4 + lane_index() / 8));
        UNROLLED (uint32_t step = 0; step < 2; step++)
            UNROLLED (uint32_t run = 0; run < RUNS; run++)
                mma<DTYPE>(sums[run], a[2 * half + step], b[run].word + 2 * step);
    }
}

template <berth_dtype DTYPE, uint32_t RUNS, uint32_t ROOM>
DEVICE void multiply_swizzled(float (&sums)[ROOM][4], const line_fragments &a, const char *lines) {
    multiply_placed<DTYPE, RUNS>(sums, a, [=](uint32_t run, uint32_t index) {
        return lines + run * RUN_BYTES + swizzled_offset(lane_index() % 8, index);
    });
}

/* The same by the widest instruction that the chip has, which with wgmma takes a whole warpgroup.
 * Unless it ADDS, the sums start from zero. All the arguments are in use until wgmma_wait. */
template <berth_dtype DTYPE, bool ADDS, uint32_t RUNS>
DEVICE void start_multiplying(float (&sums)[RUNS][4], line_fragments &a, const char *lines) {
    if constexpr (HAS_WIDE_MULTIPLY) {
        wgmma_start<DTYPE, ADDS>(sums, a, lines);
    } else {
        UNROLLED (uint32_t i = 0; !ADDS && i < 4 * RUNS; i++)
            sums[i / 4][i % 4] = 0;
        multiply_swizzled<DTYPE, RUNS>(sums, a, lines);
    }
}

#endif
