/* DeepSeek's multi-head latent attention (MLA), after its RMSNorm. A position leaves one short
 * latent in the cache, and one rotary key, which all the heads share. With an indexer it is
 * DeepSeek sparse attention, and a row sees only the positions that the indexer picks. */
#ifndef BERTH_MODEL_LAYERS_LATENT_ATTENTION_H
#define BERTH_MODEL_LAYERS_LATENT_ATTENTION_H

#include "model/family.h"

extern const layer_part latent_attention_part;

/* Sizes are for keys that config.json leaves out. */
typedef struct latent_rules {
    size_t query_rank;           /* q_lora_rank */
    size_t key_size, value_size; /* qk_nope_head_dim and v_head_dim */
    size_t index_heads;          /* index_n_heads; 0 if the family has no indexer */
    bool index_turns_neighbours; /* indexer_rope_interleave */
    bool shares_picks;           /* a layer may lack an indexer, and use the last one's picks */
} latent_rules;

extern const tensor_name latent_attention_names[];

#endif
