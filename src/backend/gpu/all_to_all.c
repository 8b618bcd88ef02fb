#include "backend/gpu/all_to_all.h"

#include <stdlib.h>

#include "backend/gpu/device.h"
#include "base/error.h"

typedef enum cargo { RECORDS, OUTPUTS } cargo;

/* Sends what has been listed: by NCCL as one group, or else through the host. */
static void send_listed(all_to_all *self, gpu_stream *stream) {
    device_state *state = self->device->state;
    berth_error error;
    if (state->network)
        network_exchange(state->network, stream, self->sends, self->send_count, self->receives,
                         self->receive_count);
    else if (gpu_exchange(self->device, state->link, self->sends, self->send_count, self->receives,
                          self->receive_count, &error) != BERTH_OK)
        vendor_lose(state->card, error.message);
    self->send_count = self->receive_count = 0;
}

/* Lists one direction of `messages`. What a rank has for itself is copied at once. */
static void list_transfers(all_to_all *self, cargo kind, gpu_stream *stream) {
    for (size_t rank = 0; rank < self->room.shape.ranks; rank++) {
        const rank_messages *pair = &self->messages[rank];
        berth_transfer out = kind == RECORDS ? pair->records_out : pair->outputs_out;
        berth_transfer in = kind == RECORDS ? pair->records_in : pair->outputs_in;
        if (rank == self->room.rank) {
            vendor_copy(self->device->state->card, stream, in.data, out.data, out.bytes);
            continue;
        }
        self->bytes_sent += out.bytes;
        if (out.bytes > 0)
            self->sends[self->send_count++] = out;
        if (in.bytes > 0)
            self->receives[self->receive_count++] = in;
    }
}

static void run_fixed(all_to_all *self, segment_launcher *launches, const dispatch_op *job,
                      row_count rows) {
    gpu_stream *stream = main_stream(self->device->state)->handle;
    arrival came = list_fixed_messages(&self->room, rows.most, self->messages);
    launch_send(launches, &self->room, job, rows, true);
    list_transfers(self, RECORDS, stream);
    send_listed(self, stream);
    launch_arrival(launches, &self->room, job, came);
    list_transfers(self, OUTPUTS, stream);
    send_listed(self, stream);
    launch_return(launches, &self->room, job, rows, true);
}

static arrival list_round(all_to_all *self, const dispatch_rounds *rounds, size_t round) {
    return list_round_messages(&self->room, rounds, self->starts, round, self->messages);
}

/* A pipeline of three stages. In each turn the main stream runs the experts for one round, while
 * the side stream returns the outputs of the round before and sends the records of the round after.
 * Those two are one NCCL kernel, which starts before the experts fill the GPU. The host's link
 * takes one message from a rank at a time, and overlaps nothing. */
static void run_rounds(all_to_all *self, segment_launcher *launches, const dispatch_op *job,
                       const dispatch_rounds *rounds) {
    device_state *state = self->device->state;
    bool overlaps = state->network != NULL;
    for (size_t turn = 0; turn < rounds->count + 2; turn++) {
        gpu_stream *stream = overlaps ? state->side : main_stream(state)->handle;
        if (overlaps)
            main_join_side(state);
        if (turn >= 2) {
            list_round(self, rounds, turn - 2);
            list_transfers(self, OUTPUTS, stream);
        }
        if (!overlaps)
            send_listed(self, stream);
        if (turn < rounds->count) {
            list_round(self, rounds, turn);
            list_transfers(self, RECORDS, stream);
        }
        send_listed(self, stream);
        if (turn >= 1 && turn <= rounds->count)
            launch_arrival(launches, &self->room, job, list_round(self, rounds, turn - 1));
    }
    if (overlaps)
        main_join_side(state);
}

static void run_sized(all_to_all *self, segment_launcher *launches, const dispatch_op *job,
                      row_count rows) {
    device_state *state = self->device->state;
    size_t cells = DISPATCH_PARTS * job->ranks;
    berth_error error;
    launch_tally(launches, &self->room, job, rows, self->sizes + job->rank * cells);
    if (gpu_wait(self->device, &error) != BERTH_OK ||
        gpu_all_gather(state, state->link, self->sizes, cells * sizeof *self->sizes, &error) !=
            BERTH_OK) {
        vendor_lose(state->card, error.message);
        return;
    }
    dispatch_rounds rounds = plan_rounds(&self->room, self->sizes, self->starts);
    gpu_upload(self->device, self->room.starts, self->starts, cells * sizeof *self->starts);
    launch_send(launches, &self->room, job, rows, false);
    run_rounds(self, launches, job, &rounds);
    launch_return(launches, &self->room, job, rows, false);
}

static void run(gpu_all_to_all *hook, segment_launcher *launches, const dispatch_op *job,
                row_count rows) {
    all_to_all *self = (all_to_all *)hook;
    (self->is_fixed ? run_fixed : run_sized)(self, launches, job, rows);
}

berth_status all_to_all_create(all_to_all *self, const backend *device, dispatch_room room,
                               berth_error *error) {
    size_t ranks = room.shape.ranks, cells = DISPATCH_PARTS * ranks;
    gpu *card = device->state->card;
    *self = (all_to_all){.hook = {run},
                         .device = device,
                         .room = room,
                         .sizes =
                             (traffic *)vendor_allocate_host(card, ranks * cells * sizeof(traffic)),
                         .starts = calloc(cells, sizeof *self->starts),
                         .messages = calloc(ranks, sizeof *self->messages),
                         .sends = calloc(2 * ranks, sizeof *self->sends),
                         .receives = calloc(2 * ranks, sizeof *self->receives)};
    TRY(vendor_health(card, error));
    if (!self->sizes || !self->starts || !self->messages || !self->sends || !self->receives)
        return fail_memory(error, "dispatching tokens");
    return BERTH_OK;
}

void all_to_all_destroy(all_to_all *self) {
    if (self->device)
        vendor_free_host(self->device->state->card, (char *)self->sizes);
    free(self->starts);
    free(self->messages);
    free(self->sends);
    free(self->receives);
}
