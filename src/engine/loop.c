#include "engine/loop.h"

#include <fenv.h>
#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "engine/command_table.h"

static bool is_in(const engine_core *core, berth_state state) {
    return reporter_state(&core->reporter) == state;
}

/* Waits for mail if `idle`, but not past a timer. False once the engine is closing. */
static bool take_mail(engine_core *core, bool idle) {
    double timer = fmin(updater_deadline(&core->updater), core->executor.ping_due);
    mail taken = mailbox_collect(core->mailbox, idle ? timer : -INFINITY);
    command_append(&core->commands, taken.commands);
    if (taken.failed_id == core->updater.state.latest.id)
        update_fail(&core->updater.state, &taken.failure);
    requests_add(&core->requests, taken.arrivals);
    if (taken.has_cancels)
        requests_end_cancelled(&core->requests);
    stepper_take_masks(&core->stepper);
    return !taken.closing;
}

static bool take_step(engine_core *core, uint64_t barrier, bool may_start_next) {
    double start = clock_seconds();
    if (!stepper_step(&core->stepper, barrier, may_start_next))
        return false;
    command_append(&core->commands, balancer_after_step(&core->balancer, clock_seconds() - start));
    return true;
}

/* Requests that can't run, as in a pause, never hold a command up. */
static bool must_wait(const engine_core *core, const command *cmd) {
    const berth_request *oldest = core->requests.list.first;
    if (is_in(core, BERTH_STATE_SERVING) && oldest && oldest->ticket < cmd->ticket &&
        command_drains(core, cmd))
        return true;
    return !is_in(core, BERTH_STATE_FAILED) && command_blocked(core, cmd);
}

static void run_command(engine_core *core, command *cmd) {
    const char *version = core->updater.state.version;
    char before[BERTH_VERSION_BYTES];
    memcpy(before, version, sizeof before);
    command_run(core, cmd);
    if (strcmp(before, version) != 0)
        requests_expect_version(&core->requests);
}

/* Runs every command that need not wait, so one that drains delays no other. Says whether any ran,
 * and lowers `barrier` to keep later requests from starting before those that wait. */
static bool run_commands(engine_core *core, uint64_t *barrier) {
    bool any = false;
    for (command **link = &core->commands, *cmd; (cmd = *link);) {
        bool waits = !cmd->superseded && must_wait(core, cmd);
        if (!waits) {
            if (core->stepper.next_runs)
                take_step(core, *barrier, false);
            run_command(core, cmd);
            any = true;
        } else if (cmd->ticket < *barrier && command_drains(core, cmd)) {
            *barrier = cmd->ticket;
        }
        if (waits || cmd->unfinished) {
            link = &cmd->next;
            continue;
        }
        *link = cmd->next;
        reporter_publish(&core->reporter);
        mailbox_finish_command(core->mailbox, cmd);
    }
    return any;
}

void engine_loop_run(engine_core *core) {
    fesetenv(
        FE_DFL_ENV); /* the opening thread's rounding mode or flush-to-zero would change the bits */
    for (bool busy = false; take_mail(core, !busy);) {
        uint64_t barrier = UINT64_MAX;
        busy = run_commands(core, &barrier);
        busy |= updater_expire(&core->updater);
        busy |= is_in(core, BERTH_STATE_SERVING) && take_step(core, barrier, true);
        if (clock_seconds() >= core->executor.ping_due)
            executor_call(&core->executor, NULL);
        if (is_in(core, BERTH_STATE_FAILED)) {
            requests_fail_all(&core->requests);
            busy = core->commands != NULL;
        }
        balancer_refresh(&core->balancer, !busy);
        reporter_publish(&core->reporter);
    }
    requests_abort_before(&core->requests, UINT64_MAX);
}
