/* Writes a step's batch from its chunks: tokens, positions, slot mappings and block tables. */
#ifndef BERTH_SCHEDULE_BATCH_WRITER_H
#define BERTH_SCHEDULE_BATCH_WRITER_H

#include "schedule/sequence.h"

/* Some consecutive positions of a sequence, of which the last `logits` need logits. There are
 * none while it waits a step for a snapshot. */
typedef struct chunk {
    sequence *owner;
    size_t first, rows, logits;
    bool admitted; /* in this step */
} chunk;

typedef struct logits_row {
    sequence *owner; /* NULL if it has left since, or the row is not to be sampled now */
    size_t position;
    bool is_draft;    /* and has not been accepted. It has no owner until then */
    uint32_t kv_slot; /* of such a row, where its routed experts are recorded */
} logits_row;

static inline bool row_ends_sequence(logits_row row) {
    return row.owner && row.position + 1 == row.owner->length;
}

typedef struct logits_list {
    logits_row *rows;
    size_t count;
} logits_list;

/* An owner's draft_rows follow its chunk. Also lists the rows whose logits are wanted, in `logits`,
 * which has room for them. */
void write_batch(const kv_cache *cache, const chunk *chunks, size_t count, const batch *step,
                 logits_list *logits);

#endif
