/* A single token as text, for logprobs and /tokenize. */
#ifndef BERTH_SERVER_ROUTES_GENERATE_TOKEN_TEXT_H
#define BERTH_SERVER_ROUTES_GENERATE_TOKEN_TEXT_H

#include "app/server/state/service.h"
#include "base/buffer.h"

/* A token's bytes. They go on the heap only for a token longer than any in common use. */
typedef struct token_bytes {
    char room[256];
    buffer spare;
    const char *bytes;
    size_t count;
} token_bytes;

/* A failed allocation marks `out` as failed. The caller frees `spare`. */
void token_bytes_read(token_bytes *self, const service *served, int32_t token, buffer *out);

/* How many characters start in the bytes. */
size_t count_characters(const char *bytes, size_t count);

/* Whether skip_special_tokens hides it. */
bool token_is_special(const service *served, int32_t token, buffer *out);

/* A JSON string that stands for a token. Returns how many characters start in the token. */
size_t emit_token(buffer *out, const service *served, int32_t token, bool as_id);

#endif
