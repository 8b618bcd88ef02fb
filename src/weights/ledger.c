#include "weights/ledger.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

berth_status ledger_create(ledger *self, const layout *model, berth_error *error) {
    *self = (ledger){.model = model, .states = calloc(model->units, 1), .missing = model->units};
    return self->states ? BERTH_OK : fail_memory(error, "a list of tensors");
}

void ledger_destroy(ledger *self) {
    free(self->states);
}

void ledger_forget(ledger *self) {
    memset(self->states, UNIT_MISSING, self->model->units);
    self->missing = self->model->units;
    self->touched = 0;
    self->head_unchecked = false;
}

void ledger_touch(ledger *self, const parcel *tensors) {
    for (size_t i = 0; i < tensors->count; i++) {
        uint8_t *state = &self->states[layout_unit(self->model, tensors->items[i].key)];
        self->missing -= *state == UNIT_MISSING;
        self->touched += *state != UNIT_TOUCHED;
        *state = UNIT_TOUCHED;
        if (tensors->items[i].key.part == ROLE_EMBEDDING)
            self->embedding_digest = 0;
    }
    if (tensors->lossy_embedding)
        self->embedding_digest = tensors->embedding_digest;
    if (tensors->lone_head || tensors->paired_head || tensors->whole) {
        self->head_unchecked = tensors->lone_head != NULL;
        self->head_digest = tensors->head_digest;
    }
}

bool ledger_awaits_head(const ledger *self) {
    return self->head_unchecked &&
           ledger_require(self, &(tensor_key){.part = ROLE_EMBEDDING}, NULL) == BERTH_OK;
}

static void settle_touched(ledger *self, unit_state outcome) {
    for (size_t unit = 0; unit < self->model->units; unit++)
        if (self->states[unit] == UNIT_TOUCHED)
            self->states[unit] = (uint8_t)outcome;
    self->touched = 0;
}

void ledger_finish(ledger *self) {
    self->head_unchecked &= !ledger_awaits_head(self);
    settle_touched(self, UNIT_PRESENT);
}

void ledger_abandon(ledger *self) {
    self->missing += self->touched;
    self->head_unchecked = false;
    settle_touched(self, UNIT_MISSING);
}

berth_status ledger_require(const ledger *self, const tensor_key *key, berth_error *error) {
    if (!key)
        return name_absent_units(self->model, self->states, BERTH_INCOMPLETE, "tensors are missing",
                                 error)
                   ? BERTH_INCOMPLETE
                   : BERTH_OK;
    for (size_t i = 0; i < layout_unit_count(self->model, *key); i++) {
        tensor_key unit = layout_unit_key(*key, i);
        if (self->states[layout_unit(self->model, unit)] == UNIT_MISSING)
            return fail_on_unit(self->model, unit, BERTH_INCOMPLETE, "is missing", error);
    }
    return BERTH_OK;
}
