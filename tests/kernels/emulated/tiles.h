/* The AMX intrinsics that the kernels use. They stop the program where the processor would fault.
 */
#ifndef BERTH_TESTS_EMULATED_TILES_H
#define BERTH_TESTS_EMULATED_TILES_H

#include <stddef.h>

void emulate_tile_config(const void *config);
void emulate_tile_release(void);
void emulate_tile_zero(int tile);
void emulate_tile_load(int tile, const void *from, size_t stride);
void emulate_tile_store(int tile, void *to, size_t stride);
void emulate_tile_dot_bytes(int sums, int a, int b);
void emulate_tile_dot_bfloat16(int sums, int a, int b);

/* NOLINTBEGIN(bugprone-reserved-identifier) */
#define _tile_loadconfig emulate_tile_config
#define _tile_release emulate_tile_release
#define _tile_zero emulate_tile_zero
#define _tile_loadd emulate_tile_load
#define _tile_stream_loadd emulate_tile_load
#define _tile_stored emulate_tile_store
#define _tile_dpbssd emulate_tile_dot_bytes
#define _tile_dpbf16ps emulate_tile_dot_bfloat16
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
