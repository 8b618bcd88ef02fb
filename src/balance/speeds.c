/* An exponential moving average, weighted by time. It uses no function of libm that rounds, since
 * those may differ between hosts. */
#include "balance/speeds.h"

#include <math.h>

/* The average reaches back over about this much of the experts' time. */
#define MEMORY_MICROSECONDS 200000.0
/* A rank that was preempted in one layer is not slow in the next, so one timing has limited say. */
#define MOST_WEIGHT 0.5
#define MOST_SURPRISE 1.4

static double clamp(double value, double factor) {
    return fmin(fmax(value, 1 / factor), factor);
}

static bool is_measured(rank_timing timing) {
    return timing.work > 0 && timing.microseconds > 0;
}

static double weight_of(double microseconds) {
    return fmin(microseconds / MEMORY_MICROSECONDS, MOST_WEIGHT);
}

void speeds_update(double *speeds, const rank_timing *timings, size_t ranks) {
    double work = 0, microseconds = 0, measured = 0;
    for (size_t rank = 0; rank < ranks; rank++) {
        if (!is_measured(timings[rank]))
            continue;
        work += timings[rank].work / speeds[rank];
        microseconds += timings[rank].microseconds;
        measured++;
    }
    if (measured == 0)
        return;
    double sum = 0;
    for (size_t rank = 0; rank < ranks; rank++) {
        double *speed = &speeds[rank], taken = timings[rank].microseconds;
        if (is_measured(timings[rank])) {
            double expected = timings[rank].work / *speed * microseconds / work;
            *speed *=
                1 + weight_of(fmin(taken, expected)) * (clamp(expected / taken, MOST_SURPRISE) - 1);
        } else {
            /* A rank that gets no rows for being slow has to be tried again some time. */
            *speed += weight_of(microseconds / measured) / 8 * (1 - *speed);
        }
        sum += *speed;
    }
    for (size_t rank = 0; rank < ranks; rank++)
        speeds[rank] = clamp(speeds[rank] * (double)ranks / sum, SPEED_RANGE);
}
