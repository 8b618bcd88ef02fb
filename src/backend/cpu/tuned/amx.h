/* Matmul on Intel AMX. Only a set with HAS_AMX has these. A block of a panel is already an AMX B
 * tile, in bfloat16 and in int8, so the weights need no other layout. */
#ifndef BERTH_BACKEND_CPU_TUNED_AMX_H
#define BERTH_BACKEND_CPU_TUNED_AMX_H

#include <stdalign.h>

#include "backend/cpu/tuned/quantized.h"
#include "backend/cpu/tuned/walk.h"

enum { AMX_ROWS = 16, AMX_REGISTERS = 8 };

/* The operand of ldtilecfg. */
typedef struct tile_shapes {
    alignas(CACHE_LINE) uint8_t palette; /* 1 */
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_shapes;

/* GCC's tile intrinsics don't tell it which memory they touch. */
#define FENCE(address) __asm__ volatile("" : : "r"(address) : "memory")

/* It also zeroes every tile register. */
void DOTTED(amx_configure)(const tile_shapes *shapes);

/* One block of one token, in bfloat16. */
typedef struct rounded_block {
    uint16_t values[BLOCK];
} rounded_block;

/* Rounds a row, times `scale` and `weights` if there are any, into every `stride`th block. */
void DOTTED(amx_round_input)(rounded_block *to, size_t stride, const float *row, size_t count,
                             rms_norm norm, float scale);

/* `input` is [blocks][tokens]. `next` is the output tile that will be read after this one. */
void DOTTED(amx_multiply)(const matrix *weights, const char *out_tile, const char *next,
                          const rounded_block *input, size_t tokens, float (*sums)[OUT_TILE]);

/* Adds the products of an output tile, which `at` starts on, for at least AMX_ROWS tokens. `input`
 * is [blocks][tokens]. Integer sums are exact, so the bits are those of the other kernels. */
void DOTTED(amx_add_integers)(weight_format format, walk at, size_t blocks,
                              const input_block *input, size_t tokens, float (*sums)[OUT_TILE]);

#endif
