/* The life of a weight update, on the decider's thread. */
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "engine/engine.h"

berth_status check_version(const char *version, berth_error *error) {
    size_t length = version ? strnlen(version, BERTH_VERSION_BYTES) : 0;
    bool plain = length < BERTH_VERSION_BYTES && (length > 0 || !version);
    for (size_t i = 0; i < length; i++)
        plain &= version[i] >= ' ' && version[i] <= '~';
    if (!plain)
        return fail(error, BERTH_INVALID,
                    "a weight version must be 1 to %d printable ASCII characters",
                    BERTH_VERSION_BYTES - 1);
    return BERTH_OK;
}

static void set_version(char to[BERTH_VERSION_BYTES], const char *version) {
    if (version)
        snprintf(to, BERTH_VERSION_BYTES, "%s", version);
}

static void extend_deadline(berth_engine *engine) {
    engine->update.deadline = clock_seconds() + engine->design.options.update_idle_seconds;
}

static void open_update(berth_engine *engine, bool alone) {
    update *current = &engine->update;
    if (current->stage != UPDATE_OPEN) {
        *current = (update){.stage = UPDATE_OPEN, .number = current->number + 1, .alone = alone};
        set_version(current->version, engine->version);
    }
    extend_deadline(engine);
}

/* All that the open update touched becomes missing. */
static berth_status fail_update(berth_engine *engine, const berth_error *cause) {
    ledger_abandon(&engine->validity);
    engine->update.stage = engine->update.alone ? UPDATE_CLOSED_FAILED : UPDATE_FAILED;
    engine->update.failure = *cause;
    return cause->status;
}

static berth_status check_tied_head(berth_engine *engine, berth_error *error) {
    const ledger *validity = &engine->validity;
    if (!ledger_awaits_head(validity) || validity->head_checksum == validity->embedding_checksum)
        return BERTH_OK;
    uint64_t held = 0;
    TRY(store_checksum(&engine->ranks.own.store, (tensor_key){.part = ROLE_EMBEDDING}, &held,
                       error));
    return held == validity->head_checksum ? BERTH_OK : fail_head_differs(error);
}

static berth_status finish_update(berth_engine *engine, berth_error *error) {
    engine->update.alone = true; /* whatever happens, it is over */
    if (ledger_check_whole(&engine->validity, error) != BERTH_OK ||
        check_tied_head(engine, error) != BERTH_OK)
        return fail_update(engine, error);
    ledger_finish(&engine->validity);
    set_version(engine->version, engine->update.version);
    engine->update.stage = UPDATE_NONE;
    return BERTH_OK;
}

static berth_status refuse_failed(const update *failed, berth_error *error) {
    return fail(error, BERTH_CONFLICT, "the update has failed, and must be begun again: %s",
                failed->failure.message);
}

bool update_expire(berth_engine *self) {
    if (self->update.stage != UPDATE_OPEN || clock_seconds() < self->update.deadline)
        return false;
    berth_error cause;
    error_set(&cause, BERTH_CONFLICT, "it was idle for %g seconds",
              self->design.options.update_idle_seconds);
    fail_update(self, &cause);
    return true;
}

void update_lose_weights(berth_engine *self) {
    if (self->validity.touched > 0) {
        berth_error cause;
        error_set(&cause, BERTH_CONFLICT, "the weights were dropped while it was open");
        fail_update(self, &cause);
    }
    ledger_forget(&self->validity);
}

berth_status run_begin(berth_engine *engine, command *order) {
    (void)order;
    open_update(engine, false);
    return BERTH_OK;
}

berth_status run_finish(berth_engine *engine, command *order) {
    update *current = &engine->update;
    const char *version = order->write.version;
    if (current->stage == UPDATE_NONE && version && strcmp(version, engine->version) != 0)
        return fail(&order->error, BERTH_CONFLICT, "no update is open, so \"%s\" is not published",
                    version);
    if (current->stage == UPDATE_NONE)
        return BERTH_OK;
    if (current->stage != UPDATE_OPEN) {
        current->stage = UPDATE_CLOSED_FAILED;
        return refuse_failed(current, &order->error);
    }
    set_version(current->version, version);
    return finish_update(engine, &order->error);
}

/* All that some rank might refuse comes before the first write on any. */
static berth_status deliver(berth_engine *engine, const parcel *tensors, const char *folder,
                            berth_error *error) {
    if (folder) {
        TRY(parcel_check_unchanged(tensors, error)); /* the drain may have been long */
        TRY(team_open_folder(&engine->ranks, tensors, folder, error));
    }
    TRY(team_wake(&engine->ranks, BERTH_WEIGHTS, error));
    engine->asleep &= ~(unsigned)BERTH_WEIGHTS;
    engine_report(engine);
    fleet_advance_epoch(&engine->lines); /* KV never outlives the weights that made it */
    ledger_touch(&engine->validity, tensors);
    return team_write(&engine->ranks, tensors, folder != NULL, error);
}

static berth_status write_parcel(berth_engine *engine, command *order) {
    berth_status status = deliver(engine, order->write.tensors, order->write.folder, &order->error);
    if (order->write.folder)
        team_drop_parcel(&engine->ranks);
    if (status != BERTH_OK)
        return fail_update(engine, &order->error);
    extend_deadline(engine);
    return BERTH_OK;
}

/* The latest folder keeps the version that it had, for when it is read again. */
static void remember_source(berth_engine *engine, const command *order) {
    if (!order->write.folder) {
        if (!engine->left_folder)
            set_version(engine->folder_version, engine->version);
        engine->left_folder = true;
        return;
    }
    if (order->write.again && engine->left_folder)
        set_version(engine->update.version, engine->folder_version);
    engine->left_folder = false;
    pthread_mutex_lock(&engine->mail.lock);
    snprintf(engine->mail.folder, sizeof engine->mail.folder, "%s", order->write.folder);
    pthread_mutex_unlock(&engine->mail.lock);
}

/* Part of a matrix is of use only in an update that has been begun, and can bring the rest. */
static berth_status refuse_split(const update *current, command *order) {
    const parcel *tensors = order->write.tensors;
    if (!tensors || tensors->split.status == BERTH_OK ||
        (current->stage == UPDATE_OPEN && !current->alone))
        return BERTH_OK;
    order->error = tensors->split;
    return order->error.status;
}

static berth_status write_and_settle(berth_engine *engine, command *order) {
    TRY(refuse_split(&engine->update, order));
    open_update(engine, true);
    TRY(write_parcel(engine, order));
    remember_source(engine, order);
    set_version(engine->update.version, order->write.version);
    return engine->update.alone ? finish_update(engine, &order->error) : BERTH_OK;
}

berth_status run_write(berth_engine *engine, command *order) {
    if (engine->update.stage != UPDATE_FAILED)
        return write_and_settle(engine, order);
    /* Taking the rest of a failed update as an update of its own would serve half a model. A whole
     * one may be written meanwhile, but the rest must still be refused after it. */
    if (!order->write.tensors->whole)
        return refuse_failed(&engine->update, &order->error);
    update failed = engine->update;
    berth_status status = write_and_settle(engine, order);
    engine->update = failed;
    return status;
}

/* Some trainers ignore errors, so an update with a part refused must not be able to finish. */
berth_status run_refuse(berth_engine *engine, command *order) {
    if (engine->update.stage == UPDATE_OPEN && !engine->update.alone)
        fail_update(engine, &order->error);
    return order->error.status;
}

berth_status run_abandon(berth_engine *engine, command *order) {
    command_overrule(order, engine, COMMAND_BEGIN);
    if (engine->update.stage == UPDATE_OPEN) {
        error_set(&order->error, BERTH_CONFLICT, "it was abandoned");
        fail_update(engine, &order->error);
    }
    if (engine->update.stage == UPDATE_FAILED)
        engine->update.stage = UPDATE_CLOSED_FAILED;
    return BERTH_OK;
}

berth_status run_upload_join(berth_engine *engine, command *order) {
    bool none_begun = engine->update.stage != UPDATE_OPEN || engine->update.alone;
    return none_begun && engine->update.stage != UPDATE_FAILED ? BERTH_OK
                                                               : run_upload_start(engine, order);
}

berth_status run_upload_start(berth_engine *engine, command *order) {
    if (engine->update.stage == UPDATE_FAILED)
        return refuse_failed(&engine->update, &order->error);
    TRY(refuse_split(&engine->update, order));
    open_update(engine, true);
    engine->update.uploads++;
    order->write.update = engine->update.number;
    return BERTH_OK;
}

static berth_status check_still_open(const update *current, uint64_t number, berth_error *error) {
    if (current->number != number)
        return fail(error, BERTH_CONFLICT, "the update has failed, and another has begun since");
    return current->stage == UPDATE_OPEN ? BERTH_OK : refuse_failed(current, error);
}

berth_status run_upload_write(berth_engine *engine, command *order) {
    TRY(check_still_open(&engine->update, order->write.update, &order->error));
    extend_deadline(engine);
    if (!order->write.tensors) /* only a sign of life */
        return BERTH_OK;
    remember_source(engine, order);
    return write_parcel(engine, order);
}

berth_status run_upload_end(berth_engine *engine, command *order) {
    TRY(check_still_open(&engine->update, order->write.update, &order->error));
    if (order->error.status != BERTH_OK)
        return fail_update(engine, &order->error);
    engine->update.uploads--;
    set_version(engine->update.version, order->write.version);
    return engine->update.alone ? finish_update(engine, &order->error) : BERTH_OK;
}

berth_status run_set_version(berth_engine *engine, command *order) {
    if (engine->update.stage == UPDATE_FAILED)
        return refuse_failed(&engine->update, &order->error);
    set_version(engine->update.stage == UPDATE_OPEN ? engine->update.version : engine->version,
                order->write.version);
    return BERTH_OK;
}

berth_status run_forget(berth_engine *engine, command *order) {
    (void)order;
    update_lose_weights(engine);
    return BERTH_OK;
}
