/* Each thread of a block is a fiber. A lane runs until it must meet its warp, and a warp until it
 * must meet its block, so a missing barrier shows as wrong results. To show it from both sides,
 * every other launch runs its warps and its blocks backwards. */
#include "fibers.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emulation.h"

enum { MOST_THREADS = 1024, MOST_COPIES = 64 };
/* Not a multiple of a page, so that the stacks' tops don't compete for the same cache lines. */
enum { STACK_BYTES = 64 * 1024 + 576 };

typedef struct copy {
    void *to;
    char bytes[UNIT_BYTES];
    uint32_t group;
} copy;

typedef struct copy_queue {
    uint32_t issued, landed, groups;
    copy ring[MOST_COPIES];
} copy_queue;

emulated_place emulated;

static struct {
    const gpu_launch *launch;
    bool backwards;
    void *caller, *fibers[MOST_THREADS]; /* their stack pointers, while they don't run */
    warp_work *work;
    void *operands[WARP];
    bool has_ended[MOST_THREADS / WARP];
    copy_queue copies[MOST_THREADS];
    _Alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
} machine;

/* Saves the registers that a call must keep, and goes on where `to` left off. The C library's way
 * makes a system call each time. */
void switch_fiber(void **from, void *to);
__asm__(".pushsection .text\n"
        "switch_fiber:\n"
        "    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "    mov %rsp, (%rdi)\n"
        "    mov %rsi, %rsp\n"
        "    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "    ret\n"
        ".popsection\n");
enum { SAVED_REGISTERS = 6 };

void emulated_require(bool holds, const char *fault) {
    if (holds)
        return;
    fprintf(stderr, "%s, in block %u, thread %u of %s\n", fault, emulated.block, emulated.thread,
            gpu_kernel_name(machine.launch->kernel));
    abort();
}

static void at_barrier(void *const operands[WARP]) {
    (void)operands;
}

static void at_end(void *const operands[WARP]) {
    (void)operands;
    machine.has_ended[emulated.thread / WARP] = true;
}

void emulated_meet(warp_work *work, void *operands) {
    uint32_t thread = emulated.thread, lane = thread % WARP;
    if (lane == 0)
        machine.work = work;
    else if (machine.work != work)
        emulated_require(false, "the lanes of a warp have parted");
    machine.operands[lane] = operands;
    if (lane + 1 < WARP) {
        switch_fiber(&machine.fibers[thread], machine.fibers[++emulated.thread]);
        return;
    }
    if (work)
        work(machine.operands);
    emulated.thread -= lane;
    switch_fiber(&machine.fibers[thread], work == at_barrier || work == at_end
                                              ? machine.caller
                                              : machine.fibers[emulated.thread]);
}

void emulated_barrier(void) {
    emulated_meet(at_barrier, NULL);
}

/* A fiber lasts as long as the program, and runs its thread of every block. */
static void run_fiber(void) {
    for (;;) {
        emulated_kernels[machine.launch->kernel].body(machine.launch->argument);
        const copy_queue *copies = &machine.copies[emulated.thread];
        emulated_require(copies->landed == copies->issued, "a copy outlives its thread");
        emulated_meet(at_end, NULL);
    }
}

static void *start_fiber(char *stack) {
    uintptr_t *top = (uintptr_t *)(stack + STACK_BYTES) - 2; /* aligned as after a call */
    *top = (uintptr_t)run_fiber;
    return top - SAVED_REGISTERS;
}

static void run_block(void) {
    uint32_t warps = emulated.threads / WARP, running = warps;
    memset(emulated.shared, 0xff, emulated.shared_bytes); /* NaN in every format */
    memset(machine.has_ended, 0, sizeof machine.has_ended);
    emulated.has_waited = false;
    while (running == warps) {
        for (uint32_t i = 0; i < warps; i++) {
            uint32_t warp = machine.backwards ? warps - 1 - i : i;
            emulated.thread = warp * WARP;
            switch_fiber(&machine.caller, machine.fibers[emulated.thread]);
            running -= machine.has_ended[warp];
        }
    }
    emulated_require(running == 0, "some warps wait at a barrier that others never reach");
    emulated_require(emulated.has_waited, "a block never waits for the kernel ahead");
}

void emulated_launch(const gpu_launch *launch) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
    machine.launch = launch;
    machine.backwards = !machine.backwards;
    emulated = (emulated_place){
        .threads = launch->threads, .blocks = launch->blocks, .shared_bytes = launch->shared_bytes};
    const emulated_kernel *kernel = &emulated_kernels[launch->kernel];
    emulated_require(launch->argument_bytes == kernel->job_bytes, "the argument has another size");
    emulated_require(launch->blocks > 0 && launch->blocks <= INT32_MAX && launch->threads > 0 &&
                         launch->threads % WARP == 0 && launch->threads <= kernel->most_threads &&
                         launch->shared_bytes <= GPU_SHARED_BYTES,
                     "the device would refuse this grid");
    /* Exactly what was asked for, so that a sanitizer sees any access past it. */
    emulated_require(posix_memalign((void **)&emulated.shared, 1024, launch->shared_bytes) == 0,
                     "out of memory");
    for (uint32_t i = 0; i < launch->threads; i++)
        if (!machine.fibers[i])
            machine.fibers[i] = start_fiber(machine.stacks[i]);
    for (uint32_t i = 0; i < launch->blocks; i++) {
        emulated.block = machine.backwards ? launch->blocks - 1 - i : i;
        run_block();
    }
    free(emulated.shared);
    pthread_mutex_unlock(&turn);
}

void emulated_copy(void *to, const void *from) {
    copy_queue *queue = &machine.copies[emulated.thread];
    emulated_require(queue->issued - queue->landed < MOST_COPIES, "too many copies to emulate");
    copy *made = &queue->ring[queue->issued++ % MOST_COPIES];
    *made = (copy){.to = to, .group = queue->groups};
    memcpy(made->bytes, from, UNIT_BYTES);
    memset(to, 0xff, UNIT_BYTES);
}

void emulated_commit(void) {
    machine.copies[emulated.thread].groups++;
}

void emulated_await(uint32_t pending) {
    copy_queue *queue = &machine.copies[emulated.thread];
    for (; queue->landed != queue->issued; queue->landed++) {
        const copy *oldest = &queue->ring[queue->landed % MOST_COPIES];
        if (queue->groups - oldest->group <= pending)
            break;
        memcpy(oldest->to, oldest->bytes, UNIT_BYTES);
    }
    if (queue->landed == queue->issued) /* keeps to the part of the ring that is in the cache */
        queue->landed = queue->issued = 0;
}
