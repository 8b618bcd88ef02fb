#include "weights/update_state.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/random.h"

enum { FIRST_ID_BITS = 40 }; /* ids stay far below 2^53, where JSON's numbers stop being exact */

berth_status update_state_create(update_state *self, const layout *model, uint64_t seed,
                                 berth_error *error) {
    *self =
        (update_state){.latest.id = random_mix(seed) >> (64 - FIRST_ID_BITS), .name_seed = seed};
    return validity_create(&self->validity, model, error);
}

void update_state_destroy(update_state *self) {
    validity_destroy(&self->validity);
}

static void copy_version(char to[BERTH_VERSION_BYTES], const char *version) {
    snprintf(to, BERTH_VERSION_BYTES, "%s", version ? version : "");
}

/* ---- Opening, failing and publishing ------------------------------------------------------- */

/* It takes the place of any update that has not ended. */
static void open_update(update_state *self, update_opener opener, const berth_update *call) {
    validity_abandon(&self->validity);
    self->latest = (update_record){.stage = UPDATE_OPEN,
                                   .opener = opener,
                                   .id = self->latest.id + 1,
                                   .sender = call->sender,
                                   .partial = call->partial,
                                   .needs_id = call->sender != 0,
                                   .unchanged = self->validity.missing == 0};
    copy_version(self->latest.version, call->version);
    self->finish_repeats = false;
}

berth_status update_fail(update_state *self, const berth_error *cause) {
    update_record *open = &self->latest;
    if (open->stage == UPDATE_OPEN) {
        validity_abandon(&self->validity);
        open->stage = open->opener == OPENED_BY_CALL ? UPDATE_ENDED : UPDATE_FAILED;
        open->failure = *cause;
    }
    return cause->status;
}

static berth_status fail_because(update_state *self, const char *reason, berth_error *error) {
    error_set(error, BERTH_CONFLICT, "%s", reason);
    return update_fail(self, error);
}

static berth_status check_publishable(const update_state *self, berth_error *error) {
    const update_record *open = &self->latest;
    if (open->uploads > 0)
        return fail(error, BERTH_CONFLICT, "the update was finished during one of its uploads");
    if (open->cut_tensors > 0)
        return fail(error, BERTH_CONFLICT,
                    "the update was finished before the last chunk of one of its tensors");
    if (!open->partial)
        TRY(validity_check_coverage(&self->validity, NULL, BERTH_CONFLICT,
                                    "the update is not a whole model, so nothing is published. It "
                                    "did not write these tensors",
                                    error));
    if (validity_check_matrices(&self->validity, error) != BERTH_OK)
        return error->status = BERTH_CONFLICT;
    if (self->validity.touched == 0)
        return fail(error, BERTH_CONFLICT, "the update wrote nothing, so nothing is published");
    return BERTH_OK;
}

/* The latest folder's version follows its weights, and is given up if others take that name. */
static void set_version(update_state *self, const char *version) {
    if (self->holds_folder)
        copy_version(self->folder_version, version);
    else if (strcmp(version, self->folder_version) == 0)
        self->folder_stamp = 0;
    copy_version(self->version, version);
}

static bool rereads_folder(const update_state *self) {
    return self->latest.folder_stamp && self->latest.folder_stamp == self->folder_stamp;
}

bool update_watches_changes(const update_state *self) {
    return self->latest.unchanged && !self->latest.version[0] && !rereads_folder(self);
}

/* Ends the open update, as a success or a failure. */
static berth_status publish(update_state *self, berth_error *error) {
    update_record *open = &self->latest;
    if (check_publishable(self, error) != BERTH_OK)
        update_fail(self, error);
    open->stage = UPDATE_ENDED;
    TRY(open->failure.status);
    validity_finish(&self->validity);
    if (open->version[0])
        set_version(self, open->version);
    else if (rereads_folder(self))
        copy_version(self->version, self->folder_version);
    else if (!open->unchanged)
        snprintf(self->version, sizeof self->version, "auto-%016" PRIx64,
                 random_at(self->name_seed, open->id));
    if (open->folder_stamp) {
        self->folder_stamp = open->folder_stamp;
        copy_version(self->folder_version, self->version);
        self->holds_folder = true;
    }
    return BERTH_OK;
}

/* ---- Whose call it is ---------------------------------------------------------------------- */

static bool names_its_version(const update_record *self, const berth_update *call) {
    return call->version && strcmp(call->version, self->version) == 0;
}

bool update_owns(const update_record *self, const berth_update *call) {
    if (self->stage == UPDATE_ENDED)
        return false;
    if (call->id)
        return call->id == self->id;
    if (self->opener == OPENED_BY_START)
        return !self->needs_id && !call->lone && !call->sender &&
               (self->partial || !call->partial) &&
               !(self->stage == UPDATE_FAILED && self->interrupted);
    return self->opener == OPENED_WHILE_SUSPENDED && !call->partial &&
           (names_its_version(self, call) || (call->sender == self->sender && !self->interrupted));
}

berth_status update_require_open(const update_state *self, uint64_t id, berth_error *error) {
    const update_record *latest = &self->latest;
    if (id == latest->id && latest->stage == UPDATE_OPEN)
        return BERTH_OK;
    if (id == latest->id && latest->failure.status != BERTH_OK)
        return fail(error, BERTH_CONFLICT, "the update has failed, and must be started again: %s",
                    latest->failure.message);
    return fail(error, BERTH_CONFLICT,
                "the update that this call names has ended: it was finished or abandoned, or "
                "another has taken its place");
}

/* For a call that the latest update does not own. */
static berth_status refuse_stranger(const update_state *self, const berth_update *call,
                                    berth_error *error) {
    if (call->id)
        return update_require_open(self, call->id, error);
    if (self->latest.stage != UPDATE_OPEN)
        return fail(error, BERTH_CONFLICT, "no update is open, so there is nothing to publish");
    return fail(error, BERTH_CONFLICT,
                "an update is open for another client, and this call does not give its id; wait "
                "for its end, or abandon it");
}

/* Takes in a call that the latest update owns. */
static berth_status join(update_state *self, const berth_update *call, berth_error *error) {
    update_record *open = &self->latest;
    TRY(update_require_open(self, open->id, error));
    if (call->version && open->version[0] && !names_its_version(open, call)) {
        error_set(error, BERTH_CONFLICT, "the update's calls name two versions, \"%s\" and \"%s\"",
                  open->version, call->version);
        return update_fail(self, error);
    }
    if (call->version)
        copy_version(open->version, call->version);
    return BERTH_OK;
}

/* ---- Parts --------------------------------------------------------------------------------- */

typedef enum verdict { JOINS, OPENS_ALONE, OPENS_SUSPENDED, IS_REFUSED, FAILS_UPDATE } verdict;

static bool is_whole(const update_state *self, const weight_batch *tensors) {
    return tensors &&
           validity_check_coverage(&self->validity, tensors, BERTH_INVALID, "", NULL) == BERTH_OK;
}

/* Whether a call with no id takes the place of the latest update. A whole model needs nothing from
 * that one, and must not be failed by a sender that died in it. */
static bool replaces(const update_state *self, const berth_update *call,
                     const weight_batch *tensors) {
    const update_record *latest = &self->latest;
    bool owned = update_owns(latest, call), failed = latest->stage == UPDATE_FAILED;
    if (latest->stage == UPDATE_ENDED || (failed && !owned))
        return true;
    if (latest->opener == OPENED_WHILE_SUSPENDED)
        return is_whole(self, tensors) || (failed && call->lone) ||
               (!owned && latest->interrupted && !call->partial);
    if (!tensors || !tensors->whole)
        return false;
    return !owned || failed ||
           (latest->has_parts &&
            latest->folder_stamp != weight_batch_stamp(tensors, self->validity.model));
}

/* For a call that is to be an update by itself. */
static berth_status check_alone(const update_state *self, const berth_update *call,
                                const weight_batch *tensors, bool suspended, berth_error *error) {
    if (tensors && call->partial && tensors->split.status != BERTH_OK)
        return fail(error, BERTH_INVALID, "%s", tensors->split.message);
    if (!tensors || call->partial || suspended)
        return BERTH_OK;
    return validity_check_coverage(
        &self->validity, tensors, BERTH_INVALID,
        "a version is one whole model. Send it in one call; or in parts, between a start and a "
        "finish or while the engine is paused or asleep; or set partial=true to change only some "
        "tensors. This call lacks",
        error);
}

static verdict judge_own_part(const update_state *self, const berth_update *call,
                              const weight_batch *tensors, berth_error *error) {
    const update_record *open = &self->latest;
    if (open->opener == OPENED_BY_CALL && call->lone &&
        check_alone(self, call, tensors, open->suspended, error) != BERTH_OK)
        return FAILS_UPDATE;
    if (open->opener == OPENED_BY_START && open->stage == UPDATE_OPEN && open->has_parts &&
        call->id && !open->needs_id && open->version[0] && !call->version) {
        error_set(error, BERTH_CONFLICT,
                  "the update has two senders: some parts give only its id, and others only a "
                  "version");
        return FAILS_UPDATE;
    }
    if (open->stage == UPDATE_OPEN && open->needs_name && !call->id && !call->version) {
        error_set(error, BERTH_CONFLICT,
                  "the update has two senders: some parts give its version, and this one does not");
        return FAILS_UPDATE;
    }
    return JOINS;
}

static verdict judge_part(const update_state *self, const berth_update *call,
                          const weight_batch *tensors, bool suspended, berth_error *error) {
    if (!call->id && replaces(self, call, tensors)) {
        if (check_alone(self, call, tensors, suspended, error) != BERTH_OK)
            return IS_REFUSED;
        return !tensors || call->partial || is_whole(self, tensors) ? OPENS_ALONE : OPENS_SUSPENDED;
    }
    if (update_owns(&self->latest, call))
        return judge_own_part(self, call, tensors, error);
    if (call->id || call->partial || self->latest.opener != OPENED_WHILE_SUSPENDED) {
        refuse_stranger(self, call, error);
        return IS_REFUSED;
    }
    error_set(error, BERTH_CONFLICT,
              "the update has two senders, and their parts do not name one version");
    return FAILS_UPDATE;
}

bool update_would_refuse(const update_state *self, const berth_update *call,
                         const weight_batch *tensors, bool suspended) {
    return judge_part(self, call, tensors, suspended, NULL) == IS_REFUSED;
}

berth_status update_admit(update_state *self, const berth_update *call, const weight_batch *tensors,
                          bool suspended, berth_error *error) {
    self->finish_repeats = false;
    switch (judge_part(self, call, tensors, suspended, error)) {
    case IS_REFUSED:
        return error->status;
    case FAILS_UPDATE:
        return update_fail(self, error);
    case OPENS_ALONE:
        open_update(self, OPENED_BY_CALL, call);
        self->latest.suspended = suspended;
        break;
    case OPENS_SUSPENDED:
        open_update(self, OPENED_WHILE_SUSPENDED, call);
        break;
    case JOINS:
        TRY(join(self, call, error));
    }
    update_record *open = &self->latest;
    open->has_parts = true;
    open->needs_id |= call->id != 0;
    open->needs_name |= !call->id && !call->sender && call->version;
    open->interrupted = false;
    if (tensors && tensors->whole)
        open->folder_stamp = weight_batch_stamp(tensors, self->validity.model);
    return BERTH_OK;
}

bool update_touch(update_state *self, const weight_batch *tensors) {
    self->holds_folder &= tensors->count == 0;
    return validity_touch(&self->validity, tensors);
}

/* The end of the call that opened an update. In a pause or a sleep, a call that turns out to hold
 * only part of the model leaves the update open. */
static berth_status end_lone_call(update_state *self, berth_error *error) {
    update_record *open = &self->latest;
    if (!open->suspended || open->partial ||
        validity_check_coverage(&self->validity, NULL, BERTH_CONFLICT, "", NULL) == BERTH_OK)
        return publish(self, error);
    open->opener = OPENED_WHILE_SUSPENDED;
    return BERTH_OK;
}

berth_status update_end_part(update_state *self, const berth_update *call, berth_error *error) {
    bool opened_it = !call->id && self->latest.opener == OPENED_BY_CALL;
    return opened_it ? end_lone_call(self, error) : BERTH_OK;
}

berth_status update_refuse(update_state *self, const berth_update *call, berth_error *cause) {
    self->finish_repeats = false;
    if (call->id)
        TRY(update_require_open(self, call->id, cause));
    return update_owns(&self->latest, call) ? update_fail(self, cause) : cause->status;
}

/* ---- Starts and ends ----------------------------------------------------------------------- */

static bool repeats_its_start(const update_record *open, const berth_update *call) {
    return open->opener == OPENED_BY_START && call->sender == open->sender &&
           call->partial == open->partial &&
           (call->version ? names_its_version(open, call) : !open->version[0]);
}

berth_status update_start(update_state *self, const berth_update *call, bool suspended,
                          berth_error *error) {
    if (call->lone)
        return update_admit(self, call, NULL, suspended, error);
    const update_record *latest = &self->latest;
    if (latest->stage == UPDATE_OPEN && latest->has_parts)
        return fail_because(self,
                            "a start came while an update was open and had taken weights, so both "
                            "have failed; the next start will succeed",
                            error);
    if (latest->stage != UPDATE_OPEN || !repeats_its_start(latest, call))
        open_update(self, OPENED_BY_START, call);
    return BERTH_OK;
}

berth_status update_name(update_state *self, const berth_update *call, berth_error *error) {
    if (update_owns(&self->latest, call))
        return join(self, call, error);
    if (call->id || self->latest.stage == UPDATE_OPEN)
        return refuse_stranger(self, call, error);
    if (call->version)
        set_version(self, call->version);
    return BERTH_OK;
}

berth_status update_finish(update_state *self, const berth_update *call, berth_error *error) {
    update_record *latest = &self->latest;
    if (self->finish_repeats && !call->id &&
        (!call->version || strcmp(call->version, self->version) == 0))
        return BERTH_OK;
    if (!update_owns(latest, call))
        return refuse_stranger(self, call, error);
    berth_status status = join(self, call, error);
    if (call->lone && latest->opener != OPENED_BY_START)
        return status == BERTH_OK && latest->opener == OPENED_BY_CALL ? end_lone_call(self, error)
                                                                      : status;
    if (status == BERTH_OK)
        status = publish(self, error);
    latest->stage = UPDATE_ENDED;
    self->finish_repeats = status == BERTH_OK && !latest->needs_id;
    return status;
}

berth_status update_abandon(update_state *self, const berth_update *call, const char *reason,
                            berth_error *error) {
    update_record *latest = &self->latest;
    if (call->id && !update_owns(latest, call))
        return refuse_stranger(self, call, error);
    if (!call->id && call->sender && call->sender != latest->sender)
        return BERTH_OK;
    berth_error cause;
    fail_because(self, reason ? reason : "it was abandoned", &cause);
    /* A sender that gives up on one part has not ended its pause, whose end must say so. */
    if (!call->id || latest->opener != OPENED_WHILE_SUSPENDED)
        latest->stage = UPDATE_ENDED;
    return BERTH_OK;
}

/* ---- Pauses and sleeps --------------------------------------------------------------------- */

void update_note_suspension(update_state *self) {
    self->latest.interrupted = true;
    self->finish_repeats = false;
}

berth_status update_end_suspension(update_state *self, berth_error *error) {
    update_record *latest = &self->latest;
    latest->suspended = false;
    if (latest->opener != OPENED_WHILE_SUSPENDED || latest->stage == UPDATE_ENDED)
        return BERTH_OK;
    berth_status status = update_require_open(self, latest->id, error);
    if (status == BERTH_OK)
        status = publish(self, error);
    latest->stage = UPDATE_ENDED;
    return status;
}

void update_lose_weights(update_state *self, bool keeps_optional) {
    berth_error cause;
    if (self->validity.touched > 0)
        fail_because(self, "the weights were dropped while it was open", &cause);
    self->latest.unchanged = self->holds_folder = self->finish_repeats = false;
    validity_drop(&self->validity, keeps_optional);
}
