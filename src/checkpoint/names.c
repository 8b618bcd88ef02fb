#include "checkpoint/names.h"

#include <stdio.h>
#include <string.h>

#include "base/sizes.h"

typedef struct pattern {
    const char *text; /* @ is a layer's number, and # an expert's */
    role part;
    spelling style;
    bool fused;
} pattern;

#define LAYER "model.layers.@."

static const pattern patterns[] = {
    {"model.embed_tokens.weight", .part = ROLE_EMBEDDING},
    {"model.norm.weight", .part = ROLE_FINAL_NORM},
    {"lm_head.weight", .part = ROLE_HEAD},
    {LAYER "input_layernorm.weight", .part = ROLE_ATTENTION_NORM},
    {LAYER "self_attn.q_proj.weight", .part = ROLE_QUERY},
    {LAYER "self_attn.k_proj.weight", .part = ROLE_KEY},
    {LAYER "self_attn.v_proj.weight", .part = ROLE_VALUE},
    {LAYER "self_attn.o_proj.weight", .part = ROLE_OUTPUT},
    {LAYER "self_attn.q_proj.bias", .part = ROLE_QUERY_BIAS},
    {LAYER "self_attn.k_proj.bias", .part = ROLE_KEY_BIAS},
    {LAYER "self_attn.v_proj.bias", .part = ROLE_VALUE_BIAS},
    {LAYER "self_attn.o_proj.bias", .part = ROLE_OUTPUT_BIAS},
    {LAYER "self_attn.q_norm.weight", .part = ROLE_QUERY_NORM},
    {LAYER "self_attn.k_norm.weight", .part = ROLE_KEY_NORM},
    {LAYER "post_attention_layernorm.weight", .part = ROLE_FEED_NORM},
    {LAYER "mlp.gate_proj.weight", .part = ROLE_GATE},
    {LAYER "mlp.up_proj.weight", .part = ROLE_UP},
    {LAYER "mlp.down_proj.weight", .part = ROLE_DOWN},
    {LAYER "mlp.gate_proj.bias", .part = ROLE_GATE_BIAS},
    {LAYER "mlp.up_proj.bias", .part = ROLE_UP_BIAS},
    {LAYER "mlp.down_proj.bias", .part = ROLE_DOWN_BIAS},
    {LAYER "mlp.gate.weight", .part = ROLE_ROUTER},
    {LAYER "mlp.shared_expert.gate_proj.weight", .part = ROLE_SHARED_GATE},
    {LAYER "mlp.shared_expert.up_proj.weight", .part = ROLE_SHARED_UP},
    {LAYER "mlp.shared_expert.down_proj.weight", .part = ROLE_SHARED_DOWN},
    {LAYER "mlp.shared_expert_gate.weight", .part = ROLE_SHARED_SWITCH},
    {LAYER "mlp.experts.#.gate_proj.weight", .part = ROLE_EXPERT_GATE},
    {LAYER "mlp.experts.#.up_proj.weight", .part = ROLE_EXPERT_UP},
    {LAYER "mlp.experts.#.down_proj.weight", .part = ROLE_EXPERT_DOWN},
    {LAYER "mlp.experts.gate_up_proj", ROLE_EXPERT_GATE, SPELLING_COMMON, true},
    {LAYER "mlp.experts.down_proj", ROLE_EXPERT_DOWN, SPELLING_COMMON, true},

    {LAYER "block_sparse_moe.gate.weight", ROLE_ROUTER, SPELLING_MIXTRAL, false},
    {LAYER "block_sparse_moe.experts.#.w1.weight", ROLE_EXPERT_GATE, SPELLING_MIXTRAL, false},
    {LAYER "block_sparse_moe.experts.#.w3.weight", ROLE_EXPERT_UP, SPELLING_MIXTRAL, false},
    {LAYER "block_sparse_moe.experts.#.w2.weight", ROLE_EXPERT_DOWN, SPELLING_MIXTRAL, false},

    {LAYER "block_sparse_moe.router.layer.weight", ROLE_ROUTER, SPELLING_GRANITE, false},
    {LAYER "block_sparse_moe.input_linear.weight", ROLE_EXPERT_GATE, SPELLING_GRANITE, true},
    {LAYER "block_sparse_moe.output_linear.weight", ROLE_EXPERT_DOWN, SPELLING_GRANITE, true},
    {LAYER "block_sparse_moe.router.weight", ROLE_ROUTER, SPELLING_GRANITE, false},
    {LAYER "block_sparse_moe.experts.gate_up_proj", ROLE_EXPERT_GATE, SPELLING_GRANITE, true},
    {LAYER "block_sparse_moe.experts.down_proj", ROLE_EXPERT_DOWN, SPELLING_GRANITE, true},
};

static bool read_number(const char **at, size_t *number) {
    size_t digits = strspn(*at, "0123456789");
    if (digits == 0 || digits > 9 || (digits > 1 && **at == '0'))
        return false;
    for (*number = 0; digits > 0; digits--)
        *number = *number * 10 + (size_t)(*(*at)++ - '0');
    return true;
}

static bool matches(const char *text, const char *name, tensor_key *key) {
    for (; *text; text++) {
        if (*text == '@' || *text == '#') {
            if (!read_number(&name, *text == '@' ? &key->layer : &key->expert))
                return false;
        } else if (*name++ != *text) {
            return false;
        }
    }
    return *name == '\0';
}

bool name_parse(const char *name, tensor_key *key) {
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        *key = (tensor_key){.part = patterns[i].part, .fused = patterns[i].fused};
        if (matches(patterns[i].text, name, key))
            return true;
    }
    return false;
}

static const pattern *find_pattern(spelling style, tensor_key key) {
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (patterns[i].part == key.part && patterns[i].fused == key.fused &&
            patterns[i].style == style)
            return &patterns[i];
    return NULL;
}

void name_format(spelling style, tensor_key key, char name[BERTH_NAME_BYTES]) {
    const pattern *found = find_pattern(style, key);
    if (!found)
        found = find_pattern(SPELLING_COMMON, key);
    for (const char *text = found ? found->text : ""; *text; text++) {
        if (*text == '@' || *text == '#')
            name += snprintf(name, 21, "%zu", *text == '@' ? key.layer : key.expert);
        else
            *name++ = *text;
    }
    *name = '\0';
}

bool name_parse_member(const char *name, tensor_key *key, char suffix[BERTH_NAME_BYTES]) {
    const char *last = strrchr(name, '.');
    if (!last || strlen(name) + sizeof ".weight" > BERTH_NAME_BYTES)
        return false;
    /* Fused experts have no "weight" to replace: gate_up_proj has gate_up_proj_scale_inv. */
    const char *fused = strstr(last, "_proj_");
    const char *cut = fused ? fused + strlen("_proj") : last + 1;
    char whole[BERTH_NAME_BYTES];
    snprintf(whole, sizeof whole, "%.*s%s", (int)(cut - name), name, fused ? "" : "weight");
    snprintf(suffix, BERTH_NAME_BYTES, "%s%s", fused ? "weight" : "", cut);
    return name_parse(whole, key);
}

void name_format_member(spelling style, tensor_key key, const char *suffix,
                        char name[BERTH_NAME_BYTES]) {
    name_format(style, key, name);
    size_t stem = strlen(name) - strlen("weight");
    snprintf(name + stem, BERTH_NAME_BYTES - stem, "%s", suffix);
}

bool name_is_extra(const char *name) {
    const char *buffer = strstr(name, "rotary_emb.inv_freq");
    return buffer && strcmp(buffer, "rotary_emb.inv_freq") == 0;
}
