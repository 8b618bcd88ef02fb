#include "engine/reporter.h"

#include <string.h>

berth_state reporter_state(const reporter *self) {
    return self->executor->lost.status != BERTH_OK      ? BERTH_STATE_FAILED
           : self->updates->latest.stage == UPDATE_OPEN ? BERTH_STATE_UPDATING
           : self->suspension->asleep                   ? BERTH_STATE_ASLEEP
           : self->updates->validity.missing > 0        ? BERTH_STATE_INCOMPLETE
           : self->suspension->paused                   ? BERTH_STATE_PAUSED
                                                        : BERTH_STATE_SERVING;
}

static void add_scheduler(berth_report *report, const scheduler *queue) {
    report->running += queue->running;
    report->waiting += queue->waiting;
    report->kv_tokens_used += scheduler_used_tokens(queue);
    report->computed_tokens += queue->computed_tokens;
    report->cached_tokens += queue->cached_tokens;
    report->preemptions += queue->preemptions;
    report->drafts += queue->drafts;
    report->draft_tokens += queue->draft_tokens;
    report->accepted_tokens += queue->accepted_tokens;
    if (queue->cache.state_group != FULL_GROUP)
        report->snapshots_evicted += queue->cache.pools[queue->cache.state_group].evictions;
}

void reporter_publish(const reporter *self) {
    engine_status status = {.report = {.state = reporter_state(self),
                                       .paused = self->suspension->paused,
                                       .asleep = self->suspension->asleep,
                                       .missing_tensors = self->updates->validity.missing,
                                       .waiting = self->router->waiting_queue.waiting,
                                       .steps = self->steps,
                                       .sampled_tokens = self->sampled_tokens,
                                       .rebalances = self->balancer->rebalances,
                                       .slots_moved = self->balancer->slots_moved,
                                       .balancedness = self->balancer->balancedness},
                            .update = self->updates->latest};
    berth_report *report = &status.report;
    executor_describe(self->executor, report);
    for (size_t rank = 0; rank < self->router->ranks; rank++)
        add_scheduler(report, &self->router->schedulers[rank]);
    memcpy(report->weight_version, self->updates->version, sizeof report->weight_version);
    if (report->state == BERTH_STATE_FAILED)
        status.refusal = self->executor->lost;
    else if (report->state == BERTH_STATE_INCOMPLETE)
        validity_require(&self->updates->validity, NULL, &status.refusal);
    mailbox_publish(self->mailbox, &status);
}
