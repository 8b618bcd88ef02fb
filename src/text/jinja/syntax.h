/* A parsed template. Nothing writes to it after compilation, so threads can share it. */
#ifndef BERTH_TEXT_JINJA_SYNTAX_H
#define BERTH_TEXT_JINJA_SYNTAX_H

#include "text/jinja/operators.h"

/* Each kind is shown with the fields that it uses. */
typedef enum jinja_node_kind {
    NODE_CONSTANT,    /* constant */
    NODE_NAME,        /* name */
    NODE_LIST,        /* [operands] */
    NODE_TUPLE,       /* (operands) */
    NODE_DICT,        /* {operands}: keys and values in turn */
    NODE_ATTRIBUTE,   /* subject.name */
    NODE_SUBSCRIPT,   /* subject[operands] */
    NODE_SLICE,       /* subject[operands]: always start, stop and step */
    NODE_CALL,        /* subject(operands) */
    NODE_FILTER,      /* subject | name(operands), and builtin unless the name is unknown */
    NODE_TEST,        /* subject is name(operands), likewise */
    NODE_ARGUMENT,    /* name=subject; in a call the name is optional, in a macro the subject is */
    NODE_STAR,        /* *subject, among the arguments of a call */
    NODE_DOUBLE_STAR, /* **subject, likewise */
    NODE_NOT,         /* not subject */
    NODE_SIGN,        /* operation subject */
    NODE_AND,         /* subject and operands */
    NODE_OR,          /* subject or operands */
    NODE_ARITHMETIC,  /* subject operands, each of which is a link */
    NODE_COMPARISON,  /* the same, for `a < b < c` */
    NODE_LINK,        /* operation subject */
    NODE_CONDITIONAL, /* subject if condition else operands */
    NODE_CAPTURE,     /* the text that body writes, in a scope of its own */

    NODE_OUTPUT, /* {{ subject }} */
    NODE_IF,     /* if condition: body, else: otherwise, which is a lone NODE_IF for an elif */
    NODE_FOR,    /* for target in subject if condition: body, else: otherwise */
    NODE_SET,    /* set target = subject */
    NODE_MACRO,  /* macro target(operands): body */
    NODE_BREAK,
    NODE_CONTINUE
} jinja_node_kind;

typedef struct jinja_node jinja_node;
struct jinja_node {
    jinja_node_kind kind;
    jinja_operator operation;
    uint32_t line;
    bool takes_varargs, takes_kwargs; /* a macro whose body reads that name */
    jinja_span name;
    jinja_value constant;
    const struct jinja_builtin *builtin;
    jinja_node *subject, *operands, *condition, *target, *body, *otherwise;
    jinja_node *next; /* the following operand or statement */
};

static inline jinja_node *jinja_new_node(jinja_context *context, jinja_node_kind kind) {
    jinja_node *node = jinja_allocate(context, 1, sizeof *node);
    *node = (jinja_node){.kind = kind, .line = context->line};
    return node;
}

static inline size_t jinja_count_nodes(const jinja_node *node) {
    size_t count = 0;
    for (; node; node = node->next)
        count++;
    return count;
}

#endif
