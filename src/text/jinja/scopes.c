/* Scope analysis. The interpreter looks a name up through the scopes that enclose it, whereas Jinja
 * decides where each name lives before it runs. They differ in one case. If a scope's first use of
 * a name is to assign it, outside any `if`, and no enclosing scope uses the name, then it is
 * undefined from the start of that scope: an earlier loop or macro call can't see the caller's
 * variable. This pass puts `set name = <undefined>` at the start of such scopes. */
#include "text/jinja/parser.h"

typedef struct frame {
    jinja_context *context;
    const struct frame *outer;
    bool in_macro;
    jinja_table names; /* those that the scope's own statements use; only the keys matter */
    jinja_node **body;
} frame;

static bool is_used(const frame *scope, jinja_span name) {
    for (; scope; scope = scope->outer)
        if (jinja_given(jinja_get(scope->context, &scope->names, jinja_string(name))))
            return true;
    return false;
}

static void use(frame *scope, jinja_span name) {
    jinja_set(scope->context, &scope->names, jinja_string(name), jinja_none());
}

static void note_read(frame *scope, const jinja_node *node) {
    jinja_span name = node->name;
    if (scope->in_macro && !is_used(scope, name) && jinja_is(name, "caller"))
        jinja_refuse(scope->context, "a macro that uses '%.*s'", JINJA_QUOTE(name));
    use(scope, name);
}

static void note_target(frame *scope, jinja_node *target, bool hides) {
    if (target->kind == NODE_TUPLE) {
        for (jinja_node *part = target->operands; part; part = part->next)
            note_target(scope, part, hides);
        return;
    }
    if (target->kind == NODE_ATTRIBUTE) {
        note_read(scope, target->subject);
        return;
    }
    if (hides && !is_used(scope, target->name)) {
        jinja_node *hide = jinja_new_node(scope->context, NODE_SET);
        hide->target = target;
        hide->subject = jinja_new_node(scope->context, NODE_CONSTANT);
        hide->subject->constant = jinja_undefined(target->name);
        hide->next = *scope->body;
        *scope->body = hide;
    }
    use(scope, target->name);
}

/* Visits what runs in the scope itself, in Jinja's order. */
static void note_uses(frame *scope, jinja_node *node, bool in_branch) {
    jinja_enter(scope->context);
    for (; node; node = node->next) {
        scope->context->line = node->line;
        if (node->kind == NODE_NAME)
            note_read(scope, node);
        if (node->kind != NODE_FOR)
            note_uses(scope, node->condition, in_branch);
        note_uses(scope, node->subject, in_branch);
        if (node->kind != NODE_MACRO)
            note_uses(scope, node->operands, in_branch);
        if (node->kind == NODE_SET || node->kind == NODE_MACRO)
            note_target(scope, node->target, !in_branch);
        if (node->kind == NODE_IF) {
            note_uses(scope, node->body, true);
            note_uses(scope, node->otherwise, true);
        }
    }
    jinja_leave(scope->context);
}

typedef enum first_use { UNUSED, READ, BOUND } first_use;

static bool has_parameter(jinja_context *context, const jinja_node *macro, const char *name) {
    for (const jinja_node *parameter = macro->operands; parameter; parameter = parameter->next) {
        jinja_spend(context, 1);
        if (jinja_is(parameter->name, name))
            return true;
    }
    return false;
}

/* How a name first appears in the statements, those of inner scopes included. */
static first_use find_use(jinja_context *context, const jinja_node *node, const char *name) {
    first_use found = UNUSED;
    jinja_enter(context);
    for (; node && found == UNUSED; node = node->next) {
        jinja_spend(context, 1);
        bool is_loop = node->kind == NODE_FOR;
        const jinja_node *parts[] = {is_loop ? NULL : node->condition,
                                     node->subject,
                                     node->operands,
                                     node->body,
                                     node->otherwise,
                                     is_loop ? node->condition : NULL};
        if (node->kind == NODE_NAME && jinja_is(node->name, name))
            found = READ;
        else if (node->kind == NODE_MACRO ? has_parameter(context, node, name)
                                          : find_use(context, node->target, name) != UNUSED)
            found = BOUND;
        for (size_t i = 0; i < COUNT_OF(parts) && found == UNUSED; i++)
            found = parts[i] ? find_use(context, parts[i], name) : UNUSED;
    }
    jinja_leave(context);
    return found;
}

/* A macro gathers its spare arguments under `varargs` or `kwargs` if it reads that name first. */
static bool gathers(frame *scope, const jinja_node *macro, const char *name) {
    if (has_parameter(scope->context, macro, name) ||
        find_use(scope->context, macro->body, name) != READ)
        return false;
    use(scope, jinja_span_of(name));
    return true;
}

static void resolve_inner(const frame *scope, jinja_node *node);

/* `owner` is the loop or macro whose variables the scope starts with, if any. */
static void resolve(const frame *outer, jinja_node *owner, jinja_node **body) {
    frame scope = {
        .context = outer->context, .outer = outer, .in_macro = outer->in_macro, .body = body};
    if (owner && owner->kind == NODE_FOR) {
        note_target(&scope, owner->target, false);
        use(&scope, jinja_span_of("loop"));
    } else if (owner) {
        scope.in_macro = true;
        owner->takes_varargs = gathers(&scope, owner, "varargs");
        owner->takes_kwargs = gathers(&scope, owner, "kwargs");
        for (const jinja_node *parameter = owner->operands; parameter; parameter = parameter->next)
            use(&scope, parameter->name);
        note_uses(&scope, owner->operands, false);
    }
    note_uses(&scope, *body, false);
    resolve_inner(&scope, *body);
}

static void resolve_inner(const frame *scope, jinja_node *node) {
    jinja_enter(scope->context);
    for (; node; node = node->next) {
        if (node->kind == NODE_IF) {
            resolve_inner(scope, node->body);
            resolve_inner(scope, node->otherwise);
        } else if (node->kind == NODE_FOR || node->kind == NODE_MACRO) {
            resolve(scope, node, &node->body);
            resolve(scope, NULL, &node->otherwise);
        } else if (node->kind == NODE_CAPTURE) {
            resolve(scope, NULL, &node->body);
        } else {
            resolve_inner(scope, node->subject);
        }
    }
    jinja_leave(scope->context);
}

void jinja_resolve_scopes(jinja_context *context, jinja_node **body) {
    resolve(&(frame){.context = context}, NULL, body);
}
