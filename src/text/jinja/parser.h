/* Recursive descent from tokens to syntax. */
#ifndef BERTH_TEXT_JINJA_PARSER_H
#define BERTH_TEXT_JINJA_PARSER_H

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

typedef struct jinja_parser {
    jinja_context *context;
    const jinja_token *token; /* the next one to be taken */
    bool in_loop;             /* `break` and `continue` are allowed here */
} jinja_parser;

/* True if the token is that name, symbol or delimiter. */
static inline bool jinja_token_is(const jinja_token *token, const char *text) {
    return token->kind != TOKEN_TEXT && jinja_is(token->text, text);
}

/* Takes the next token, which must not be the last. */
static inline const jinja_token *jinja_take(jinja_parser *parser) {
    parser->context->line = parser->token->line;
    return parser->token++;
}

static inline bool jinja_accept(jinja_parser *parser, const char *text) {
    if (!jinja_token_is(parser->token, text))
        return false;
    jinja_take(parser);
    return true;
}

/* ---- Expressions (parse_expression.c) -------------------------------------------------------- */

void jinja_require(jinja_parser *parser, const char *text);
jinja_span jinja_parse_name(jinja_parser *parser);

/* Before an item of a list that `closer` ends: takes the comma or the closer, and says whether an
 * item follows. */
bool jinja_more_items(jinja_parser *parser, const char *closer, bool first);

jinja_node *jinja_parse_expression(jinja_parser *parser);

/* An expression that leaves a following `if` to its statement. */
jinja_node *jinja_parse_unconditional(jinja_parser *parser);

/* One `item`, or a tuple of them if there is a comma. */
jinja_node *jinja_parse_tuple(jinja_parser *parser, jinja_node *(*item)(jinja_parser *));

/* What follows a `|`. */
jinja_node *jinja_parse_filter(jinja_parser *parser, jinja_node *subject);

/* ---- Whole templates (parse_statement.c, scopes.c) ------------------------------------------- */

jinja_node *jinja_parse(jinja_context *context, const jinja_token *tokens);

/* Adds the statements that make scopes at run time agree with Jinja's static ones. */
void jinja_resolve_scopes(jinja_context *context, jinja_node **body);

#endif
