/* A set of tokens as a bit mask, in xgrammar's layout: token t is bit t % 32 of word t / 32. */
#ifndef BERTH_BASE_TOKEN_BITS_H
#define BERTH_BASE_TOKEN_BITS_H

#include "base/sizes.h"

static inline size_t token_bits_words(size_t vocabulary) {
    return divide_up(vocabulary, 32);
}

static inline size_t token_bits_bytes(size_t vocabulary) {
    return token_bits_words(vocabulary) * sizeof(uint32_t);
}

static inline bool token_bits_has(const uint32_t *bits, int32_t token) {
    return bits[token / 32] >> token % 32 & 1;
}

static inline void token_bits_add(uint32_t *bits, int32_t token) {
    bits[token / 32] |= 1U << token % 32;
}

static inline void token_bits_remove(uint32_t *bits, int32_t token) {
    bits[token / 32] &= ~(1U << token % 32);
}

#endif
