#include "text/jinja/interpreter.h"

/* The `if` of a loop may read a namespace that the body changes, so as in Jinja it is applied to
 * an item only when the loop, or an attribute such as `loop.last`, needs that item. */
typedef struct jinja_loop {
    const jinja_node *node;
    jinja_scope *condition_scope;
    jinja_items candidates;
    size_t examined;
    jinja_list accepted;
    size_t index;
} jinja_loop;

/* The items to visit: at least `wanted` of them, if there are that many. */
static jinja_items look_ahead(jinja_context *context, jinja_loop *loop, size_t wanted) {
    if (!loop->node->condition)
        return loop->candidates;
    while (loop->accepted.count < wanted && loop->examined < loop->candidates.count) {
        jinja_value item = loop->candidates.at[loop->examined++];
        jinja_assign(context, loop->condition_scope, loop->node->target, item);
        if (jinja_truth(jinja_evaluate(context, loop->condition_scope, loop->node->condition)))
            jinja_append(context, &loop->accepted, item);
    }
    return jinja_listed(loop->accepted);
}

static jinja_value item_or_absent(jinja_context *context, jinja_loop *loop, size_t index) {
    jinja_items items = look_ahead(context, loop, index + 1);
    return index < items.count ? items.at[index] : (jinja_value){0};
}

jinja_value jinja_loop_attribute(jinja_context *context, jinja_loop *loop, jinja_span name) {
    int64_t index = (int64_t)loop->index;
    if (jinja_is(name, "index") || jinja_is(name, "index0"))
        return jinja_integer(index + jinja_is(name, "index"));
    if (jinja_is(name, "depth") || jinja_is(name, "depth0"))
        return jinja_integer(jinja_is(name, "depth"));
    if (jinja_is(name, "first"))
        return jinja_boolean(index == 0);
    if (jinja_is(name, "last"))
        return jinja_boolean(!jinja_given(item_or_absent(context, loop, loop->index + 1)));
    if (jinja_is(name, "previtem") && index > 0)
        return item_or_absent(context, loop, loop->index - 1);
    if (jinja_is(name, "nextitem"))
        return item_or_absent(context, loop, loop->index + 1);
    if (jinja_is(name, "length"))
        return jinja_integer((int64_t)look_ahead(context, loop, SIZE_MAX).count);
    if (jinja_is(name, "revindex") || jinja_is(name, "revindex0"))
        return jinja_integer((int64_t)look_ahead(context, loop, SIZE_MAX).count - index -
                             jinja_is(name, "revindex0"));
    return (jinja_value){0};
}

jinja_flow jinja_run_loop(jinja_context *context, jinja_scope *scope, const jinja_node *node) {
    jinja_items candidates = jinja_iterate(context, jinja_evaluate(context, scope, node->subject));
    jinja_loop *loop = jinja_allocate(context, 1, sizeof *loop);
    *loop = (jinja_loop){.node = node, .candidates = candidates};
    if (node->condition)
        loop->condition_scope = jinja_new_scope(context, scope);

    jinja_scope *inner = jinja_new_scope(context, scope);
    jinja_flow flow = JINJA_ONWARD;
    bool completed = false; /* Jinja runs `else` unless some pass reached the end of the body */
    for (size_t index = 0; flow != JINJA_BREAK; index++) {
        jinja_value item = item_or_absent(context, loop, index);
        if (!jinja_given(item))
            break;
        jinja_spend(context, 2);
        loop->index = index;
        inner->variables.count = 0; /* a `set` does not outlive its pass */
        jinja_add(context, &inner->variables, jinja_word("loop"),
                  (jinja_value){.kind = JINJA_LOOP, .loop = loop});
        jinja_assign(context, inner, node->target, item);
        flow = jinja_execute(context, inner, node->body);
        completed |= flow == JINJA_ONWARD;
    }
    if (completed || !node->otherwise)
        return JINJA_ONWARD;
    return jinja_execute(context, jinja_new_scope(context, scope), node->otherwise);
}
