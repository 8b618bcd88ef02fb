/* The softmax of one query over one block of positions, for both kinds of attention. */
#include "backend/cpu/tuned/attend.h"

/* Hides a page's positions outside [first, last]. */
static void mask_page(float *line, int32_t first, int32_t last) {
#pragma GCC unroll 1
    for (int32_t lane = 0; lane < K_TILE; lane++)
        line[lane] = float_from_bits(choose_bits((lane >= first) & (lane <= last),
                                                 float_bits(line[lane]), float_bits(-INFINITY)));
}

/* Whichever score it gives when one is NaN, the total is NaN. */
INLINE float highest_lane(vector values) {
    UNROLL for (size_t half = LANES / 2; half > 0; half /= 2) {
        vector turned;
        UNROLL for (size_t i = 0; i < LANES; i++) turned[i] = values[i ^ half];
        values = vector_max(values, turned);
    }
    return values[0];
}

softmax TUNED(block_softmax)(float *scores, size_t stride, size_t pages, int32_t first,
                             int32_t last, float scale) {
    vector peaks = vector_splat(-INFINITY);
    for (size_t page = 0; page < pages; page++, first -= PAGE_TOKENS, last -= PAGE_TOKENS) {
        float *line = scores + page * stride;
        for (size_t lane = 0; lane < K_TILE; lane += LANES)
            vector_store(line + lane, vector_load(line + lane) * scale);
        if (first > 0 || last < PAGE_TOKENS - 1)
            mask_page(line, first, last);
        for (size_t lane = 0; lane < K_TILE; lane += LANES)
            peaks = vector_max(vector_load(line + lane), peaks);
    }
    softmax block = {.peak = highest_lane(peaks)};
    float totals[SUM_LANES] = {0};
    for (size_t page = 0; page < pages; page++) {
        float *line = scores + page * stride;
#pragma GCC unroll 1
        for (size_t lane = 0; lane < K_TILE; lane++) {
            line[lane] = softmax_weight(line[lane] - block.peak);
            totals[lane] += line[lane];
        }
    }
    block.total = lanes_total(totals);
    return block;
}
