/* A card that runs the sources of AMD's kernels on the host; see waves.h. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "card.h"
#include "waves.h"

static size_t launches;

static void require(bool holds, const char *fault) {
    if (holds)
        return;
    fprintf(stderr, "%s\n", fault);
    exit(1);
}

static void launch(void *context, const gpu_launch *work) {
    (void)context;
    const waves_kernel *kernel = waves_find_kernel(gpu_kernel_name(work->kernel));
    require(kernel && gpu_has_kernel(GPU_AMD, work->kernel), "a launch is of NVIDIA's kernel");
    require(kernel->argument_bytes == work->argument_bytes, "an argument has another size");
    waves_launch(kernel, work->blocks, work->threads, work->shared_bytes, work->argument);
    launches++;
}

gpu_queue card_open(void) {
    return (gpu_queue){launch, .sm_count = 12, .shared_bytes = CDNA_SHARED_BYTES,
                       .vendor = GPU_AMD};
}

typedef struct mapping {
    _Alignas(VEC_BYTES) char *start;
    size_t bytes;
} mapping;

/* It ends at a page that nothing may touch, and its mapping is noted just before it. */
void *card_allocate(size_t bytes) {
    size_t page = (size_t)getpagesize(), used = sizeof(mapping) + round_up(bytes, VEC_BYTES);
    size_t open = round_up(used, page);
    char *start =
        mmap(NULL, open + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(start != MAP_FAILED && mprotect(start + open, page, PROT_NONE) == 0, "out of memory");
    mapping *note = (mapping *)(start + open - used);
    *note = (mapping){start, open + page};
    return note + 1;
}

void card_free(void *memory) {
    mapping note = ((mapping *)memory)[-1];
    munmap(note.start, note.bytes);
}

void card_wait(void) {
}

void card_begin_graph(void) {
    launches = 0;
}

size_t card_run_graph(void) {
    return launches;
}
