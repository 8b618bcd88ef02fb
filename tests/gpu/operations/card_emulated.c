#include <stdlib.h>

#include "../emulation/emulation.h"
#include "card.h"

static void launch(void *context, const gpu_launch *work) {
    (void)context;
    emulated_launch(work);
}

gpu_queue card_open(void) {
    return (gpu_queue){launch, NULL, 4};
}

void *card_allocate(size_t bytes) {
    void *memory = NULL;
    if (posix_memalign(&memory, 64, bytes) != 0)
        abort();
    return memory;
}

void card_free(void *memory) {
    free(memory);
}

void card_wait(void) {
}
