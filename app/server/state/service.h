/* What is served: the engine, its model, and the server's limits. The command fills this in and
 * owns all that it points to. Nothing in it changes while the server runs. */
#ifndef BERTH_SERVER_STATE_SERVICE_H
#define BERTH_SERVER_STATE_SERVICE_H

#include <stdatomic.h>

#include "berth.h"

enum { MOST_OTHER_NAMES = 15 };

typedef struct server_limits {
    size_t body_bytes;   /* of a JSON body; an upload has no limit */
    size_t memory_bytes; /* that all requests may reserve together */
    size_t prompts;      /* in one request */
    size_t logprobs;     /* top logprobs at one position */
    size_t queued;       /* prompts running or waiting */
    size_t connections;  /* that may be generating at once */
    double idle_seconds;
} server_limits;

/* How trainers send weights. */
typedef struct transfer_settings {
    bool echoes_ipc;          /* as the backend; either one works */
    bool knows_layout;        /* of vLLM's packed broadcasts, which their calls don't tell */
    bool packs_buckets;       /* as up to vLLM 0.34, and not chunks */
    const char *nccl_library; /* or NULL */
    const char *python;       /* that has the package's gloo relay, or NULL */
    double seconds;           /* that the relay may wait for a trainer */
} transfer_settings;

typedef struct service {
    berth_engine *engine;
    berth_info info;
    const berth_tokenizer *tokenizer; /* NULL if the model has none */
    const berth_chat *chat;           /* NULL if the model has no tokenizer */
    const char *model;                /* as the command line gave it */
    const char *folder;
    const char *name;                          /* what clients call the model */
    const char *other_names[MOST_OTHER_NAMES]; /* that they may also call it */
    size_t other_name_count;
    const char *architecture; /* as config.json names it, or NULL */
    bool has_logprobs_mode;   /* without it, each dialect keeps its engine's default */
    berth_logprobs_mode logprobs_mode;
    server_limits limits;
    transfer_settings transfer;
    uint64_t seed;
    atomic_size_t *seeds_drawn;    /* from `seed`; NULL if there is none */
    bool tokens_as_ids;            /* the default of OpenAI's return_tokens_as_token_ids */
    bool trusts_templates;         /* that requests bring */
    bool memory_saver, sleep_mode; /* flags that are only echoed */
    /* vLLM's clients can't ask for these in a request. `compact_routing` is prime-rl's encoding. */
    bool return_routed_experts, compact_routing, return_sampling_mask;
} service;

enum { STATE_KINDS = BERTH_STATE_FAILED + 1 };
extern const char *const state_names[STATE_KINDS];

/* The engine's latest report. It never waits. */
berth_report service_report(const service *served);

bool service_has_name(const service *served, const char *name);

/* With --seed, gives a request that has no seed the next of a repeatable series. */
void service_seed(const service *served, berth_sampling *sampling);

/* Includes requests that the engine has yet to take from its mailbox. */
size_t waiting_samples(const berth_report *report);

/* In tokens, on all ranks together. */
size_t kv_capacity(const berth_info *info);

/* Fails for a dense model. */
berth_status require_experts(const berth_info *info, berth_error *error);

#endif
