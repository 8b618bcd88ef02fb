#include "text/jinja/interpreter.h"

#include "text/jinja/builtins.h"
#include "text/jinja/loop.h"
#include "text/jinja/print.h"

/* Expressions and statements recurse into each other, through macros and captured blocks. */
static jinja_value evaluate(jinja_context *context, jinja_scope *scope, const jinja_node *node);
static void assign(jinja_context *context, jinja_scope *scope, const jinja_node *target,
                   jinja_value value);

/* As jinja_execute, but what the statements write is returned instead. */
static jinja_value capture(jinja_context *context, jinja_scope *scope, const jinja_node *body);

jinja_scope *jinja_new_scope(jinja_context *context, jinja_scope *outer) {
    jinja_scope *scope = jinja_allocate(context, 1, sizeof *scope);
    *scope = (jinja_scope){.outer = outer, .output = outer->output};
    return scope;
}

/* ---- Expressions ----------------------------------------------------------------------------- */

static jinja_value look_up(jinja_context *context, const jinja_scope *scope, jinja_span name) {
    for (; scope; scope = scope->outer) {
        jinja_spend(context, 1);
        jinja_value value = jinja_get(context, &scope->variables, jinja_string(name));
        if (jinja_given(value))
            return value;
    }
    jinja_value global = jinja_find_global(context, name);
    return jinja_given(global) ? global : jinja_undefined(name);
}

static jinja_items evaluate_all(jinja_context *context, jinja_scope *scope,
                                const jinja_node *node) {
    size_t count = jinja_count_nodes(node);
    jinja_value *items = jinja_allocate(context, count, sizeof *items);
    for (size_t i = 0; node; node = node->next)
        items[i++] = evaluate(context, scope, node);
    return (jinja_items){items, count};
}

static jinja_value evaluate_dict(jinja_context *context, jinja_scope *scope,
                                 const jinja_node *node) {
    jinja_items parts = evaluate_all(context, scope, node->operands);
    jinja_value dict = jinja_dict(context);
    for (size_t i = 0; i + 1 < parts.count; i += 2)
        jinja_set(context, dict.table, parts.at[i], parts.at[i + 1]);
    return dict;
}

static void spread_items(jinja_context *context, jinja_list *positional, jinja_value value) {
    jinja_items items = jinja_iterate(context, value);
    jinja_spend(context, items.count);
    for (size_t i = 0; i < items.count; i++)
        jinja_append(context, positional, items.at[i]);
}

static void spread_entries(jinja_context *context, jinja_table *named, jinja_value dict) {
    jinja_require_defined(context, dict);
    if (dict.kind != JINJA_DICT)
        jinja_fail(context, "** needs a dict, but got %s", jinja_describe(dict));
    size_t written = named->count;
    jinja_spend(context, dict.table->count);
    for (size_t i = 0; i < dict.table->count; i++) {
        jinja_entry entry = dict.table->entries[i];
        jinja_span name = jinja_expect_string(context, entry.key, "a key of **");
        if (jinja_find_entry(context, &(jinja_table){named->entries, written, written}, entry.key))
            jinja_fail(context, "the argument '%.*s' is given twice", JINJA_QUOTE(name));
        jinja_add(context, named, entry.key, entry.value);
    }
}

static jinja_arguments evaluate_arguments(jinja_context *context, jinja_scope *scope,
                                          const jinja_node *call) {
    jinja_list positional = {0};
    jinja_table named = {0};
    for (const jinja_node *argument = call->operands; argument; argument = argument->next) {
        jinja_value value = evaluate(context, scope, argument->subject);
        if (argument->kind == NODE_STAR)
            spread_items(context, &positional, value);
        else if (argument->kind == NODE_DOUBLE_STAR)
            spread_entries(context, &named, value);
        else if (argument->name.length)
            jinja_set(context, &named, jinja_string(argument->name), value);
        else
            jinja_append(context, &positional, value);
    }
    context->line = call->line;
    return (jinja_arguments){jinja_listed(positional), named};
}

/* The argument for the parameter at `index`, or an absent value. */
static jinja_value macro_argument(jinja_context *context, const jinja_arguments *arguments,
                                  const jinja_node *parameter, size_t index) {
    return index < arguments->positional.count
               ? arguments->positional.at[index]
               : jinja_get(context, &arguments->named, jinja_string(parameter->name));
}

/* The named arguments that no parameter has taken. One that was given by position takes none. */
static jinja_value spare_named(jinja_context *context, const jinja_node *definition,
                               const jinja_arguments *arguments) {
    jinja_value spare = jinja_dict(context);
    for (size_t i = 0; i < arguments->named.count; i++) {
        jinja_entry entry = arguments->named.entries[i];
        size_t index = 0;
        const jinja_node *parameter = definition->operands;
        for (; parameter && !jinja_same(parameter->name, entry.key.text); index++)
            parameter = parameter->next;
        jinja_spend(context, index + 1);
        if (!parameter || index < arguments->positional.count)
            jinja_add(context, spare.table, entry.key, entry.value);
    }
    return spare;
}

static jinja_value call_macro(jinja_context *context, jinja_value macro,
                              const jinja_arguments *arguments) {
    const jinja_node *definition = macro.macro.definition, *parameter;
    jinja_scope *scope = jinja_new_scope(context, macro.macro.scope);
    size_t index = 0, used = 0;
    for (parameter = definition->operands; parameter; parameter = parameter->next) {
        jinja_value value = macro_argument(context, arguments, parameter, index++);
        used += jinja_given(value);
        jinja_set(context, &scope->variables, jinja_string(parameter->name),
                  jinja_given(value) ? value : jinja_undefined(parameter->name));
    }
    if (definition->takes_varargs) {
        jinja_items spare = {0}, all = arguments->positional;
        if (all.count > index)
            spare = (jinja_items){all.at + index, all.count - index};
        jinja_add(context, &scope->variables, jinja_word("varargs"),
                  jinja_sequence(JINJA_TUPLE, spare));
        used += spare.count;
    }
    if (definition->takes_kwargs) {
        jinja_value spare = spare_named(context, definition, arguments);
        jinja_add(context, &scope->variables, jinja_word("kwargs"), spare);
        used += spare.table->count;
    }
    size_t given = arguments->positional.count + arguments->named.count;
    if (used != given)
        jinja_fail(context, "the macro '%.*s' has parameters for only %zu of these %zu arguments",
                   JINJA_QUOTE(definition->target->name), used, given);

    /* Defaults come second, since they may read any other parameter. */
    index = 0;
    for (parameter = definition->operands; parameter; parameter = parameter->next)
        if (!jinja_given(macro_argument(context, arguments, parameter, index++)) &&
            parameter->subject)
            jinja_set(context, &scope->variables, jinja_string(parameter->name),
                      evaluate(context, scope, parameter->subject));
    return capture(context, scope, definition->body);
}

static jinja_value evaluate_call(jinja_context *context, jinja_scope *scope, const jinja_node *node,
                                 jinja_value callee) {
    jinja_arguments arguments = evaluate_arguments(context, scope, node);
    jinja_require_defined(context, callee);
    if (callee.kind == JINJA_MACRO)
        return call_macro(context, callee, &arguments);
    if (callee.kind != JINJA_FUNCTION)
        jinja_fail(context, "%s can't be called", jinja_describe(callee));
    jinja_value self = callee.function.self ? *callee.function.self : jinja_none();
    return jinja_invoke(context, callee.function.builtin, self, &arguments);
}

/* An unknown name fails only when it is reached: templates have branches for other engines. */
static jinja_value evaluate_filter(jinja_context *context, jinja_scope *scope,
                                   const jinja_node *node, jinja_value subject) {
    if (!node->builtin)
        jinja_refuse(context, "the %s '%.*s'", node->kind == NODE_TEST ? "test" : "filter",
                     JINJA_QUOTE(node->name));
    jinja_arguments arguments = evaluate_arguments(context, scope, node);
    return jinja_invoke(context, node->builtin, subject, &arguments);
}

static jinja_value evaluate_links(jinja_context *context, jinja_scope *scope,
                                  const jinja_node *node, jinja_value left) {
    jinja_value result = left;
    for (const jinja_node *link = node->operands; link; link = link->next) {
        jinja_value right = evaluate(context, scope, link->subject);
        context->line = link->line;
        result = jinja_operate(context, link->operation, left, right);
        if (node->kind == NODE_COMPARISON && !jinja_truth(result))
            break;
        left = node->kind == NODE_COMPARISON ? right : result;
    }
    return result;
}

/* The kinds of node that start by evaluating their subject. */
static jinja_value evaluate_on(jinja_context *context, jinja_scope *scope, const jinja_node *node,
                               jinja_value subject) {
    context->line = node->line;
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return jinja_attribute(context, subject, node->name);
    case NODE_SUBSCRIPT:
        return jinja_subscript(context, subject, evaluate(context, scope, node->operands));
    case NODE_SLICE: {
        jinja_items bounds = evaluate_all(context, scope, node->operands);
        return jinja_slice(context, subject, bounds.at[0], bounds.at[1], bounds.at[2]);
    }
    case NODE_CALL:
        return evaluate_call(context, scope, node, subject);
    case NODE_FILTER:
    case NODE_TEST:
        return evaluate_filter(context, scope, node, subject);
    case NODE_NOT:
        return jinja_boolean(!jinja_truth(subject));
    case NODE_SIGN:
        return jinja_sign(context, node->operation, subject);
    case NODE_AND:
    case NODE_OR:
        return jinja_truth(subject) == (node->kind == NODE_OR)
                   ? subject
                   : evaluate(context, scope, node->operands);
    default:
        return evaluate_links(context, scope, node, subject);
    }
}

static jinja_value evaluate_node(jinja_context *context, jinja_scope *scope,
                                 const jinja_node *node) {
    switch (node->kind) {
    case NODE_CONSTANT:
        return node->constant;
    case NODE_NAME:
        return look_up(context, scope, node->name);
    case NODE_LIST:
        return jinja_sequence(JINJA_LIST, evaluate_all(context, scope, node->operands));
    case NODE_TUPLE:
        return jinja_sequence(JINJA_TUPLE, evaluate_all(context, scope, node->operands));
    case NODE_DICT:
        return evaluate_dict(context, scope, node);
    case NODE_CONDITIONAL: {
        bool chosen = jinja_truth(evaluate(context, scope, node->condition));
        return evaluate(context, scope, chosen ? node->subject : node->operands);
    }
    case NODE_CAPTURE:
        return capture(context, jinja_new_scope(context, scope), node->body);
    default:
        return evaluate_on(context, scope, node, evaluate(context, scope, node->subject));
    }
}

static jinja_value evaluate(jinja_context *context, jinja_scope *scope, const jinja_node *node) {
    jinja_enter(context);
    jinja_value value = evaluate_node(context, scope, node);
    jinja_leave(context);
    return value;
}

/* ---- Statements ------------------------------------------------------------------------------ */

static void unpack(jinja_context *context, jinja_scope *scope, const jinja_node *targets,
                   jinja_items items) {
    size_t count = jinja_count_nodes(targets);
    if (items.count != count)
        jinja_fail(context, "can't unpack %zu values into %zu names", items.count, count);
    jinja_enter(context);
    for (size_t i = 0; targets; targets = targets->next)
        assign(context, scope, targets, items.at[i++]);
    jinja_leave(context);
}

static void assign(jinja_context *context, jinja_scope *scope, const jinja_node *target,
                   jinja_value value) {
    if (target->kind == NODE_NAME) {
        jinja_set(context, &scope->variables, jinja_string(target->name), value);
    } else if (target->kind == NODE_TUPLE) {
        unpack(context, scope, target->operands, jinja_iterate(context, value));
    } else {
        jinja_value owner = evaluate(context, scope, target->subject);
        if (owner.kind != JINJA_NAMESPACE)
            jinja_fail(context, "only a namespace can have '%.*s' set, but '%.*s' is %s",
                       JINJA_QUOTE(target->name), JINJA_QUOTE(target->subject->name),
                       jinja_describe(owner));
        jinja_set(context, owner.table, jinja_string(target->name), value);
    }
}

static bool meets_condition(jinja_context *context, const jinja_loop *loop, jinja_value item) {
    assign(context, loop->condition_scope, loop->node->target, item);
    return jinja_truth(evaluate(context, loop->condition_scope, loop->node->condition));
}

static jinja_flow run_loop(jinja_context *context, jinja_scope *scope, const jinja_node *node) {
    jinja_items candidates = jinja_iterate(context, evaluate(context, scope, node->subject));
    jinja_loop *loop = jinja_allocate(context, 1, sizeof *loop);
    *loop = (jinja_loop){.node = node, .candidates = candidates};
    if (node->condition) {
        loop->accepts = meets_condition;
        loop->condition_scope = jinja_new_scope(context, scope);
    }

    jinja_scope *inner = jinja_new_scope(context, scope);
    jinja_flow flow = JINJA_ONWARD;
    bool completed = false; /* Jinja runs `else` unless some pass reached the end of the body */
    for (size_t index = 0; flow != JINJA_BREAK; index++) {
        jinja_value item = jinja_loop_item(context, loop, index);
        if (!jinja_given(item))
            break;
        jinja_spend(context, 2);
        loop->index = index;
        inner->variables.count = 0; /* a `set` does not outlive its pass */
        jinja_add(context, &inner->variables, jinja_word("loop"),
                  (jinja_value){.kind = JINJA_LOOP, .loop = loop});
        assign(context, inner, node->target, item);
        flow = jinja_execute(context, inner, node->body);
        completed |= flow == JINJA_ONWARD;
    }
    if (completed || !node->otherwise)
        return JINJA_ONWARD;
    return jinja_execute(context, jinja_new_scope(context, scope), node->otherwise);
}

static jinja_flow execute_one(jinja_context *context, jinja_scope *scope, const jinja_node *node) {
    switch (node->kind) {
    case NODE_OUTPUT:
        jinja_write(context, scope->output,
                    jinja_print(context, evaluate(context, scope, node->subject)));
        return JINJA_ONWARD;
    case NODE_SET:
        assign(context, scope, node->target, evaluate(context, scope, node->subject));
        return JINJA_ONWARD;
    case NODE_MACRO:
        assign(context, scope, node->target,
               (jinja_value){.kind = JINJA_MACRO, .macro = {node, scope}});
        return JINJA_ONWARD;
    case NODE_IF: {
        bool chosen = jinja_truth(evaluate(context, scope, node->condition));
        return jinja_execute(context, scope, chosen ? node->body : node->otherwise);
    }
    case NODE_FOR:
        return run_loop(context, scope, node);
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

static jinja_value capture(jinja_context *context, jinja_scope *scope, const jinja_node *body) {
    size_t start = scope->output->length;
    jinja_execute(context, scope, body);
    jinja_span text = jinja_copy(context, jinja_after(jinja_written(scope->output), start));
    scope->output->length = start;
    return jinja_string(text);
}
