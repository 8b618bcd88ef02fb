/* What card.c needs of a driver: card_cuda.c has NVIDIA's, and card_rocm.c AMD's. Both also have
 * card_wait. All work goes to one stream. */
#ifndef BERTH_TESTS_GPU_OPERATIONS_CARD_DRIVER_H
#define BERTH_TESTS_GPU_OPERATIONS_CARD_DRIVER_H

#include "card.h"

/* The queue has no `launch` yet. */
gpu_queue card_start(void);
void card_launch(const gpu_launch *work);

void *card_take(size_t bytes, bool on_card);
void card_give_back(void *memory, size_t bytes, bool on_card);
void card_copy(void *to, const void *from, size_t bytes);

void card_begin_capture(void);
void card_end_capture(void);
/* Runs the capture once, and waits. */
void card_replay(void);

#endif
