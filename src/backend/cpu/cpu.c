/* The CPU back end's table of calls, and its memory. A region is an mmap range that sleep empties
 * with madvise and never unmaps, so its addresses stay the same. */
#include "backend/backend.h"

#include <stdio.h>
#include <sys/mman.h>

#include "backend/cpu/codes.h"
#include "backend/cpu/graph.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/sampler.h"
#include "base/error.h"
#include "base/system.h"

/* Every region is followed by addresses that are never mapped, so an overrun faults. */
static size_t reserved_bytes(const region *self) {
    return round_up(size_add(self->bytes, 64 * KIB), HUGE_PAGE_BYTES);
}

static size_t sampling_bytes(size_t vocabulary, size_t longest) {
    (void)longest;
    return sampler_workspace_bytes(vocabulary);
}

static size_t available_bytes(const backend *self) {
    (void)self;
    return available_memory();
}

static berth_status reserve(const backend *self, region *range, berth_error *error) {
    (void)self;
    range->base = map_huge(reserved_bytes(range), PROT_NONE);
    if (!range->base)
        return fail(error, BERTH_NO_MEMORY, "can't reserve %zu MiB of addresses for %s",
                    divide_up(range->bytes, MIB), range->name);
    return BERTH_OK;
}

/* The range is never unmapped, so nothing else can be given its addresses. */
static void release(const backend *self, region *range) {
    (void)self;
    madvise(range->base, range->bytes, MADV_DONTNEED);
    mprotect(range->base, range->bytes, PROT_NONE);
    range->held = false;
}

static berth_status commit(const backend *self, region *range, berth_error *error) {
    if (mprotect(range->base, range->bytes, PROT_READ | PROT_WRITE) != 0) {
        release(self, range);
        return fail(error, BERTH_NO_MEMORY, "out of memory for %s (%zu MiB)", range->name,
                    divide_up(range->bytes, MIB));
    }
    range->held = true;
    return BERTH_OK;
}

static void unreserve(const backend *self, region *range) {
    (void)self;
    if (range->base)
        munmap(range->base, reserved_bytes(range));
    range->base = NULL;
    range->held = false;
}

static void copy(const backend *self, void *address, const void *from, size_t bytes) {
    (void)self;
    memcpy(address, from, bytes);
}

static void swap(const backend *self, void *address, void *other, size_t bytes) {
    (void)self;
    char *restrict a = address, *restrict b = other;
    for (size_t i = 0; i < bytes; i++) {
        char kept = a[i];
        a[i] = b[i];
        b[i] = kept;
    }
}

static const void *view(const backend *self, const void *address, size_t bytes, void *room) {
    (void)self;
    (void)bytes;
    (void)room;
    return address;
}

static void gather(const backend *self, const char *const *addresses, size_t count,
                   strided_runs shape, char *to) {
    (void)self;
    for (size_t i = 0; i < count; i++, to += shape.room_bytes)
        for (size_t run = 0; run < shape.runs; run++)
            memcpy(to + run * shape.run_bytes, addresses[i] + run * shape.stride, shape.run_bytes);
}

static berth_status exchange(const backend *self, const rank_link *link,
                             const berth_transfer *sends, size_t send_count,
                             berth_transfer *receives, size_t receive_count, berth_error *error) {
    (void)self;
    return link_exchange(link, sends, send_count, receives, receive_count, error);
}

static bool pack(const backend *self, void *address, const matrix *shape, size_t first_row,
                 size_t rows, const void *source, berth_dtype source_dtype) {
    const kernel_set *set = self->kernel_set;
    return set->pack(address, shape, first_row, rows, source, source_dtype);
}

static void unpack(const backend *self, const matrix *packed, size_t first_row, size_t rows,
                   void *to, berth_dtype to_dtype) {
    (void)self;
    unpack_rows(packed, first_row, rows, to, to_dtype);
}

static bool write_vector(const backend *self, float *address, size_t count, berth_dtype dtype,
                         const void *source, berth_dtype source_dtype) {
    (void)self;
    return pack_vector(address, count, dtype, source, source_dtype);
}

static bool put_slice(const backend *self, void *address, const matrix *shape,
                      const quant_slice *where, const void *source) {
    (void)self;
    return write_slice(address, shape, where, source);
}

bool kernels_are_auto(const char *name) {
    return !name || strcmp(name, "auto") == 0;
}

/* `auto` passes over a set that the system does not allow. */
static bool suits(const kernel_set *set, const char *name) {
    if (kernels_are_auto(name))
        return kernels_enable(set);
    return strcmp(name, PORTABLE_KERNELS) == 0 ? !set->rounds_inputs : strcmp(name, set->name) == 0;
}

static berth_status choose_kernels(const char *name, const kernel_set **chosen,
                                   berth_error *error) {
    char names[128] = "auto, " PORTABLE_KERNELS;
    for (size_t i = 0; (*chosen = kernels_available(i)); i++) {
        if (suits(*chosen, name))
            return BERTH_OK;
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, ", %s", (*chosen)->name);
    }
    return fail(error, BERTH_UNSUPPORTED, "kernels \"%s\" are not among this processor's: %s", name,
                names);
}

berth_status cpu_backend(const char *kernels, backend *chosen, berth_error *error) {
    const kernel_set *set = NULL;
    TRY(choose_kernels(kernels, &set, error));
    if (!kernels_enable(set))
        return fail_errno(error, "enable the kernels", set->name);
    *chosen = (backend){
        .kind = BERTH_CPU,
        .kernels = set->name,
        .kernel_set = set,
        .rounds_inputs = set->rounds_inputs,
        .staging = {128 * KIB, 32, 256}, /* they stay in a core's cache */
        .sampling_bytes = sampling_bytes,
        .available_bytes = available_bytes,
        .reserve = reserve,
        .commit = commit,
        .release = release,
        .unreserve = unreserve,
        .upload = copy,
        .copy = copy,
        .swap = swap,
        .view = view,
        .gather = gather,
        .exchange = exchange,
        .quantized_format = quantized_format,
        .matrix_bytes = packed_matrix_bytes,
        .kv_layer_bytes = packed_kv_bytes,
        .workspace_bytes = kernels_workspace_bytes,
        .pack = pack,
        .unpack = unpack,
        .write_vector = write_vector,
        .write_slice = put_slice,
        .capture = cpu_capture,
        .replay = cpu_replay,
        .sample = cpu_sample,
        .discard = cpu_discard,
    };
    return BERTH_OK;
}
