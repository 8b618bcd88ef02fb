/* The part of Jinja that chat templates use, set up as transformers sets it up. Whatever it
 * renders, it renders as Jinja does; the rest is BERTH_UNSUPPORTED, by name.
 *
 * Call these under jinja_protect. */
#ifndef BERTH_TEXT_JINJA_JINJA_H
#define BERTH_TEXT_JINJA_JINJA_H

#include "text/jinja/value.h"

enum { JINJA_MAX_SOURCE = 1 << 20 };

typedef struct jinja_template jinja_template;

/* The template lives in the arena of `context`. `name` is for messages. Neither string is kept. */
const jinja_template *jinja_compile(jinja_context *context, const char *name, jinja_span source);

/* True if one of the template's expressions holds exactly this string. */
bool jinja_has_literal(const jinja_template *template, const char *text);

/* True if `text` is part of one of its strings, or of the text between its tags. */
bool jinja_mentions(const jinja_template *template, const char *text);

/* Threads may render one template at once, each with a context of its own. */
jinja_span jinja_render(jinja_context *context, const jinja_template *template,
                        const jinja_table *variables);

#endif
