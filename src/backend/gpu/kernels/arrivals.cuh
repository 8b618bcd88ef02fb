/* How the blocks of one launch cooperate. No block ever waits for another. Instead the last one to
 * finish a shared piece of work goes on with it, as in stream-K's fix-up, and reads the others'
 * results by load_fresh.
 *
 * Every counter is 0 before a launch, and the launch leaves it so. */
#ifndef BERTH_BACKEND_GPU_KERNELS_ARRIVALS_CUH
#define BERTH_BACKEND_GPU_KERNELS_ARRIVALS_CUH

#include "backend/gpu/kernels/common.cuh"

/* Passes on the value that one of `expected` increments found. The last resets the counter. */
DEVICE uint32_t settle_ticket(uint32_t *counter, uint32_t ticket, uint32_t expected) {
    if (ticket + 1 == expected)
        atomic_exchange(counter, 0);
    return ticket;
}

DEVICE uint32_t take_ticket(uint32_t *counter, uint32_t expected) {
    return settle_ticket(counter, atomic_add(counter, 1U), expected);
}

/* For one thread, between two barriers. The fences cover whatever those order, so they release the
 * writes of its whole warp or block, and acquire for all of it. */
DEVICE bool arrives_last(uint32_t *counter, uint32_t expected) {
    device_fence();
    bool is_last = take_ticket(counter, expected) + 1 == expected;
    if (is_last)
        device_fence();
    return is_last;
}

DEVICE bool warp_arrives_last(uint32_t *counter, uint32_t expected) {
    warp_barrier();
    bool is_last = shuffle(lane_index() == 0 && arrives_last(counter, expected), 0);
    warp_barrier();
    return is_last;
}

/* `answer` is in shared memory. It is free again after the block's next barrier. */
DEVICE bool block_arrives_last(uint32_t *counter, uint32_t expected, uint32_t &answer) {
    block_barrier();
    if (thread_index() == 0)
        answer = arrives_last(counter, expected);
    block_barrier();
    return answer;
}

/* For a persistent grid, whose blocks begin with the task of their own index. Each block calls it
 * after each of the `count` tasks, until it gives none of them. */
DEVICE uint32_t next_task(uint32_t *tickets, uint32_t count, uint32_t &answer) {
    if (count <= grid_blocks())
        return count;
    block_barrier();
    if (thread_index() == 0)
        answer = grid_blocks() + take_ticket(tickets, count);
    block_barrier();
    return answer;
}

#endif
