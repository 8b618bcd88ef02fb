#include "engine/token_rules.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/meter.h"
#include "base/token_bits.h"

#define MASK_SECONDS 2.0
#define MASK_BYTES (64 * MIB)

enum { MOST_BAD_WORDS = 1024, MOST_BAD_WORD_BYTES = 256 };

static berth_status add_spelling(token_rules *self, const berth_tokenizer *tokenizer,
                                 const char *text, berth_meter meter, berth_error *error) {
    int32_t *tokens = NULL;
    size_t count = 0;
    TRY(berth_encode(tokenizer, text, strlen(text), false, &tokens, &count, error));
    berth_status status = BERTH_OK;
    if (count > 0 && (size_t)tokens[count - 1] < self->vocabulary) {
        buffer_append(&self->bad_words, &(int32_t){(int32_t)count}, sizeof(int32_t));
        status = meter_append(meter, &self->bad_words, tokens, count * sizeof *tokens, error);
    }
    free(tokens);
    return status;
}

/* A word has other tokens after a space than at the start of a text. */
static berth_status add_bad_words(token_rules *self, const berth_sampling *params,
                                  const berth_tokenizer *tokenizer, berth_error *error) {
    if (params->bad_word_count > MOST_BAD_WORDS)
        return fail(error, BERTH_INVALID, "bad_words has %zu entries, but can have at most %d",
                    params->bad_word_count, MOST_BAD_WORDS);
    for (size_t i = 0; i < params->bad_word_count; i++) {
        const char *word = params->bad_words && params->bad_words[i] ? params->bad_words[i] : "";
        word += strspn(word, " ");
        size_t length = strlen(word);
        if (length == 0 || length > MOST_BAD_WORD_BYTES)
            return fail(error, BERTH_INVALID, "bad_words[%zu] must have 1 to %d bytes", i,
                        MOST_BAD_WORD_BYTES);
        char spaced[MOST_BAD_WORD_BYTES + 2] = " ";
        memcpy(spaced + 1, word, length + 1);
        TRY(add_spelling(self, tokenizer, word, params->meter, error));
        TRY(add_spelling(self, tokenizer, spaced, params->meter, error));
    }
    return BERTH_OK;
}

berth_status token_rules_create(token_rules *self, const berth_sampling *params,
                                grammar_cache *grammars, const sequence *prompt,
                                berth_error *error) {
    bool reads_text =
        params->bad_word_count > 0 || params->structured_outputs || params->has_thinking_budget;
    if (!reads_text && params->allowed_token_count == 0)
        return BERTH_OK;
    if (reads_text && !grammars->tokenizer)
        return fail(error, BERTH_INVALID,
                    "bad_words, structured output and a thinking budget need a tokenizer, and "
                    "there is none");
    size_t bytes = token_bits_bytes(self->vocabulary = grammars->vocabulary);
    TRY(meter_charge(params->meter, bytes, error));
    if (!(self->fixed = malloc(bytes)))
        return fail_memory(error, "a mask of tokens");
    memset(self->fixed, params->allowed_token_count > 0 ? 0 : 0xff, bytes);
    for (size_t i = 0; i < params->allowed_token_count; i++)
        token_bits_add(self->fixed, params->allowed_tokens[i]);
    TRY(add_bad_words(self, params, grammars->tokenizer, error));
    if (params->has_thinking_budget)
        TRY(thinking_budget_create(&self->budget, grammars->tokenizer, params->thinking_budget,
                                   prompt->prompt, prompt->prompt_length, error));
    if (!params->structured_outputs)
        return BERTH_OK;
    TRY(grammar_acquire(grammars, params->structured_outputs, prompt->prompt, prompt->prompt_length,
                        params->meter, &self->grammar, error));
    double seconds = 0;
    TRY(guide_advance(&self->first, self, params, -1, &seconds, error));
    matcher_destroy(self->first.place);
    self->first.place = NULL;
    return meter_charge(params->meter, self->first.bytes, error);
}

void guide_destroy(guide *self) {
    matcher_destroy(self->place);
    free(self->bits);
}

void token_rules_destroy(token_rules *self) {
    guide_destroy(&self->first);
    grammar_release(self->grammar);
    thinking_budget_destroy(&self->budget);
    buffer_free(&self->bad_words);
    free(self->fixed);
}

static bool is_empty(const uint32_t *bits, size_t vocabulary) {
    uint32_t any = vocabulary % 32 ? bits[vocabulary / 32] << (32 - vocabulary % 32) : 0;
    for (size_t i = 0; i < vocabulary / 32 && !any; i++)
        any = bits[i];
    return !any;
}

berth_status guide_advance(guide *self, const token_rules *rules, const berth_sampling *params,
                           int32_t token, double *spent_seconds, berth_error *error) {
    if (!self->bits) {
        self->bytes = token_bits_bytes(rules->vocabulary);
        if (!(self->bits = malloc(self->bytes)))
            return fail_memory(error, "a mask of tokens");
    }
    work_limit limit = {.seconds = MASK_SECONDS, .bytes = MASK_BYTES};
    bool complete = false;
    berth_status status =
        grammar_advance(rules->grammar, &self->place, token, self->bits, &complete, &limit, error);
    self->bytes += limit.kept_bytes;
    *spent_seconds = limit.spent_seconds;
    if (status != BERTH_OK) {
        error_prefix(error, "a mask of the constraint");
        return status;
    }
    self->must_end = is_empty(self->bits, rules->vocabulary);
    if (self->must_end && !complete)
        return fail(error, BERTH_INVALID, "no token can continue the constraint");
    for (size_t i = 0; complete && i < params->stop_token_count; i++)
        token_bits_add(self->bits, params->stop_tokens[i]);
    return BERTH_OK;
}

void token_rules_write(const token_rules *self, const guide *place, const thinking *thought,
                       const sequence *owner, uint32_t *bits) {
    const uint32_t *guided = self->grammar ? place->bits : self->fixed;
    for (size_t i = 0; i < token_bits_words(self->vocabulary); i++)
        bits[i] = self->fixed[i] & guided[i];
    const int32_t *words = (const int32_t *)self->bad_words.data;
    size_t made = owner->length - owner->prompt_length;
    for (size_t at = 0; at < self->bad_words.length / sizeof *words; at += (size_t)words[at] + 1) {
        size_t before = (size_t)words[at] - 1;
        if (before <= made &&
            memcmp(owner->output + made - before, words + at + 1, before * sizeof *words) == 0)
            token_bits_remove(bits, words[at + 1 + before]);
    }
    int32_t forced = thinking_forced_token(thought, &self->budget);
    if ((size_t)forced < self->vocabulary && token_bits_has(bits, forced)) {
        memset(bits, 0, token_bits_bytes(self->vocabulary));
        token_bits_add(bits, forced);
    }
}
