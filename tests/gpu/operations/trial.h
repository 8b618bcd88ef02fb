/* What the cases share: seeded draws, memory, both back ends, and the count of failures. */
#ifndef BERTH_TESTS_GPU_OPERATIONS_TRIAL_H
#define BERTH_TESTS_GPU_OPERATIONS_TRIAL_H

#include <math.h>

#include "base/floats.h"
#include "card.h"

enum { MOST_BLOCKS = 4096, MOST_POSITIONS = 8192 };

typedef struct trial {
    bool large; /* also the shapes of a real model */
    backend cpu;
    pool *threads;
    gpu_queue queue;
    size_t checks, failures;

    /* The case in hand. */
    char name[160];
    uint64_t draws;
    void *blocks[MOST_BLOCKS];
    size_t block_count;
    batch input;
    char *workspace;
    size_t workspace_bytes;
    size_t launches; /* of the last run on the card */
} trial;

/* Ends the last case, and starts one whose batch has room for `rows`. Its name is its seed. */
__attribute__((format(printf, 3, 4))) void begin(trial *self, size_t rows, const char *name, ...);
void end_case(trial *self);

/* Reports a failure, and goes on. */
__attribute__((format(printf, 3, 4))) bool expect(trial *self, bool holds, const char *what, ...);

size_t pick(trial *self, size_t least, size_t most);
/* From -1 to 1. */
float random_value(trial *self, berth_dtype dtype);
uint32_t *random_order(trial *self, size_t count);

void *zeros(trial *self, size_t bytes);
void *copy_of(trial *self, const void *data, size_t bytes);

/* Full of NaN, which spoils any result that reads what was never written. */
activations blank_rows(trial *self, size_t rows, size_t width);
activations random_rows(trial *self, size_t rows, size_t width, berth_dtype dtype);
activations copy_rows(trial *self, activations from, size_t rows);

static inline activations from_row(activations rows, size_t first) {
    return (activations){rows.data + first * rows.stride, rows.stride};
}

/* A card's experts give bfloat16. These convert rows in place, and leave blank values blank. */
void widen_outputs(activations rows, size_t count);
void narrow_outputs(activations rows, size_t count);

double root_mean_square(const float *values, size_t count);

/* Each is within its own bound. Where that is NaN, it has the same bits. */
void expect_within(trial *self, activations found, activations expected, activations bounds,
                   size_t rows, size_t width, const char *what);
/* Each is within `tolerance` times the sum of its own size and the root mean square of its row. */
void expect_close(trial *self, activations found, activations expected, size_t rows, size_t width,
                  double tolerance, const char *what);
void expect_same(trial *self, activations found, activations expected, size_t rows, size_t width,
                 const char *what);

/* Which kernels run depends on all of these. */
typedef struct setting {
    uint32_t bucket;
    uint32_t sm_count, shared_bytes; /* 0 for the card's own */
    uint32_t logits;                 /* the bucket's, or 0 for all of its rows */
} setting;

/* Both use the trial's batch as it is. */
void run_on_cpu(trial *self, const op *ops, size_t count);
void run_on_card(trial *self, const op *ops, size_t count, setting how);

/* The same weights for each side. The CPU's are the card's, rounded to bfloat16. */
typedef struct twin_matrix {
    matrix cpu, card;
} twin_matrix;

/* The first of `count`, which are `stride` bytes apart on both sides. */
twin_matrix random_matrix(trial *self, size_t rows, size_t columns, weight_format format,
                          size_t count, size_t stride);
size_t slot_stride(const trial *self, size_t rows, size_t columns);

/* bounds.c: how far a card may be from the CPU in one output of `job`, which the CPU has run. */
activations linear_bounds(trial *self, const linear_op *job, size_t output, size_t rows);

typedef struct named_format {
    const char *name;
    weight_format format;
} named_format;

enum { FORMAT_COUNT = 10 };
extern const named_format formats[FORMAT_COUNT];

void try_weights(trial *self);
void try_linear(trial *self);
void try_experts(trial *self);
void try_attention(trial *self);
void try_latent(trial *self);
void try_recurrent(trial *self);
void try_rows(trial *self);
void try_draws(trial *self);
void try_graphs(trial *self);
void try_dispatch(trial *self);

#endif
