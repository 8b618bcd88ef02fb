#include "engine/thinking.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/sizes.h"
#include "text/answer.h"
#include "text/tokenizer.h"

enum { MOST_TOKEN_BYTES = 256 }; /* that are looked at; a longer token is a run of one letter */

static bool ends_in(const thinking *self, const char *mark) {
    size_t length = strlen(mark);
    return length <= sizeof self->tail &&
           memcmp(self->tail + sizeof self->tail - length, mark, length) == 0;
}

/* As for the parser, reasoning opens only at the start of an answer, or as a message. A prompt does
 * not show where its answer starts. */
static void read_letter(thinking *self, char letter, bool in_prompt) {
    memmove(self->tail, self->tail + 1, sizeof self->tail - 1);
    self->tail[sizeof self->tail - 1] = letter;
    self->solid += !in_prompt && (self->solid > 0 || !is_blank(letter));
    if (self->is_open && ends_in(self, markup_reasoning_at(self->row)->close)) {
        self->is_open = false;
        return;
    }
    const reasoning_markup *row;
    for (size_t i = 0; (in_prompt || !self->is_open) && (row = markup_reasoning_at(i)); i++)
        if ((in_prompt || row->messages || self->solid == strlen(row->open)) &&
            ends_in(self, row->open)) {
            self->is_open = true;
            self->row = i;
            self->closed = 0;
            self->spent = in_prompt ? 0 : self->spent;
        }
}

static void read_token(thinking *self, const thinking_budget *budget, int32_t token,
                       bool in_prompt) {
    if (self->is_open) {
        const struct closing_mark *mark = &budget->closings[self->row];
        self->spent++;
        self->closed =
            token == mark->tokens[self->closed] ? self->closed + 1 : token == mark->tokens[0];
        self->is_open = self->closed < mark->count;
    }
    char bytes[MOST_TOKEN_BYTES];
    size_t count = berth_token_bytes(budget->tokenizer, token, bytes, sizeof bytes);
    for (size_t i = 0; i < size_min(count, sizeof bytes); i++)
        read_letter(self, bytes[i], in_prompt);
    self->is_open &= budget->closings[self->row].count > 0; /* a toy tokenizer can't spell it */
}

void thinking_advance(thinking *self, const thinking_budget *budget, int32_t token) {
    if (budget->tokenizer)
        read_token(self, budget, token, false);
}

int32_t thinking_forced_token(const thinking *self, const thinking_budget *budget) {
    return self->is_open && self->spent >= budget->tokens
               ? budget->closings[self->row].tokens[self->closed]
               : -1;
}

/* Turns are divided by special tokens, and reasoning that is open lies within the last. */
static bool divides_turns(const berth_tokenizer *tokenizer, int32_t token) {
    bool divides = tokenizer_is_special(tokenizer, token);
    const reasoning_markup *row;
    for (size_t i = 0; divides && (row = markup_reasoning_at(i)); i++)
        divides = !tokenizer_is_special_in(tokenizer, token, row->open);
    return divides;
}

berth_status thinking_budget_create(thinking_budget *self, const berth_tokenizer *tokenizer,
                                    size_t tokens, const int32_t *prompt, size_t count,
                                    berth_error *error) {
    size_t rows = 1;
    while (markup_reasoning_at(rows))
        rows++;
    if (!(self->closings = calloc(rows, sizeof *self->closings)))
        return fail_memory(error, "a thinking budget");
    self->rows = rows;
    for (size_t i = 0; i < rows; i++) {
        const char *close = markup_reasoning_at(i)->close;
        struct closing_mark *mark = &self->closings[i];
        TRY(berth_encode(tokenizer, close, strlen(close), false, &mark->tokens, &mark->count,
                         error));
    }
    self->tokenizer = tokenizer;
    self->tokens = tokens;
    size_t start = count;
    while (start > 0 && !divides_turns(tokenizer, prompt[start - 1]))
        start--;
    for (size_t at = start; at < count; at++)
        read_token(&self->first, self, prompt[at], true);
    self->first.spent = self->first.is_open ? self->first.spent : 0;
    return BERTH_OK;
}

void thinking_budget_destroy(thinking_budget *self) {
    for (size_t i = 0; i < self->rows; i++)
        free(self->closings[i].tokens);
    free(self->closings);
}
