/* Walks the syntax of a template. */
#ifndef BERTH_TEXT_JINJA_INTERPRETER_H
#define BERTH_TEXT_JINJA_INTERPRETER_H

#include "text/jinja/syntax.h"

/* Loops, macros and captured blocks each have a scope; an `if` has none. Scopes are in the arena,
 * because a macro keeps the one that it was defined in. */
typedef struct jinja_scope {
    struct jinja_scope *outer;
    jinja_table variables;
    jinja_writer *output; /* one for the whole rendering */
} jinja_scope;

typedef enum jinja_flow { JINJA_ONWARD, JINJA_BREAK, JINJA_CONTINUE } jinja_flow;

/* ---- Expressions (evaluate.c) ---------------------------------------------------------------- */

jinja_value jinja_evaluate(jinja_context *context, jinja_scope *scope, const jinja_node *node);

/* ---- Statements (execute.c) ------------------------------------------------------------------ */

jinja_scope *jinja_new_scope(jinja_context *context, jinja_scope *outer);

/* Runs a list of statements, which may be empty. */
jinja_flow jinja_execute(jinja_context *context, jinja_scope *scope, const jinja_node *body);

/* The same, but what they write is returned instead. */
jinja_value jinja_capture(jinja_context *context, jinja_scope *scope, const jinja_node *body);

void jinja_assign(jinja_context *context, jinja_scope *scope, const jinja_node *target,
                  jinja_value value);

/* ---- Loops (loop.c) -------------------------------------------------------------------------- */

jinja_flow jinja_run_loop(jinja_context *context, jinja_scope *scope, const jinja_node *node);

/* `loop.name`; absent if there is no such attribute. */
jinja_value jinja_loop_attribute(jinja_context *context, struct jinja_loop *loop, jinja_span name);

#endif
