/* Runs a grid: its blocks one after another, and a block's warps in turn, each until its next
 * barrier. Every other launch takes both backwards, so that no result can lean on the order. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "machine.h"

void stop(const warp *self, uint32_t lane, const char *format, ...) {
    ptx_device *device = self->device;
    char what[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    const char *text = self->now->opcode->text;
    snprintf(device->fault->message, sizeof device->fault->message,
             "%.100s, block %u, %s %u, PTX line %u (%.*s): %s", device->launch.kernel->name,
             device->block, lane == SEVERAL ? "warp" : "thread",
             lane == SEVERAL ? self->index : self->index * LANES + lane, self->now->line,
             (int)size_min(strcspn(text, " "), 80), text, what);
    longjmp(device->escape, 1);
}

void require_whole_mask(const warp *self, operand mask) {
    const plane *masks = planes_of(self, mask);
    lane_set partial = 0;
    for (uint32_t lane = 0; lane < LANES; lane++)
        partial |= (uint32_t)(masks->lane[lane] != WHOLE_WARP) << lane;
    if (partial & self->active)
        stop(self, SEVERAL, "a mask that leaves out some lanes is not known");
}

/* ---- Branches and calls ---- */

static void send(warp *self, lane_set lanes, uint32_t to) {
    FOR_LANES(lane, lanes)
    self->threads[lane].next = to;
}

/* The active lanes have been sent elsewhere, or have exited. */
static void leave_group(warp *self) {
    self->group &= ~self->active;
    self->rejoin = 0;
}

static void jump(warp *self, uint32_t to) {
    if (self->active == self->group) {
        self->next = to;
        return;
    }
    send(self, self->active, to);
    leave_group(self);
}

static void branch(warp *self, const instruction *now) {
    jump(self, now->target);
}

static void pass(warp *self, uint32_t lane, variable to, variable from) {
    char *local = self->local + (size_t)lane * self->device->local_bytes;
    memcpy(local + to.offset, local + from.offset, size_min(to.bytes, from.bytes));
}

static operand return_register(const ptx_function *function) {
    return (operand){.plane = function->return_plane, .bank = OTHER_REGISTERS};
}

static void call(warp *self, const instruction *now) {
    const ptx_module *module = self->device->launch.kernel->module;
    const call_site *site = &module->calls[now->target];
    const ptx_function *called = &module->functions[site->function];
    FOR_LANES(lane, self->active) {
        for (uint32_t i = 0; i < site->given.count; i++)
            pass(self, lane, called->own.parameters[i], site->given.parameters[i]);
        if (read_lane(self, return_register(called), lane) != 0)
            stop(self, lane, "recursion is not known");
        write_lane(self, return_register(called), lane, self->next);
    }
    jump(self, called->start);
}

static void exit_lanes(warp *self, const instruction *now) {
    (void)now;
    FOR_LANES(lane, self->active)
    if (self->threads[lane].copy_count > 0)
        stop(self, lane, "it exits with a copy in flight");
    if (self->wgmma_count > 0)
        stop(self, SEVERAL, "it exits with a wgmma in flight");
    /* They may be inside calls, which must not look open to the next block. */
    const ptx_module *module = self->device->launch.kernel->module;
    for (size_t i = 0; i < module->function_count; i++)
        if (!module->functions[i].is_kernel)
            write_plane(self, planes_of(self, return_register(&module->functions[i])),
                        &(plane){{0}});
    self->alive &= ~self->active;
    self->parked = 0; /* they may have been waiting for these */
    leave_group(self);
}

static void return_lanes(warp *self, const instruction *now) {
    const ptx_module *module = self->device->launch.kernel->module;
    const ptx_function *function = &module->functions[now->target];
    if (function->is_kernel) {
        exit_lanes(self, now);
        return;
    }
    FOR_LANES(lane, self->active) {
        uint32_t back = (uint32_t)read_lane(self, return_register(function), lane);
        write_lane(self, return_register(function), lane, 0);
        const call_site *site = &module->calls[module->code[back - 1].target];
        pass(self, lane, site->given.result, function->own.result);
        self->threads[lane].next = back;
    }
    leave_group(self);
}

static void trap(warp *self, const instruction *now) {
    (void)now;
    stop(self, SEVERAL, "it traps");
}

/* ---- Barriers and fences ---- */

static void block_barrier(warp *self, const instruction *now) {
    self->barrier = now;
    self->rejoin = 0;
}

static void warp_barrier(warp *self, const instruction *now) {
    require_whole_mask(self, now->operands[0]);
    self->barrier_time = ++self->device->clock;
}

static void proxy_fence(warp *self, const instruction *now) {
    (void)now;
    uint32_t time = ++self->device->clock;
    FOR_LANES(lane, self->active)
    self->threads[lane].fenced = time;
    if (self->active == WHOLE_WARP)
        self->acquired = self->device->barrier_time;
}

/* One thread runs everything, so all that it writes is seen at once. */
static void memory_fence(warp *self, const instruction *now) {
    (void)self, (void)now;
}

static void await_kernel_ahead(warp *self, const instruction *now) {
    (void)now;
    self->has_waited |= self->active;
}

/* global_history.c counts on no more than two kernels running at once. */
static void let_next_kernel_start(warp *self, const instruction *now) {
    (void)now;
    if (self->active & ~self->has_waited)
        stop(self, SEVERAL, "it lets the next kernel start before it waits for the one ahead");
}

const form control_forms[] = {
    {"bra?(.uni) l", branch, EACH_LANE},
    {"call?(.uni)", call, EACH_LANE},
    {"ret?(.uni)", return_lanes, EACH_LANE},
    {"exit", exit_lanes, EACH_LANE},
    {"trap", trap, EACH_LANE},
    {"bar.sync r", block_barrier, ALL_LANES},
    {"bar.warp.sync r", warp_barrier, LIVE_LANES},
    {"fence.proxy.async?(.shared::cta)", proxy_fence, EACH_LANE},
    {"membar.@(cta|gl|sys)", memory_fence, EACH_LANE},
    {"griddepcontrol.wait", await_kernel_ahead, EACH_LANE},
    {"griddepcontrol.launch_dependents", let_next_kernel_start, EACH_LANE},
    {0},
};

/* ---- Warps ---- */

static lane_set lanes_at(const warp *self, uint32_t address) {
    lane_set found = 0;
    FOR_LANES(lane, self->alive)
    found |= (uint32_t)(self->threads[lane].next == address) << lane;
    return found;
}

static uint32_t lowest_address(const warp *self, lane_set lanes) {
    uint32_t lowest = UINT32_MAX;
    FOR_LANES(lane, lanes)
    lowest = self->threads[lane].next < lowest ? self->threads[lane].next : lowest;
    return lowest;
}

static void choose_group(warp *self) {
    lane_set ready = self->alive & ~self->parked;
    if (!ready)
        stop(self, SEVERAL,
             "divergent barrier: its lanes wait for one another in different places");
    self->next = lowest_address(self, ready);
    self->group = lanes_at(self, self->next);
    self->parked &= ~self->group;
    self->rejoin = lowest_address(self, ready & ~self->group);
}

static lane_set guarded(const warp *self, const instruction *now) {
    if (!now->has_guard)
        return self->group;
    lane_set holds = true_lanes(self, now->guard);
    return self->group & (now->guard_is_negated ? ~holds : holds);
}

/* Whether all the live lanes are at this instruction. If not, the group parks there. */
static bool gather(warp *self, const instruction *now) {
    if (self->group != self->alive) {
        uint32_t here = self->next - 1;
        send(self, self->group, here);
        if (lanes_at(self, here) != self->alive) {
            self->parked |= self->group;
            self->group = self->rejoin = 0;
            return false;
        }
        self->group = self->alive;
        self->parked = 0;
        self->active = guarded(self, now);
    }
    if (self->active != (now->opcode->form->gathers == ALL_LANES ? WHOLE_WARP : self->alive))
        stop(self, SEVERAL, "divergent barrier: some of its lanes have exited, or skip this");
    return true;
}

static void run_warp(warp *self) {
    const ptx_function *kernel = self->device->launch.kernel;
    const instruction *code = kernel->module->code;
    while (self->alive && !self->barrier) {
        choose_group(self);
        while (self->next < self->rejoin) {
            const instruction *now = self->now = &code[self->next++];
            const form *row = now->opcode->form;
            self->active = guarded(self, now);
            if (!self->active || (row->gathers != EACH_LANE && !gather(self, now)))
                continue;
            if (kernel->has_wgmma)
                watch_registers(self, now);
            row->execute(self, now);
        }
        send(self, self->group, self->next);
    }
}

/* ---- Blocks ---- */

static void start_warp(warp *self) {
    const ptx_launch *launch = &self->device->launch;
    plane *specials = self->banks[OTHER_REGISTERS];
    for (uint32_t lane = 0; lane < LANES; lane++) {
        self->threads[lane] = (thread){.next = launch->kernel->start};
        specials[THREAD_ID].lane[lane] = self->index * LANES + lane;
        specials[THREAD_COUNT].lane[lane] = launch->threads;
        specials[BLOCK_ID].lane[lane] = self->device->block;
        specials[BLOCK_COUNT].lane[lane] = launch->blocks;
        specials[LANE_ID].lane[lane] = lane;
    }
    self->alive = WHOLE_WARP;
    self->parked = 0;
    self->barrier = NULL;
    self->barrier_time = self->acquired = 1;
    self->has_waited = launch->is_early ? 0 : WHOLE_WARP;
    self->wgmma_groups_complete = ++self->wgmma_groups;
    self->wgmma_trail = self->wgmma_count = 0;
    self->has_wgmma_fence = false;
}

/* Every warp has stopped, at a barrier or at its end. Says whether they go on. */
static bool pass_barrier(ptx_device *device, uint32_t count) {
    const warp *waiting = NULL;
    for (const warp *each = device->warps; each < device->warps + count; each++) {
        waiting = each->barrier ? each : waiting;
        if (each->wgmma_trail != device->warps[each->index / 4 * 4].wgmma_trail)
            stop(each, SEVERAL, "it has not run the same wgmmas as the rest of its warpgroup");
    }
    if (!waiting)
        return false;
    const instruction *barrier = waiting->barrier;
    device->barrier_time = ++device->clock;
    for (warp *each = device->warps; each < device->warps + count; each++) {
        if (each->barrier != barrier)
            stop(each, SEVERAL, "divergent barrier: warp %u waits at line %u, which this one %s",
                 waiting->index, barrier->line, each->alive ? "has not reached" : "never reaches");
        each->barrier = NULL;
        each->barrier_time = device->barrier_time;
        for (thread *one = each->threads; one < each->threads + LANES; one++)
            one->published = one->fenced;
    }
    return true;
}

static void run_block(ptx_device *device, bool backwards) {
    uint32_t count = device->launch.threads / LANES;
    device->clock = device->barrier_time = 1;
    clear_shared(device);
    for (uint32_t i = 0; i < count; i++)
        start_warp(&device->warps[i]);
    do {
        for (uint32_t i = 0; i < count; i++)
            run_warp(&device->warps[backwards ? count - 1 - i : i]);
    } while (pass_barrier(device, count));
    /* Otherwise this kernel could end, and the next start, while the one ahead still runs. */
    lane_set has_waited = 0;
    for (uint32_t i = 0; i < count; i++)
        has_waited |= device->warps[i].has_waited;
    if (!has_waited)
        stop(device->warps, SEVERAL, "its block ends, and has never waited for the kernel ahead");
}

/* ---- The device ---- */

static void free_storage(warp *self) {
    free(self->banks[KERNEL_REGISTERS]);
    free(self->banks[OTHER_REGISTERS]);
    free(self->uses);
    free(self->local);
    free((void *)self->copies);
    *self = (warp){0};
}

/* A warp gets its storage when a launch first needs it, and keeps it while the module does. */
static void prepare_warps(ptx_device *device) {
    const ptx_module *module = device->launch.kernel->module;
    for (uint32_t i = 0; i < MOST_WARPS && device->module_serial != module->serial; i++)
        free_storage(&device->warps[i]);
    device->module_serial = module->serial;
    device->local_bytes = (uint32_t)round_up(module->local_bytes, 16);
    for (uint32_t i = 0; i < device->launch.threads / LANES; i++) {
        warp *each = &device->warps[i];
        if (each->device)
            continue;
        *each = (warp){.device = device,
                       .index = i,
                       .banks[CONSTANTS] = module->constants,
                       .local = allocate(LANES, device->local_bytes),
                       .copies = allocate(LANES, sizeof *each->copies),
                       .uses = allocate(module->planes[KERNEL_REGISTERS], sizeof *each->uses)};
        /* The last register may be fetched as if it were wide. */
        for (bank j = KERNEL_REGISTERS; j < BANK_COUNT; j++)
            each->banks[j] = allocate(module->planes[j] + 1, sizeof(plane));
    }
}

ptx_device *ptx_create_device(ptx_find_buffer *find_buffer) {
    ptx_device *device = allocate(1, sizeof *device);
    device->find_buffer = find_buffer;
    device->global = create_global_history();
    device->history = create_shared_history();
    return device;
}

void ptx_destroy_device(ptx_device *device) {
    for (uint32_t i = 0; i < MOST_WARPS; i++)
        free_storage(&device->warps[i]);
    destroy_global_history(device->global);
    free(device->history);
    free(device);
}

static void run_grid(ptx_device *device) {
    bool backwards = device->launches++ % 2;
    for (uint32_t i = 0; i < device->launch.blocks; i++) {
        device->block = backwards ? device->launch.blocks - 1 - i : i;
        run_block(device, backwards);
    }
}

bool ptx_run(ptx_device *device, const ptx_launch *launch, ptx_fault *fault) {
    if (launch->threads == 0 || launch->threads % LANES != 0 ||
        launch->threads > size_min(launch->kernel->most_threads, MOST_THREADS) ||
        launch->shared_bytes > MOST_SHARED_BYTES) {
        snprintf(fault->message, sizeof fault->message,
                 "%s can't have blocks of %u threads and %u bytes of shared memory",
                 launch->kernel->name, launch->threads, launch->shared_bytes);
        return false;
    }
    device->launch = *launch;
    device->fault = fault;
    memset(device->buffers, 0, sizeof device->buffers);
    prepare_warps(device);
    start_global_history(device->global);
    if (setjmp(device->escape)) {
        device->module_serial = 0; /* the warps were left anywhere */
        return false;
    }
    run_grid(device);
    return true;
}
