/* Format strings, without widths, precisions or flags. */
#include "text/jinja/number.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

static void write_conversion(jinja_context *context, jinja_writer *writer, char conversion,
                             jinja_value value) {
    if (conversion == 's')
        jinja_write(context, writer, jinja_print(context, value));
    else if (conversion == 'r')
        jinja_write_literal(context, writer, value);
    else
        jinja_write_integer(context, writer, jinja_truncate(context, value, "%d"));
}

jinja_span jinja_format_percent(jinja_context *context, jinja_value format, jinja_value values) {
    if (format.safe)
        jinja_refuse(context, "a format string marked by `%s`", "safe");
    jinja_items items = values.kind == JINJA_TUPLE ? values.items : (jinja_items){&values, 1};
    jinja_writer result = {0};
    jinja_span rest = format.text;
    size_t used = 0;
    for (size_t at; (at = jinja_find(context, rest, jinja_span_of("%"))) != JINJA_NOWHERE;) {
        jinja_write(context, &result, jinja_cut(rest, 0, at));
        if (at + 1 == rest.length || !jinja_one_of(rest.data[at + 1], "%srdi"))
            jinja_refuse(context, "the format at '%.*s'", JINJA_QUOTE(jinja_after(rest, at)));
        if (rest.data[at + 1] == '%')
            jinja_write_text(context, &result, "%");
        else if (used < items.count)
            write_conversion(context, &result, rest.data[at + 1], items.at[used++]);
        else
            jinja_fail(context, "the format string needs more than %zu values", items.count);
        rest = jinja_after(rest, at + 2);
    }
    /* Python lets a lone value go unused if it could have been a mapping. */
    if (used < items.count &&
        !jinja_among(values, JINJA_KIND(DICT) | JINJA_KIND(LIST) | JINJA_KIND(UNDEFINED)))
        jinja_fail(context, "the format string uses %zu of %zu values", used, items.count);
    jinja_write(context, &result, rest);
    return jinja_written(&result);
}

typedef struct fields {
    jinja_items positional;
    const jinja_table *named;
    int64_t automatic; /* how many `{}` there have been */
    bool numbered;     /* there has been a `{0}` */
} fields;

static jinja_value field_value(jinja_context *context, fields *values, jinja_span name) {
    for (size_t i = 0; i < name.length; i++)
        if (jinja_one_of(name.data[i], ":!.[{+-"))
            jinja_refuse(context, "the format {%.*s}", JINJA_QUOTE(name));
    jinja_value value = {0};
    int64_t index = values->automatic;
    if (name.length && !jinja_parse_integer(context, name, 10, &index)) {
        value = jinja_get(context, values->named, jinja_string(name));
    } else {
        values->automatic += name.length == 0;
        values->numbered |= name.length != 0;
        if (values->automatic && values->numbered)
            jinja_fail(context, "the format string mixes {} with numbered fields");
        if ((uint64_t)index < values->positional.count)
            value = values->positional.at[index];
    }
    if (!jinja_given(value))
        jinja_fail(context, "format has no value for {%.*s}", JINJA_QUOTE(name));
    return value;
}

jinja_span jinja_format_braces(jinja_context *context, jinja_span format, jinja_items positional,
                               const jinja_table *named) {
    fields values = {.positional = positional, .named = named};
    jinja_writer result = {0};
    while (format.length) {
        char first = format.data[0];
        bool brace = first == '{' || first == '}';
        if (!brace || (format.length > 1 && format.data[1] == first)) {
            jinja_write(context, &result, jinja_cut(format, 0, 1));
            format = jinja_after(format, brace ? 2 : 1);
            continue;
        }
        size_t end = jinja_find(context, format, jinja_span_of("}"));
        if (end == 0 || end == JINJA_NOWHERE)
            jinja_fail(context, "the format string has an unmatched '%c'", first);
        write_conversion(context, &result, 's',
                         field_value(context, &values, jinja_cut(format, 1, end)));
        format = jinja_after(format, end + 1);
    }
    return jinja_written(&result);
}
