/* Softmax over the vocabulary, top-k and top-p without a full sort, and sampling by the inverse
 * CDF, for one row of logits. A token is possible unless its logit is minus infinity. Ties go to
 * the lower id. `keys` is always room for a sort key (a logit and its token) for each token. */
#ifndef BERTH_BACKEND_CPU_DISTRIBUTION_H
#define BERTH_BACKEND_CPU_DISTRIBUTION_H

#include "berth.h"

/* Each block of so many tokens has a summary, by which later passes skip most of the row. */
enum { VOCAB_BLOCK = 256 };

typedef struct vocab_block {
    float peak;
    float total; /* of e^(logit - the row's peak) */
} vocab_block;

typedef struct distribution {
    const float *values;
    size_t count;
    vocab_block *blocks;
    float peak;   /* not finite if the values give no distribution */
    double total; /* 0 until it is needed */
} distribution;

/* Finds the peaks. It borrows the values, and room for their blocks. The functions below need a
 * finite peak. */
distribution scan_logits(const float *values, size_t count, vocab_block *blocks);

double total_of(distribution *self);
float logprob_of(distribution *self, size_t token);

/* 1 for the likeliest token. */
uint32_t rank_of(const distribution *self, size_t token);

/* Sorts the keys of the best `most` possible tokens into `keys`, and returns their number. */
size_t top_tokens(const distribution *self, size_t most, uint64_t *keys);

static inline uint32_t token_in_key(uint64_t key) {
    return ~(uint32_t)key;
}

/* `fraction` is at least 0, and below 1. */
int32_t draw_token(distribution *self, double fraction);

/* Lists the tokens that are possible, and returns their number. */
size_t list_possible(const distribution *self, int32_t *tokens);

/* These two change the values, which `logits` must be. Applying the temperature also moves the peak
 * to 0. Dropping rules out what is below `floor`, and what equals it from token `ties_end` on. */
void temper(distribution *self, float *logits, float temperature);
void drop_below(distribution *self, float *logits, float floor, size_t ties_end);

/* The least likely token that a filter keeps of a distribution, after `temper`. */
uint32_t last_of_top_k(const distribution *self, uint64_t *keys, size_t top_k, double top_p);
uint32_t last_of_top_p(distribution *self, uint64_t *keys, double top_p);

#endif
