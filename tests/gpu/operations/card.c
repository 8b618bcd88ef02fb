/* A card behind a driver, real or stand-in. */
#include <stdlib.h>
#include <string.h>

#include "card_driver.h"

typedef struct allocation {
    char *host;
    size_t bytes;
    char *twin; /* in the card's memory, once a graph has used it */
    bool is_in_graph;
    struct allocation *next;
} allocation;

static bool is_capturing;
static size_t launches;
static allocation *allocations;

/* Any word that is an address within an allocation is taken for a pointer. */
static void point_to_twins(uintptr_t *words, size_t count) {
    for (allocation *each = allocations; each; each = each->next)
        for (size_t i = 0; i < count; i++) {
            size_t offset = words[i] - (uintptr_t)each->host;
            if (offset >= each->bytes)
                continue;
            if (!each->twin)
                each->twin = card_take(each->bytes, true);
            each->is_in_graph = true;
            words[i] = (uintptr_t)each->twin + offset;
        }
}

static void launch(void *context, const gpu_launch *work) {
    (void)context;
    uintptr_t argument[4096 / sizeof(uintptr_t)]; /* the most that a kernel takes */
    gpu_launch changed = *work;
    changed.argument = memcpy(argument, work->argument, work->argument_bytes);
    launches++;
    if (is_capturing)
        point_to_twins(argument, work->argument_bytes / sizeof *argument);
    card_launch(&changed);
}

gpu_queue card_open(void) {
    gpu_queue queue = card_start();
    queue.launch = launch;
    return queue;
}

/* Not managed memory, which can hang a card that other processes have filled. */
void *card_allocate(size_t bytes) {
    allocation *made = malloc(sizeof *made);
    if (!made)
        abort();
    *made = (allocation){card_take(bytes, false), bytes, .next = allocations};
    allocations = made;
    return made->host;
}

void card_free(void *memory) {
    allocation **link = &allocations;
    while ((*link)->host != memory)
        link = &(*link)->next;
    allocation *gone = *link;
    *link = gone->next;
    if (gone->twin)
        card_give_back(gone->twin, gone->bytes, true);
    card_give_back(memory, gone->bytes, false);
    free(gone);
}

void card_begin_graph(void) {
    card_begin_capture();
    is_capturing = true;
    launches = 0;
}

static void copy_twins(bool to_card) {
    for (allocation *each = allocations; each; each = each->next) {
        if (each->is_in_graph)
            card_copy(to_card ? each->twin : each->host, to_card ? each->host : each->twin,
                      each->bytes);
        each->is_in_graph &= to_card;
    }
}

size_t card_run_graph(void) {
    is_capturing = false;
    card_end_capture();
    copy_twins(true);
    card_replay();
    copy_twins(false);
    card_wait();
    return launches;
}
