/* Calls to the workers' trainer ports, and the write of tensors that are on the ranks' own GPUs. */
#ifndef BERTH_EXECUTOR_STAGED_TRANSFER_H
#define BERTH_EXECUTOR_STAGED_TRANSFER_H

#include "executor/executor.h"

typedef struct port_query {
    trainer_message message;
    bool asks_rank_0_alone;
    const void *body;
    size_t body_bytes;
    bool has_body_for_each; /* rank, one after another */
    void *responses;        /* of each rank, one after another */
    size_t response_bytes;
} port_query;

berth_status executor_ask_ports(executor *self, const port_query *query, berth_error *error);

/* The most that one rank writes for a message, and so is passed by others, but for one piece. */
#define STAGED_ROUND_BYTES (256 * MIB)

/* Where a weight batch's sources are. */
typedef struct staged_tensors {
    /* The address of a source's byte on a rank. NULL if that rank lacks the source; one has it. */
    char *(*locate)(const void *context, const tensor_source *source, size_t offset, size_t rank);
    const void *context;
    /* On each rank, room for the rows that others pass on to it; NULL if every rank has all. */
    char *const *transit;
} staged_tensors;

/* The `transit` for a weight batch: a round, or all of it if that is less. */
size_t staged_transit_bytes(const weight_batch *tensors);

/* As executor_write. Rank 0 sends only addresses. */
berth_status executor_write_staged(executor *self, const weight_batch *tensors,
                                   const staged_tensors *where, bool *unchanged,
                                   berth_error *error);

#endif
