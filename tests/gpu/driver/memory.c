/* Reserved addresses, the memory that is mapped at them, and pinned host memory. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/sizes.h"
#include "parts.h"

/* Smaller than a real GPU's, so that an overrun meets unmapped addresses sooner. */
static const size_t page_bytes = 64 * KIB;

typedef struct allocation {
    int gpu;
    size_t bytes, holders; /* its handle, and its mapping */
} allocation;

typedef struct range {
    char *start;
    size_t bytes;
    allocation *memory; /* of a mapping */
    bool accessible;
    int registrations;
    CUstream filling; /* of a tensor */
    struct range *next;
} range;

/* Buffers are cuMemAlloc's. They are exactly as long as was asked, and are not kept from the host.
 */
static range *reservations, *mappings, *pins, *buffers;

static range *add(range **list, void *start, size_t bytes) {
    range *added = make_object(sizeof *added);
    *added = (range){start, bytes, .next = *list};
    return *list = added;
}

static range take_out(range **list, const void *start, const char *rule) {
    while (*list && (*list)->start != start)
        list = &(*list)->next;
    require(*list, rule);
    range *found = *list, copy = *found;
    *list = found->next;
    free_object(found);
    return copy;
}

static range *overlapping(range *list, const char *start, size_t bytes) {
    while (list && (start + bytes <= list->start || list->start + list->bytes <= start))
        list = list->next;
    return list;
}

static bool holds(const range *whole, const char *start, size_t bytes) {
    return whole && whole->start <= start && start + bytes <= whole->start + whole->bytes;
}

place place_of(const void *address, size_t bytes) {
    const char *at = address, *end = at + bytes;
    if (!overlapping(reservations, at, bytes)) {
        range *buffer = overlapping(buffers, at, bytes);
        range *found = buffer ? buffer : overlapping(pins, at, bytes);
        require(!found || holds(found, at, bytes),
                "a copy does not run over the end of its memory");
        return buffer ? DEVICE : found ? PINNED : PAGEABLE;
    }
    while (at < end) {
        range *mapping = overlapping(mappings, at, 1);
        require(mapping && mapping->accessible, "device memory is mapped while it is used");
        at = mapping->start + mapping->bytes;
    }
    return DEVICE;
}

int gpu_of(const void *address) {
    const range *mapping = overlapping(mappings, address, 1);
    return mapping ? mapping->memory->gpu : -2;
}

bool find_buffer(uintptr_t address, ptx_range *buffer) {
    const char *at = as_pointer(address);
    const range *found = overlapping(mappings, at, 1);
    if (found && !found->accessible)
        return false;
    found = found ? found : overlapping(buffers, at, 1);
    found = found ? found : overlapping(pins, at, 1);
    if (found)
        *buffer = (ptx_range){(uintptr_t)found->start, (uintptr_t)found->start + found->bytes};
    return found;
}

void register_mapping(const void *address, int change) {
    range *mapping = overlapping(mappings, address, 1);
    require(mapping, "only mapped memory is registered");
    mapping->registrations += change;
}

void open_device_memory(bool open) {
    for (range *each = mappings; each; each = each->next)
        if (each->accessible)
            mprotect(each->start, each->bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total) {
    ENTER_OR_FAIL(false);
    *total = machine.gpu_bytes;
    *free_bytes = *total - size_min(*total, counts.mapped_bytes[current_gpu()]);
    return leave(CUDA_SUCCESS);
}

static void require_own(CUmemLocation location) {
    require(location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == current_gpu(),
            "memory is on the context's GPU");
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags option) {
    (void)option;
    ENTER_OR_FAIL(false);
    require_own(kind->location);
    *bytes = page_bytes;
    return leave(CUDA_SUCCESS);
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment,
                             CUdeviceptr wished, unsigned long long flags) {
    ENTER_OR_FAIL(true);
    require(bytes > 0 && bytes % page_bytes == 0, "a reservation is whole pages");
    require(alignment == 0 && wished == 0 && flags == 0, "a reservation takes the defaults");
    const size_t huge = 2 * MIB; /* see cuMemSetAccess */
    char *room =
        mmap(NULL, bytes + huge, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return leave(CUDA_ERROR_OUT_OF_MEMORY);
    size_t before = -(uintptr_t)room % huge;
    char *start = room + before;
    munmap(room, before);
    munmap(start + bytes, huge - before);
    *address = (uintptr_t)add(&reservations, start, bytes)->start;
    return leave(CUDA_SUCCESS);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    CUresult fate = enter(false);
    range gone = take_out(&reservations, as_pointer(address), "only a reservation is freed");
    require(gone.bytes == bytes, "a reservation is freed whole");
    require(!overlapping(mappings, gone.start, bytes), "nothing is mapped in what is freed");
    munmap(gone.start, bytes);
    return leave(fate);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *kind, unsigned long long flags) {
    ENTER_OR_FAIL(true);
    require(bytes > 0 && bytes % page_bytes == 0, "an allocation is whole pages");
    require(kind->type == CU_MEM_ALLOCATION_TYPE_PINNED && flags == 0, "an allocation is plain");
    require_own(kind->location);
    int gpu = kind->location.id;
    if (counts.mapped_bytes[gpu] + bytes > machine.gpu_bytes)
        return leave(CUDA_ERROR_OUT_OF_MEMORY);
    allocation *made = make_object(sizeof *made);
    *made = (allocation){gpu, bytes, 1};
    counts.mapped_bytes[gpu] += bytes;
    *handle = (uintptr_t)made;
    return leave(CUDA_SUCCESS);
}

static void let_go(allocation *memory) {
    if (--memory->holders > 0)
        return;
    counts.mapped_bytes[memory->gpu] -= memory->bytes;
    free_object(memory);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    CUresult fate = enter(false);
    let_go((allocation *)as_pointer(handle));
    return leave(fate);
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER_OR_FAIL(true);
    char *start = as_pointer(address);
    allocation *memory = (allocation *)as_pointer(handle);
    range *reserved = overlapping(reservations, start, bytes);
    require(holds(reserved, start, bytes) && (size_t)(start - reserved->start) % page_bytes == 0,
            "a mapping is whole pages of a reservation");
    require(!overlapping(mappings, start, bytes), "an address is mapped once");
    require(offset == 0 && flags == 0 && bytes == memory->bytes, "an allocation is mapped whole");
    add(&mappings, start, bytes)->memory = memory;
    memory->holders++;
    return leave(CUDA_SUCCESS);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access,
                        size_t count) {
    ENTER_OR_FAIL(true);
    range *mapping = overlapping(mappings, as_pointer(address), bytes);
    require(holds(mapping, as_pointer(address), bytes) && mapping->bytes == bytes,
            "access is set for a whole mapping");
    require(count == 1 && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, "access is full");
    require_own(access->location);
    mapping->accessible = true;
    /* Every wait opens and closes all of it, which is far quicker in huge pages. */
    madvise(mapping->start, bytes, MADV_HUGEPAGE);
    mprotect(mapping->start, bytes, PROT_READ | PROT_WRITE);
    memset(mapping->start, 0xff, bytes); /* NaN in every float format */
    mprotect(mapping->start, bytes, PROT_NONE);
    return leave(CUDA_SUCCESS);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    CUresult fate = enter(false);
    range gone = take_out(&mappings, as_pointer(address), "only a mapping is unmapped");
    require(gone.bytes == bytes, "a mapping is unmapped whole");
    require(gone.registrations == 0, "memory stays mapped while a graph's transfers hold it");
    madvise(gone.start, bytes, MADV_DONTNEED);
    let_go(gone.memory);
    return leave(fate);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    ENTER_OR_FAIL(true);
    require(current_gpu() >= 0 && bytes > 0, "a buffer is not empty");
    /* The gap keeps a read past one buffer from landing in the next. */
    void *start = aligned_alloc(256, round_up(bytes, 256) + 256);
    require(start, "the host has memory");
    *address = (uintptr_t)add(&buffers, memset(start, 0xff, bytes), bytes)->start;
    return leave(CUDA_SUCCESS);
}

CUresult cuMemFree(CUdeviceptr address) {
    CUresult fate = enter(false);
    free(take_out(&buffers, as_pointer(address), "only a buffer is freed").start);
    return leave(fate);
}

CUresult cuMemHostAlloc(void **host, size_t bytes, unsigned flags) {
    ENTER_OR_FAIL(true);
    require(current_gpu() >= 0 && flags & CU_MEMHOSTALLOC_DEVICEMAP, "kernels can reach it");
    /* One byte more keeps a read past its end from landing in the next. */
    *host = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(*host != MAP_FAILED, "the host has memory");
    add(&pins, *host, bytes);
    return leave(CUDA_SUCCESS);
}

CUresult cuMemFreeHost(void *host) {
    CUresult fate = enter(false);
    munmap(host, take_out(&pins, host, "only pinned memory is freed").bytes + 1);
    return leave(fate);
}

CUresult cuMemHostRegister(void *host, size_t bytes, unsigned flags) {
    ENTER_OR_FAIL(true);
    require(current_gpu() >= 0 && flags == 0 && !overlapping(pins, host, bytes),
            "memory is pinned once");
    add(&pins, host, bytes);
    return leave(CUDA_SUCCESS);
}

CUresult cuMemHostUnregister(void *host) {
    CUresult fate = enter(false);
    take_out(&pins, host, "only pinned memory is unpinned");
    return leave(fate);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **values,
                                CUdeviceptr address) {
    ENTER_OR_FAIL(false);
    static const int types[] = {0, CU_MEMORYTYPE_HOST, CU_MEMORYTYPE_DEVICE};
    place where = place_of(as_pointer(address), 1);
    for (unsigned i = 0; i < count; i++)
        *(int *)values[i] = which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE
                                ? types[where]
                                : gpu_of(as_pointer(address));
    return leave(CUDA_SUCCESS);
}

/* Another process's allocation is a shared-memory file. Its handle is the number of its GPU, in a
 * byte, and the file's name. Unlike the real driver, this maps it anew for each call. */
CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    ENTER_OR_FAIL(false);
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "a handle is opened with the one flag");
    handle.reserved[sizeof handle.reserved - 1] = '\0';
    int file = handle.reserved[0] == current_gpu() ? shm_open(handle.reserved + 1, O_RDWR, 0) : -1;
    if (file < 0)
        return leave(CUDA_ERROR_INVALID_HANDLE);
    struct stat about;
    fstat(file, &about);
    size_t bytes = (size_t)about.st_size;
    char *start = mmap(NULL, bytes, PROT_NONE, MAP_SHARED, file, 0);
    close(file);
    require(start != MAP_FAILED, "an allocation is not empty");
    allocation *memory = make_object(sizeof *memory);
    *memory = (allocation){.gpu = current_gpu(), .holders = 1};
    add(&reservations, start, round_up(bytes, (size_t)getpagesize()));
    range *mapping = add(&mappings, start, bytes);
    mapping->memory = memory;
    mapping->accessible = true;
    *address = (uintptr_t)start;
    return leave(CUDA_SUCCESS);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    CUresult fate = enter(false);
    range gone = take_out(&mappings, as_pointer(address), "only an opened handle is closed");
    take_out(&reservations, gone.start, "only an opened handle is closed");
    munmap(gone.start, gone.bytes);
    let_go(gone.memory);
    return leave(fate);
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr address) {
    ENTER_OR_FAIL(false);
    const range *mapping = overlapping(mappings, as_pointer(address), 1);
    require(mapping && current_gpu() >= 0, "a range is asked of mapped memory");
    *base = (uintptr_t)mapping->start;
    *bytes = mapping->bytes;
    return leave(CUDA_SUCCESS);
}

void *fake_tensor(const void *values, size_t bytes, size_t gpu) {
    size_t room = round_up(bytes, page_bytes);
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .location = {CU_MEM_LOCATION_TYPE_DEVICE, (int)gpu}};
    CUmemAccessDesc access = {kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUcontext context = NULL;
    CUdeviceptr address = 0;
    CUmemGenericAllocationHandle memory = 0;
    CUstream stream = NULL;
    require(!cuDevicePrimaryCtxRetain(&context, (int)gpu) && !cuCtxPushCurrent(context) &&
                !cuMemAddressReserve(&address, room, 0, 0, 0) &&
                !cuMemCreate(&memory, room, &kind, 0) && !cuMemMap(address, room, 0, memory, 0) &&
                !cuMemRelease(memory) && !cuMemSetAccess(address, room, &access, 1) &&
                !cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) && !cuCtxPopCurrent(&context),
            "a tensor can be made");
    lock();
    overlapping(mappings, as_pointer(address), 1)->filling = stream;
    queue_copy(stream, as_pointer(address), values, bytes);
    unlock();
    return as_pointer(address);
}

void fake_free_tensor(void *address) {
    lock();
    range mapping = *overlapping(mappings, address, 1);
    int gpu = mapping.memory->gpu;
    unlock();
    cuStreamDestroy(mapping.filling);
    cuMemUnmap((uintptr_t)address, mapping.bytes);
    cuMemAddressFree((uintptr_t)address, mapping.bytes);
    cuDevicePrimaryCtxRelease(gpu);
}
