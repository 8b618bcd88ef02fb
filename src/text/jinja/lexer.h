/* Cuts a template into tokens, applying trim_blocks, lstrip_blocks and the `-` and `+` marks. */
#ifndef BERTH_TEXT_JINJA_LEXER_H
#define BERTH_TEXT_JINJA_LEXER_H

#include "text/jinja/value.h"

typedef enum jinja_token_kind {
    TOKEN_END,       /* of the template */
    TOKEN_TEXT,      /* outside any tag */
    TOKEN_DELIMITER, /* {{ }} {% %} */
    TOKEN_SYMBOL,
    TOKEN_NAME,
    TOKEN_LITERAL /* a string or a number */
} jinja_token_kind;

typedef struct jinja_token {
    jinja_token_kind kind;
    uint32_t line;
    jinja_span text;
    jinja_value literal;
} jinja_token;

/* The last token is TOKEN_END. `source` is not kept. */
const jinja_token *jinja_tokenize(jinja_context *context, jinja_span source);

#endif
