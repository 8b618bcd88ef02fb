/* The softmax of one query over one block of positions, for both kinds of attention. */
#include "backend/cpu/softmax.h"
#include "backend/cpu/tuned/tile.h"

softmax TUNED(block_softmax)(float *scores, size_t stride, size_t pages, int32_t first,
                             int32_t last, float scale) {
    float peaks[K_TILE], totals[SUM_LANES] = {0};
    for (size_t lane = 0; lane < K_TILE; lane++)
        peaks[lane] = -INFINITY;
    for (size_t page = 0; page < pages; page++) {
        float *line = scores + page * stride;
#pragma GCC unroll 1
        for (int32_t lane = 0; lane < K_TILE; lane++) {
            int32_t position = (int32_t)page * PAGE_TOKENS + lane;
            line[lane] =
                float_from_bits(choose_bits((position >= first) & (position <= last),
                                            float_bits(line[lane] * scale), float_bits(-INFINITY)));
            peaks[lane] = line[lane] > peaks[lane] ? line[lane] : peaks[lane];
        }
    }
    softmax block = EMPTY_SOFTMAX;
    for (size_t lane = 0; lane < K_TILE; lane++)
        block.peak = peaks[lane] > block.peak ? peaks[lane] : block.peak;
    for (size_t page = 0; page < pages; page++) {
        float *line = scores + page * stride;
#pragma GCC unroll 1
        for (size_t lane = 0; lane < K_TILE; lane++) {
            line[lane] = exponential(line[lane] - block.peak);
            totals[lane] += line[lane];
        }
    }
    block.total = lanes_total(totals);
    return block;
}
