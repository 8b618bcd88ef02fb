/* A stand-in for NVIDIA's driver, built as libcuda.so.1, which runs kernels on the PTX
 * interpreter. It proves the logic of Berth's GPU back end, and nothing about a device's speed.
 *
 * It is as unhelpful as the real one may be. Queued work waits until someone waits for it. New
 * memory is poisoned. The host can't touch device memory, and nothing can touch an address that is
 * not mapped. A call that breaks one of the driver's rules aborts the program, with a
 * message, and so does a kernel's fault. */
#ifndef BERTH_TESTS_GPU_DRIVER_FAKE_H
#define BERTH_TESTS_GPU_DRIVER_FAKE_H

#include <stdbool.h>
#include <stddef.h>

enum { MOST_FAKE_GPUS = 8 };

/* The name of what the stand-in for HIP leaves mapped; see hip.c. */
#define FAKE_KEPT_MEMORY "kept-gpu-memory"

/* A program that can't set these has FAKE_GPUS, FAKE_GPU_MIB and FAKE_CARD in its environment.
 * FAKE_KERNELS there names another folder than the build's to take the PTX from. */
typedef struct fake_machine {
    size_t gpus, gpu_bytes;
    const char *card;      /* a name from cards.c; default: an H100 */
    size_t driver_version; /* as CUDA or HIP gives it; default: a recent one */
} fake_machine;

typedef struct fake_counts {
    /* Now. */
    size_t mapped_bytes[MOST_FAKE_GPUS];
    size_t objects; /* of every kind that must be given back */
    /* So far. */
    size_t calls, failures;
    size_t graphs_made, graph_runs, early_launches, waits;
    size_t bytes_to_device, bytes_to_host, bytes_by_network;
    /* Calls that start threads with signals unblocked, so that those would take the program's
     * signals. */
    size_t unmasked_thread_starts;
    size_t graph_runs_ahead;          /* queued while another had yet to run */
    size_t modules_compiled;          /* from PTX, for lack of machine code that suits the card */
    size_t launches_beside_transfers; /* that need not wait for a transfer on another stream */
    /* With no time limit. Streams share the card's queues, so such a wait may never end if the
     * transfer's other rank is lost. */
    size_t waits_beside_transfers;
} fake_counts;

typedef enum fake_trouble {
    TROUBLE_NONE,
    TROUBLE_NO_MEMORY,    /* one call, counting only those that take memory */
    TROUBLE_OLD_COMPILER, /* one call, as when the PTX is of a later minor version than the driver
                           */
    TROUBLE_ONCE,         /* one call */
    TROUBLE_FOR_GOOD,     /* one call and all after it, as after a fault in a kernel */
    TROUBLE_NETWORK_DOWN  /* no call, but no transfer between ranks ends */
} fake_trouble;

void fake_set_machine(const fake_machine *machine);
void fake_get_counts(fake_counts *counts);

/* Starts after `spared` more calls, counting only those to `name` unless that is NULL. Changing the
 * thread's context never fails. A call that frees something does so even as it fails, so that what
 * is left over is the caller's leak. */
void fake_set_trouble(fake_trouble kind, const char *name, size_t spared);

/* As a trainer's tensor: device memory, whose values come by a copy that is still queued. `values`
 * must last until it is freed. */
void *fake_tensor(const void *values, size_t bytes, size_t gpu);
void fake_free_tensor(void *address);

#endif
