/* Which of the model's units are valid. They are logical, so no move or rank changes that, and only
 * rank 0 keeps a ledger. */
#ifndef BERTH_WEIGHTS_LEDGER_H
#define BERTH_WEIGHTS_LEDGER_H

#include "weights/parcel.h"

typedef struct ledger {
    const layout *model;
    /* For each unit, as bits: the members that belong together, and those of them that came in the
     * update that has not finished. A unit is present while it holds all that its place needs. */
    uint8_t *held, *recent;
    size_t missing, touched;
    bool head_unchecked; /* a tied head has come, and the embedding must have its checksum */
    uint64_t head_checksum;
    uint64_t embedding_checksum; /* as it was given, if its slot is quantized; otherwise 0 */
} ledger;

/* Everything starts missing. Destroy the ledger even if this fails. */
berth_status ledger_create(ledger *self, const layout *model, berth_error *error);
void ledger_destroy(ledger *self);

void ledger_forget(ledger *self);

/* Called before the parcel's first byte is written. */
void ledger_touch(ledger *self, const parcel *tensors);

/* Whether the embedding must be compared with `head_checksum` before the update can finish. While
 * it is missing, the check waits for the update that brings it. */
bool ledger_awaits_head(const ledger *self);

/* Fails if the update has brought only part of a matrix. It must not finish then. */
berth_status ledger_check_whole(const ledger *self, berth_error *error);

/* Ends an update: what it wrote stays, or all that it touched becomes missing. */
void ledger_finish(ledger *self);
void ledger_abandon(ledger *self);

/* BERTH_INCOMPLETE if any of the tensor is missing; for a NULL key, any of the model. */
berth_status ledger_require(const ledger *self, const tensor_key *key, berth_error *error);

#endif
