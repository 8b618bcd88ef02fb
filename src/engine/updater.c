#include "engine/updater.h"

#include <math.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/error.h"
#include "executor/staged_transfer.h"
#include "executor/weight_transfer.h"

static void extend_deadline(updater *self) {
    self->deadline = clock_seconds() + self->idle_seconds;
}

double updater_deadline(const updater *self) {
    return self->state.latest.stage == UPDATE_OPEN ? self->deadline : INFINITY;
}

bool updater_expire(updater *self) {
    if (clock_seconds() < updater_deadline(self))
        return false;
    berth_error cause;
    error_set(&cause, BERTH_CONFLICT, "it was idle for %g seconds", self->idle_seconds);
    update_fail(&self->state, &cause);
    return true;
}

berth_status updater_after_resume(updater *self, berth_error *error) {
    return is_suspended(self->suspension) ? BERTH_OK : update_end_suspension(&self->state, error);
}

bool updater_would_refuse(const updater *self, const command *cmd) {
    return update_would_refuse(&self->state, &cmd->write.call, cmd->write.tensors,
                               is_suspended(self->suspension));
}

bool updater_has_upload(const updater *self) {
    return self->state.latest.stage == UPDATE_OPEN && self->state.latest.uploads > 0;
}

bool updater_has_cut_tensor(const updater *self) {
    return self->state.latest.stage == UPDATE_OPEN && self->state.latest.cut_tensors > 0;
}

/* ---- Starts and ends ----------------------------------------------------------------------- */

/* After a call that may have published. */
static berth_status note_folder(updater *self, berth_status status) {
    const update_record *latest = &self->state.latest;
    if (status == BERTH_OK && latest->id == self->folder_update && latest->stage == UPDATE_ENDED)
        mailbox_set_folder(self->mailbox, self->folder);
    return status;
}

berth_status updater_start(updater *self, command *cmd) {
    TRY(update_start(&self->state, &cmd->write.call, is_suspended(self->suspension), &cmd->error));
    cmd->write.update = self->state.latest.id;
    extend_deadline(self);
    return BERTH_OK;
}

berth_status updater_finish(updater *self, command *cmd) {
    return note_folder(self, update_finish(&self->state, &cmd->write.call, &cmd->error));
}

berth_status updater_abandon(updater *self, command *cmd) {
    return update_abandon(&self->state, &cmd->write.call, cmd->write.reason, &cmd->error);
}

berth_status updater_refuse(updater *self, command *cmd) {
    return update_refuse(&self->state, &cmd->write.call, &cmd->error);
}

berth_status updater_set_version(updater *self, command *cmd) {
    return update_name(&self->state, &cmd->write.call, &cmd->error);
}

berth_status updater_forget(updater *self, command *cmd) {
    (void)cmd;
    suspension_discard_kept(self->suspension);
    update_lose_weights(&self->state, false);
    return BERTH_OK;
}

/* ---- Writing ------------------------------------------------------------------------------- */

/* All that some rank might refuse comes before the first write on any. `folder` is where every rank
 * can read the weight batch for itself, or NULL. */
static berth_status write_on_ranks(updater *self, const weight_batch *tensors, const char *folder,
                                   const staged_tensors *staged, berth_error *error) {
    update_state *state = &self->state;
    TRY(weight_batch_check_unchanged(tensors, error)); /* the drain may have been long */
    if (folder)
        TRY(executor_open_folder(self->executor, tensors, folder, error));
    TRY(suspension_wake(self->suspension, BERTH_WEIGHTS, error));
    reporter_publish(self->reporter);
    dp_router_advance_epoch(self->router); /* KV never outlives the weights that made it */
    /* A tensor that the update has written before must not change. Only rank 0 knows which those
     * are, and marks its own items, so those are relayed and the other ranks read nothing. */
    if (update_touch(state, tensors) && folder) {
        executor_close_folder(self->executor);
        folder = NULL;
    }
    state->latest.unchanged = update_watches_changes(state);
    if (staged)
        return executor_write_staged(self->executor, tensors, staged, &state->latest.unchanged,
                                     error);
    return executor_write(self->executor, tensors, folder != NULL, &state->latest.unchanged, error);
}

static berth_status write_weights(updater *self, const weight_batch *tensors, const char *folder,
                                  const staged_tensors *staged, berth_error *error) {
    berth_status status = write_on_ranks(self, tensors, folder, staged, error);
    if (folder)
        executor_close_folder(self->executor);
    extend_deadline(self);
    return status == BERTH_OK ? BERTH_OK : update_fail(&self->state, error);
}

berth_status updater_write(updater *self, command *cmd) {
    const berth_update *call = &cmd->write.call;
    const char *folder = cmd->write.folder;
    TRY(update_admit(&self->state, call, cmd->write.tensors, is_suspended(self->suspension),
                     &cmd->error));
    TRY(write_weights(self, cmd->write.tensors, folder, NULL, &cmd->error));
    if (cmd->write.optional)
        TRY(write_weights(self, cmd->write.optional, NULL, NULL, &cmd->error));
    if (folder) {
        self->folder_update = self->state.latest.id;
        snprintf(self->folder, sizeof self->folder, "%s", folder);
    }
    return note_folder(self, update_end_part(&self->state, call, &cmd->error));
}

/* ---- Uploads ------------------------------------------------------------------------------- */

berth_status updater_upload_start(updater *self, command *cmd) {
    TRY(update_admit(&self->state, &cmd->write.call, cmd->write.tensors,
                     is_suspended(self->suspension), &cmd->error));
    self->state.latest.uploads++;
    cmd->write.update = self->state.latest.id;
    extend_deadline(self);
    return BERTH_OK;
}

/* An upload joins a started update at once, so that a finish waits for it even before its header
 * has come. Any other is admitted later, by the tensors that its header lists. */
berth_status updater_upload_join(updater *self, command *cmd) {
    const update_record *latest = &self->state.latest;
    const berth_update *call = &cmd->write.call;
    if (call->id && !update_owns(latest, call))
        return update_require_open(&self->state, call->id, &cmd->error);
    bool joins = latest->opener == OPENED_BY_START && update_owns(latest, call);
    return joins ? updater_upload_start(self, cmd) : BERTH_OK;
}

berth_status updater_upload_write(updater *self, command *cmd) {
    TRY(update_require_open(&self->state, cmd->write.update, &cmd->error));
    extend_deadline(self);
    if (!cmd->write.tensors) /* only a heartbeat */
        return BERTH_OK;
    return write_weights(self, cmd->write.tensors, NULL, cmd->write.staged, &cmd->error);
}

/* An update does not time out while its call waits for the trainer: the transport keeps that time,
 * and can say what it waited for. */
berth_status updater_ask_ports(updater *self, command *cmd) {
    berth_status status = executor_ask_ports(self->executor, cmd->write.query, &cmd->error);
    if (cmd->write.update == self->state.latest.id)
        extend_deadline(self);
    return status;
}

berth_status updater_upload_end(updater *self, command *cmd) {
    update_state *state = &self->state;
    /* It was never admitted, so its failure must not fail an update that was started after it
     * opened. */
    if (!cmd->write.update)
        return cmd->write.call.id || state->latest.opener != OPENED_BY_START
                   ? updater_refuse(self, cmd)
                   : cmd->error.status;
    TRY(update_require_open(state, cmd->write.update, &cmd->error));
    if (cmd->error.status != BERTH_OK)
        return update_fail(state, &cmd->error);
    state->latest.uploads--;
    state->latest.cut_tensors += cmd->write.cuts;
    return update_end_part(state, &cmd->write.call, &cmd->error);
}
