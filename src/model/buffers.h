/* Where everything but the weights and the KV cache lives: scratch, and the tables that survive
 * sleep. The layer parts decide most of scratch, as they list their operations; see builder.h. */
#ifndef BERTH_MODEL_BUFFERS_H
#define BERTH_MODEL_BUFFERS_H

#include "cache/group.h"
#include "model/layout.h"

/* Rows of float32 activations in scratch. */
typedef struct area {
    size_t offset;
    size_t stride; /* in floats */
} area;

/* With expert parallelism on the CPU: what the host reads and writes around a layer's all-to-all.
 */
typedef struct dispatch_layout {
    /* The dispatch buffer: a row for each of this rank's expert choices, and then room for the rows
     * that other ranks send. Otherwise `rows` is 0. */
    area buffer;
    size_t rows, incoming_rows;
    size_t choices;        /* expert_choice [rows of the step][per_token], from the router */
    size_t places;         /* uint32_t, for each of those: its row in the buffer */
    size_t buffer_choices; /* expert_choice, for each row of the buffer: the slot that runs it */
} dispatch_layout;

typedef struct scratch_layout {
    /* The batch comes first. Each cache group has a slot mapping and block tables. */
    size_t counts, tokens, positions, spans, slot_mapping, pages;
    size_t groups, group_bytes;
    size_t batch_bytes;
    /* These last through the step, and the parts share all that follows. A layer may use the picks
     * of an earlier layer's indexer. */
    area hidden, cos_sin;
    size_t picks, most_picks;
    dispatch_layout dispatch;
    area logits;
    size_t graph_room; /* a device's own, which comes last */
    size_t bytes;
} scratch_layout;

typedef struct tables_layout {
    size_t frequencies;
    size_t maps;       /* uint16_t [layers][experts][map_stride] */
    size_t map_stride; /* a count, and room for the most slots that one expert can have */
    size_t load;       /* uint64_t [layers][experts] */
    size_t graph_room; /* a device's own, which comes last */
    size_t bytes;
} tables_layout;

/* Lays out the batch and what lasts through a step. */
scratch_layout begin_scratch(const model_config *config, const step_limits *limits, size_t groups);
area carve_rows(size_t *used, size_t rows, size_t width);

tables_layout lay_out_tables(const layout *weights);

/* The batch in a block that is laid out as scratch is, up to `batch_bytes`. */
batch batch_in(char *base, const scratch_layout *scratch);

#endif
