/* The life of a weight update, on the decider's thread. */
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "engine/engine.h"

static void extend_deadline(berth_engine *engine) {
    engine->update.deadline = clock_seconds() + engine->design.options.update_idle_seconds;
}

static void set_version(update *open, const char *version) {
    if (version)
        snprintf(open->version, sizeof open->version, "%s", version);
}

void update_fail(berth_engine *self, const berth_error *cause) {
    store_abandon(&self->rank.store);
    self->update.stage = UPDATE_FAILED;
    self->update.failure = *cause;
}

static berth_status refuse_failed(const update *failed, berth_error *error) {
    return fail(error, BERTH_CONFLICT, "the update has failed, and must be begun again: %s",
                failed->failure.message);
}

berth_status run_begin(berth_engine *engine, command *order) {
    (void)order;
    if (engine->update.stage != UPDATE_OPEN) {
        engine->update.stage = UPDATE_OPEN;
        set_version(&engine->update, engine->version);
    }
    extend_deadline(engine);
    return BERTH_OK;
}

berth_status run_finish(berth_engine *engine, command *order) {
    update *current = &engine->update;
    if (current->stage == UPDATE_NONE)
        return BERTH_OK;
    bool open = current->stage == UPDATE_OPEN;
    current->stage = UPDATE_CLOSED_FAILED;
    if (!open)
        return refuse_failed(current, &order->error);
    if (store_finish(&engine->rank.store, &current->failure) != BERTH_OK) {
        order->error = current->failure;
        return current->failure.status;
    }
    set_version(current, order->write.version);
    memcpy(engine->version, current->version, sizeof engine->version);
    current->stage = UPDATE_NONE;
    return BERTH_OK;
}

static berth_status write_parcel(berth_engine *engine, command *order) {
    TRY(worker_wake(&engine->rank, BERTH_WEIGHTS, &order->error));
    engine->asleep &= ~(unsigned)BERTH_WEIGHTS;
    engine_report(engine);
    pages_advance_epoch(&engine->line.pool); /* KV never outlives the weights that made it */
    TRY(store_write(&engine->rank.store, order->write.tensors, &order->error));
    set_version(&engine->update, order->write.version);
    extend_deadline(engine);
    if (order->write.folder) {
        pthread_mutex_lock(&engine->mail.lock);
        snprintf(engine->mail.folder, sizeof engine->mail.folder, "%s", order->write.folder);
        pthread_mutex_unlock(&engine->mail.lock);
    }
    return BERTH_OK;
}

berth_status run_write(berth_engine *engine, command *order) {
    /* Taking these as an update of their own would serve the second half of a model. */
    if (engine->update.stage == UPDATE_FAILED && !order->write.tensors->whole)
        return refuse_failed(&engine->update, &order->error);
    bool alone = engine->update.stage != UPDATE_OPEN;
    run_begin(engine, order);
    berth_status status = write_parcel(engine, order);
    if (status == BERTH_OK)
        return alone ? run_finish(engine, order) : BERTH_OK;
    update_fail(engine, &order->error);
    if (alone)
        engine->update.stage = UPDATE_CLOSED_FAILED;
    return status;
}

/* Some trainers ignore errors, so an update with a part refused must not be able to finish. */
berth_status run_refuse(berth_engine *engine, command *order) {
    if (engine->update.stage == UPDATE_OPEN)
        update_fail(engine, &order->error);
    return order->error.status;
}

berth_status run_abandon(berth_engine *engine, command *order) {
    if (engine->update.stage == UPDATE_OPEN) {
        error_set(&order->error, BERTH_CONFLICT, "it was abandoned");
        update_fail(engine, &order->error);
    }
    if (engine->update.stage == UPDATE_FAILED)
        engine->update.stage = UPDATE_CLOSED_FAILED;
    return BERTH_OK;
}
