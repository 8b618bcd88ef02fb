/* Loads, stores, atomics and asynchronous copies, each checked for alignment and bounds. */
#include <inttypes.h>

#include "machine.h"

static const char *const verbs[] = {[READ] = "reads", [WRITE] = "writes", [ATOMIC] = "updates"};

/* A generic address is a global one, or has another space's number in its top byte. */
enum { WINDOW_SHIFT = 56 };

static uint64_t window_of(space which) {
    return which == GLOBAL ? 0 : (uint64_t)which << WINDOW_SHIFT;
}

static bool holds(ptx_range range, uint64_t address, uint32_t bytes) {
    return address >= range.start && address < range.end && bytes <= range.end - address;
}

static inline void require_inside(const warp *self, uint32_t lane, ptx_range range,
                                  const char *name, uint64_t address, uint32_t bytes, access kind) {
    if (address & (bytes - 1))
        stop(self, lane, "misaligned: it %s %u bytes at %#" PRIx64, verbs[kind], bytes, address);
    if (!holds(range, address, bytes))
        stop(self, lane, "out of bounds: it %s %u bytes at offset %" PRId64 " of %s of %zu bytes",
             verbs[kind], bytes, (int64_t)(address - range.start), name,
             (size_t)(range.end - range.start));
}

static inline ptx_range buffer_around(const warp *self, uint32_t lane, uint64_t address,
                                      access kind) {
    ptx_device *device = self->device;
    for (uint32_t i = 0; i < KNOWN_BUFFERS; i++) {
        uint32_t index = (device->last_buffer + i) % KNOWN_BUFFERS;
        if (holds(device->buffers[index], address, 1))
            return device->buffers[device->last_buffer = index];
    }
    const ptx_module *module = device->launch.kernel->module;
    uintptr_t globals = (uintptr_t)module->globals;
    ptx_range found = {globals, globals + module->global_bytes};
    if (!holds(found, address, 1) && !device->find_buffer(address, &found))
        stop(self, lane, "out of bounds: it %s %#" PRIx64 ", which is in no buffer", verbs[kind],
             address);
    device->last_buffer = device->oldest_buffer++ % KNOWN_BUFFERS;
    return device->buffers[device->last_buffer] = found;
}

static char *reach_global(warp *self, uint32_t lane, uint64_t address, uint32_t bytes,
                          access kind) {
    require_inside(self, lane, buffer_around(self, lane, address, kind), "a buffer", address, bytes,
                   kind);
    note_global(self, lane, address, bytes, kind);
    return (char *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

char *reach_shared(warp *self, uint32_t lane, uint64_t address, uint32_t bytes, access kind) {
    ptx_range range = {SHARED_START, SHARED_START + self->device->launch.shared_bytes};
    require_inside(self, lane, range, "shared memory", address, bytes, kind);
    note_shared(self, lane, (uint32_t)address, bytes, kind);
    return self->device->shared + address;
}

/* An address in a 32-bit register wraps around with its offset. */
static uint64_t address_of(const warp *self, operand base, uint32_t lane) {
    uint64_t address = read_lane(self, base, lane) + (uint64_t)(int64_t)base.offset;
    return base.is_wide ? address : (uint32_t)address;
}

static inline char *reach(warp *self, uint32_t lane, uint64_t address, uint32_t bytes,
                          access kind) {
    const ptx_device *device = self->device;
    space where = self->now->space;
    if (where == GENERIC) {
        uint64_t window = address >> WINDOW_SHIFT;
        where = window >= SHARED && window <= PARAMETER ? (space)window : GLOBAL;
        address -= window_of(where);
    }
    if (where == GLOBAL)
        return reach_global(self, lane, address, bytes, kind);
    if (where == SHARED)
        return reach_shared(self, lane, address, bytes, kind);
    if (where == LOCAL) {
        require_inside(self, lane, (ptx_range){0, device->local_bytes}, "local memory", address,
                       bytes, kind);
        return self->local + (size_t)lane * device->local_bytes + address;
    }
    if (kind != READ)
        stop(self, lane, "it %s the kernel's arguments", verbs[kind]);
    require_inside(self, lane, (ptx_range){0, device->launch.kernel->argument_bytes},
                   "the arguments", address, bytes, kind);
    return (char *)device->launch.arguments + address;
}

/* Fixed sizes make each of these one instruction of the host's. */
static uint64_t fetch(const char *from, uint32_t bytes) {
    uint64_t value = 0;
    bytes == 4   ? memcpy(&value, from, 4)
    : bytes == 8 ? memcpy(&value, from, 8)
    : bytes == 2 ? memcpy(&value, from, 2)
                 : memcpy(&value, from, 1);
    return value;
}

static void deposit(char *to, uint64_t value, uint32_t bytes) {
    bytes == 4   ? memcpy(to, &value, 4)
    : bytes == 8 ? memcpy(to, &value, 8)
    : bytes == 2 ? memcpy(to, &value, 2)
                 : memcpy(to, &value, 1);
}

static bool is_uniform(const warp *self, operand base) {
    const plane *halves = planes_of(self, base);
    uint32_t differences = 0;
    for (const plane *half = halves; half <= halves + base.is_wide; half++)
        for (uint32_t lane = 0; lane < LANES; lane++)
            differences |= half->lane[lane] ^ half->lane[0];
    return differences == 0;
}

static void load(warp *self, const instruction *now) {
    value_type type = now->opcode->types[0];
    uint32_t size = type.bits / 8U, count = now->opcode->vector;
    operand base = now->operands[count];
    const char *from[LANES];
    /* Most loads are of an argument or a count, which one check serves for all lanes. */
    bool is_one = self->active == WHOLE_WARP && now->space != LOCAL && now->space != GENERIC &&
                  is_uniform(self, base);
    FOR_LANES(lane, is_one ? 1 : self->active)
    from[lane] =
        reach(self, is_one ? SEVERAL : lane, address_of(self, base, lane), size * count, READ);
    for (uint32_t i = 0; i < count; i++) {
        operand to = now->operands[i];
        plane *halves = planes_of(self, to);
        if (is_one) {
            uint64_t value = as_type(fetch(from[0] + i * size, size), type);
            for (uint32_t half = 0; half <= to.is_wide; half++, value >>= 32)
                for (uint32_t lane = 0; lane < LANES; lane++)
                    halves[half].lane[lane] = (uint32_t)value;
        } else if (size == 4 && !to.is_wide) {
            FOR_LANES(lane, self->active)
            memcpy(&halves->lane[lane], from[lane] + i * 4, 4);
        } else {
            FOR_LANES(lane, self->active)
            write_lane(self, to, lane, as_type(fetch(from[lane] + i * size, size), type));
        }
    }
}

static void store(warp *self, const instruction *now) {
    uint32_t size = now->opcode->types[0].bits / 8U, count = now->opcode->vector;
    FOR_LANES(lane, self->active) {
        char *to = reach(self, lane, address_of(self, now->operands[0], lane), size * count, WRITE);
        for (uint32_t i = 0; i < count; i++)
            deposit(to + i * size, read_lane(self, now->operands[1 + i], lane), size);
    }
}

static void update(warp *self, const instruction *now, bool adds) {
    uint32_t size = now->opcode->types[0].bits / 8U;
    FOR_LANES(lane, self->active) {
        char *at = reach(self, lane, address_of(self, now->operands[1], lane), size, ATOMIC);
        uint64_t before = fetch(at, size);
        deposit(at, read_lane(self, now->operands[2], lane) + (adds ? before : 0), size);
        write_lane(self, now->operands[0], lane, before);
    }
}

static void atomic_add(warp *self, const instruction *now) {
    update(self, now, true);
}

static void atomic_exchange(warp *self, const instruction *now) {
    update(self, now, false);
}

static void add_to_addresses(warp *self, const instruction *now, uint64_t addend) {
    FOR_LANES(lane, self->active)
    write_lane(self, now->operands[0], lane, read_lane(self, now->operands[1], lane) + addend);
}

static void to_generic(warp *self, const instruction *now) {
    add_to_addresses(self, now, window_of(now->opcode->space));
}

static void from_generic(warp *self, const instruction *now) {
    add_to_addresses(self, now, -window_of(now->opcode->space));
}

/* A hint, which may name any address. */
static void prefetch(warp *self, const instruction *now) {
    (void)self, (void)now;
}

/* Lanes 8i to 8i + 7 give the addresses of the rows of matrix i, of 8 by 8 16-bit elements. Lane n
 * gets word n % 4 of row n / 4 of each. */
static void load_matrices(warp *self, const instruction *now) {
    uint32_t count = now->operand_count - 1;
    const char *rows[LANES];
    for (uint32_t lane = 0; lane < 8 * count; lane++)
        rows[lane] =
            reach_shared(self, SEVERAL, address_of(self, now->operands[count], lane), 16, READ);
    for (uint32_t row = 0; row < 8 * count; row++)
        memcpy(planes_of(self, now->operands[row / 8])->lane + row % 8 * 4, rows[row], 16);
}

/* Instead, lane n gets element n / 4 of rows n % 4 * 2 and the next. */
static void load_transposed_matrices(warp *self, const instruction *now) {
    load_matrices(self, now);
    for (uint32_t i = 0; i + 1 < now->operand_count; i++) {
        uint16_t rows[8][8];
        plane *words = planes_of(self, now->operands[i]);
        memcpy(rows, words->lane, sizeof rows);
        for (uint32_t n = 0; n < LANES; n++)
            words->lane[n] = rows[n % 4 * 2][n / 4] | (uint32_t)rows[n % 4 * 2 + 1][n / 4] << 16;
    }
}

/* The bytes move at once, since nothing may look at them before the wait. */
static void start_copy(warp *self, const instruction *now) {
    FOR_LANES(lane, self->active) {
        thread *own = &self->threads[lane];
        uint32_t bytes = (uint32_t)read_lane(self, now->operands[2], lane);
        uint64_t to = address_of(self, now->operands[0], lane);
        const char *from =
            reach_global(self, lane, address_of(self, now->operands[1], lane), bytes, READ);
        char *into = reach_shared(self, lane, to, bytes, WRITE);
        for (uint32_t at = 0; at < bytes; at += 4)
            memcpy(into + at, from + at, 4);
        set_in_flight(self->device, (uint32_t)to, bytes, true);
        if (own->copy_count == MOST_PENDING_COPIES)
            stop(self, lane, "more than %d copies in flight are not known", MOST_PENDING_COPIES);
        self->copies[lane][own->copy_count++] =
            (pending_copy){(uint32_t)to, bytes, own->copy_groups};
    }
}

static void commit_copies(warp *self, const instruction *now) {
    (void)now;
    FOR_LANES(lane, self->active)
    self->threads[lane].copy_groups++;
}

/* A copy counts as its thread's write until it is waited for, so other threads need a barrier after
 * that. */
static void await_copies(warp *self, const instruction *now) {
    FOR_LANES(lane, self->active) {
        thread *own = &self->threads[lane];
        pending_copy *copies = self->copies[lane];
        uint64_t latest = read_lane(self, now->operands[0], lane);
        uint32_t kept = 0;
        for (pending_copy *each = copies; each < copies + own->copy_count; each++) {
            if (own->copy_groups - each->group <= latest) {
                copies[kept++] = *each;
                continue;
            }
            set_in_flight(self->device, each->address, each->bytes, false);
            note_shared(self, lane, each->address, each->bytes, WRITE);
        }
        own->copy_count = kept;
    }
}

#define SPACE "?(.global|.shared|.local|.param)"
#define HINTS "?(.ca|.cg|.cs|.nc)?(.L1::no_allocate)"
#define TYPE ".@([bus]8|[bus]16|[busf]32|[busf]64)"
#define VECTOR ".@(v2" TYPE "|v4.@([bus]8|[bus]16|[busf]32))"

const form memory_forms[] = {
    {"ld?(.volatile)" SPACE HINTS "@(" TYPE " r|" VECTOR " v[24]) a", load, EACH_LANE},
    {"st?(.volatile)" SPACE "?(.cg)@(" TYPE " a r|" VECTOR " a v[24])", store, EACH_LANE},
    {"atom?(.global|.shared).add.@(u32|s32|u64) r a r", atomic_add, EACH_LANE},
    {"atom?(.global|.shared).exch.b@(32|64) r a r", atomic_exchange, EACH_LANE},
    {"cvta.@(global|shared|local|param).u64 r r", to_generic, EACH_LANE},
    {"cvta.to.@(global|shared|local|param).u64 r r", from_generic, EACH_LANE},
    {"prefetch.global.L2 a", prefetch, EACH_LANE},
    {"ldmatrix.sync.aligned.m8n8.x[124].shared.b16 v[124] a", load_matrices, ALL_LANES},
    {"ldmatrix.sync.aligned.m8n8.x[124].trans.shared.b16 v[124] a", load_transposed_matrices,
     ALL_LANES},
    {"cp.async.c[ag].shared.global a a r", start_copy, EACH_LANE},
    {"cp.async.commit_group", commit_copies, EACH_LANE},
    {"cp.async.wait_group r", await_copies, EACH_LANE},
    {0},
};
