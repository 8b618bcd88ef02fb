/* An engine as the public calls see it: what never changes once it has started, and the mailbox.
 * All else is in its core, which belongs to the thread of the engine loop. */
#ifndef BERTH_ENGINE_ENGINE_H
#define BERTH_ENGINE_ENGINE_H

#include "engine/guide_threads.h"

struct berth_engine {
    engine_config config;
    berth_tokenizer *tokenizer;      /* NULL if the model has none */
    char first_folder[PATH_MAX];     /* that it was opened on */
    struct local_ranks *local_ranks; /* NULL unless the other ranks are threads of this process */

    /* Set by engine_start. The two pointers are only for what their headers allow any thread. */
    mailbox mailbox;
    grammar_cache grammars;
    guide_threads guides;
    const backend *device;
    const validity_table *validity;
    struct engine_core *core;
    pthread_t thread;

    struct channel_table *channels; /* to trainers; src/api/trainer has them */
};

/* Starts the workers and the loop, with no weights yet, for an engine whose first four members are
 * set. `options` are as the caller gave them. A failure leaves nothing to stop. */
berth_status engine_start(berth_engine *self, const berth_options *options, berth_error *error);

/* Aborts the requests, ends the loop, and frees what engine_start took. */
void engine_stop(berth_engine *self);

#endif
