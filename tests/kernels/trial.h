/* What the conformance tests share: seeded draws, an arena, and the sets under test. */
#ifndef BERTH_TESTS_KERNELS_TRIAL_H
#define BERTH_TESTS_KERNELS_TRIAL_H

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cpu/kernels.h"
#include "base/random.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)0)
#endif

enum { MAX_SETS = 8, MAX_COLUMNS = 700, ARENA_BYTES = 16 << 20 };

typedef struct trial {
    uint64_t draws;
    char *arena;
    size_t used;
    void *workspace;
    const kernel_set *sets[MAX_SETS]; /* the reference is first */
    uint64_t hashes[MAX_SETS];
    size_t set_count;
    const kernel_set *rounding[MAX_SETS]; /* the sets whose bits differ on bfloat16 weights */
    size_t rounding_count;
} trial;

static inline void require(const trial *self, bool holds, const char *who, const char *what) {
    if (holds)
        return;
    fprintf(stderr, "%s: %s, after %llu draws\n", who, what, (unsigned long long)self->draws);
    exit(1);
}

static inline size_t pick(trial *self, size_t least, size_t most) {
    require(self, least <= most && most < UINT32_MAX, "the test", "an empty range");
    return least + random_at(1, self->draws++) % (most - least + 1);
}

static inline berth_dtype pick_dtype(trial *self) {
    return (berth_dtype)pick(self, BERTH_BFLOAT16, BERTH_FLOAT32);
}

/* Filled with NaN, which spoils any result that reads what was never written. ASan sees an access
 * that strays into the gap behind it. */
static inline void *room_for(trial *self, size_t bytes) {
    enum { GAP = 256 };
    char *start = self->arena + carve(&self->used, bytes + GAP);
    require(self, self->used <= ARENA_BYTES, "the test", "out of room");
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    ASAN_POISON_MEMORY_REGION(start + bytes, GAP);
    return memset(start, 0xff, bytes);
}

static inline void randomise(trial *self, float *values, size_t count, berth_dtype dtype) {
    for (size_t i = 0; i < count; i++) {
        float rounded = 0;
        float_store(&rounded, dtype, 0, (float)pick(self, 0, 2000000) * 1e-6F - 1);
        values[i] = float_load(&rounded, dtype, 0);
    }
}

static inline float *random_floats(trial *self, size_t count, berth_dtype dtype) {
    float *values = room_for(self, count * sizeof *values);
    randomise(self, values, count, dtype);
    return values;
}

static inline activations random_rows(trial *self, size_t rows, size_t width) {
    size_t stride = round_up(width, WIDTH_MULTIPLE);
    activations made = {room_for(self, rows * stride * sizeof(float)), stride};
    for (size_t row = 0; row < rows; row++)
        randomise(self, row_of(made, NULL, row), width, BERTH_FLOAT32);
    return made;
}

/* Processors differ in the sign and payload that they give a NaN. */
static inline uint32_t plain_bits(float value) {
    return isnan(value) ? UINT32_MAX : float_bits(value);
}

/* Returns a hash of the output. */
static inline uint64_t require_same(const trial *self, const kernel_set *set, activations output,
                                    const float *expected, size_t rows, size_t width) {
    uint64_t hash = 0;
    for (size_t at = 0; at < rows * output.stride; at++) {
        if (at % output.stride >= width)
            continue;
        require(self, plain_bits(output.data[at]) == plain_bits(expected[at]), set->name,
                "differs from the reference");
        hash = random_at(hash, plain_bits(output.data[at]));
    }
    return hash;
}

static inline void record(trial *self, size_t set, activations output, const float *expected,
                          size_t rows, size_t width) {
    uint64_t hash = require_same(self, self->sets[set], output, expected, rows, width);
    self->hashes[set] = random_at(self->hashes[set], hash);
}

static inline void require_close(const trial *self, float found, double expected,
                                 const char *what) {
    require(self, fabs(found - expected) <= 2e-4 * (1 + fabs(expected)), "reference", what);
}

/* A packed matrix, and its weights as [rows][columns]. */
typedef struct known_matrix {
    matrix packed;
    float *plain;
} known_matrix;

/* These check how a matrix is written and read as they make it. `extreme` asks for rows of the
 * lowest and the highest code. */
known_matrix random_matrix(trial *self, size_t rows, size_t columns, weight_codes codes,
                           bool extreme);
known_matrix random_fp4_matrix(trial *self, size_t rows, size_t columns, weight_codes codes,
                               bool extreme);
/* Packs the values, once the set has refused them with a NaN or an infinity at `spot`. */
void *pack_with(trial *self, const kernel_set *set, const matrix *shape, const float *plain,
                berth_dtype dtype, size_t spot);

void try_minifloats(trial *self);
void try_quantizing(trial *self, size_t round);
void try_quantizing_fp4(trial *self, size_t round);
void try_rounding_set(trial *self, const kernel_set *set, size_t tokens);
void try_matmul(trial *self, size_t round, size_t tokens);
void try_attention(trial *self, size_t round);
void try_shared_prefixes(trial *self, size_t round);
void try_latent_attention(trial *self, size_t round);
void try_absorb(trial *self, size_t round);
void try_scores(trial *self, size_t round);
void try_conv(trial *self, size_t round);
void try_recurrence(trial *self, size_t round);

#endif
