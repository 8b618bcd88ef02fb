/* Each thread of a block is a fiber. A lane runs until it must meet others, half a wave until it
 * needs the other half, and a wave until it comes to a barrier. So a missing barrier shows as wrong
 * results. To show it from both sides, every other launch runs its waves and blocks backwards. */
#include "lanes.h"

#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HALF = WAVE / 2, MOST_THREADS = 1024, POISON = 0xff /* NaN in every format */ };
/* Not a multiple of a page, so that the stacks' tops don't compete for the same cache lines. */
enum { STACK_BYTES = 32 * 1024 + 576 };

lane_state running;
lane_registers wave_registers[WAVE];
_Alignas(64) unsigned char dynamic_lds[2 * CDNA_SHARED_BYTES]; /* with room for stray writes */

static struct {
    const waves_kernel *kernel;
    bool backwards;
    void *scheduler, *fibers[MOST_THREADS]; /* their stack pointers, while they don't run */
    lane_instruction instruction;           /* of the half that is running */
    _Alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
} machine;

static void require(bool holds, const char *fault) {
    if (holds)
        return;
    fprintf(stderr, "A kernel is at fault: %s, block %u, thread %u: %s\n", machine.kernel->name,
            running.block, running.thread, fault);
    abort();
}

/* ---- Instructions ---- */

static bool reads_own_half(uint32_t first) {
    uint32_t differences = 0;
    for (uint32_t lane = first; lane < first + HALF; lane++)
        differences |= wave_registers[lane].source ^ lane;
    return differences < HALF;
}

static void permute(uint32_t first, uint32_t lanes) {
    for (uint32_t lane = first; lane < first + lanes; lane++)
        wave_registers[lane].result = wave_registers[wave_registers[lane].source].value;
}

/* With `each` inputs in a lane, AMD's matrix instruction calculator has A[i][k] in lane
 * 16 * (k / each) + i, B[k][j] in lane 16 * (k / each) + j, and D[i][j] in register i % 4 of
 * lane 16 * (i / 4) + j. */
static void multiply(uint32_t each) {
    float b[MFMA_SIZE][MFMA_SIZE], d[MFMA_SIZE][MFMA_SIZE];
    for (uint32_t lane = 0; lane < WAVE; lane++) {
        for (uint32_t i = 0; i < 4; i++)
            d[lane / 16 * 4 + i][lane % 16] = wave_registers[lane].sums[i];
        for (uint32_t k = 0; k < each; k++)
            b[lane / 16 * each + k][lane % 16] = wave_registers[lane].b[k];
    }
    for (uint32_t lane = 0; lane < WAVE; lane++)
        for (uint32_t k = 0; k < each; k++)
            for (uint32_t j = 0; j < MFMA_SIZE; j++)
                d[lane % 16][j] =
                    fmaf(wave_registers[lane].a[k], b[lane / 16 * each + k][j], d[lane % 16][j]);
    for (uint32_t lane = 0; lane < WAVE; lane++)
        for (uint32_t i = 0; i < 4; i++)
            wave_registers[lane].sums[i] = d[lane / 16 * 4 + i][lane % 16];
}

/* ---- Fibers ---- */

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

void lane_execute(lane_instruction instruction) {
    uint32_t thread = running.thread, lane = thread % HALF;
    if (lane == 0)
        machine.instruction = instruction;
    require(machine.instruction == instruction, "the lanes of a warp have parted");
    if (lane + 1 < HALF) {
        switch_fiber(&machine.fibers[thread], machine.fibers[++running.thread]);
        return;
    }
    running.thread -= lane;
    bool permutes = instruction == PERMUTE && reads_own_half(running.thread % WAVE);
    if (permutes)
        permute(running.thread % WAVE, HALF);
    switch_fiber(&machine.fibers[thread], permutes || instruction == WAVE_BARRIER
                                              ? machine.fibers[running.thread]
                                              : machine.scheduler);
}

/* Nothing switches to a fiber that has returned. */
static void run_fiber(void) {
    machine.kernel->body();
    lane_execute(RETURN);
}

static void *start_fiber(char *stack) {
    uintptr_t *top = (uintptr_t *)(stack + STACK_BYTES) - 2; /* aligned as after a call */
    *top = (uintptr_t)run_fiber;
    return top - SAVED_REGISTERS;
}

/* ---- Scheduling ---- */

/* Gives the instruction that it can't execute alone. */
static lane_instruction run_half(uint32_t first_thread) {
    running.thread = first_thread;
    switch_fiber(&machine.scheduler, machine.fibers[first_thread]);
    return machine.instruction;
}

/* Says whether the wave has ended, rather than come to a barrier. The last may be half full. */
static bool run_wave(uint32_t first_thread, bool is_whole) {
    for (;;) {
        uint32_t ahead = is_whole && machine.backwards ? HALF : 0;
        lane_instruction instruction = run_half(first_thread + ahead);
        require(!is_whole || run_half(first_thread + HALF - ahead) == instruction,
                "the halves of a wave have parted");
        if (instruction >= BLOCK_BARRIER)
            return instruction != BLOCK_BARRIER;
        require(is_whole, "half a wave comes to what needs a whole one");
        if (instruction == PERMUTE || instruction == READ_FIRST_LANE)
            permute(0, WAVE);
        else
            multiply(instruction == MFMA_16X16X16 ? 4 : 1);
    }
}

static void run_block(uint32_t threads) {
    uint32_t waves = (threads + HALF) / WAVE, ended = 0;
    for (uint32_t i = 0; i < threads; i++)
        machine.fibers[i] = start_fiber(machine.stacks[i]);
    while (ended == 0)
        for (uint32_t i = 0; i < waves; i++) {
            uint32_t first = (machine.backwards ? waves - 1 - i : i) * WAVE;
            ended += run_wave(first, first + WAVE <= threads);
        }
    require(ended == waves, "some waves wait at a barrier that others never reach");
}

const waves_kernel *waves_find_kernel(const char *name) {
    for (const waves_kernel *each = waves_kernels; each->name; each++)
        if (strcmp(each->name, name) == 0)
            return each;
    return NULL;
}

void waves_launch(const waves_kernel *kernel, uint32_t blocks, uint32_t threads,
                  uint32_t shared_bytes, const void *argument) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
    machine.kernel = kernel;
    machine.backwards = !machine.backwards;
    running = (lane_state){.threads = threads, .blocks = blocks, .argument = argument};
    require(blocks > 0 && threads > 0 && threads % HALF == 0 && threads <= kernel->most_threads &&
                (uint64_t)blocks * threads <= UINT32_MAX,
            "the GPU would refuse this grid");
    require(shared_bytes <= CDNA_SHARED_BYTES, "it asks for more shared memory than there is");
    unsigned char *beyond = memset(dynamic_lds + shared_bytes, POISON, CDNA_SHARED_BYTES);
    for (uint32_t i = 0; i < blocks; i++) {
        running.block = machine.backwards ? blocks - 1 - i : i;
        memset(dynamic_lds, POISON, shared_bytes);
        run_block(threads);
    }
    require(*beyond == POISON && memcmp(beyond, beyond + 1, CDNA_SHARED_BYTES - 1) == 0,
            "some block has written past its shared memory");
    pthread_mutex_unlock(&turn);
}
