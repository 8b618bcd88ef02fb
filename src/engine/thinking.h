/* vLLM's thinking_token_budget. A sample's text is watched for the marks of text/markup.h, and once
 * its reasoning has had its tokens, the mask leaves only the next token of the closing mark. This
 * depends on nothing but the tokens so far, so a rollout that is resumed gets the same ones. */
#ifndef BERTH_ENGINE_THINKING_H
#define BERTH_ENGINE_THINKING_H

#include "text/markup.h"

enum { THINKING_TAIL_BYTES = 40 }; /* no mark of reasoning is longer */

/* Where one sample stands. */
typedef struct thinking {
    bool is_open;
    size_t row;    /* of the markup that opened it */
    size_t spent;  /* tokens within reasoning */
    size_t closed; /* tokens of the closing mark that have come */
    size_t solid;  /* bytes of the answer, from the first that is no white space */
    char tail[THINKING_TAIL_BYTES];
} thinking;

typedef struct thinking_budget {
    const berth_tokenizer *tokenizer; /* NULL if there is no budget */
    size_t tokens;
    struct closing_mark {
        int32_t *tokens;
        size_t count;
    } * closings; /* for each row */
    size_t rows;
    thinking first; /* after the prompt */
} thinking_budget;

/* For a zeroed budget, which must be destroyed even if this fails. */
berth_status thinking_budget_create(thinking_budget *self, const berth_tokenizer *tokenizer,
                                    size_t tokens, const int32_t *prompt, size_t count,
                                    berth_error *error);
void thinking_budget_destroy(thinking_budget *self);

/* Takes in an output token. */
void thinking_advance(thinking *self, const thinking_budget *budget, int32_t token);

/* The token that must come next, or -1. */
int32_t thinking_forced_token(const thinking *self, const thinking_budget *budget);

#endif
