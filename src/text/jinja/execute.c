#include "text/jinja/interpreter.h"
#include "text/jinja/print.h"

jinja_scope *jinja_new_scope(jinja_context *context, jinja_scope *outer) {
    jinja_scope *scope = jinja_allocate(context, 1, sizeof *scope);
    *scope = (jinja_scope){.outer = outer, .output = outer->output};
    return scope;
}

static void unpack(jinja_context *context, jinja_scope *scope, const jinja_node *targets,
                   jinja_items items) {
    size_t count = jinja_count_nodes(targets);
    if (items.count != count)
        jinja_fail(context, "can't unpack %zu values into %zu names", items.count, count);
    jinja_enter(context);
    for (size_t i = 0; targets; targets = targets->next)
        jinja_assign(context, scope, targets, items.at[i++]);
    jinja_leave(context);
}

void jinja_assign(jinja_context *context, jinja_scope *scope, const jinja_node *target,
                  jinja_value value) {
    if (target->kind == NODE_NAME) {
        jinja_set(context, &scope->variables, jinja_string(target->name), value);
    } else if (target->kind == NODE_TUPLE) {
        unpack(context, scope, target->operands, jinja_iterate(context, value));
    } else {
        jinja_value owner = jinja_evaluate(context, scope, target->subject);
        if (owner.kind != JINJA_NAMESPACE)
            jinja_fail(context, "only a namespace can have '%.*s' set, but '%.*s' is %s",
                       JINJA_QUOTE(target->name), JINJA_QUOTE(target->subject->name),
                       jinja_describe(owner));
        jinja_set(context, owner.table, jinja_string(target->name), value);
    }
}

static jinja_flow execute_one(jinja_context *context, jinja_scope *scope, const jinja_node *node) {
    switch (node->kind) {
    case NODE_OUTPUT:
        jinja_write(context, scope->output,
                    jinja_print(context, jinja_evaluate(context, scope, node->subject)));
        return JINJA_ONWARD;
    case NODE_SET:
        jinja_assign(context, scope, node->target, jinja_evaluate(context, scope, node->subject));
        return JINJA_ONWARD;
    case NODE_MACRO:
        jinja_assign(context, scope, node->target,
                     (jinja_value){.kind = JINJA_MACRO, .macro = {node, scope}});
        return JINJA_ONWARD;
    case NODE_IF: {
        bool chosen = jinja_truth(jinja_evaluate(context, scope, node->condition));
        return jinja_execute(context, scope, chosen ? node->body : node->otherwise);
    }
    case NODE_FOR:
        return jinja_run_loop(context, scope, node);
    default:
        return node->kind == NODE_BREAK ? JINJA_BREAK : JINJA_CONTINUE;
    }
}

jinja_flow jinja_execute(jinja_context *context, jinja_scope *scope, const jinja_node *body) {
    jinja_flow flow = JINJA_ONWARD;
    jinja_enter(context);
    for (; body && flow == JINJA_ONWARD; body = body->next) {
        context->line = body->line;
        jinja_spend(context, 1);
        flow = execute_one(context, scope, body);
    }
    jinja_leave(context);
    return flow;
}

jinja_value jinja_capture(jinja_context *context, jinja_scope *scope, const jinja_node *body) {
    size_t start = scope->output->length;
    jinja_execute(context, scope, body);
    jinja_span text = jinja_copy(context, jinja_after(jinja_written(scope->output), start));
    scope->output->length = start;
    return jinja_string(text);
}
