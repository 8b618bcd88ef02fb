#include "text/jinja/print.h"

#include <stdio.h>

#include <utf8proc.h>

#include "text/jinja/number.h"

static bool is_printable(int32_t code) {
    /* Categories starting with C are controls and unassigned; with Z, separators. */
    return code == ' ' || !jinja_one_of(utf8proc_category_string(code)[0], "CZ");
}

static void write_quoted(jinja_context *context, jinja_writer *writer, jinja_span text) {
    bool has_single = memchr(text.data, '\'', text.length);
    char quote = has_single && !memchr(text.data, '"', text.length) ? '"' : '\'';
    jinja_write_code(context, writer, quote);
    for (size_t offset = 0; offset < text.length;) {
        int32_t code = jinja_next(context, text, &offset);
        char escape[12];
        if (code == quote || code == '\\') {
            snprintf(escape, sizeof escape, "\\%c", code);
        } else if (jinja_one_of(code, "\n\r\t")) {
            snprintf(escape, sizeof escape, "\\%c", code == '\n' ? 'n' : code == '\r' ? 'r' : 't');
        } else if (!is_printable(code)) {
            snprintf(escape, sizeof escape,
                     code <= 0xff     ? "\\x%02x"
                     : code <= 0xffff ? "\\u%04x"
                                      : "\\U%08x",
                     (unsigned)code);
        } else {
            jinja_write_code(context, writer, code);
            continue;
        }
        jinja_write_text(context, writer, escape);
    }
    jinja_write_code(context, writer, quote);
}

static void write_array(jinja_context *context, jinja_writer *writer, jinja_value array) {
    bool list = array.kind == JINJA_LIST;
    jinja_write_text(context, writer, list ? "[" : "(");
    for (size_t i = 0; i < array.items.count; i++) {
        jinja_write_text(context, writer, i ? ", " : "");
        jinja_write_literal(context, writer, array.items.at[i]);
    }
    jinja_write_text(context, writer, list ? "]" : array.items.count == 1 ? ",)" : ")");
}

static void write_dict(jinja_context *context, jinja_writer *writer, const jinja_table *table) {
    jinja_write_text(context, writer, "{");
    for (size_t i = 0; i < table->count; i++) {
        jinja_write_text(context, writer, i ? ", " : "");
        jinja_write_literal(context, writer, table->entries[i].key);
        jinja_write_text(context, writer, ": ");
        jinja_write_literal(context, writer, table->entries[i].value);
    }
    jinja_write_text(context, writer, "}");
}

void jinja_write_literal(jinja_context *context, jinja_writer *writer, jinja_value value) {
    jinja_enter(context);
    switch (value.kind) {
    case JINJA_UNDEFINED:
        jinja_write_text(context, writer, "Undefined");
        break;
    case JINJA_NONE:
        jinja_write_text(context, writer, "None");
        break;
    case JINJA_BOOLEAN:
        jinja_write_text(context, writer, value.integer ? "True" : "False");
        break;
    case JINJA_INTEGER:
        jinja_write_integer(context, writer, value.integer);
        break;
    case JINJA_WIDE:
        jinja_write(context, writer, value.text);
        break;
    case JINJA_REAL:
        jinja_write_real(context, writer, value.real);
        break;
    case JINJA_STRING:
        jinja_write_text(context, writer, value.safe ? "Markup(" : "");
        write_quoted(context, writer, value.text);
        jinja_write_text(context, writer, value.safe ? ")" : "");
        break;
    case JINJA_LIST:
    case JINJA_TUPLE:
        write_array(context, writer, value);
        break;
    case JINJA_DICT:
        write_dict(context, writer, value.table);
        break;
    default:
        jinja_refuse(context, "printing %s", jinja_describe(value));
    }
    jinja_leave(context);
}

jinja_span jinja_print(jinja_context *context, jinja_value value) {
    if (value.kind == JINJA_STRING)
        return value.text;
    jinja_writer writer = {0};
    if (value.kind != JINJA_UNDEFINED)
        jinja_write_literal(context, &writer, value);
    return jinja_written(&writer);
}
