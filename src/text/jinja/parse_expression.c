/* Parses Jinja's expressions, with its precedence of operators. */
#include "text/jinja/builtins.h"
#include "text/jinja/parser.h"

/* Loosest first. Unlike Python's, Jinja's `**` groups to the left and is looser than a sign. */
typedef enum precedence { COMPARISON, SUM, JOIN, PRODUCT, POWER, UNARY } precedence;

static const struct binary_operator {
    const char *spelling;
    precedence level;
    jinja_operator operation;
} binary_operators[] = {
    {"==", COMPARISON, JINJA_EQUAL},
    {"!=", COMPARISON, JINJA_NOT_EQUAL},
    {"<", COMPARISON, JINJA_LESS},
    {"<=", COMPARISON, JINJA_LESS_EQUAL},
    {">", COMPARISON, JINJA_GREATER},
    {">=", COMPARISON, JINJA_GREATER_EQUAL},
    {"in", COMPARISON, JINJA_IN},
    {"not", COMPARISON, JINJA_NOT_IN},
    {"+", SUM, JINJA_ADD},
    {"-", SUM, JINJA_SUBTRACT},
    {"~", JOIN, JINJA_JOIN},
    {"*", PRODUCT, JINJA_MULTIPLY},
    {"/", PRODUCT, JINJA_DIVIDE},
    {"//", PRODUCT, JINJA_FLOOR_DIVIDE},
    {"%", PRODUCT, JINJA_REMAINDER},
    {"**", POWER, JINJA_POWER},
};

static _Noreturn void unexpected(jinja_parser *parser, const char *quote, const char *expected) {
    parser->context->line = parser->token->line;
    jinja_fail(parser->context, "expected %s%s%s, but found '%.*s'", quote, expected, quote,
               JINJA_QUOTE(parser->token->text));
}

void jinja_require(jinja_parser *parser, const char *text) {
    if (!jinja_accept(parser, text))
        unexpected(parser, "'", text);
}

jinja_span jinja_parse_name(jinja_parser *parser) {
    if (parser->token->kind != TOKEN_NAME)
        unexpected(parser, "", "a name");
    return jinja_take(parser)->text;
}

bool jinja_more_items(jinja_parser *parser, const char *closer, bool first) {
    if (first || jinja_accept(parser, ","))
        return !jinja_accept(parser, closer);
    jinja_require(parser, closer);
    return false;
}

static jinja_node *wrap(jinja_parser *parser, jinja_node_kind kind, jinja_node *subject) {
    jinja_node *node = jinja_new_node(parser->context, kind);
    node->subject = subject;
    return node;
}

static jinja_node *constant(jinja_parser *parser, jinja_value value) {
    jinja_node *node = jinja_new_node(parser->context, NODE_CONSTANT);
    node->constant = value;
    return node;
}

static jinja_node *parse_word(jinja_parser *parser) {
    if (jinja_accept(parser, "true") || jinja_accept(parser, "True"))
        return constant(parser, jinja_boolean(true));
    if (jinja_accept(parser, "false") || jinja_accept(parser, "False"))
        return constant(parser, jinja_boolean(false));
    if (jinja_accept(parser, "none") || jinja_accept(parser, "None"))
        return constant(parser, jinja_none());
    jinja_span name = jinja_parse_name(parser);
    jinja_node *node = jinja_new_node(parser->context, NODE_NAME);
    node->name = name;
    return node;
}

static jinja_node *parse_literal(jinja_parser *parser) {
    jinja_value value = jinja_take(parser)->literal;
    while (value.kind == JINJA_STRING && parser->token->literal.kind == JINJA_STRING)
        value = jinja_concatenate(parser->context, value, jinja_take(parser)->literal);
    value.extensible = false; /* a rendering must not append to what threads share */
    return constant(parser, value);
}

static jinja_node *parse_collection(jinja_parser *parser, jinja_node_kind kind,
                                    const char *closer) {
    jinja_node *node = jinja_new_node(parser->context, kind);
    for (jinja_node **tail = &node->operands;
         jinja_more_items(parser, closer, tail == &node->operands); tail = &(*tail)->next) {
        *tail = jinja_parse_expression(parser);
        if (kind == NODE_DICT) {
            jinja_require(parser, ":");
            tail = &(*tail)->next;
            *tail = jinja_parse_expression(parser);
        }
    }
    return node;
}

static jinja_node *parse_primary(jinja_parser *parser) {
    if (parser->token->kind == TOKEN_NAME)
        return parse_word(parser);
    if (parser->token->kind == TOKEN_LITERAL)
        return parse_literal(parser);
    if (jinja_accept(parser, "["))
        return parse_collection(parser, NODE_LIST, "]");
    if (jinja_accept(parser, "{"))
        return parse_collection(parser, NODE_DICT, "}");
    if (!jinja_accept(parser, "("))
        unexpected(parser, "", "an expression");
    if (jinja_accept(parser, ")"))
        return jinja_new_node(parser->context, NODE_TUPLE);
    jinja_node *inner = jinja_parse_tuple(parser, jinja_parse_expression);
    jinja_require(parser, ")");
    return inner;
}

/* What follows a "(". Positional arguments come first, and `**` last. */
static jinja_node *parse_arguments(jinja_parser *parser) {
    jinja_node *first = NULL;
    bool named = false, starred = false, ended = false;
    for (jinja_node **tail = &first; jinja_more_items(parser, ")", !first); tail = &(*tail)->next) {
        if (ended)
            unexpected(parser, "'", ")");
        *tail = jinja_new_node(parser->context, NODE_ARGUMENT);
        if (jinja_accept(parser, "**")) {
            (*tail)->kind = NODE_DOUBLE_STAR;
            ended = true;
        } else if (!starred && jinja_accept(parser, "*")) {
            (*tail)->kind = NODE_STAR;
            starred = true;
        } else if (parser->token->kind == TOKEN_NAME && jinja_token_is(parser->token + 1, "=")) {
            (*tail)->name = jinja_parse_name(parser);
            jinja_take(parser);
            named = true;
        } else if (named || starred) {
            unexpected(parser, "", "another named argument");
        }
        (*tail)->subject = jinja_parse_expression(parser);
    }
    return first;
}

static jinja_node *parse_call(jinja_parser *parser, jinja_node *subject) {
    jinja_node *node = wrap(parser, NODE_CALL, subject);
    node->operands = parse_arguments(parser);
    return node;
}

static jinja_node *parse_bound(jinja_parser *parser) {
    if (jinja_token_is(parser->token, ":") || jinja_token_is(parser->token, "]"))
        return constant(parser, jinja_none());
    return jinja_parse_expression(parser);
}

/* What follows a "[". */
static jinja_node *parse_subscript(jinja_parser *parser, jinja_node *subject) {
    jinja_node *node = wrap(parser, NODE_SUBSCRIPT, subject);
    node->operands = parse_bound(parser);
    if (jinja_accept(parser, ":")) {
        jinja_node *stop = parse_bound(parser);
        stop->next =
            jinja_accept(parser, ":") ? parse_bound(parser) : constant(parser, jinja_none());
        node->operands->next = stop;
        node->kind = NODE_SLICE;
    }
    jinja_require(parser, "]");
    return node;
}

static jinja_node *parse_postfix(jinja_parser *parser, jinja_node *node) {
    for (;;) {
        if (jinja_accept(parser, "(")) {
            node = parse_call(parser, node);
        } else if (jinja_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (!jinja_accept(parser, ".")) {
            return node;
        } else if (parser->token->literal.kind == JINJA_INTEGER) {
            node = wrap(parser, NODE_SUBSCRIPT, node);
            node->operands = parse_literal(parser);
        } else {
            node = wrap(parser, NODE_ATTRIBUTE, node);
            node->name = jinja_parse_name(parser);
        }
    }
}

jinja_node *jinja_parse_filter(jinja_parser *parser, jinja_node *subject) {
    jinja_node *node = wrap(parser, NODE_FILTER, subject);
    node->name = jinja_parse_name(parser);
    node->builtin = jinja_find_filter(node->name);
    if (jinja_accept(parser, "("))
        node->operands = parse_arguments(parser);
    return node;
}

/* A test may take one argument without parentheses: `n is divisibleby 3`. */
static bool starts_bare_argument(const jinja_token *token) {
    if (token->kind == TOKEN_NAME)
        return !jinja_token_is(token, "else") && !jinja_token_is(token, "or") &&
               !jinja_token_is(token, "and");
    return token->kind == TOKEN_LITERAL || jinja_token_is(token, "[") || jinja_token_is(token, "{");
}

static jinja_node *parse_test(jinja_parser *parser, jinja_node *subject) {
    bool negated = jinja_accept(parser, "not");
    jinja_node *node = wrap(parser, NODE_TEST, subject);
    node->name = jinja_parse_name(parser);
    node->builtin = jinja_find_test(node->name);
    if (jinja_accept(parser, "("))
        node->operands = parse_arguments(parser);
    else if (starts_bare_argument(parser->token))
        node->operands = wrap(parser, NODE_ARGUMENT, parse_postfix(parser, parse_primary(parser)));
    return negated ? wrap(parser, NODE_NOT, node) : node;
}

static jinja_node *parse_signed(jinja_parser *parser) {
    bool minus = jinja_accept(parser, "-");
    if (!minus && !jinja_accept(parser, "+"))
        return parse_postfix(parser, parse_primary(parser));
    jinja_enter(parser->context);
    jinja_node *node = wrap(parser, NODE_SIGN, parse_signed(parser));
    node->operation = minus ? JINJA_SUBTRACT : JINJA_ADD;
    jinja_leave(parser->context);
    return node;
}

/* Filters and tests bind tighter than any binary operator: `a + b | trim` trims only b. */
static jinja_node *parse_filtered(jinja_parser *parser) {
    jinja_node *node = parse_signed(parser);
    for (;;) {
        if (jinja_accept(parser, "|"))
            node = jinja_parse_filter(parser, node);
        else if (jinja_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (jinja_accept(parser, "("))
            node = parse_call(parser, node);
        else
            return node;
    }
}

static const struct binary_operator *accept_operator(jinja_parser *parser, precedence level) {
    for (size_t i = 0; i < COUNT_OF(binary_operators); i++) {
        const struct binary_operator *row = &binary_operators[i];
        if (row->level != level || !jinja_accept(parser, row->spelling))
            continue;
        if (row->operation == JINJA_NOT_IN)
            jinja_require(parser, "in");
        return row;
    }
    return NULL;
}

/* A run of operators becomes one flat node, so that a long `a + b + c + ...` is not deep. */
static jinja_node *parse_binary(jinja_parser *parser, precedence level) {
    if (level == UNARY)
        return parse_filtered(parser);
    jinja_node *first = parse_binary(parser, level + 1), *links = NULL, **tail = &links;
    for (const struct binary_operator *row; (row = accept_operator(parser, level));) {
        *tail = jinja_new_node(parser->context, NODE_LINK);
        (*tail)->operation = row->operation;
        (*tail)->subject = parse_binary(parser, level + 1);
        tail = &(*tail)->next;
    }
    if (!links)
        return first;
    jinja_node *node = wrap(parser, level == COMPARISON ? NODE_COMPARISON : NODE_ARITHMETIC, first);
    node->operands = links;
    return node;
}

static jinja_node *parse_not(jinja_parser *parser) {
    jinja_enter(parser->context);
    jinja_node *node = jinja_accept(parser, "not") ? wrap(parser, NODE_NOT, parse_not(parser))
                                                   : parse_binary(parser, COMPARISON);
    jinja_leave(parser->context);
    return node;
}

static jinja_node *parse_and(jinja_parser *parser) {
    jinja_node *node = parse_not(parser);
    while (jinja_accept(parser, "and")) {
        node = wrap(parser, NODE_AND, node);
        node->operands = parse_not(parser);
    }
    return node;
}

jinja_node *jinja_parse_unconditional(jinja_parser *parser) {
    jinja_node *node = parse_and(parser);
    while (jinja_accept(parser, "or")) {
        node = wrap(parser, NODE_OR, node);
        node->operands = parse_and(parser);
    }
    return node;
}

jinja_node *jinja_parse_expression(jinja_parser *parser) {
    jinja_enter(parser->context);
    jinja_node *node = jinja_parse_unconditional(parser);
    while (jinja_accept(parser, "if")) {
        node = wrap(parser, NODE_CONDITIONAL, node);
        node->condition = jinja_parse_unconditional(parser);
        node->operands = jinja_accept(parser, "else")
                             ? jinja_parse_expression(parser)
                             : constant(parser, jinja_undefined(jinja_span_of("if without else")));
    }
    jinja_leave(parser->context);
    return node;
}

jinja_node *jinja_parse_tuple(jinja_parser *parser, jinja_node *(*item)(jinja_parser *)) {
    jinja_node *last = item(parser);
    if (!jinja_token_is(parser->token, ","))
        return last;
    jinja_node *tuple = jinja_new_node(parser->context, NODE_TUPLE);
    tuple->operands = last;
    while (jinja_accept(parser, ",") && parser->token->kind != TOKEN_DELIMITER &&
           !jinja_token_is(parser->token, ")"))
        last = last->next = item(parser);
    return tuple;
}
