/* Tensor names, in every layout that checkpoints and trainers use. */
#ifndef BERTH_CHECKPOINT_NAMES_H
#define BERTH_CHECKPOINT_NAMES_H

#include "berth.h"

typedef enum role {
    ROLE_EMBEDDING,
    ROLE_ATTENTION_NORM,
    ROLE_QUERY,
    ROLE_KEY,
    ROLE_VALUE,
    ROLE_OUTPUT,
    ROLE_QUERY_BIAS,
    ROLE_KEY_BIAS,
    ROLE_VALUE_BIAS,
    ROLE_OUTPUT_BIAS,
    ROLE_QUERY_NORM,
    ROLE_KEY_NORM,
    ROLE_FEED_NORM,
    ROLE_GATE,
    ROLE_UP,
    ROLE_DOWN,
    ROLE_GATE_BIAS,
    ROLE_UP_BIAS,
    ROLE_DOWN_BIAS,
    ROLE_ROUTER,
    ROLE_SHARED_GATE,
    ROLE_SHARED_UP,
    ROLE_SHARED_DOWN,
    ROLE_SHARED_SWITCH,
    ROLE_EXPERT_GATE,
    ROLE_EXPERT_UP,
    ROLE_EXPERT_DOWN,
    ROLE_FINAL_NORM,
    ROLE_HEAD,
    ROLE_COUNT
} role;

static inline bool role_is_expert(role part) {
    return part >= ROLE_EXPERT_GATE && part <= ROLE_EXPERT_DOWN;
}

static inline bool role_is_routing(role part) {
    return part == ROLE_ROUTER || part == ROLE_SHARED_SWITCH;
}

/* What a name means. A tensor outside the layers counts as part of layer 0. */
typedef struct tensor_key {
    role part;
    size_t layer;
    size_t expert;
    bool fused; /* all experts at once; a fused gate holds each expert's up rows after its own */
} tensor_key;

/* Whose spelling to write. Every spelling is read. */
typedef enum spelling { SPELLING_COMMON, SPELLING_MIXTRAL, SPELLING_GRANITE } spelling;

bool name_parse(const char *name, tensor_key *key);
void name_format(spelling style, tensor_key key, char name[BERTH_NAME_BYTES]);

/* The same for a member of a quantized matrix, which has `suffix` in the place of "weight". */
bool name_parse_member(const char *name, tensor_key *key, char suffix[BERTH_NAME_BYTES]);
void name_format_member(spelling style, tensor_key key, const char *suffix,
                        char name[BERTH_NAME_BYTES]);

/* True for the RoPE buffers that old checkpoints carry. */
bool name_is_extra(const char *name);

#endif
