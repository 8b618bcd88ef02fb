/* The state table: what each command waits for, and what it does. */
#include <string.h>

#include "base/error.h"
#include "engine/engine.h"

static berth_status run_pause(berth_engine *engine, command *order) {
    berth_pause_mode mode = order->halt.mode;
    /* A repeat must not abort what has been queued since the first call. */
    if (mode == BERTH_ABORT && !(engine->paused && engine->pause_mode == mode))
        engine_abort(engine, order->ticket);
    if (mode == BERTH_RETRACT)
        scheduler_retract(&engine->line);
    engine->paused = true;
    engine->pause_mode = mode;
    return BERTH_OK;
}

static berth_status run_resume(berth_engine *engine, command *order) {
    (void)order;
    engine->paused = false;
    return BERTH_OK;
}

static berth_status run_sleep(berth_engine *engine, command *order) {
    const weight_store *store = &engine->rank.store;
    bool drops_weights = order->halt.dropped & BERTH_WEIGHTS && store->memory.held;
    bool repeat = (order->halt.tags & ~engine->asleep) == 0 && !drops_weights &&
                  engine->sleep_mode == order->halt.mode;
    if (order->halt.mode == BERTH_ABORT && !repeat)
        engine_abort(engine, order->ticket);
    scheduler_retract(&engine->line);
    pages_advance_epoch(&engine->line.pool);
    if (drops_weights && store->touched > 0) {
        berth_error cause;
        error_set(&cause, BERTH_CONFLICT, "the weights were released while it was open");
        update_fail(engine, &cause);
    }
    worker_release(&engine->rank, order->halt.dropped);
    engine->asleep |= order->halt.tags;
    engine->sleep_mode = order->halt.mode;
    return BERTH_OK;
}

static berth_status run_wake(berth_engine *engine, command *order) {
    TRY(worker_wake(&engine->rank, order->halt.tags, &order->error));
    engine->asleep &= ~order->halt.tags;
    return BERTH_OK;
}

static berth_status run_abort(berth_engine *engine, command *order) {
    order->count = engine_abort(engine, order->ticket);
    return BERTH_OK;
}

static berth_status run_flush(berth_engine *engine, command *order) {
    (void)order;
    pages_advance_epoch(&engine->line.pool);
    return BERTH_OK;
}

static berth_status run_read(berth_engine *engine, command *order) {
    return store_read(&engine->rank.store, *order->read.key, order->read.dtype, order->read.data,
                      &order->error);
}

static berth_status run_digest(berth_engine *engine, command *order) {
    weight_store *store = &engine->rank.store;
    return order->read.key ? store_digest(store, *order->read.key, order->read.data, &order->error)
                           : store_digest_all(store, order->read.data, &order->error);
}

static berth_status run_get_placement(berth_engine *engine, command *order) {
    size_t count = engine->design.config.layers * engine->design.weights.slots;
    if (count > 0)
        memcpy(order->table.data, engine->rank.store.placement, count * sizeof(int32_t));
    return BERTH_OK;
}

/* A layer's blocks and maps change together, and requests take a step between two layers. */
static berth_status run_set_placement(berth_engine *engine, command *order) {
    const model_config *config = &engine->design.config;
    size_t moved = 0;
    for (; moved == 0 && order->move.layer < config->layers; order->move.layer++)
        if (config->layer[order->move.layer].sparse)
            moved =
                store_place(&engine->rank.store, order->move.layer,
                            order->move.target + order->move.layer * engine->design.weights.slots);
    order->count += moved;
    order->unfinished = order->move.layer < config->layers;
    return BERTH_OK;
}

static berth_status run_get_load(berth_engine *engine, command *order) {
    worker_load(&engine->rank, order->table.data, order->table.reset);
    return BERTH_OK;
}

typedef enum drain_rule { DRAINS_NEVER, DRAINS_ALWAYS, DRAINS_BY_MODE } drain_rule;

static const struct {
    berth_status (*run)(berth_engine *engine, command *order);
    drain_rule drains;
    bool queues;
} rules[] = {
    [COMMAND_PAUSE] = {.run = run_pause, .drains = DRAINS_BY_MODE},
    [COMMAND_RESUME] = {.run = run_resume},
    [COMMAND_SLEEP] = {.run = run_sleep, .drains = DRAINS_BY_MODE},
    [COMMAND_WAKE] = {.run = run_wake},
    [COMMAND_ABORT] = {.run = run_abort},
    [COMMAND_FLUSH] = {.run = run_flush},
    [COMMAND_BEGIN] = {.run = run_begin, .drains = DRAINS_ALWAYS},
    [COMMAND_WRITE] = {.run = run_write, .drains = DRAINS_ALWAYS},
    [COMMAND_REFUSE] = {.run = run_refuse},
    [COMMAND_FINISH] = {.run = run_finish},
    [COMMAND_ABANDON] = {.run = run_abandon},
    [COMMAND_READ] = {.run = run_read},
    [COMMAND_DIGEST] = {.run = run_digest},
    [COMMAND_GET_PLACEMENT] = {.run = run_get_placement},
    [COMMAND_SET_PLACEMENT] = {.run = run_set_placement, .queues = true},
    [COMMAND_GET_LOAD] = {.run = run_get_load},
};

bool command_drains(const command *self) {
    drain_rule rule = rules[self->kind].drains;
    return rule == DRAINS_ALWAYS || (rule == DRAINS_BY_MODE && self->halt.mode == BERTH_DRAIN);
}

bool command_queues(const command *self) {
    return rules[self->kind].queues;
}

void command_run(command *self, berth_engine *engine) {
    self->error.status = rules[self->kind].run(engine, self);
}
