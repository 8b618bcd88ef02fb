/* How each family marks its reasoning and its tool calls, as rows of data. Nothing declares a
 * model's markup, but its chat template has to write it, so the template chooses the rows.
 *
 * The strings are spelt as the templates write them. A reader takes any white space, or none, where
 * one has some. NULL stands for a part that the markup lacks. */
#ifndef BERTH_TEXT_MARKUP_H
#define BERTH_TEXT_MARKUP_H

#include "text/jinja/jinja.h"

typedef enum call_syntax {
    CALL_OBJECT,    /* open {"name": "f", "arguments": {"key": 1}} close */
    CALL_JSON,      /* open f name_close {"key": 1} close */
    CALL_ADDRESSED, /* the same, but the name may be anywhere in a message's header (Harmony) */
    CALL_TAGGED,    /* open f name_close, key_open key key_close 1 value_close ..., close */
    CALL_PYTHON,    /* f(key=1) */
    CALL_GEMMA      /* open f{key:1} close */
} call_syntax;

typedef struct call_markup {
    const char *name;     /* as in vLLM's --tool-call-parser */
    const char *signs[2]; /* a template that has all of these writes this markup */
    const char *or_sign;  /* and so does one that has this */
    call_syntax syntax;
    bool one_in_list; /* each call has a list of its own */
    bool unmarked;    /* CALL_OBJECT: the answer may begin with the bare object */
    bool says_type;   /* CALL_TAGGED: `true">` for a string, or else `false">`, follows key_close */

    /* Around and between the calls of an answer. */
    const char *list_open, *other_list_open, *separator, *list_close;

    const char *open, *close;
    const char *name_prefix; /* which a reader does not insist on */
    const char *name_close;  /* '#' in it stands for the call's number */

    /* CALL_OBJECT */
    const char *arguments_key;
    const char *spare_key; /* a member that says nothing about the call */

    /* CALL_TAGGED. Strings are bare text, and other values are JSON. */
    const char *key_open, *key_close, *value_close;

    size_t id_length; /* of the ids that the template takes; 0 for any */
} call_markup;

/* Some families write a turn as several messages, each with a header that says what it is. */
typedef struct message_markup {
    const char *start; /* before a header; the prompt ends in it */
    const char *header_ends[3];
    const char *ends[3];                    /* of a message; any but the first ends the turn too */
    const char *reasoning_sign, *call_sign; /* in the header; any other message is content */
    const char *name_open, *name_close; /* around the tool's name, in a header before its call */
} message_markup;

/* What a turn's last message ends in, before the model's end token; NULL if that token does both.
 */
static inline const char *last_message_end(const message_markup *row) {
    return row && !row->ends[1] ? row->ends[0] : NULL;
}

typedef struct reasoning_markup {
    const char *name; /* as in vLLM's --reasoning-parser */
    const char *signs[2];
    const char *open, *close; /* with `messages`, these run from one header's start to the next */
    const char *content_open, *content_close; /* around the content, if it has any marks */
    const message_markup *messages;
} reasoning_markup;

typedef struct markup {
    const reasoning_markup *reasoning; /* each is NULL if the template shows none that is known */
    const call_markup *calls;
} markup;

markup markup_of_template(const jinja_template *template);
markup markup_of_source(const char *source);

/* The rows, one by one; NULL past the last. */
const reasoning_markup *markup_reasoning_at(size_t index);
const call_markup *markup_calls_at(size_t index);

#endif
