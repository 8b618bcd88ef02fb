#include "executor/follower.h"

#include <fenv.h>

#include "base/error.h"
#include "executor/invitation.h"
#include "executor/thread_transport.h"
#include "worker/handlers.h"

/* A follower waits longer than rank 0, which knows who is late and so gives the better message. */
static const double timeout_factor = 1.5;

typedef struct follower {
    invitation offer;
    engine_config config;
    worker worker;
} follower;

static berth_status start_worker(follower *self, const berth_ranks *ranks, berth_error *error) {
    berth_options options = self->offer.options;
    options.model = self->offer.model;
    options.kernels = self->offer.kernels;
    options.hf_overrides = self->offer.hf_overrides;
    options.generation_config = options.override_generation_config = NULL; /* rank 0's concern */
    const char *ignored[IGNORED_BYTES / 2];
    options.ignore_tensors = ignored;
    options.ignore_tensor_count = 0;
    for (const char *at = self->offer.ignored; *at; at += strlen(at) + 1)
        ignored[options.ignore_tensor_count++] = at;
    options.ranks = ranks;
    checkpoint files = {0};
    berth_status status = engine_config_create(&self->config, &options, &files, error);
    checkpoint_close(&files);
    TRY(status);
    uint64_t fingerprint = 0;
    TRY(config_fingerprint(&self->config, options.model, &fingerprint, error));
    if (fingerprint != self->offer.fingerprint)
        return fail(error, BERTH_INVALID,
                    "%s has another config.json, or other formats, here than on rank 0",
                    options.model);
    TRY(worker_check_fit(&self->config, error));
    return worker_create(&self->worker, &self->config, error);
}

static berth_status handle_until_closed(worker *self, berth_error *error) {
    self->link.seconds *= timeout_factor;
    self->link.health = thread_transport_health;
    rank_link waiting = {self->link.table, .seconds = self->link.seconds * STARTUP_TIMEOUTS};
    for (message_kind kind = MESSAGE_PING; kind != MESSAGE_CLOSE; waiting = self->link) {
        berth_transfer message = {0, self->inbox.data, self->inbox.capacity};
        TRY(link_exchange(&waiting, NULL, 0, &message, 1, error));
        self->inbox.length = message.bytes;
        kind = worker_handle(self);
        self->response.read = 0;
        const response_header *head = message_take(&self->response, sizeof *head);
        if (head->status == BERTH_RANK_LOST)
            return fail(error, BERTH_RANK_LOST, "%s",
                        ((const berth_error *)message_take(&self->response, 0))->message);
        berth_transfer response = {0, self->response.data, self->response.length};
        TRY(link_exchange(&self->link, &response, 1, NULL, 0, error));
    }
    return BERTH_OK;
}

static berth_status join_engine(follower *self, const rank_link *link, berth_error *error) {
    berth_error outcome = {0};
    outcome.status = start_worker(self, &link->table, &outcome);
    berth_status status =
        link_exchange(link, &(berth_transfer){0, &outcome, sizeof outcome}, 1, NULL, 0, error);
    if (status == BERTH_OK && outcome.status == BERTH_OK)
        status = handle_until_closed(&self->worker, error);
    worker_destroy(&self->worker);
    engine_config_destroy(&self->config);
    return status;
}

static berth_status follow(follower *self, const rank_link *link, berth_error *error) {
    for (;;) {
        memset(self, 0, sizeof *self);
        berth_transfer received = {0, &self->offer, sizeof self->offer};
        TRY(link_exchange(link, NULL, 0, &received, 1, error));
        if (received.bytes != sizeof self->offer ||
            strncmp(self->offer.release, berth_version(), sizeof self->offer.release) != 0)
            return fail(error, BERTH_RANK_LOST, "rank %zu runs Berth %s, and rank 0 another build",
                        link->table.rank, berth_version());
        if (self->offer.dismissed)
            return BERTH_OK;
        TRY(self->offer.is_poll ? invitation_answer_poll(&self->offer, link, error)
                                : join_engine(self, link, error));
    }
}

berth_status follower_run(const rank_link *link, berth_error *error) {
    fenv_t host; /* whose rounding mode or flush-to-zero would change the bits */
    fegetenv(&host);
    fesetenv(FE_DFL_ENV);
    follower self;
    berth_status status = follow(&self, link, error);
    fesetenv(&host);
    return status;
}
