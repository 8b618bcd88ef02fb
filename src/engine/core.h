/* The parts of an engine that change while it runs. Only the engine loop's thread touches them, so
 * a step, a write, a move, a sleep and a wake can never overlap, and none needs a lock.
 *
 * Each part is given pointers to the few others that it needs. Only
 * the loop and its table of commands see them all. */
#ifndef BERTH_ENGINE_CORE_H
#define BERTH_ENGINE_CORE_H

#include "engine/step.h"
#include "engine/updater.h"

/* It points into itself, so it must not be moved. */
typedef struct engine_core {
    const engine_config *config;
    mailbox *mailbox;

    executor executor;
    dp_router router;
    balancer balancer;
    suspension suspension;
    reporter reporter;
    updater updater;
    active_requests requests;
    stepper stepper;

    command *commands; /* taken from the mailbox and not yet done, in the order of arrival */
} engine_core;

/* Starts a worker on every rank, as the last thing, so any other failure comes before the model's
 * memory is taken. `options` are as the caller gave them. Destroy the core even if this fails. */
berth_status core_create(engine_core *self, const engine_config *config,
                         const berth_options *options, mailbox *box, guide_threads *guides,
                         berth_error *error);
void core_destroy(engine_core *self);

#endif
