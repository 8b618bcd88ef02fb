/* Public structs that start with their size, so that a program built against an older or newer
 * berth.h keeps working. */
#ifndef BERTH_ENGINE_SIZED_H
#define BERTH_ENGINE_SIZED_H

#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

static inline size_t sized_size(const void *theirs) {
    size_t size;
    memcpy(&size, theirs, sizeof size);
    return size;
}

/* Fields that the caller does not know are zero. One that we don't know must be. */
static inline berth_status sized_read(void *ours, size_t our_size, const void *theirs,
                                      const char *type, berth_error *error) {
    size_t size = theirs ? sized_size(theirs) : 0;
    if (size <= sizeof size || size > 4 * KIB || size % sizeof size != 0)
        return fail(error, BERTH_INVALID, "the size field of a %s must be its sizeof, but is %zu",
                    type, size);
    for (size_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i] != 0)
            return fail(error, BERTH_UNSUPPORTED, "a %s sets a field that Berth %s does not have",
                        type, berth_version());
    memset(ours, 0, our_size);
    memcpy(ours, theirs, size_min(size, our_size));
    return BERTH_OK;
}

/* Fills as much as the caller has room for, and leaves its size alone. */
static inline void sized_write(void *theirs, const void *ours, size_t our_size) {
    size_t size = sized_size(theirs);
    memcpy(theirs, ours, size_min(size, our_size));
    memcpy(theirs, &size, sizeof size);
}

#endif
