/* Passes bytes round a ring of all the GPUs that there are, by NCCL: at once, and from a CUDA
 * graph. One GPU sends to itself, so this runs where an engine of two ranks would not use NCCL at
 * all. With the argument `rocm` the GPUs are AMD's, and the library RCCL. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "backend/gpu/vendor/host.h"
#include "base/error.h"
#include "base/random.h"

enum { MOST_GPUS = 64, WORDS = 300007 };

typedef struct member {
    pthread_t thread;
    size_t rank, count;
    gpu *card;
    gpu_properties properties;
    gpu_network *network;
    const network_key *key;
    berth_error error;
} member;

static void pass_round(member *self, char *memory, uint64_t *host, bool is_captured) {
    size_t bytes = WORDS * sizeof *host, before = (self->rank + self->count - 1) % self->count;
    for (size_t i = 0; i < WORDS; i++)
        host[i] = random_at(self->rank, i + is_captured);
    gpu_stream *stream = vendor_create_stream(self->card);
    vendor_copy(self->card, stream, memory, host, bytes);
    if (is_captured)
        vendor_begin_graph(self->card, stream);
    network_exchange(self->network, stream,
                     &(berth_transfer){(self->rank + 1) % self->count, memory, bytes}, 1,
                     &(berth_transfer){before, memory + bytes, bytes}, 1);
    if (is_captured) { /* destroyed while it is queued, as when an engine gives up on a rank */
        gpu_graph *graph = vendor_end_graph(self->card, stream);
        vendor_run_graph(self->card, stream, graph);
        vendor_destroy_graph(self->card, graph);
    }
    vendor_copy(self->card, stream, host + WORDS, memory + bytes, bytes);
    if (!network_wait(self->network, stream, NULL, &(rank_link){.seconds = 60})) {
        network_close(self->network);
        self->network = NULL;
    }
    vendor_destroy_stream(self->card, stream);
    for (size_t i = 0; i < WORDS && vendor_health(self->card, &self->error) == BERTH_OK; i++)
        if (host[WORDS + i] != random_at(before, i + is_captured)) {
            error_set(&self->error, BERTH_CONFLICT, "word %zu came wrong", i);
            return;
        }
}

static void *take_part(void *argument) {
    member *self = argument;
    size_t bytes = round_up(2 * WORDS * sizeof(uint64_t), self->properties.page_bytes);
    char *memory = vendor_reserve(self->card, bytes),
         *host = vendor_allocate_host(self->card, bytes);
    bool mapped = memory && vendor_map(self->card, memory, bytes);
    if (network_join(self->network, self->key, self->rank, self->count) && mapped && host)
        for (int is_captured = 0; is_captured < 2 && self->network; is_captured++)
            pass_round(self, memory, (uint64_t *)host, is_captured);
    else
        error_set(&self->error, BERTH_UNSUPPORTED, "it has no memory, or can't join the others");
    if (mapped)
        vendor_unmap(self->card, memory, bytes);
    vendor_unreserve(self->card, memory, bytes);
    vendor_free_host(self->card, host);
    return NULL;
}

static berth_status run_ring(berth_device device, member *ring, berth_error *error) {
    network_key key;
    size_t count = 1;
    for (size_t rank = 0; rank < count; rank++) {
        TRY(vendor_open(device, rank, &ring[rank].card, &ring[rank].properties, error));
        count = size_min(ring[rank].properties.count, MOST_GPUS);
        if (!(ring[rank].network = network_load(ring[rank].card)))
            return fail(error, BERTH_UNSUPPORTED, "NCCL can't be loaded");
    }
    if (!network_make_key(ring->network, &key))
        return fail(error, BERTH_UNSUPPORTED, "NCCL can't make a key");
    for (size_t rank = 0; rank < count; rank++) {
        ring[rank].rank = rank;
        ring[rank].count = count;
        ring[rank].key = &key;
        pthread_create(&ring[rank].thread, NULL, take_part, &ring[rank]);
    }
    berth_status status = BERTH_OK;
    for (size_t rank = 0; rank < count; rank++) {
        pthread_join(ring[rank].thread, NULL);
        if (ring[rank].error.status != BERTH_OK)
            status =
                fail(error, ring[rank].error.status, "GPU %zu: %s", rank, ring[rank].error.message);
    }
    return status;
}

int main(int count, char **arguments) {
    berth_device device = count > 1 && strcmp(arguments[1], "rocm") == 0 ? BERTH_ROCM : BERTH_CUDA;
    static member ring[MOST_GPUS];
    berth_error error;
    berth_status status = run_ring(device, ring, &error);
    for (size_t rank = 0; rank < MOST_GPUS; rank++) {
        network_close(ring[rank].network);
        vendor_close(ring[rank].card);
    }
    if (status == BERTH_OK)
        printf("The bytes went round %zu GPU%s\n", ring->count, ring->count == 1 ? "" : "s");
    else
        printf("FAILED: %s\n", error.message);
    return status != BERTH_OK;
}
