#include "engine/mailbox.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"

/* A request takes memory by its samples, so the queue is bounded in those too. */
enum { AVERAGE_SAMPLES = 64 };

void mailbox_init(mailbox *self, size_t max_requests) {
    *self = (mailbox){.max_requests = max_requests};
    pthread_mutex_init(&self->lock, NULL);
    condition_init(&self->posted);
    condition_init(&self->command_done);
}

void mailbox_destroy(mailbox *self) {
    pthread_cond_destroy(&self->command_done);
    pthread_cond_destroy(&self->posted);
    pthread_mutex_destroy(&self->lock);
}

/* ---- From any thread ----------------------------------------------------------------------- */

static void wake_loop(mailbox *self) {
    self->has_mail = true;
    pthread_cond_signal(&self->posted);
}

static berth_status check_admission(const mailbox *self, size_t samples, berth_error *error) {
    const engine_status *status = &self->status;
    if (status->report.state == BERTH_STATE_INCOMPLETE ||
        status->report.state == BERTH_STATE_FAILED)
        return fail(error, status->refusal.status, "%s", status->refusal.message);
    if (self->requests >= self->max_requests)
        return fail(error, BERTH_BUSY, "the queue is full, at max_requests (%zu)", self->requests);
    if (self->samples > 0 && (self->samples + samples) / AVERAGE_SAMPLES > self->max_requests)
        return fail(error, BERTH_BUSY,
                    "the queue is full, with %zu samples: it holds %d times max_requests",
                    self->samples, AVERAGE_SAMPLES);
    return BERTH_OK;
}

berth_status mailbox_post_request(mailbox *self, berth_request *request, berth_error *error) {
    pthread_mutex_lock(&self->lock);
    berth_status status = check_admission(self, request->params.n, error);
    if (status == BERTH_OK) {
        self->requests++;
        self->samples += request->params.n;
        request->mailbox = self;
        request->ticket = self->next_ticket++;
        atomic_fetch_add(&request->references, 1);
        request_list_append(&self->pending.arrivals, request);
        wake_loop(self);
    }
    pthread_mutex_unlock(&self->lock);
    return status;
}

void mailbox_cancel_request(berth_request *request) {
    pthread_mutex_lock(&request->lock);
    if (!request->shown.ended && !atomic_exchange(&request->cancelled, true)) {
        mailbox *self = request->mailbox;
        pthread_mutex_lock(&self->lock);
        self->pending.has_cancels = true;
        wake_loop(self);
        pthread_mutex_unlock(&self->lock);
    }
    pthread_mutex_unlock(&request->lock);
}

berth_status mailbox_post_command(mailbox *self, command *cmd, berth_error *error) {
    pthread_mutex_lock(&self->lock);
    cmd->ticket = self->next_ticket;
    command_append(&self->pending.commands, cmd);
    wake_loop(self);
    while (!cmd->done)
        pthread_cond_wait(&self->command_done, &self->lock);
    pthread_mutex_unlock(&self->lock);
    if (error && cmd->error.status != BERTH_OK)
        *error = cmd->error;
    return cmd->error.status;
}

/* The caller can't wait for the loop, so the update is looked up in the published copy. */
void mailbox_post_failure(mailbox *self, const berth_update *call, const berth_error *cause) {
    pthread_mutex_lock(&self->lock);
    const update_record *latest = &self->status.update;
    if (update_owns(latest, call) && self->pending.failed_id != latest->id) {
        self->pending.failed_id = latest->id;
        self->pending.failure = *cause;
        wake_loop(self);
    }
    pthread_mutex_unlock(&self->lock);
}

void mailbox_post_close(mailbox *self) {
    pthread_mutex_lock(&self->lock);
    self->pending.closing = true;
    wake_loop(self);
    pthread_mutex_unlock(&self->lock);
}

void mailbox_wake(mailbox *self) {
    pthread_mutex_lock(&self->lock);
    wake_loop(self);
    pthread_mutex_unlock(&self->lock);
}

berth_report mailbox_report(mailbox *self) {
    pthread_mutex_lock(&self->lock);
    berth_report report = self->status.report;
    report.requests = self->requests;
    pthread_mutex_unlock(&self->lock);
    return report;
}

void mailbox_folder(mailbox *self, char folder[PATH_MAX]) {
    pthread_mutex_lock(&self->lock);
    memcpy(folder, self->folder, PATH_MAX);
    pthread_mutex_unlock(&self->lock);
}

/* ---- From the engine loop ------------------------------------------------------------------ */

mail mailbox_collect(mailbox *self, double deadline) {
    pthread_mutex_lock(&self->lock);
    while (!self->has_mail && clock_seconds() < deadline)
        condition_wait_until(&self->posted, &self->lock, deadline);
    mail taken = self->pending;
    self->pending.arrivals = (request_list){0};
    self->pending.commands = NULL;
    self->has_mail = self->pending.has_cancels = false;
    pthread_mutex_unlock(&self->lock);
    return taken;
}

void mailbox_finish_command(mailbox *self, command *cmd) {
    pthread_mutex_lock(&self->lock);
    cmd->done = true;
    pthread_cond_broadcast(&self->command_done);
    pthread_mutex_unlock(&self->lock);
}

void mailbox_finish_request(mailbox *self, const berth_request *request) {
    pthread_mutex_lock(&self->lock);
    self->requests--;
    self->samples -= request->params.n;
    pthread_mutex_unlock(&self->lock);
}

void mailbox_publish(mailbox *self, const engine_status *status) {
    pthread_mutex_lock(&self->lock);
    self->status = *status;
    pthread_mutex_unlock(&self->lock);
}

void mailbox_set_folder(mailbox *self, const char *folder) {
    pthread_mutex_lock(&self->lock);
    snprintf(self->folder, sizeof self->folder, "%s", folder);
    pthread_mutex_unlock(&self->lock);
}
