#include "weights/ledger.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

enum { TOUCHED = 1 << MAX_MEMBERS }; /* in `recent`, also by a member that is only checked */

berth_status ledger_create(ledger *self, const layout *model, berth_error *error) {
    *self = (ledger){.model = model,
                     .held = calloc(model->units, 1),
                     .recent = calloc(model->units, 1),
                     .missing = model->units};
    return self->held && self->recent ? BERTH_OK : fail_memory(error, "a list of tensors");
}

void ledger_destroy(ledger *self) {
    free(self->held);
    free(self->recent);
}

void ledger_forget(ledger *self) {
    memset(self->held, 0, self->model->units);
    memset(self->recent, 0, self->model->units);
    self->missing = self->model->units;
    self->touched = 0;
    self->head_unchecked = false;
}

static bool is_present(const ledger *self, tensor_key unit) {
    return self->held[layout_unit(self->model, unit)] == layout_find(self->model, unit)->needs;
}

static void set_held(ledger *self, tensor_key unit, uint8_t members) {
    self->missing += is_present(self, unit);
    self->held[layout_unit(self->model, unit)] = members;
    self->missing -= is_present(self, unit);
}

/* Only members of one update make a matrix, and one that comes again starts a new one, so codes
 * never serve with the scales of other weights. */
static void touch_unit(ledger *self, const parcel_item *item) {
    size_t unit = layout_unit(self->model, item->key);
    uint8_t brought = item->first_row == 0 ? item->supplies : 0; /* not each piece of a stream */
    uint8_t recent = self->recent[unit] & (TOUCHED - 1);
    recent = recent & brought ? brought : recent | brought;
    if (brought)
        set_held(self, item->key, recent);
    self->touched += self->recent[unit] == 0;
    self->recent[unit] = recent | TOUCHED;
    if (item->key.part == ROLE_EMBEDDING && brought)
        self->embedding_checksum = 0;
}

void ledger_touch(ledger *self, const parcel *tensors) {
    for (size_t i = 0; i < tensors->count; i++)
        touch_unit(self, &tensors->items[i]);
    if (tensors->lossy_embedding)
        self->embedding_checksum = tensors->embedding_checksum;
    if (tensors->lone_head || tensors->paired_head || tensors->whole) {
        self->head_unchecked = tensors->lone_head != NULL;
        self->head_checksum = tensors->head_checksum;
    }
}

bool ledger_awaits_head(const ledger *self) {
    return self->head_unchecked &&
           ledger_require(self, &(tensor_key){.part = ROLE_EMBEDDING}, NULL) == BERTH_OK;
}

berth_status ledger_check_whole(const ledger *self, berth_error *error) {
    for (size_t unit = 0; self->missing > 0 && unit < self->model->units; unit++)
        if (self->recent[unit])
            TRY(check_whole_unit(self->model, layout_key(self->model, unit), self->held[unit],
                                 error));
    return BERTH_OK;
}

static void end_update(ledger *self) {
    memset(self->recent, 0, self->model->units);
    self->touched = 0;
}

void ledger_finish(ledger *self) {
    self->head_unchecked &= !ledger_awaits_head(self);
    end_update(self);
}

void ledger_abandon(ledger *self) {
    for (size_t unit = 0; unit < self->model->units; unit++)
        if (self->recent[unit])
            set_held(self, layout_key(self->model, unit), 0);
    self->head_unchecked = false;
    end_update(self);
}

berth_status ledger_require(const ledger *self, const tensor_key *key, berth_error *error) {
    if (!key)
        return self->missing > 0 && name_absent_units(self->model, self->held, BERTH_INCOMPLETE,
                                                      "tensors are missing", error)
                   ? BERTH_INCOMPLETE
                   : BERTH_OK;
    for (size_t i = 0; i < layout_unit_count(self->model, *key); i++) {
        tensor_key unit = layout_unit_key(*key, i);
        if (is_present(self, unit))
            continue;
        char name[BERTH_NAME_BYTES];
        name_lacking(self->model, unit, self->held[layout_unit(self->model, unit)], name);
        return fail(error, BERTH_INCOMPLETE, "%s is missing", name);
    }
    return BERTH_OK;
}
