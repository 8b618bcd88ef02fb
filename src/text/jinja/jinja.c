#include "text/jinja/jinja.h"

#include "text/jinja/interpreter.h"
#include "text/jinja/parser.h"

struct jinja_template {
    const char *name;
    const jinja_token *tokens;
    jinja_node *body;
};

const jinja_template *jinja_compile(jinja_context *context, const char *name, jinja_span source) {
    if (source.length > JINJA_MAX_SOURCE)
        jinja_fail(context, "%s has %zu bytes; the limit is %d", name, source.length,
                   JINJA_MAX_SOURCE);
    jinja_template *template = jinja_allocate(context, 1, sizeof *template);
    template->name = jinja_copy(context, jinja_span_of(name)).data;
    context->source = template->name;
    template->tokens = jinja_tokenize(context, source);
    template->body = jinja_parse(context, template->tokens);
    jinja_resolve_scopes(context, &template->body);
    context->source = NULL;
    return template;
}

bool jinja_has_literal(const jinja_template *template, const char *text) {
    for (const jinja_token *token = template->tokens; token->kind != TOKEN_END; token++)
        if (token->literal.kind == JINJA_STRING && jinja_is(token->literal.text, text))
            return true;
    return false;
}

bool jinja_mentions(const jinja_template *template, const char *text) {
    for (const jinja_token *token = template->tokens; token->kind != TOKEN_END; token++) {
        jinja_span written =
            token->literal.kind == JINJA_STRING ? token->literal.text : token->text;
        if (written.length > 0 && memmem(written.data, written.length, text, strlen(text)))
            return true;
    }
    return false;
}

jinja_span jinja_render(jinja_context *context, const jinja_template *template,
                        const jinja_table *variables) {
    jinja_writer output = {0};
    jinja_scope given = {.variables = *variables, .output = &output};
    context->source = template->name;
    context->line = 1;
    jinja_execute(context, jinja_new_scope(context, &given), template->body);
    context->source = NULL;
    return jinja_written(&output);
}
