#include "engine/guide_threads.h"

#include <math.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/system.h"

/* A request fails once its masks have taken DEBT_SECONDS more than FAIR_SECONDS each. A usual one
 * takes microseconds, but the first in each state of a grammar looks at the whole vocabulary. */
#define FAIR_SECONDS 0.05
#define DEBT_SECONDS 10.0

void guide_threads_init(guide_threads *self, mailbox *box) {
    *self = (guide_threads){.mailbox = box};
    pthread_mutex_init(&self->lock, NULL);
    condition_init(&self->posted);
    condition_init(&self->caught_up);
}

static void drop_all(sample *list) {
    for (sample *next; list; list = next) {
        next = list->errand.next;
        request_unref(list->request);
    }
}

void guide_threads_destroy(guide_threads *self) {
    pthread_mutex_lock(&self->lock);
    self->closing = true;
    pthread_cond_broadcast(&self->posted);
    pthread_mutex_unlock(&self->lock);
    for (size_t i = 0; i < self->started; i++)
        pthread_join(self->threads[i], NULL);
    drop_all(self->first);
    drop_all(self->done);
    pthread_cond_destroy(&self->caught_up);
    pthread_cond_destroy(&self->posted);
    pthread_mutex_destroy(&self->lock);
}

/* Called and returns with the lock held. One failure is that of all the request's samples. */
static void advance(guide_threads *self, sample *owner) {
    berth_request *request = owner->request;
    if (request->guide_failure.status == BERTH_OK && !atomic_load(&request->cancelled)) {
        pthread_mutex_unlock(&self->lock);
        berth_error error;
        double seconds = 0;
        berth_status status = guide_advance(&owner->guide, &request->rules, &request->params,
                                            owner->errand.token, &seconds, &error);
        pthread_mutex_lock(&self->lock);
        request->guide_debt = fmax(request->guide_debt + seconds - FAIR_SECONDS, 0);
        if (status == BERTH_OK && request->guide_debt > DEBT_SECONDS)
            status =
                fail(&error, BERTH_INVALID, "the constraint is too complex: its masks are slow");
        if (status != BERTH_OK && request->guide_failure.status == BERTH_OK)
            request->guide_failure = error;
        owner->errand.has_mask = status == BERTH_OK;
    }
    owner->errand.next = self->done;
    self->done = owner;
    if (owner->errand.step != self->step)
        mailbox_wake(self->mailbox);
    else if (--self->awaited == 0)
        pthread_cond_signal(&self->caught_up);
}

static void *run(void *context) {
    guide_threads *self = context;
    pthread_mutex_lock(&self->lock);
    while (!self->closing) {
        sample *owner = self->first;
        if (owner) {
            self->first = owner->errand.next;
            advance(self, owner);
        } else {
            pthread_cond_wait(&self->posted, &self->lock);
        }
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

berth_status guide_threads_start(guide_threads *self, berth_error *error) {
    pthread_mutex_lock(&self->lock);
    while (self->started < GUIDE_THREADS && start_thread(&self->threads[self->started], run, self))
        self->started++;
    bool has_any = self->started > 0;
    pthread_mutex_unlock(&self->lock);
    return has_any ? BERTH_OK : fail(error, BERTH_NO_MEMORY, "can't start a thread for grammars");
}

void guide_threads_post(guide_threads *self, sample *owner) {
    atomic_fetch_add(&owner->request->references, 1);
    owner->sequence.held = true;
    pthread_mutex_lock(&self->lock);
    owner->errand =
        (guide_errand){.token = owner->tokens[owner->live.token_count - 1], .step = self->step};
    *(self->first ? &self->last->errand.next : &self->first) = owner;
    self->last = owner;
    self->awaited++;
    pthread_mutex_unlock(&self->lock);
}

void guide_threads_await(guide_threads *self, double seconds) {
    double deadline = clock_seconds() + seconds;
    pthread_mutex_lock(&self->lock);
    if (self->awaited > 0)
        pthread_cond_broadcast(&self->posted);
    while (self->awaited > 0 && clock_seconds() < deadline)
        condition_wait_until(&self->caught_up, &self->lock, deadline);
    self->awaited = 0;
    self->step++;
    pthread_mutex_unlock(&self->lock);
}

sample *guide_threads_collect(guide_threads *self) {
    pthread_mutex_lock(&self->lock);
    sample *done = self->done;
    self->done = NULL;
    pthread_mutex_unlock(&self->lock);
    return done;
}
