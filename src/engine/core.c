#include "engine/core.h"

#include "base/error.h"
#include "base/system.h"

static void wire(engine_core *self, const engine_config *config, mailbox *box) {
    update_state *updates = &self->updater.state;
    *self = (engine_core){.config = config, .mailbox = box};
    self->suspension = (suspension){.executor = &self->executor, .validity = &updates->validity};
    self->reporter = (reporter){.executor = &self->executor,
                                .router = &self->router,
                                .suspension = &self->suspension,
                                .updates = updates,
                                .balancer = &self->balancer,
                                .mailbox = box};
    self->updater = (updater){.executor = &self->executor,
                              .router = &self->router,
                              .suspension = &self->suspension,
                              .reporter = &self->reporter,
                              .mailbox = box,
                              .idle_seconds = config->options.update_idle_seconds};
    self->requests =
        (active_requests){.router = &self->router, .mailbox = box, .reporter = &self->reporter};
    self->stepper = (stepper){.config = config,
                              .executor = &self->executor,
                              .router = &self->router,
                              .requests = &self->requests,
                              .reporter = &self->reporter,
                              .version = updates->version};
}

berth_status core_create(engine_core *self, const engine_config *config,
                         const berth_options *options, mailbox *box, guide_threads *guides,
                         berth_error *error) {
    wire(self, config, box);
    self->stepper.guides = guides;
    update_state *updates = &self->updater.state;
    TRY(update_state_create(updates, &config->weights, fresh_seed(), error));
    for (size_t i = 0; i < options->frozen_tensor_count; i++)
        TRY(validity_freeze(&updates->validity,
                            options->frozen_tensors ? options->frozen_tensors[i] : NULL, error));
    TRY(dp_router_create(&self->router, config->peers.count, config->limits, &config->cache,
                         error));
    TRY(stepper_allocate(&self->stepper, error));
    TRY(balancer_create(&self->balancer, config, &self->executor, error));
    return executor_create(&self->executor, config, options, error);
}

void core_destroy(engine_core *self) {
    executor_destroy(&self->executor);
    balancer_destroy(&self->balancer);
    stepper_destroy(&self->stepper);
    dp_router_destroy(&self->router);
    suspension_discard_kept(&self->suspension);
    update_state_destroy(&self->updater.state);
}
