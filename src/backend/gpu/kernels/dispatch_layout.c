/* Where OP_DISPATCH's messages lie, and which travel in which round. See launch_dispatch.h. */
#include "backend/gpu/kernels/launch_dispatch.h"

/* Of the outputs that a rank returns in messages of fixed size. Their padding grows with the ranks,
 * takes time on the links, and is held through a sleep. */
static const size_t most_fixed_bytes = 64 * MIB;

/* More rounds hide more of the transfers, but each reads the experts' weights again. */
enum { USUAL_ROUNDS = 4, FEWEST_SLOT_ROWS = 128 };

/* ---- Memory -------------------------------------------------------------------------------- */

static record_shape shape_of(const dispatch_op *job) {
    const experts_op *experts = &job->experts;
    size_t rank_choices = size_min(experts->per_token, experts->slots);
    size_t row_bytes = round_up(experts->up.columns, K_TILE) * sizeof(uint16_t);
    size_t header_bytes = offsetof(record_header, slots) + rank_choices * sizeof(uint32_t);
    return (record_shape){.ranks = (uint32_t)job->ranks,
                          .slots = (uint32_t)experts->slots,
                          .per_token = (uint32_t)experts->per_token,
                          .rank_choices = (uint32_t)rank_choices,
                          .row_bytes = (uint32_t)row_bytes,
                          .bytes = (uint32_t)(row_bytes + round_up(header_bytes, 64))};
}

/* Every row of a decode step wants logits, a drafted one too. */
static size_t most_fixed_rows(record_shape shape, const graph_source *source) {
    size_t fit = most_fixed_bytes / ((size_t)shape.ranks * shape.rank_choices * shape.row_bytes);
    size_t rows = 1;
    while (rows < source->max_logits_rows && 2 * rows <= fit)
        rows *= 2;
    return size_min(rows, source->max_rows);
}

/* A round has at least one part of every rank's rows, all of which may come to one rank. Few ranks
 * have room for half of a step, so that they need no more than the usual rounds. */
static size_t most_round_outputs(record_shape shape, const graph_source *source) {
    return size_max(shape.ranks, DISPATCH_PARTS / 2) * divide_up(source->max_rows, DISPATCH_PARTS) *
           shape.rank_choices;
}

size_t most_arrivals(const dispatch_op *job, const graph_source *source) {
    record_shape shape = shape_of(job);
    return size_max(most_round_outputs(shape, source),
                    shape.ranks * most_fixed_rows(shape, source) * shape.rank_choices);
}

dispatch_room lay_out_dispatch_room(const dispatch_op *job, const graph_source *source,
                                    char *workspace, char *lasting_workspace) {
    record_shape shape = shape_of(job);
    dispatch_room room = {.shape = shape,
                          .rank = job->rank,
                          .fixed_rows = most_fixed_rows(shape, source),
                          .round_outputs = most_round_outputs(shape, source)};
    size_t ranks = job->ranks, fixed = 2 * ranks * room.fixed_rows, *used = &room.bytes.lasting;
    room.fixed_records = take(lasting_workspace, used, fixed, shape.bytes);
    room.fixed_outputs = take(lasting_workspace, used, fixed * shape.rank_choices, shape.row_bytes);
    room.expert_rows = take(lasting_workspace, used, 1, sizeof *room.expert_rows);

    size_t rows = source->max_rows, arrivals = most_arrivals(job, source);
    used = &room.bytes.workspace;
    room.ahead = take(workspace, used, rows * ranks, sizeof *room.ahead);
    room.starts = take(workspace, used, DISPATCH_PARTS * ranks, sizeof *room.starts);
    room.records = take(workspace, used, rows * size_min(ranks, shape.per_token), shape.bytes);
    room.returned = take(workspace, used, rows * shape.per_token, shape.row_bytes);
    for (size_t turn = 0; turn < 2; turn++) {
        room.round_records[turn] =
            take(workspace, used, size_min(room.round_outputs, rows * ranks), shape.bytes);
        room.round_results[turn] = take(workspace, used, room.round_outputs, shape.row_bytes);
    }
    room.places = take(workspace, used, rows * shape.per_token, sizeof *room.places);
    room.arrivals = take(workspace, used, 1, sizeof *room.arrivals);
    room.choices = take(workspace, used, arrivals, sizeof *room.choices);
    room.inner.stride = round_up(job->experts.down.columns, WIDTH_MULTIPLE);
    room.inner.data = take(workspace, used, arrivals, room.inner.stride * sizeof(float));
    return room;
}

/* ---- Messages ------------------------------------------------------------------------------ */

static berth_transfer run_of(size_t rank, char *items, size_t first, size_t count, size_t bytes) {
    return (berth_transfer){rank, items + first * bytes, count * bytes};
}

arrival list_fixed_messages(const dispatch_room *room, size_t bucket, rank_messages *messages) {
    record_shape shape = room->shape;
    size_t records = bucket * shape.bytes, outputs = bucket * shape.rank_choices * shape.row_bytes;
    for (size_t rank = 0; rank < shape.ranks; rank++) {
        size_t count = rank != room->rank, from = shape.ranks + rank;
        messages[rank] =
            (rank_messages){.records_out = run_of(rank, room->fixed_records, rank, count, records),
                            .records_in = run_of(rank, room->fixed_records, from, count, records),
                            .outputs_out = run_of(rank, room->fixed_outputs, from, count, outputs),
                            .outputs_in = run_of(rank, room->fixed_outputs, rank, count, outputs)};
    }
    uint32_t came = shape.ranks * (uint32_t)bucket;
    return (arrival){.records = room->fixed_records + shape.ranks * records,
                     .outputs = room->fixed_outputs + shape.ranks * outputs,
                     .size = {came, came * shape.rank_choices},
                     .usual_outputs = bucket * shape.per_token};
}

typedef struct part_range {
    size_t first, end;
} part_range;

static traffic traffic_between(const dispatch_room *room, const traffic *sizes, size_t sender,
                               size_t receiver, part_range parts) {
    traffic sum = {0};
    for (size_t part = parts.first; part < parts.end; part++) {
        traffic some = sizes[(sender * DISPATCH_PARTS + part) * room->shape.ranks + receiver];
        sum = (traffic){sum.records + some.records, sum.outputs + some.outputs};
    }
    return sum;
}

/* From the ranks below `senders`. */
static size_t outputs_for(const dispatch_room *room, const traffic *sizes, size_t senders,
                          size_t receiver, part_range parts) {
    size_t outputs = 0;
    for (size_t sender = 0; sender < senders; sender++)
        outputs += traffic_between(room, sizes, sender, receiver, parts).outputs;
    return outputs;
}

static size_t most_outputs(const dispatch_room *room, const traffic *sizes, part_range parts) {
    size_t most = 0, ranks = room->shape.ranks;
    for (size_t rank = 0; rank < ranks; rank++)
        most = size_max(most, outputs_for(room, sizes, ranks, rank, parts));
    return most;
}

static part_range parts_of(const dispatch_rounds *rounds, size_t round) {
    return (part_range){rounds->first_part[round], rounds->first_part[round + 1]};
}

/* A rank's records lie in the order of their receivers, and then of their parts. So those of a
 * round are one run for each receiver, and so are the outputs that return. */
static void place_parts(const dispatch_room *room, const dispatch_rounds *rounds,
                        record_place *starts) {
    record_place next = {0};
    for (size_t rank = 0, ranks = room->shape.ranks; rank < ranks; rank++)
        for (size_t round = 0; round < rounds->count; round++) {
            part_range parts = parts_of(rounds, round);
            next.output = (uint32_t)outputs_for(room, rounds->sizes, room->rank, rank, parts);
            for (size_t part = parts.first; part < parts.end; part++) {
                traffic size = traffic_between(room, rounds->sizes, room->rank, rank,
                                               (part_range){part, part + 1});
                starts[part * ranks + rank] = next;
                next = (record_place){next.record + size.records, next.returned + size.outputs,
                                      next.output + size.outputs};
            }
        }
}

static bool rounds_fit(const dispatch_room *room, const dispatch_rounds *rounds) {
    for (size_t round = 0; round < rounds->count; round++)
        if (most_outputs(room, rounds->sizes, parts_of(rounds, round)) > room->round_outputs)
            return false;
    return true;
}

/* Rounds have equally many parts. With one each, they are sure to fit. */
dispatch_rounds plan_rounds(const dispatch_room *room, const traffic *sizes, record_place *starts) {
    size_t slot_rows =
        most_outputs(room, sizes, (part_range){0, DISPATCH_PARTS}) / room->shape.slots;
    dispatch_rounds rounds = {.sizes = sizes, .count = 1};
    for (;; rounds.count *= 2) {
        for (size_t round = 0; round <= rounds.count; round++)
            rounds.first_part[round] = round * DISPATCH_PARTS / rounds.count;
        bool wants_more =
            rounds.count < USUAL_ROUNDS && slot_rows >= 2 * rounds.count * FEWEST_SLOT_ROWS;
        if (rounds.count == DISPATCH_PARTS || (!wants_more && rounds_fit(room, &rounds)))
            break;
    }
    place_parts(room, &rounds, starts);
    return rounds;
}

arrival list_round_messages(const dispatch_room *room, const dispatch_rounds *rounds,
                            const record_place *starts, size_t round, rank_messages *messages) {
    record_shape shape = room->shape;
    part_range parts = parts_of(rounds, round);
    char *records = room->round_records[round % 2], *results = room->round_results[round % 2];
    traffic came = {0};
    for (size_t rank = 0; rank < shape.ranks; rank++) {
        traffic out = traffic_between(room, rounds->sizes, room->rank, rank, parts);
        traffic in = traffic_between(room, rounds->sizes, rank, room->rank, parts);
        record_place start = starts[parts.first * shape.ranks + rank];
        messages[rank] = (rank_messages){
            .records_out = run_of(rank, room->records, start.record, out.records, shape.bytes),
            .records_in = run_of(rank, records, came.records, in.records, shape.bytes),
            .outputs_out = run_of(rank, results, came.outputs, in.outputs, shape.row_bytes),
            .outputs_in =
                run_of(rank, room->returned, start.returned, out.outputs, shape.row_bytes)};
        came = (traffic){came.records + in.records, came.outputs + in.outputs};
    }
    return (arrival){records, results, came, came.outputs};
}
