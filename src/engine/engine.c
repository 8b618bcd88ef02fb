#include "engine/engine.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/system.h"
#include "engine/loop.h"

static void *run_loop(void *core) {
    engine_loop_run(core);
    return NULL;
}

static void destroy(berth_engine *self) {
    guide_threads_destroy(&self->guides);
    grammar_cache_destroy(&self->grammars);
    core_destroy(self->core);
    free(self->core);
    mailbox_destroy(&self->mailbox);
}

static berth_status start(berth_engine *self, const berth_options *options, berth_error *error) {
    TRY(core_create(self->core, &self->config, options, &self->mailbox, &self->guides, error));
    self->device = executor_device(&self->core->executor);
    self->validity = &self->core->updater.state.validity;
    if (self->device->transport)
        self->config.info.transport = self->device->transport;
    if (!start_thread(&self->thread, run_loop, self->core))
        return fail(error, BERTH_NO_MEMORY, "can't start the engine's thread");
    return BERTH_OK;
}

berth_status engine_start(berth_engine *self, const berth_options *options, berth_error *error) {
    self->core = malloc(sizeof *self->core);
    if (!self->core)
        return fail_memory(error, "an engine");
    mailbox_init(&self->mailbox, self->config.options.max_requests);
    const model_config *model = &self->config.model;
    self->grammars = (grammar_cache){.tokenizer = self->tokenizer,
                                     .vocabulary = model->vocabulary,
                                     .end_tokens = model->end_tokens,
                                     .end_token_count = model->end_token_count};
    grammar_cache_init(&self->grammars);
    guide_threads_init(&self->guides, &self->mailbox);
    berth_status status = start(self, options, error);
    if (status != BERTH_OK)
        destroy(self);
    return status;
}

void engine_stop(berth_engine *self) {
    mailbox_post_close(&self->mailbox);
    pthread_join(self->thread, NULL);
    destroy(self);
}
