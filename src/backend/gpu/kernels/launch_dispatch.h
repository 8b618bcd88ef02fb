/* OP_DISPATCH on one rank: the layout of its messages, and the launches around their transfers.
 * Nothing here calls the driver or allocates. The runtime's all_to_all.c carries the messages.
 *
 * Tokens go out as records (see jobs.h), and their experts' outputs come back, in one of two ways:
 *
 * Messages of fixed size can be captured in a CUDA graph. Each has a record for every row of the
 * bucket, and room for all the outputs that those could have on one rank. Most of it is padding,
 * so they serve the few rows of decode.
 *
 * Messages that the host sizes have no padding. The ranks first share a tally of what each part of
 * their rows has for each rank. From it all work out the same rounds, each of some whole parts, so
 * that no rank gets more than it has room for, and one round can travel while another is computed.
 */
#ifndef BERTH_BACKEND_GPU_KERNELS_LAUNCH_DISPATCH_H
#define BERTH_BACKEND_GPU_KERNELS_LAUNCH_DISPATCH_H

#include "backend/gpu/kernels/queue.h"

/* Memory that all the layers share. */
typedef struct dispatch_room {
    record_shape shape;
    size_t rank;
    size_t fixed_rows;    /* the largest bucket whose messages can have a fixed size */
    size_t round_outputs; /* the most that a rank gets in a round */
    graph_bytes bytes;

    /* These last through a sleep. NCCL registers the memory of a captured transfer with the peers,
     * which would go on using it after a sleep had mapped other memory there. Each has a message
     * to every rank, and then one from every rank. */
    char *fixed_records, *fixed_outputs;
    uint64_t *expert_rows;

    /* For messages that the host sizes. Rounds take turns with the last two. */
    traffic *ahead;
    record_place *starts;
    char *records, *returned, *round_records[2], *round_results[2];

    uint32_t *places, *arrivals;
    expert_choice *choices;
    activations inner;
} dispatch_room;

/* With NULL for both workspaces, it only counts their bytes. */
dispatch_room lay_out_dispatch_room(const dispatch_op *job, const graph_source *source,
                                    char *workspace, char *lasting_workspace);

/* The rounds of one layer, as all ranks see them. */
typedef struct dispatch_rounds {
    const traffic *sizes; /* [sender][DISPATCH_PARTS][receiver] */
    size_t count;
    size_t first_part[DISPATCH_PARTS + 1];
} dispatch_rounds;

/* Also gives what the room's `starts` must hold for launch_send. */
dispatch_rounds plan_rounds(const dispatch_room *room, const traffic *sizes, record_place *starts);

/* What this rank and another exchange, in one round or for one bucket. */
typedef struct rank_messages {
    berth_transfer records_out, records_in;
    berth_transfer outputs_out, outputs_in;
} rank_messages;

/* All that comes to a rank's experts at a time. */
typedef struct arrival {
    const char *records;
    char *outputs;
    traffic size;
    size_t usual_outputs; /* those that are not padding, if the load is even */
} arrival;

/* Both fill in `messages` for every rank. A rank's messages to itself are empty if they have a
 * fixed size, and must otherwise be copied. */
arrival list_fixed_messages(const dispatch_room *room, size_t bucket, rank_messages *messages);
arrival list_round_messages(const dispatch_room *room, const dispatch_rounds *rounds,
                            const record_place *starts, size_t round, rank_messages *messages);

/* The launches, in order. Only messages that the host sizes need the first, which fills in this
 * rank's `sizes`. */
void launch_tally(segment_launcher *self, const dispatch_room *room, const dispatch_op *job,
                  row_count rows, traffic *sizes);
void launch_send(segment_launcher *self, const dispatch_room *room, const dispatch_op *job,
                 row_count rows, bool is_fixed);
void launch_arrival(segment_launcher *self, const dispatch_room *room, const dispatch_op *job,
                    arrival came);
void launch_return(segment_launcher *self, const dispatch_room *room, const dispatch_op *job,
                   row_count rows, bool is_fixed);

#endif
