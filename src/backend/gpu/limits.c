/* What this GPU can do at best. */
#include <math.h>

#include "backend/gpu/device.h"
#include "base/clock.h"
#include "base/error.h"

enum { MOST_ROUNDS = 1 << 20 };
static const double run_seconds = 0.02;

/* Queues some work, and says how much it is. */
static double queue_work(lane *way, berth_limit kind, const region *memory, uint32_t rounds) {
    const device_state *state = way->owner;
    if (kind == BERTH_MATRIX_PEAK)
        return gpu_launch_matrix_loop(&way->queue, rounds, way->device);
    for (size_t i = 0; i < rounds; i++)
        if (kind == BERTH_READ_BANDWIDTH)
            gpu_launch_read_loop(&way->queue, memory->base, memory->bytes, way->device);
        else
            vendor_copy(state->card, way->stream, way->device, way->host, state->lane_bytes);
    return (double)rounds *
           (double)(kind == BERTH_READ_BANDWIDTH ? memory->bytes : state->lane_bytes);
}

/* Runs grow until one is long enough that starting and waiting don't count. */
static double best_rate(lane *way, berth_limit kind, const region *memory) {
    double best = 0, seconds = 0;
    for (uint32_t rounds = 1; seconds < run_seconds && rounds <= MOST_ROUNDS; rounds *= 2) {
        double start = clock_seconds(), work = queue_work(way, kind, memory, rounds);
        lane_wait(way);
        seconds = clock_seconds() - start;
        best = fmax(best, work / seconds);
    }
    return best;
}

berth_status gpu_measure(const backend *self, berth_limit kind, double *rate, berth_error *error) {
    /* Some twenty times the cache of any GPU that is supported. */
    size_t bytes = round_up(self->state->facts.total_bytes / 64, 64);
    region memory = {.name = "measuring bandwidth", .bytes = bytes};
    berth_status status = BERTH_OK;
    if (kind == BERTH_READ_BANDWIDTH && (status = gpu_reserve(self, &memory, error)) == BERTH_OK)
        status = gpu_commit(self, &memory, error);
    if (status == BERTH_OK) {
        lane *way = lane_take(self->state);
        *rate = best_rate(way, kind, &memory);
        lane_return(way);
    }
    gpu_unreserve(self, &memory);
    return status == BERTH_OK ? vendor_health(self->state->card, error) : status;
}
