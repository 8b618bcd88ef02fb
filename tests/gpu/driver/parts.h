/* What the stand-in's files share. One lock covers all of it. */
#ifndef BERTH_TESTS_GPU_DRIVER_PARTS_H
#define BERTH_TESTS_GPU_DRIVER_PARTS_H

#include <cuda.h>

#include "fake.h"
#include "ptx.h"

typedef struct card {
    const char *name;
    unsigned capability; /* such as 90 */
    unsigned sm_count, shared_kib;
    ptx_tensor_cores tensor_cores;
    unsigned chip_number; /* of AMD's cards, as in a code object's header */
    const char *chip;
} card;

/* cards.c. NULL names the default. */
const card *card_named(const char *name);

extern fake_machine machine;
extern const card *model;
extern fake_counts counts;

int driver_version(void);

void lock(void);
void unlock(void);
_Noreturn void break_rule(const char *rule);
#define require(kept, rule) ((kept) ? (void)0 : break_rule(rule))

/* The GPU whose context is current on this thread. There must be one, unless the card is AMD's,
 * which has the thread's device instead. */
int current_gpu(void);
int *thread_device(void);
CUcontext context_of_gpu(int gpu);
int gpu_of_context(CUcontext context);

/* For a call that would start threads, which inherit the caller's mask of signals. */
void note_threads(void);

bool network_is_down(void);

/* Every call that can fail starts with `enter`, which locks, and says whether it is to fail. */
#define enter(takes_memory) enter_call(__func__, takes_memory)
CUresult enter_call(const char *name, bool takes_memory);
CUresult leave(CUresult result);

#define ENTER_OR_FAIL(takes_memory)                                                                \
    do {                                                                                           \
        CUresult fate_ = enter(takes_memory);                                                      \
        if (fate_ != CUDA_SUCCESS)                                                                 \
            return leave(fate_);                                                                   \
    } while (0)

/* Counted among the objects. */
void *make_object(size_t bytes);
void free_object(void *object);

static inline char *as_pointer(CUdeviceptr address) {
    return (char *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* ---- memory.c ---- */

typedef enum place { PAGEABLE, PINNED, DEVICE } place;

/* Requires that device memory is mapped, and pinned memory pinned, all the way. */
place place_of(const void *address, size_t bytes);
/* The GPU whose memory it is, or -2 as the driver says of the host's. */
int gpu_of(const void *address);
void open_device_memory(bool open);
ptx_find_buffer find_buffer;
/* Counts the registrations of the mapping at `address`. While there are any, it can't be unmapped.
 */
void register_mapping(const void *address, int change);

/* ---- modules.c ---- */

struct CUfunc_st {
    const void *kernel; /* a ptx_function, or a waves_kernel */
    size_t argument_bytes;
    void (*run)(const ptx_launch *launch);
    int gpu, shared_bytes, registers;
};

/* ---- streams.c ---- */

/* Queues work that depends on other streams. `advance` is called until it gives true; `context` is
 * then freed. With `dropped` it must. */
void queue_callback(CUstream stream, bool (*advance)(void *context, bool dropped), void *context);

void queue_copy(CUstream stream, void *to, const void *from, size_t bytes);
void finish_gpu(int gpu);

/* ---- graphs.c ---- */

/* Another library's part of a graph. It is destroyed with the last graph that holds it. */
typedef struct graph_node {
    void (*launch)(struct graph_node *self, CUstream stream);
    void (*destroy)(struct graph_node *self);
    size_t holders;
} graph_node;

bool is_capturing(CUstream stream);
void capture_node(CUstream stream, graph_node *node);

#endif
