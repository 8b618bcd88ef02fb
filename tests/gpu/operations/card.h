/* Where the kernels run: the first GPU of whichever driver the loader finds, real or stand-in, or
 * an emulation. */
#ifndef BERTH_TESTS_GPU_OPERATIONS_CARD_H
#define BERTH_TESTS_GPU_OPERATIONS_CARD_H

#include "backend/gpu/kernels/launch.h"

/* Any failure ends the process, with a message. */
gpu_queue card_open(void);

/* Host memory that kernels can reach too. The host must wait before it touches any. */
void *card_allocate(size_t bytes);
void card_free(void *memory);
void card_wait(void);

/* The launches between these two run as the engine's do: as one CUDA graph, in the card's own
 * memory. Each allocation that their arguments point into is copied there, and back afterwards. It
 * must hold no pointers itself. */
void card_begin_graph(void);
size_t card_run_graph(void); /* gives the number of launches */

#endif
