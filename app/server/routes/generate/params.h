/* What a client asks for, in no dialect: how to sample, and what to report. */
#ifndef BERTH_SERVER_ROUTES_GENERATE_PARAMS_H
#define BERTH_SERVER_ROUTES_GENERATE_PARAMS_H

#include "app/server/routes/generate/prompt.h"

/* The generation routes, as bits of a set. */
typedef enum endpoint { COMPLETIONS = 1, CHAT = 2, INFERENCE = 4, SGLANG = 8 } endpoint;

#define NOT_ASKED SIZE_MAX

typedef enum routing_format {
    ROUTING_NONE,
    ROUTING_NUMPY,  /* vLLM */
    ROUTING_RAW,    /* SGLang */
    ROUTING_COMPACT /* prime-rl */
} routing_format;

typedef struct output_options {
    size_t logprobs;        /* top logprobs to list beside each output token, or NOT_ASKED */
    size_t prompt_logprobs; /* the same for the prompt */
    size_t listed_tokens;   /* if not 0, an output token's list has those of logprob_token_ids */
    size_t prompt_start;    /* SGLang: the first prompt token to list, or NOT_ASKED */
    size_t unscored_rows;   /* vLLM: the prompt's tokens after the first that get no logprobs */
    routing_format routing;
    size_t routing_start;
    bool mask, packed_mask; /* the sampling mask as lists, and as slime takes it */
    bool token_ids, prompt_token_ids, prompt_ids_in_choice;
    bool tokens_as_ids, text_in_logprobs, token_ranks;
    bool echo, meta_info;
    bool reasoning, parallel_calls;
    bool streamed, usage, running_usage;
} output_options;

/* Its strings and JSON values are lent by the request's body. */
typedef struct generate_params {
    const service *served;
    endpoint endpoint;
    berth_sampling sampling;
    output_options output;
    const char *id;
    bool add_special;
    bool fills_context;  /* unless max_tokens is given */
    bool cuts_length;    /* a max_tokens that the context has no room for, instead of failing */
    size_t prompt_limit; /* how many last tokens to keep; 0 for all, NOT_ASKED for all that fit */
    json_object *stop_strings, *stop_tokens;

    /* The rest is private to parse.c and the tables of fields. */
    json_reader reader;
    bool with_logprobs, raw_routing, has_logprobs_mode;
    const char *salt, *extra_key, *constraint_key;
    /* What `sampling` points into. */
    buffer strings, tokens, biases, allowed, listed, bad_words, constraint, joined_salt;
} generate_params;

/* The encoding that vLLM's routes use unless the request names one. */
static inline routing_format params_default_routing(const generate_params *self) {
    return self->served->compact_routing ? ROUTING_COMPACT : ROUTING_NUMPY;
}

void params_free(generate_params *self);

prompt_encoding params_encoding(const generate_params *self);

/* The sampling for a prompt of `count` tokens. */
berth_sampling params_sampling(const generate_params *self, size_t count);

#endif
