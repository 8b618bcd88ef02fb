/* Where the kernels run: a real card, or the emulation. The program is linked once with each. */
#ifndef BERTH_TESTS_GPU_OPERATIONS_CARD_H
#define BERTH_TESTS_GPU_OPERATIONS_CARD_H

#include "backend/gpu/kernels/launch.h"

/* Any failure ends the process, with a message. */
gpu_queue card_open(void);

/* Memory that both sides can reach. The host must wait before it touches any. */
void *card_allocate(size_t bytes);
void card_free(void *memory);
void card_wait(void);

#endif
