/* The decider's loop, and its mailbox. */
#include <fenv.h>
#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "engine/engine.h"

/* A request takes memory by its samples, so the queue is bounded in those too. */
enum { AVERAGE_SAMPLES = 64 };

static void append(request_list *list, berth_request *request) {
    request->before = list->last;
    request->after = NULL;
    *(list->last ? &list->last->after : &list->first) = request;
    list->last = request;
}

static void append_commands(command **list, command *more) {
    while (*list)
        list = &(*list)->next;
    *list = more;
}

static void ring(mailbox *mail) {
    mail->has_mail = true;
    pthread_cond_signal(&mail->posted);
}

berth_status engine_post_request(berth_engine *self, berth_request *request, berth_error *error) {
    mailbox *mail = &self->mail;
    berth_status status = BERTH_OK;
    pthread_mutex_lock(&mail->lock);
    if (mail->report.state == BERTH_STATE_INCOMPLETE) {
        status = fail(error, BERTH_INCOMPLETE, "%s", mail->incomplete.message);
    } else if (mail->report.requests >= self->design.options.max_requests) {
        status = fail(error, BERTH_BUSY, "the queue is full, at max_requests (%zu)",
                      mail->report.requests);
    } else if (mail->samples > 0 && (mail->samples + request->rules.n) / AVERAGE_SAMPLES >
                                        self->design.options.max_requests) {
        status = fail(error, BERTH_BUSY,
                      "the queue is full, with %zu samples: it holds %d times max_requests",
                      mail->samples, AVERAGE_SAMPLES);
    } else {
        mail->samples += request->rules.n;
        request->engine = self;
        request->ticket = mail->next_ticket++;
        atomic_fetch_add(&request->holders, 1);
        append(&mail->arrivals, request);
        mail->report.requests++;
        ring(mail);
    }
    pthread_mutex_unlock(&mail->lock);
    return status;
}

berth_status engine_post_command(berth_engine *self, command *order, berth_error *error) {
    mailbox *mail = &self->mail;
    pthread_mutex_lock(&mail->lock);
    order->ticket = mail->next_ticket;
    append_commands(&mail->commands, order);
    ring(mail);
    while (!order->answered)
        pthread_cond_wait(&mail->answered, &mail->lock);
    pthread_mutex_unlock(&mail->lock);
    if (error && order->error.status != BERTH_OK)
        *error = order->error;
    return order->error.status;
}

void engine_post_cancel(berth_engine *self) {
    pthread_mutex_lock(&self->mail.lock);
    self->mail.has_cancels = true;
    ring(&self->mail);
    pthread_mutex_unlock(&self->mail.lock);
}

static berth_state state_of(const berth_engine *self) {
    return self->update.stage == UPDATE_OPEN ? BERTH_STATE_UPDATING
           : self->asleep                    ? BERTH_STATE_ASLEEP
           : self->rank.store.missing > 0    ? BERTH_STATE_INCOMPLETE
           : self->paused                    ? BERTH_STATE_PAUSED
                                             : BERTH_STATE_SERVING;
}

void engine_report(berth_engine *self) {
    const worker *rank = &self->rank;
    const scheduler *line = &self->line;
    const berth_info *info = &self->design.info;
    berth_report report = {.state = state_of(self),
                           .paused = self->paused,
                           .asleep = self->asleep,
                           .missing_tensors = rank->store.missing,
                           .plans_captured = rank->plans_captured,
                           .weights_address = rank->store.memory.base,
                           .kv_address = rank->kv.base,
                           .scratch_address = rank->scratch.base,
                           .weights_bytes = rank->store.memory.held ? info->weights_bytes : 0,
                           .kv_bytes = rank->kv.held ? info->kv_bytes : 0,
                           .scratch_bytes = rank->scratch.held ? info->scratch_bytes : 0,
                           .running = line->running,
                           .waiting = line->waiting,
                           .kv_tokens_used =
                               (size_t)(line->pool.count - line->pool.unused) * PAGE_TOKENS,
                           .steps = self->steps,
                           .computed_tokens = line->computed_tokens,
                           .cached_tokens = line->cached_tokens,
                           .sampled_tokens = self->sampled_tokens,
                           .preemptions = line->preemptions};
    memcpy(report.weight_version, self->version, sizeof report.weight_version);
    pthread_mutex_lock(&self->mail.lock);
    if (report.state == BERTH_STATE_INCOMPLETE)
        name_absent_units(&self->design.weights, rank->store.states, BERTH_INCOMPLETE,
                          "tensors are missing until an update writes them",
                          &self->mail.incomplete);
    report.requests = self->mail.report.requests;
    self->mail.report = report;
    pthread_mutex_unlock(&self->mail.lock);
}

void engine_end_sample(berth_engine *self, sample *ending, berth_finish finish) {
    berth_request *request = ending->request;
    scheduler_remove(&self->line, &ending->line);
    sample_finish(ending, finish);

    if (--request->unfinished > 0) {
        request_show(ending);
        return;
    }
    *(request->before ? &request->before->after : &self->requests.first) = request->after;
    *(request->after ? &request->after->before : &self->requests.last) = request->before;
    pthread_mutex_lock(&self->mail.lock);
    self->mail.report.requests--;
    self->mail.samples -= request->rules.n;
    pthread_mutex_unlock(&self->mail.lock);
    engine_report(self);
    request_show(ending);
    request_let_go(request);
}

static void abort_request(berth_engine *self, berth_request *request) {
    sample *next = request->samples;
    for (size_t left = request->unfinished; left > 0; left--) {
        while (next->own.finish != BERTH_UNFINISHED)
            next++;
        engine_end_sample(self, next++, BERTH_ABORTED);
    }
}

size_t engine_abort(berth_engine *self, uint64_t ticket) {
    size_t count = 0;
    for (; self->requests.first && self->requests.first->ticket < ticket; count++)
        abort_request(self, self->requests.first);
    return count;
}

/* Takes in the mail, waiting for some if `idle`. False once the engine is closing. */
static bool collect_mail(berth_engine *self, bool idle) {
    mailbox *mail = &self->mail;
    double deadline = self->update.stage == UPDATE_OPEN ? self->update.deadline : INFINITY;
    pthread_mutex_lock(&mail->lock);
    while (idle && !mail->has_mail && clock_seconds() < deadline)
        condition_wait_until(&mail->posted, &mail->lock, deadline);
    berth_request *arrivals = mail->arrivals.first;
    bool has_cancels = mail->has_cancels, closing = mail->closing;
    append_commands(&self->commands, mail->commands);
    mail->arrivals = (request_list){0};
    mail->commands = NULL;
    mail->has_mail = mail->has_cancels = false;
    pthread_mutex_unlock(&mail->lock);

    for (berth_request *request = arrivals, *next; request; request = next) {
        next = request->after;
        append(&self->requests, request);
        for (size_t i = 0; i < request->rules.n; i++) {
            request->samples[i].line.ticket = request->ticket;
            scheduler_add(&self->line, &request->samples[i].line);
        }
    }
    for (berth_request *request = self->requests.first, *next; has_cancels && request;
         request = next) {
        next = request->after;
        if (atomic_load(&request->cancelled))
            abort_request(self, request);
    }
    return !closing;
}

/* Requests that can't run never hold a command up. */
static bool must_wait(const berth_engine *self, const command *order) {
    if (command_drains(order) && state_of(self) == BERTH_STATE_SERVING && self->requests.first &&
        self->requests.first->ticket < order->ticket)
        return true;
    return command_blocked(order, self);
}

/* Runs every command that need not wait, so one that drains delays no other. Says whether any ran,
 * and lowers `barrier` to keep later requests from starting before those that wait. */
static bool run_commands(berth_engine *self, uint64_t *barrier) {
    bool any = false;
    for (command **link = &self->commands, *order; (order = *link);) {
        bool waits = !order->overruled && must_wait(self, order);
        if (!waits) {
            command_run(order, self);
            any = true;
        } else if (command_drains(order) && order->ticket < *barrier) {
            *barrier = order->ticket;
        }
        if (waits || order->unfinished) {
            link = &order->next;
            continue;
        }
        *link = order->next;
        engine_report(self);
        pthread_mutex_lock(&self->mail.lock);
        order->answered = true;
        pthread_cond_broadcast(&self->mail.answered);
        pthread_mutex_unlock(&self->mail.lock);
    }
    return any;
}

void *engine_decide(void *engine) {
    berth_engine *self = engine;
    fesetenv(FE_DFL_ENV);
    for (bool busy = false; collect_mail(self, !busy);) {
        uint64_t barrier = UINT64_MAX;
        busy = run_commands(self, &barrier);
        busy |= update_expire(self);
        if (state_of(self) == BERTH_STATE_SERVING && engine_step(self, barrier))
            busy = true;
        engine_report(self);
    }
    engine_abort(self, UINT64_MAX);
    return NULL;
}
