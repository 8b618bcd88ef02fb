/* The filters that treat their subject as one value. */
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <utf8proc.h>

#include "text/jinja/builtins.h"
#include "text/jinja/number.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

static jinja_value filter_default(jinja_context *context, const jinja_call *call) {
    (void)context;
    if (call->self.kind != JINJA_UNDEFINED &&
        (jinja_truth(call->self) || !jinja_truth(call->at[1])))
        return call->self;
    return jinja_given(call->at[0]) ? call->at[0] : jinja_word("");
}

static jinja_value filter_string(jinja_context *context, const jinja_call *call) {
    return jinja_string_from(call->self, jinja_print(context, call->self));
}

/* The variant says whether to escape first. */
static jinja_value filter_safe(jinja_context *context, const jinja_call *call) {
    jinja_value result = filter_string(context, call);
    if (call->variant && !result.safe)
        result.text = jinja_escape_html(context, result.text);
    result.safe = true;
    return result;
}

jinja_value jinja_builtin_case(jinja_context *context, const jinja_call *call) {
    jinja_case style = (jinja_case)call->variant;
    jinja_span text = jinja_change_case(context, jinja_print(context, call->self), style);
    return style == JINJA_TITLE_FILTER ? jinja_string(text) : jinja_string_from(call->self, text);
}

jinja_value jinja_builtin_strip(jinja_context *context, const jinja_call *call) {
    jinja_span text = jinja_print(context, call->self), set;
    bool spaces = jinja_among(call->at[0], JINJA_NOTHING);
    if (!spaces)
        set = jinja_expect_string(context, call->at[0], call->name);
    return jinja_string_from(
        call->self, jinja_strip(context, text, (jinja_side)call->variant, spaces ? NULL : &set));
}

static jinja_value filter_replace(jinja_context *context, const jinja_call *call) {
    return jinja_string(
        jinja_replace(context, jinja_print(context, call->self), jinja_print(context, call->at[0]),
                      jinja_print(context, call->at[1]), jinja_integer_or(context, call, 2, -1)));
}

static jinja_value filter_format(jinja_context *context, const jinja_call *call) {
    if (call->arguments->named.count)
        jinja_refuse(context, "the filter '%s' with named arguments", call->name);
    return jinja_string(
        jinja_format_percent(context, filter_string(context, call),
                             jinja_sequence(JINJA_TUPLE, call->arguments->positional)));
}

/* An indentation is a string, or a number of spaces. */
static jinja_span indentation(jinja_context *context, jinja_value width) {
    if (width.safe)
        jinja_refuse(context, "an indentation marked by `%s`", "safe");
    if (width.kind == JINJA_STRING)
        return width.text;
    return jinja_operate(context, JINJA_MULTIPLY, jinja_word(" "), width).text;
}

static jinja_value filter_indent(jinja_context *context, const jinja_call *call) {
    jinja_span text = jinja_expect_string(context, call->self, call->name);
    jinja_span indent =
        indentation(context, jinja_given(call->at[0]) ? call->at[0] : jinja_integer(4));
    bool first_too = jinja_truth(call->at[1]), blank_too = jinja_truth(call->at[2]);
    jinja_writer result = {0};
    text = jinja_concatenate(context, jinja_string(text), jinja_word("\n")).text;
    for (bool first = true; text.length; first = false) {
        jinja_span line = jinja_take_line(context, &text, false);
        jinja_write_text(context, &result, first ? "" : "\n");
        if (first ? first_too : line.length || blank_too)
            jinja_write(context, &result, indent);
        jinja_write(context, &result, line);
    }
    return jinja_string_from(call->self, jinja_written(&result));
}

static jinja_value filter_tojson(jinja_context *context, const jinja_call *call) {
    jinja_json_style style = JINJA_PLAIN_JSON;
    jinja_span indent;
    style.ensure_ascii = jinja_truth(call->at[0]);
    style.sort_keys = jinja_truth(call->at[3]);
    if (!jinja_among(call->at[1], JINJA_NOTHING)) {
        indent = indentation(context, call->at[1]);
        style.indent = &indent;
        style.item_separator = jinja_span_of(",");
    }
    if (!jinja_among(call->at[2], JINJA_NOTHING)) {
        jinja_items pair = jinja_iterate(context, call->at[2]);
        if (pair.count != 2)
            jinja_fail(context, "tojson needs 2 separators, but got %zu", pair.count);
        style.item_separator = jinja_expect_string(context, pair.at[0], "a separator");
        style.key_separator = jinja_expect_string(context, pair.at[1], "a separator");
    }
    return jinja_string(jinja_print_json(context, call->self, style));
}

static jinja_span number_text(jinja_context *context, jinja_span text) {
    for (size_t offset = 0; offset < text.length;) {
        int32_t code = jinja_next(context, text, &offset);
        if (code > '9' && utf8proc_category(code) == UTF8PROC_CATEGORY_ND)
            jinja_refuse(context, "reading the digit U+%04X", (unsigned)code);
    }
    return jinja_strip(context, text, JINJA_BOTH, NULL);
}

static bool to_real(jinja_context *context, const jinja_call *call, double *real) {
    jinja_require_defined(context, call->self);
    if (call->self.kind == JINJA_STRING)
        return jinja_parse_real(context, number_text(context, call->self.text), real);
    if (!jinja_among(call->self, JINJA_NUMBERS))
        return false;
    *real = jinja_expect_number(context, call->self, call->name);
    return true;
}

static jinja_value filter_float(jinja_context *context, const jinja_call *call) {
    double real = 0;
    return to_real(context, call, &real) || !jinja_given(call->at[0]) ? jinja_real(real)
                                                                      : call->at[0];
}

static jinja_value filter_int(jinja_context *context, const jinja_call *call) {
    int64_t integer = 0;
    double real = 0;
    if (jinja_integer_or(context, call, 1, 10) != 10)
        jinja_refuse(context, "the filter '%s' with a base", call->name);
    if (jinja_among(call->self, JINJA_WHOLE))
        return jinja_integer(call->self.integer);
    if (call->self.kind == JINJA_STRING &&
        jinja_parse_integer(context, number_text(context, call->self.text), 10, &integer))
        return jinja_integer(integer);
    if (to_real(context, call, &real) && isfinite(real))
        return jinja_integer(jinja_truncate(context, jinja_real(real), call->name));
    return jinja_given(call->at[0]) ? call->at[0] : jinja_integer(0);
}

static jinja_value filter_abs(jinja_context *context, const jinja_call *call) {
    bool negative = signbit(jinja_expect_number(context, call->self, call->name));
    return jinja_sign(context, negative ? JINJA_SUBTRACT : JINJA_ADD, call->self);
}

static jinja_value filter_round(jinja_context *context, const jinja_call *call) {
    double real = jinja_expect_number(context, call->self, call->name);
    int64_t places = jinja_integer_or(context, call, 0, 0);
    jinja_span method =
        jinja_given(call->at[1]) ? jinja_print(context, call->at[1]) : jinja_span_of("common");
    if (call->at[0].kind == JINJA_NONE)
        jinja_refuse(context, "rounding to %s places", "none");
    if (places < 0 || places > DBL_DIG)
        jinja_refuse(context, "rounding to %lld places", (long long)places);
    if (jinja_is(method, "ceil") || jinja_is(method, "floor")) {
        double scale = pow(10, (double)places);
        /* Python goes through an integer, which has no negative zero. */
        return jinja_real(((jinja_is(method, "ceil") ? ceil : floor)(real * scale) + 0.0) / scale);
    }
    if (!jinja_is(method, "common"))
        jinja_fail(context, "round needs common, ceil or floor, but got '%.*s'",
                   JINJA_QUOTE(method));
    if (call->self.kind != JINJA_REAL)
        return jinja_integer(call->self.integer);
    /* Scaling would round twice; printing rounds the exact value, as Python does. */
    char text[DBL_MAX_10_EXP + 2 * DBL_DIG];
    jinja_spend(context, 64);
    snprintf(text, sizeof text, "%.*f", (int)places, real);
    return jinja_real(strtod(text, NULL));
}

const jinja_builtin jinja_scalar_filters[] = {
    {"abs", filter_abs, "", 0},
    {"capitalize", jinja_builtin_case, "", JINJA_CAPITALIZED},
    {"d", filter_default, "default_value? boolean?", 0},
    {"default", filter_default, "default_value? boolean?", 0},
    {"e", filter_safe, "", true},
    {"escape", filter_safe, "", true},
    {"float", filter_float, "default?", 0},
    {"format", filter_format, "*", 0},
    {"indent", filter_indent, "width? first? blank?", 0},
    {"int", filter_int, "default? base?", 0},
    {"lower", jinja_builtin_case, "", JINJA_LOWER},
    {"replace", filter_replace, "old new count?", 0},
    {"round", filter_round, "precision? method?", 0},
    {"safe", filter_safe, "", false},
    {"string", filter_string, "", 0},
    {"title", jinja_builtin_case, "", JINJA_TITLE_FILTER},
    {"tojson", filter_tojson, "ensure_ascii? indent? separators? sort_keys?", 0},
    {"trim", jinja_builtin_strip, "chars?", JINJA_BOTH},
    {"upper", jinja_builtin_case, "", JINJA_UPPER},
    {0},
};
