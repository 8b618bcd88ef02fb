/* AMD's card, through Berth's own host calls, since a build has no HIP to link with. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/gpu/vendor/host.h"
#include "card_driver.h"

static gpu *card;
static gpu_properties properties;
static gpu_stream *stream;
static gpu_graph *graph;
static berth_error error = {.message = "out of memory"};

static void require(bool holds) {
    if ((!card || vendor_health(card, &error) == BERTH_OK) && holds)
        return;
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

gpu_queue card_start(void) {
    require(vendor_open(BERTH_ROCM, 0, &card, &properties, &error) == BERTH_OK &&
            vendor_load_kernels(card, &error) == BERTH_OK);
    stream = vendor_create_stream(card);
    return (gpu_queue){.sm_count = properties.sm_count,
                       .shared_bytes = properties.shared_bytes,
                       .vendor = GPU_AMD};
}

void card_launch(const gpu_launch *work) {
    vendor_launch(card, stream, work);
}

void *card_take(size_t bytes, bool on_card) {
    size_t pages = round_up(bytes, properties.page_bytes);
    char *memory = on_card ? vendor_reserve(card, pages) : vendor_allocate_host(card, bytes);
    require(memory && (!on_card || vendor_map(card, memory, pages)));
    return memory;
}

void card_give_back(void *memory, size_t bytes, bool on_card) {
    if (!on_card) {
        vendor_free_host(card, memory);
        return;
    }
    vendor_unmap(card, memory, round_up(bytes, properties.page_bytes));
    vendor_unreserve(card, memory, round_up(bytes, properties.page_bytes));
}

void card_copy(void *to, const void *from, size_t bytes) {
    vendor_copy(card, stream, to, from, bytes);
}

void card_wait(void) {
    vendor_wait(card, stream);
    require(true);
}

void card_begin_capture(void) {
    vendor_begin_graph(card, stream);
}

void card_end_capture(void) {
    graph = vendor_end_graph(card, stream);
}

void card_replay(void) {
    vendor_run_graph(card, stream, graph);
    card_wait();
    vendor_destroy_graph(card, graph);
}
