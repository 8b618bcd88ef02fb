/* What the engine needs from a tokenizer beyond berth.h: incremental detokenization, and the EOS
 * token. */
#ifndef BERTH_TEXT_TOKENIZER_H
#define BERTH_TEXT_TOKENIZER_H

#include "berth.h"

/* Turns tokens into text one at a time. A plain value: it may be copied or dropped at any point
 * and never allocates. The tokenizer must outlive it. */
typedef struct text_decoder {
    const berth_tokenizer *tokenizer;
    bool skip_special;
    bool started;    /* a token has been decoded, here or in the prompt */
    bool broken_run; /* the present run of <0xNN> tokens is not UTF-8 */
    uint8_t spaces_to_strip;
    uint8_t held_count;
    uint8_t held[4]; /* the start of a character that a later token may complete */
} text_decoder;

/* `continues` says that the tokens follow a prompt, so a leading space is text and is kept. */
void text_decoder_init(text_decoder *decoder, const berth_tokenizer *tokenizer, bool skip_special,
                       bool continues);

/* Writes only whole, valid UTF-8 characters, with no NUL after them, and returns the byte count.
 * An id that the tokenizer does not have writes nothing. */
size_t text_decoder_push(text_decoder *decoder, int32_t token, char *out);

/* Flushes an unfinished character as U+FFFD. */
size_t text_decoder_finish(text_decoder *decoder, char *out);

/* Whether the token is special, and `text` holds its name. `text` may be NULL. */
bool tokenizer_is_special_in(const berth_tokenizer *tokenizer, int32_t token, const char *text);

/* The room that `out` needs: no push or finish writes more. */
size_t tokenizer_most_bytes(const berth_tokenizer *tokenizer);

bool tokenizer_is_special(const berth_tokenizer *tokenizer, int32_t token);

/* The id of the `eos_token` in tokenizer_config.json, or else in special_tokens_map.json; -1 if
 * neither names a token that the tokenizer has. */
int32_t tokenizer_end_token(const berth_tokenizer *tokenizer);

#endif
