/* The threads that work out grammars' masks. After each of its tokens a guided sample is handed to
 * them, and is held out of steps until it comes back. The engine loop waits only briefly for that,
 * so a slow grammar slows its own samples and no others. */
#ifndef BERTH_ENGINE_GUIDE_THREADS_H
#define BERTH_ENGINE_GUIDE_THREADS_H

#include "engine/mailbox.h"

enum { GUIDE_THREADS = 4 };

typedef struct guide_threads {
    mailbox *mailbox;
    pthread_mutex_t lock; /* for the rest, and the `errand` of the samples that are handed over */
    pthread_cond_t posted, caught_up;
    sample *first, *last; /* to do */
    sample *done;
    uint64_t step;  /* counts the engine loop's waits */
    size_t awaited; /* of the samples that were posted since the last one */
    bool closing;
    size_t started;
    pthread_t threads[GUIDE_THREADS];
} guide_threads;

void guide_threads_init(guide_threads *self, mailbox *box);

/* Once the engine loop has ended, and before the mailbox is gone. */
void guide_threads_destroy(guide_threads *self);

/* From any thread, before it submits a request with a grammar. */
berth_status guide_threads_start(guide_threads *self, berth_error *error);

/* ---- From the engine loop ---- */

/* Hands over a sample that has just got a token, with a reference to its request. */
void guide_threads_post(guide_threads *self, sample *owner);

/* Waits for at most `seconds` until those that were posted are done. A later one wakes the loop. */
void guide_threads_await(guide_threads *self, double seconds);

/* The samples that are done, linked by their `errand`. The caller gets their references. */
sample *guide_threads_collect(guide_threads *self);

#endif
