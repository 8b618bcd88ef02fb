/* Carries out the commands of a weight update. weights/update_state.h decides what each may do;
 * this has the ranks write the weights, invalidates the prefix cache, and times out an idle sender.
 *
 * A write that fails fails its update, and what that had touched counts as missing. */
#ifndef BERTH_ENGINE_UPDATER_H
#define BERTH_ENGINE_UPDATER_H

#include "engine/reporter.h"

typedef struct updater {
    executor *executor;
    dp_router *router;
    suspension *suspension;
    const reporter *reporter;
    mailbox *mailbox;
    double idle_seconds; /* that an open update may go without a call */

    update_state state;
    double deadline; /* of the open update */
    /* The whole folder that an update has read. It becomes the latest if that is published. */
    uint64_t folder_update;
    char folder[PATH_MAX];
} updater;

/* One for each command of the same name. */
berth_status updater_start(updater *self, command *cmd);
berth_status updater_write(updater *self, command *cmd);
berth_status updater_refuse(updater *self, command *cmd);
berth_status updater_finish(updater *self, command *cmd);
berth_status updater_abandon(updater *self, command *cmd);
berth_status updater_upload_join(updater *self, command *cmd);
berth_status updater_upload_start(updater *self, command *cmd);
berth_status updater_upload_write(updater *self, command *cmd);
berth_status updater_upload_end(updater *self, command *cmd);
berth_status updater_ask_ports(updater *self, command *cmd);
berth_status updater_set_version(updater *self, command *cmd);
berth_status updater_forget(updater *self, command *cmd);

/* Whether a command with weights would be refused if it ran now. */
bool updater_would_refuse(const updater *self, const command *cmd);

/* Whether an upload is under way, which may have written part of a tensor. */
bool updater_has_upload(const updater *self);

/* Whether a call has written part of a tensor, and left the rest to a later one. */
bool updater_has_cut_tensor(const updater *self);

/* After a resume or a wake. Weights that were sent with no start, while the engine was suspended,
 * are one update: this finishes it, if nothing suspends the engine any more. */
berth_status updater_after_resume(updater *self, berth_error *error);

/* When the open update times out; infinity if there is none. */
double updater_deadline(const updater *self);

/* Fails the open update if it has timed out, and says whether it did. */
bool updater_expire(updater *self);

#endif
