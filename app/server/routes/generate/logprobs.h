/* Logprobs in the shapes of OpenAI and vLLM. */
#ifndef BERTH_SERVER_ROUTES_GENERATE_LOGPROBS_H
#define BERTH_SERVER_ROUTES_GENERATE_LOGPROBS_H

#include "app/server/routes/generate/delta.h"

/* The two shapes of OpenAI's `logprobs`. */
void member_completion_logprobs(buffer *out, const choice_delta *delta);
void member_chat_logprobs(buffer *out, const choice_delta *delta);

/* The list in a chat's, for the tokens from `start` on. The request must have asked for it. */
void emit_chat_logprobs(buffer *out, const choice_delta *delta, size_t start);

/* The `logprobs` of /inference/v1/generate. */
void member_token_logprobs(buffer *out, const choice_delta *delta);

/* vLLM's prompt_token_ids and prompt_logprobs. */
void member_prompt(buffer *out, const choice_delta *delta);

#endif
