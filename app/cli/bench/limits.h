/* Measures this machine's roofline, its peak arithmetic and memory bandwidth, on a given number of
 * threads. */
#ifndef BERTH_CLI_BENCH_LIMITS_H
#define BERTH_CLI_BENCH_LIMITS_H

#include "berth.h"

typedef enum limit {
    LIMIT_FMA,  /* float32 FLOPs per second */
    LIMIT_INT8, /* operations per second, in 8-bit products with 32-bit sums */
    LIMIT_READ, /* bytes per second, from memory */
    LIMIT_COPY  /* bytes per second of memcpy, counted once */
} limit;

/* Set the first two fields, and zero the rest. */
typedef struct limits {
    size_t threads;
    size_t spare_bytes; /* the most that its buffer may take */
    char *memory;       /* mapped by the first measurement that needs it */
    size_t share_bytes; /* of it, for each thread */
} limits;

/* The best of a few short runs, since other work on the machine can only slow a run down. */
berth_status limits_measure(limits *self, limit kind, double *rate, berth_error *error);

void limits_close(limits *self);

/* Sorts the values. */
double median_of(double *values, size_t count);

#endif
