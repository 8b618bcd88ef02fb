/* Transfers of device memory between ranks, for the expert-parallel all-to-all and for moving
 * experts. They go by NCCL's send and receive if every rank has NCCL and a GPU to itself, and
 * otherwise through a pinned buffer and the ranks' own exchange, such as MPI. */
#include <stdlib.h>
#include <string.h>

#include "backend/gpu/device.h"
#include "base/error.h"

static const size_t buffer_bytes = 8 * MIB; /* each way */
/* Times the ranks' timeout, since NCCL's first start reads large libraries. */
static const double joining_patience = 10;

typedef struct handshake {
    char identity[sizeof((gpu_properties){0}.identity)];
    network_key key; /* only rank 0's is used */
    bool able;
} handshake;

berth_status gpu_all_gather(device_state *self, const rank_link *link, void *all, size_t bytes,
                            berth_error *error) {
    size_t own = link->table.rank, count = link->table.count, others = 0;
    berth_transfer *sends = self->pieces, *receives = sends + count;
    for (size_t rank = 0; rank < count; rank++) {
        if (rank == own)
            continue;
        sends[others] = (berth_transfer){rank, (char *)all + own * bytes, bytes};
        receives[others++] = (berth_transfer){rank, (char *)all + rank * bytes, bytes};
    }
    return link_exchange(link, sends, others, receives, others, error);
}

static rank_link joining_link(const device_state *self) {
    rank_link link = *self->link;
    link.seconds *= joining_patience;
    return link;
}

/* All-gathers the handshakes, and leaves in `able` whether every rank is. */
static berth_status shake_hands(device_state *self, handshake *all, bool *able,
                                berth_error *error) {
    rank_link link = joining_link(self);
    all[link.table.rank].able = *able;
    TRY(gpu_all_gather(self, &link, all, sizeof *all, error));
    for (size_t rank = 0; rank < link.table.count; rank++)
        *able &= all[rank].able;
    return BERTH_OK;
}

static bool any_share_a_gpu(const handshake *all, size_t count) {
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < i; j++)
            if (memcmp(all[i].identity, all[j].identity, sizeof all->identity) == 0)
                return true;
    return false;
}

/* NCCL connects a pair of ranks at their first transfer, and blocks the host with no time limit. So
 * that is done here, when every rank has just answered. */
static void connect_all_pairs(device_state *self) {
    size_t count = self->link->table.count, others = 0;
    berth_transfer *sends = self->pieces, *receives = sends + count;
    char *room = self->device_buffers.base;
    for (size_t rank = 0; rank < count; rank++) {
        if (rank == self->link->table.rank)
            continue;
        sends[others] = (berth_transfer){rank, room, 64};
        receives[others++] = (berth_transfer){rank, room + 64 * (rank + 1), 64};
    }
    rank_link link = joining_link(self);
    network_exchange(self->network, main_stream(self)->handle, sends, others, receives, others);
    network_wait(self->network, self->main.handle, NULL, &link);
}

/* All ranks agree after each stage, since one that went on alone would wait for ever. */
static berth_status join_network(device_state *self, handshake *all, gpu_network **network,
                                 bool *able, berth_error *error) {
    size_t own = self->link->table.rank, count = self->link->table.count;
    memcpy(all[own].identity, self->properties.identity, sizeof all->identity);
    TRY(shake_hands(self, all, able, error));
    *able = !any_share_a_gpu(all, count);
    if (!*able)
        return BERTH_OK;
    *network = network_load(self->card);
    *able = *network && (own > 0 || network_make_key(*network, &all[0].key));
    TRY(shake_hands(self, all, able, error));
    if (!*able)
        return BERTH_OK;
    *able = network_join(*network, &all[0].key, own, count);
    return shake_hands(self, all, able, error);
}

berth_status gpu_exchange_create(device_state *self, berth_error *error) {
    if (self->link->table.count == 1)
        return BERTH_OK;
    self->pieces = calloc(2 * self->link->table.count, sizeof *self->pieces);
    self->exchange_buffer = vendor_allocate_host(self->card, 2 * buffer_bytes);
    TRY(vendor_health(self->card, error));
    return self->pieces && self->exchange_buffer ? BERTH_OK : fail_memory(error, "pinned buffers");
}

void gpu_exchange_destroy(device_state *self) {
    main_shut_down(self);
    vendor_destroy_stream(self->card, self->side);
    vendor_free_host(self->card, self->exchange_buffer);
    free(self->pieces);
}

berth_status gpu_connect(backend *self, berth_error *error) {
    device_state *state = self->state;
    handshake *all = memset(state->exchange_buffer, 0, state->link->table.count * sizeof *all);
    bool able = true;
    gpu_network *network = NULL;
    berth_status status = join_network(state, all, &network, &able, error);
    if (status != BERTH_OK || !able) {
        network_close(network);
        return status;
    }
    self->transport = "nccl";
    state->network = network;
    state->side = vendor_create_stream(state->card);
    connect_all_pairs(state);
    return BERTH_OK;
}

/* The part from `at` on of each transfer that is so long, with a place for it in `room`. */
static size_t cut_pieces(const berth_transfer *whole, size_t count, size_t at, size_t most,
                         char *room, berth_transfer *pieces) {
    size_t made = 0;
    for (const berth_transfer *each = whole; each < whole + count; each++)
        if (each->bytes > at) {
            pieces[made] =
                (berth_transfer){each->rank, room + made * most, size_min(most, each->bytes - at)};
            made++;
        }
    return made;
}

/* Both ends cut a transfer at the same places, so its pieces meet in the same round. */
static berth_status exchange_by_host(const backend *self, const berth_transfer *sends,
                                     size_t send_count, const berth_transfer *receives,
                                     size_t receive_count, berth_error *error) {
    device_state *state = self->state;
    size_t ranks = state->link->table.count, most = buffer_bytes / (ranks - 1) / 64 * 64;
    berth_transfer *out = state->pieces, *in = out + ranks;
    for (size_t at = 0;; at += most) {
        size_t leaving = cut_pieces(sends, send_count, at, most, state->exchange_buffer, out);
        size_t coming = cut_pieces(receives, receive_count, at, most,
                                   state->exchange_buffer + buffer_bytes, in);
        if (leaving + coming == 0)
            return BERTH_OK;
        for (size_t i = 0, piece = 0; i < send_count; i++) {
            if (sends[i].bytes <= at)
                continue;
            char *address = (char *)sends[i].data + at, *saved = saved_bytes(state, address);
            if (saved)
                out[piece].data = saved;
            else
                vendor_copy(state->card, main_stream(state)->handle, out[piece].data, address,
                            out[piece].bytes);
            piece++;
        }
        TRY(gpu_wait(self, error));
        TRY(link_exchange(state->link, out, leaving, in, coming, error));
        for (size_t i = 0, piece = 0; i < receive_count; i++) {
            if (receives[i].bytes <= at)
                continue;
            vendor_copy(state->card, main_stream(state)->handle, (char *)receives[i].data + at,
                        in[piece].data, in[piece].bytes);
            piece++;
        }
    }
}

/* Weights that are offloaded can't go by NCCL. All ranks offload together, so they choose alike. */
berth_status gpu_exchange(const backend *self, const rank_link *link, const berth_transfer *sends,
                          size_t send_count, berth_transfer *receives, size_t receive_count,
                          berth_error *error) {
    (void)link;
    device_state *state = self->state;
    if (!state->network || state->saved)
        return exchange_by_host(self, sends, send_count, receives, receive_count, error);
    network_exchange(state->network, main_stream(state)->handle, sends, send_count, receives,
                     receive_count);
    return vendor_health(state->card, error);
}
