/* Values as text: Python's str, repr, json.dumps and two kinds of format string. */
#ifndef BERTH_TEXT_JINJA_PRINT_H
#define BERTH_TEXT_JINJA_PRINT_H

#include "text/jinja/value.h"

/* What `{{ value }}` writes. */
jinja_span jinja_print(jinja_context *context, jinja_value value);

/* The value as it looks inside a list: strings are quoted. */
void jinja_write_literal(jinja_context *context, jinja_writer *writer, jinja_value value);

typedef struct jinja_json_style {
    jinja_span item_separator, key_separator;
    const jinja_span *indent; /* NULL for a single line */
    bool ensure_ascii, sort_keys;
} jinja_json_style;

/* The style of a `tojson` without arguments. */
#define JINJA_PLAIN_JSON                                                                           \
    ((jinja_json_style){.item_separator = {", ", 2}, .key_separator = {": ", 2}})

jinja_span jinja_print_json(jinja_context *context, jinja_value value, jinja_json_style style);

/* `format % values` */
jinja_span jinja_format_percent(jinja_context *context, jinja_value format, jinja_value values);

/* `format.format(*positional, **named)` */
jinja_span jinja_format_braces(jinja_context *context, jinja_span format, jinja_items positional,
                               const jinja_table *named);

#endif
