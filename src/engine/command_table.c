#include "engine/command_table.h"

#include <string.h>

#include "base/error.h"
#include "base/sized.h"
#include "executor/readback.h"

/* ---- Pause, sleep and requests ------------------------------------------------------------- */

/* Fails the commands of a kind that still wait in front of this one. A caller that gives up on a
 * pause and resumes must not find the engine paused later. */
static void supersede(engine_core *core, const command *cmd, command_kind undone) {
    for (command *earlier = core->commands; earlier != cmd; earlier = earlier->next)
        earlier->superseded |= earlier->kind == undone;
}

static berth_status run_pause(engine_core *core, command *cmd) {
    suspension *now = &core->suspension;
    berth_pause_mode mode = cmd->suspend.mode;
    /* A repeat must not abort what has been queued since the first call. */
    if (mode == BERTH_ABORT && !(now->paused && now->pause_mode == mode))
        requests_abort_before(&core->requests, cmd->ticket);
    if (mode == BERTH_RETRACT)
        dp_router_retract(&core->router);
    now->paused = true;
    now->pause_mode = mode;
    update_note_suspension(&core->updater.state);
    return BERTH_OK;
}

static berth_status run_resume(engine_core *core, command *cmd) {
    supersede(core, cmd, COMMAND_PAUSE);
    core->suspension.paused = false;
    return updater_after_resume(&core->updater, &cmd->error);
}

static berth_status run_sleep(engine_core *core, command *cmd) {
    suspension *now = &core->suspension;
    unsigned tags = cmd->suspend.tags;
    bool drops_weights = suspension_drops_weights(now, cmd->suspend.dropped);
    bool repeat =
        (tags & ~now->asleep) == 0 && !drops_weights && now->sleep_mode == cmd->suspend.mode;
    TRY(suspension_release(now, tags, cmd->suspend.dropped, &cmd->error));
    if (cmd->suspend.mode == BERTH_ABORT && !repeat)
        requests_abort_before(&core->requests, cmd->ticket);
    dp_router_retract(&core->router);
    dp_router_advance_epoch(&core->router);
    if (drops_weights)
        update_lose_weights(&core->updater.state, true);
    update_note_suspension(&core->updater.state);
    now->asleep |= tags;
    now->sleep_mode = cmd->suspend.mode;
    return BERTH_OK;
}

static berth_status run_wake(engine_core *core, command *cmd) {
    TRY(suspension_wake(&core->suspension, cmd->suspend.tags, &cmd->error));
    supersede(core, cmd, COMMAND_SLEEP);
    return updater_after_resume(&core->updater, &cmd->error);
}

static berth_status run_abort(engine_core *core, command *cmd) {
    cmd->count = requests_abort_before(&core->requests, cmd->ticket);
    return BERTH_OK;
}

static berth_status run_flush(engine_core *core, command *cmd) {
    (void)cmd;
    dp_router_advance_epoch(&core->router);
    return BERTH_OK;
}

static berth_status run_retract(engine_core *core, command *cmd) {
    dp_router_retract(&core->router);
    return run_flush(core, cmd);
}

/* ---- Weights ------------------------------------------------------------------------------- */

/* A sender may give up on a start that is still draining, and so has no id for it yet. */
static berth_status run_abandon(engine_core *core, command *cmd) {
    const berth_update *call = &cmd->write.call;
    for (command *earlier = core->commands; !call->id && earlier != cmd; earlier = earlier->next)
        earlier->superseded |= earlier->kind == COMMAND_START &&
                               (!call->sender || call->sender == earlier->write.call.sender);
    return updater_abandon(&core->updater, cmd);
}

static berth_status check_readable(const engine_core *core, command *cmd) {
    if (updater_has_upload(&core->updater) || updater_has_cut_tensor(&core->updater))
        return fail(&cmd->error, BERTH_CONFLICT,
                    "tensors can't be read while an upload is under way");
    return validity_require(&core->updater.state.validity, cmd->read.key, &cmd->error);
}

static berth_status run_read(engine_core *core, command *cmd) {
    TRY(check_readable(core, cmd));
    return executor_read(&core->executor, *cmd->read.key, cmd->read.dtype, cmd->read.data,
                         &cmd->error);
}

static berth_status run_digest(engine_core *core, command *cmd) {
    TRY(check_readable(core, cmd));
    return cmd->read.key
               ? executor_digest(&core->executor, *cmd->read.key, cmd->read.data, &cmd->error)
               : executor_digest_all(&core->executor, cmd->read.data, &cmd->error);
}

/* ---- Experts and ranks --------------------------------------------------------------------- */

static berth_status run_get_placement(engine_core *core, command *cmd) {
    size_t count = core->config->model.layers * core->config->weights.slots;
    if (count > 0)
        memcpy(cmd->table.data, executor_placement(&core->executor), count * sizeof(int32_t));
    return BERTH_OK;
}

static berth_status run_move(engine_core *core, command *cmd) {
    bool requests_wait =
        core->requests.list.first && reporter_state(&core->reporter) == BERTH_STATE_SERVING;
    return balancer_move(&core->balancer, cmd, requests_wait);
}

static berth_status run_get_load(engine_core *core, command *cmd) {
    balancer_total_load(&core->balancer, cmd->table.data, cmd->table.reset);
    return BERTH_OK;
}

static berth_status run_get_recent_load(engine_core *core, command *cmd) {
    balancer_recent_load(&core->balancer, cmd->table.data);
    return BERTH_OK;
}

static berth_status run_get_ranks(engine_core *core, command *cmd) {
    size_t first = cmd->table.first, size = sized_size(cmd->table.data);
    for (size_t i = 0; i < cmd->table.count; i++)
        executor_begin(&core->executor, first + i, MESSAGE_REPORT);
    TRY(executor_call(&core->executor, &cmd->error));
    for (size_t i = 0; i < cmd->table.count; i++) {
        const scheduler *queue = &core->router.schedulers[first + i];
        berth_rank_report report;
        memcpy(&report, message_take(executor_response(&core->executor, first + i), sizeof report),
               sizeof report);
        report.running = queue->running;
        report.waiting = queue->waiting;
        report.kv_tokens_used = scheduler_used_tokens(queue);
        report.computed_tokens = queue->computed_tokens;
        char *theirs = (char *)cmd->table.data + i * size;
        memcpy(theirs, &size, sizeof size);
        sized_write(theirs, &report, sizeof report);
    }
    return BERTH_OK;
}

static berth_status run_measure(engine_core *core, command *cmd) {
    const backend *device = executor_device(&core->executor);
    return device->accelerator->measure(device, cmd->measure.limit, cmd->measure.rate, &cmd->error);
}

/* ---- The table ----------------------------------------------------------------------------- */

/* Moves run one at a time, in the order of arrival. */
static bool behind_a_move(const engine_core *core, const command *cmd) {
    const command *earlier = core->commands;
    while (earlier->kind != COMMAND_MOVE)
        earlier = earlier->next;
    return earlier != cmd;
}

/* A finish waits for the uploads of its own update. */
static bool behind_its_uploads(const engine_core *core, const command *cmd) {
    return updater_has_upload(&core->updater) && !cmd->write.call.lone &&
           update_owns(&core->updater.state.latest, &cmd->write.call);
}

/* An upload that is a whole update by itself is waited for, as any other single call would be. */
static bool behind_a_lone_upload(const engine_core *core, const command *cmd) {
    return updater_has_upload(&core->updater) && !cmd->write.call.id &&
           core->updater.state.latest.opener == OPENED_BY_CALL;
}

typedef enum drain_rule {
    DRAINS_NEVER,
    DRAINS_ALWAYS,
    DRAINS_BY_MODE,       /* if its mode is BERTH_DRAIN */
    DRAINS_UNLESS_REFUSED /* so that a refusal comes at once */
} drain_rule;

static const struct {
    /* One of these two. */
    berth_status (*run)(engine_core *core, command *cmd);
    berth_status (*update)(updater *self, command *cmd);
    drain_rule drains;
    bool (*blocked)(const engine_core *core, const command *cmd);
} table[] = {
    [COMMAND_PAUSE] = {.run = run_pause, .drains = DRAINS_BY_MODE},
    [COMMAND_RESUME] = {.run = run_resume},
    [COMMAND_SLEEP] = {.run = run_sleep, .drains = DRAINS_BY_MODE},
    [COMMAND_WAKE] = {.run = run_wake},
    [COMMAND_ABORT] = {.run = run_abort},
    [COMMAND_FLUSH] = {.run = run_flush},
    [COMMAND_RETRACT] = {.run = run_retract},
    [COMMAND_START] = {.update = updater_start, DRAINS_ALWAYS, behind_a_lone_upload},
    [COMMAND_WRITE] = {.update = updater_write, DRAINS_UNLESS_REFUSED, behind_a_lone_upload},
    [COMMAND_REFUSE] = {.update = updater_refuse},
    [COMMAND_FINISH] = {.update = updater_finish, .blocked = behind_its_uploads},
    [COMMAND_ABANDON] = {.run = run_abandon},
    [COMMAND_UPLOAD_JOIN] = {.update = updater_upload_join},
    [COMMAND_UPLOAD_START] = {.update = updater_upload_start,
                              DRAINS_UNLESS_REFUSED,
                              behind_a_lone_upload},
    [COMMAND_UPLOAD_WRITE] = {.update = updater_upload_write},
    [COMMAND_UPLOAD_END] = {.update = updater_upload_end},
    [COMMAND_ASK_PORTS] = {.update = updater_ask_ports},
    [COMMAND_SET_VERSION] = {.update = updater_set_version, DRAINS_ALWAYS, behind_a_lone_upload},
    [COMMAND_FORGET] = {.update = updater_forget, DRAINS_ALWAYS, behind_a_lone_upload},
    [COMMAND_READ] = {.run = run_read},
    [COMMAND_DIGEST] = {.run = run_digest},
    [COMMAND_GET_PLACEMENT] = {.run = run_get_placement},
    [COMMAND_MOVE] = {.run = run_move, .blocked = behind_a_move},
    [COMMAND_GET_LOAD] = {.run = run_get_load},
    [COMMAND_GET_RECENT_LOAD] = {.run = run_get_recent_load},
    [COMMAND_GET_RANKS] = {.run = run_get_ranks},
    [COMMAND_MEASURE] = {.run = run_measure},
};

bool command_drains(const engine_core *core, const command *cmd) {
    drain_rule rule = table[cmd->kind].drains;
    if (rule == DRAINS_UNLESS_REFUSED)
        return !updater_would_refuse(&core->updater, cmd);
    return rule == DRAINS_ALWAYS || (rule == DRAINS_BY_MODE && cmd->suspend.mode == BERTH_DRAIN);
}

bool command_blocked(const engine_core *core, const command *cmd) {
    return table[cmd->kind].blocked && table[cmd->kind].blocked(core, cmd);
}

void command_run(engine_core *core, command *cmd) {
    if (core->executor.lost.status != BERTH_OK) {
        cmd->error = core->executor.lost;
        cmd->unfinished = false;
    } else if (cmd->superseded) {
        error_set(&cmd->error, BERTH_CONFLICT,
                  "a later call undid this one while it waited for requests");
    } else {
        cmd->error.status = table[cmd->kind].run ? table[cmd->kind].run(core, cmd)
                                                 : table[cmd->kind].update(&core->updater, cmd);
    }
}
