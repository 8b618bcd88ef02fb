/* The CPU's memory, and its table of calls. */
#include "backend/cpu/cpu.h"

#include <stdio.h>
#include <sys/mman.h>

#include "backend/cpu/codes.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/plan.h"
#include "base/error.h"
#include "base/system.h"

static const size_t huge_page = 2 * MIB;

/* Every region is followed by addresses that are never mapped, so an overrun faults. */
static size_t reserved_bytes(const region *self) {
    return round_up(size_add(self->bytes, 64 * KIB), huge_page);
}

static berth_status reserve(region *self, berth_error *error) {
    size_t bytes = reserved_bytes(self);
    char *start =
        mmap(NULL, size_add(bytes, huge_page), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return fail(error, BERTH_NO_MEMORY, "can't reserve %zu MiB of addresses for %s",
                    divide_up(self->bytes, MIB), self->name);
    size_t before = round_up((uintptr_t)start, huge_page) - (uintptr_t)start;
    self->base = start + before;
    if (before > 0)
        munmap(start, before);
    munmap(self->base + bytes, huge_page - before);
    madvise(self->base, bytes, MADV_HUGEPAGE); /* first touch is several times faster */
    return BERTH_OK;
}

/* The range is never unmapped, so nothing else can be given its addresses. */
static void release(region *self) {
    madvise(self->base, self->bytes, MADV_DONTNEED);
    mprotect(self->base, self->bytes, PROT_NONE);
    self->held = false;
}

static berth_status commit(region *self, berth_error *error) {
    if (mprotect(self->base, self->bytes, PROT_READ | PROT_WRITE) != 0) {
        release(self);
        return fail(error, BERTH_NO_MEMORY, "out of memory for %s (%zu MiB)", self->name,
                    divide_up(self->bytes, MIB));
    }
    self->held = true;
    return BERTH_OK;
}

static void unreserve(region *self) {
    if (self->base)
        munmap(self->base, reserved_bytes(self));
    self->base = NULL;
    self->held = false;
}

static void copy(void *address, const void *from, size_t bytes) {
    memcpy(address, from, bytes);
}

static void swap(void *address, void *other, size_t bytes) {
    char *restrict a = address, *restrict b = other;
    for (size_t i = 0; i < bytes; i++) {
        char kept = a[i];
        a[i] = b[i];
        b[i] = kept;
    }
}

static const void *view(const void *address, size_t bytes) {
    (void)bytes;
    return address;
}

static berth_status choose_kernels(const char *name, const kernel_set **chosen,
                                   berth_error *error) {
    char names[64] = "";
    for (size_t i = 0; (*chosen = kernels_available(i)); i++) {
        if (!name || strcmp(name, "auto") == 0 || strcmp(name, (*chosen)->name) == 0)
            return BERTH_OK;
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "", (*chosen)->name);
    }
    return fail(error, BERTH_UNSUPPORTED, "kernels \"%s\" are not among this processor's: %s", name,
                names);
}

berth_status cpu_backend(const char *kernels, backend *chosen, berth_error *error) {
    const kernel_set *set = NULL;
    TRY(choose_kernels(kernels, &set, error));
    *chosen = (backend){
        .kernels = set->name,
        .kernel_set = set,
        .available_bytes = available_memory,
        .reserve = reserve,
        .commit = commit,
        .release = release,
        .unreserve = unreserve,
        .upload = copy,
        .copy = copy,
        .swap = swap,
        .view = view,
        .quantized_format = quantized_format,
        .matrix_bytes = packed_matrix_bytes,
        .kv_layer_bytes = packed_kv_bytes,
        .workspace_bytes = kernels_workspace_bytes,
        .pack = set->pack,
        .unpack = unpack_rows,
        .write_patch = write_patch,
        .read_patch = read_patch,
        .capture = plan_capture,
        .replay = plan_replay,
        .discard = plan_discard,
    };
    return BERTH_OK;
}
