/* Which tokens a request's samples may get: allowed_tokens, bad_words, its grammar and its thinking
 * budget, which all end up in one bit mask for the sampler. */
#ifndef BERTH_ENGINE_TOKEN_RULES_H
#define BERTH_ENGINE_TOKEN_RULES_H

#include "engine/thinking.h"
#include "grammar/grammar.h"
#include "schedule/scheduler.h"

/* A place in the grammar, with the mask for the next token. It starts zeroed. */
typedef struct guide {
    matcher *place;
    uint32_t *bits;
    bool must_end; /* the grammar is finished, so min_tokens no longer holds */
    size_t bytes;  /* that it has taken, for itself and in the grammar */
} guide;

typedef struct token_rules {
    size_t vocabulary;
    uint32_t *fixed;  /* by allowed_tokens; NULL if the request has no rules at all */
    buffer bad_words; /* each as its number of tokens, and then those */
    grammar *grammar; /* or NULL */
    guide first;      /* has only the mask that every sample starts with */
    thinking_budget budget;
} token_rules;

/* On the submitting thread, for zeroed rules, which must be destroyed even if this fails. `params`
 * are the request's own, with every token that stops it. */
berth_status token_rules_create(token_rules *self, const berth_sampling *params,
                                grammar_cache *grammars, const sequence *prompt,
                                berth_error *error);
void token_rules_destroy(token_rules *self);

/* Moves a guide past `token`. This may take long, so the engine loop leaves it to guide_threads.h.
 */
berth_status guide_advance(guide *self, const token_rules *rules, const berth_sampling *params,
                           int32_t token, double *spent_seconds, berth_error *error);
void guide_destroy(guide *self);

/* Writes the mask for a sequence's next token. */
void token_rules_write(const token_rules *self, const guide *place, const thinking *thought,
                       const sequence *owner, uint32_t *bits);

static inline const guide *token_rules_place(const token_rules *self, const guide *own) {
    return own->bits ? own : &self->first;
}

#endif
