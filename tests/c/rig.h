/* A tiny model, on one rank or three, whose allocations and reads the linker sends through
 * tripwires, to be counted or failed. */
#ifndef BERTH_TESTS_C_RIG_H
#define BERTH_TESTS_C_RIG_H

#include "testing.h"

#include <stdatomic.h>

#include "berth.h"

typedef struct tripwire {
    atomic_size_t passed, at;
    int error;
    void (*instead)(void);        /* if there is one, it is called and nothing fails */
    void (*_Atomic always)(void); /* called at every pass, if there is one */
} tripwire;

extern tripwire allocations, reads;

/* Counts from 0 again, and trips at `index`: never, for SIZE_MAX. */
void arm(tripwire *wire, size_t index);

enum { LAYERS = 2, EXPERTS = 6, SLOTS = 9, RANKS = 3 };

/* For dummy weights, in a folder that holds only the config. */
extern berth_options options;

int write_config(void **state);
int remove_config(void **state);
int start_ranks(void **state);
int stop_ranks(void **state);

berth_report report_of(berth_engine *engine);

#define ALONE_AND_ON_RANKS(test)                                                                   \
    cmocka_unit_test(test), cmocka_unit_test_setup_teardown(test, start_ranks, stop_ranks)

#endif
