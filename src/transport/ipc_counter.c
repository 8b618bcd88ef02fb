#include "transport/ipc_counter.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

/* From torch's MapAllocator.cpp and CudaIPCTypes.h. */
enum { HEADER_BYTES = 64, COUNTERS_IN_FILE = 10000 };
static const char file_prefix[] = "/torch_";

berth_status ipc_counter_name(ipc_counter *self, const char *file, size_t length, size_t index,
                              berth_error *error) {
    ipc_counter named = {.index = index};
    size_t prefix = strlen(file_prefix);
    if (length < sizeof named.file)
        memcpy(named.file, file, length);
    if (strncmp(named.file, file_prefix, prefix) != 0 ||
        prefix + strspn(named.file + prefix, "0123456789_") != length)
        return fail(error, BERTH_INVALID,
                    "a tensor's counter is in \"%.*s\", but PyTorch's are in %s and digits",
                    (int)(length < 100 ? length : 100), file, file_prefix);
    if (index >= COUNTERS_IN_FILE)
        return fail(error, BERTH_INVALID, "a tensor's counter is number %zu of a file of %d", index,
                    COUNTERS_IN_FILE);
    *self = named;
    return BERTH_OK;
}

/* PyTorch names the files of its shared CPU tensors in the same way, hence the test of the size. A
 * counter starts at 1, and each has one receiver. */
void ipc_counter_release(const ipc_counter *self) {
    int file = self->file[0] ? shm_open(self->file, O_RDWR | O_NONBLOCK, 0) : -1;
    if (file < 0)
        return;
    struct stat about;
    int64_t count = 0;
    off_t place = (off_t)(HEADER_BYTES + self->index * sizeof count);
    if (fstat(file, &about) == 0 && S_ISREG(about.st_mode) &&
        about.st_size == HEADER_BYTES + COUNTERS_IN_FILE * sizeof count &&
        pread(file, &count, sizeof count, place) == sizeof count && count == 1)
        (void)!pwrite(file, &(int64_t){0}, sizeof count, place);
    close(file);
}
