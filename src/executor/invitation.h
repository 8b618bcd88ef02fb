/* The handshake that starts an engine on several ranks. Rank 0 sends every other an invitation, and
 * each responds with a berth_error that says whether its worker has started. */
#ifndef BERTH_EXECUTOR_INVITATION_H
#define BERTH_EXECUTOR_INVITATION_H

#include <limits.h>

#include "config/engine_config.h"

/* Starting reads a cold disk, and can't report its progress, so it may take this many timeouts. */
enum { STARTUP_TIMEOUTS = 10 };

typedef struct invitation {
    char release[32];      /* of Berth, which must be the same on every rank */
    bool dismissed;        /* no more engines will come; the rest then means nothing */
    bool is_poll;          /* it only asks whether `kernels` is the rank's own default */
    berth_options options; /* its pointers mean nothing; the next four stand for them */
    char model[PATH_MAX], kernels[32], hf_overrides[MAX_OVERRIDES_BYTES + 1];
    char ignored[IGNORED_BYTES]; /* as in tensor_table */
    uint64_t fingerprint;
} invitation;

berth_status invitation_fill(invitation *self, const engine_config *config,
                             const berth_options *options, berth_error *error);

/* To every other rank. `room` has a transfer for each. */
berth_status invitation_send(invitation *self, const rank_link *link, berth_transfer *room,
                             berth_error *error);

/* Asks the other ranks whether `kernels` is the fastest set on every one of them. */
berth_status invitation_poll(const rank_link *link, const char *kernels, bool *all_agree,
                             berth_error *error);
berth_status invitation_answer_poll(const invitation *self, const rank_link *link,
                                    berth_error *error);

/* A hash of what two ranks must agree on, beyond their options: the config.json in `folder`, and
 * the formats of the weights. */
berth_status config_fingerprint(const engine_config *config, const char *folder,
                                uint64_t *fingerprint, berth_error *error);

#endif
