/* Compiles constraints for one model's vocabulary, and keeps those that were used last, since
 * rollouts and agents send the same one again and again. Any thread may call these. */
#ifndef BERTH_GRAMMAR_GRAMMAR_H
#define BERTH_GRAMMAR_GRAMMAR_H

#include <pthread.h>

#include "base/buffer.h"
#include "grammar/matcher.h"

typedef struct grammar grammar;

typedef struct grammar_cache {
    const berth_tokenizer *tokenizer;
    size_t vocabulary;
    const int32_t *end_tokens;
    size_t end_token_count;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t compiled;
    matcher_vocabulary *tokens; /* made when it is first needed */
    grammar *newest;
} grammar_cache;

/* For a cache whose first four members are set, and whose others are zero. */
void grammar_cache_init(grammar_cache *self);
void grammar_cache_destroy(grammar_cache *self);

/* The grammar for berth_sampling's structured_outputs after a prompt. It is compiled on this
 * thread, and charged to `meter`, unless another has done so. It may outlive the cache. */
berth_status grammar_acquire(grammar_cache *self, const char *structured_outputs,
                             const int32_t *prompt, size_t count, berth_meter meter,
                             grammar **found, berth_error *error);
void grammar_release(grammar *self);

/* Those that it allows, as berth_sampling.kept_special takes them. */
const char *grammar_special_tokens(const grammar *self);

/* matcher_advance. The mask has no end token, and no special token that the grammar doesn't name.
 */
berth_status grammar_advance(const grammar *self, matcher **place, int32_t token, uint32_t *bits,
                             bool *complete, work_limit *limit, berth_error *error);

#endif
