/* The public calls that need no handle. */
#include <stdlib.h>

#include "berth.h"

const char *berth_version(void) {
    return BERTH_VERSION;
}

void berth_free(void *memory) {
    free(memory);
}
