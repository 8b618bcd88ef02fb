/* The instructions that a warp carries out together. Their layouts are those of CuTe's traits for
 * SM80_16x8x16, SM75_U32x4_LDSM_N and SM90_64x128x16 with Layout_K_SW128_Atom. A device adds a
 * step's products in its own way, so the bits here are not a device's. */
#include <math.h>

#include "base/floats.h"
#include "fibers.h"

void emulated_shuffle(void *const operands[WARP]) {
    for (size_t lane = 0; lane < WARP; lane++) {
        uint32_t *own = operands[lane];
        own[2] = *(const uint32_t *)operands[own[1] % WARP];
    }
}

void emulated_max(void *const operands[WARP]) {
    uint32_t largest = 0;
    for (size_t lane = 0; lane < WARP; lane++)
        if (*(const uint32_t *)operands[lane] > largest)
            largest = *(const uint32_t *)operands[lane];
    for (size_t lane = 0; lane < WARP; lane++)
        ((uint32_t *)operands[lane])[2] = largest;
}

/* Lanes 8i to 8i + 7 bring the rows of matrix i, and four lanes in turn get a row's words. */
void emulated_transpose(void *const operands[WARP]) {
    for (size_t lane = 0; lane < WARP; lane++)
        for (size_t i = 0; i < 4; i++)
            ((uint32_t *)operands[lane])[4 + i] =
                ((const uint32_t *)operands[8 * i + lane / 4])[lane % 4];
}

/* Both are kept as [input][row or column]. */
typedef struct operand {
    float at[16][16];
} operand;

static void put_pair(operand *to, size_t input, size_t line, uint32_t pair, berth_dtype dtype) {
    if (dtype == BERTH_BFLOAT16 || pair == 0) {
        to->at[input][line] = bfloat16_widen((uint16_t)pair);
        to->at[input + 1][line] = bfloat16_widen((uint16_t)(pair >> 16));
    } else {
        to->at[input][line] = float16_widen((uint16_t)pair);
        to->at[input + 1][line] = float16_widen((uint16_t)(pair >> 16));
    }
}

static void gather_a(operand *a, void *const operands[WARP], size_t step) {
    for (size_t lane = 0; lane < WARP; lane++) {
        const emulated_product *own = operands[lane];
        for (size_t i = 0; i < 4; i++)
            put_pair(a, lane % 4 * 2 + i / 2 * 8, lane / 4 + i % 2 * 8, own->a[4 * step + i],
                     own->dtype);
    }
}

typedef float four __attribute__((vector_size(16), aligned(4)));

static void add_step(void *const operands[WARP], size_t run, const operand *a, const operand *b) {
    for (size_t row = 0; row < 8; row++) {
        four sums[2][2] = {0};
        for (size_t input = 0; input < 16; input++)
            for (size_t i = 0; i < 4; i++)
                sums[i / 2][i % 2] +=
                    a->at[input][row + i / 2 * 8] * ((const four *)b->at[input])[i % 2];
        for (size_t place = 0; place < 4; place++) {
            float *own = ((const emulated_product *)operands[4 * row + place])->sums[run];
            for (size_t i = 0; i < 4; i++)
                own[i] += sums[i / 2][place / 2][place % 2 * 2 + i % 2];
        }
    }
}

void emulated_multiply(void *const operands[WARP]) {
    operand a, b;
    gather_a(&a, operands, 0);
    for (size_t lane = 0; lane < WARP; lane++) {
        const emulated_product *own = operands[lane];
        for (size_t i = 0; i < 2; i++)
            put_pair(&b, lane % 4 * 2 + i * 8, lane / 4, own->b[i], own->dtype);
    }
    add_step(operands, 0, &a, &b);
}

/* The device swizzles an address: it flips bits 4 to 6 by bits 7 to 9. */
void emulated_multiply_wide(void *const operands[WARP]) {
    size_t start = (size_t)(((const emulated_product *)operands[0])->lines - emulated.shared);
    emulated_require(start % 1024 == 0 && start + WIDE_TOKENS * LINE_BYTES <= emulated.shared_bytes,
                     "the lines are misplaced");
    emulated_require(emulated.threads % (4 * WARP) == 0, "the warps are not in fours");
    for (size_t step = 0; step < 4; step++) {
        operand a, b;
        gather_a(&a, operands, step);
        for (size_t run = 0; run < WIDE_TOKENS / 8; run++) {
            for (size_t i = 0; i < 64; i++) {
                size_t address = start + step * 32 + run * 1024 + i / 8 * 128 + i % 8 * 4;
                uint32_t pair;
                memcpy(&pair, emulated.shared + (address ^ (address >> 3 & 0x70)), sizeof pair);
                put_pair(&b, i % 8 * 2, i / 8, pair, BERTH_BFLOAT16);
            }
            add_step(operands, run, &a, &b);
        }
    }
}

/* Rounding to odd on the way to a float makes the second rounding give what one would have. */
static uint32_t half_fma(uint32_t a, uint32_t b, uint32_t c) {
    double exact = (double)bfloat16_widen((uint16_t)a) * bfloat16_widen((uint16_t)b) +
                   bfloat16_widen((uint16_t)c);
    float near = (float)exact;
    uint32_t bits = float_bits(near);
    if (near != exact && bits % 2 == 0)
        bits += fabs(exact) > fabsf(near) ? 1 : UINT32_MAX;
    return bfloat16_narrow(float_from_bits(bits));
}

uint32_t emulated_pair_fma(uint32_t a, uint32_t b, uint32_t c) {
    return half_fma(a, b, c) | half_fma(a >> 16, b >> 16, c >> 16) << 16;
}
