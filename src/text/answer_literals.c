/* Turns values that are written in Python's syntax, or in Gemma's, into JSON. */
#include <stdlib.h>

#include "base/sizes.h"
#include "text/answer.h"

/* Templates print these as Python does, whatever else they write, and models follow them. */
static const struct {
    const char *written, *json;
} constants[] = {{"true", "true"}, {"false", "false"}, {"null", "null"},
                 {"True", "true"}, {"False", "false"}, {"None", "null"}};

void append_escaped(buffer *out, span text) {
    size_t done = 0;
    for (size_t at = 0; at < text.length; at++) {
        uint8_t letter = (uint8_t)text.data[at];
        if (letter >= 0x20 && letter != '"' && letter != '\\')
            continue;
        buffer_append(out, text.data + done, at - done);
        done = at + 1;
        if (letter == '\n' || letter == '\t')
            buffer_append_text(out, letter == '\n' ? "\\n" : "\\t");
        else if (letter < 0x20)
            buffer_format(out, "\\u%04x", letter);
        else
            buffer_append_text(out, letter == '"' ? "\\\"" : "\\\\");
    }
    buffer_append(out, text.data + done, text.length - done);
}

static void scan_code_point(scanner *self, size_t count, buffer *out) {
    char digits[9] = {0};
    for (size_t i = 0; i < count; i++) {
        if (scan_one_of(self, "0123456789abcdefABCDEF"))
            digits[i] = self->text.data[self->at - 1];
        else
            scan_refuse(self);
    }
    unsigned long code = strtoul(digits, NULL, 16);
    if (code > 0x10ffff)
        scan_refuse(self);
    if (self->verdict != VALID)
        return;
    if (code > 0xffff)
        buffer_format(out, "\\u%04lx\\u%04lx", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
    else
        buffer_format(out, "\\u%04lx", code);
}

/* From after the backslash. As in Python, one that escapes nothing stands for itself. */
static void scan_escape(scanner *self, buffer *out) {
    if (scan_one_of(self, "\"\\/bfnrt"))
        buffer_append(out, self->text.data + self->at - 2, 2);
    else if (scan_one_of(self, "'"))
        buffer_append_text(out, "'");
    else if (scan_one_of(self, "x"))
        scan_code_point(self, 2, out);
    else if (scan_one_of(self, "u"))
        scan_code_point(self, 4, out);
    else if (scan_one_of(self, "U"))
        scan_code_point(self, 8, out);
    else if (self->verdict == VALID)
        buffer_append_text(out, "\\\\");
}

/* These two read from after the opening quote to after the closing one. */
static void scan_python_string(scanner *self, char quote, buffer *out) {
    while (scan_has_more(self)) {
        const char *letter = &self->text.data[self->at++];
        if (*letter == quote)
            return;
        if (*letter == '\\')
            scan_escape(self, out);
        else
            append_escaped(out, (span){letter, 1});
    }
}

static void scan_gemma_string(scanner *self, buffer *out) {
    size_t start = self->at, end = start;
    while (scan_has_more(self) && !(self->text.data[end] == '<' && scan_accept(self, GEMMA_QUOTE)))
        if (self->verdict == VALID)
            end = ++self->at;
    append_escaped(out, span_cut(self->text, start, end));
}

static bool accept_string(scanner *self, literal_style style, buffer *out) {
    scan_blanks(self);
    if (style == LITERAL_GEMMA ? !scan_accept(self, GEMMA_QUOTE) : !scan_one_of(self, "\"'"))
        return false;
    buffer_append_text(out, "\"");
    if (style == LITERAL_GEMMA)
        scan_gemma_string(self, out);
    else
        scan_python_string(self, self->text.data[self->at - 1], out);
    if (self->verdict == VALID)
        buffer_append_text(out, "\"");
    return true;
}

static void scan_key(scanner *self, literal_style style, bool is_keyword, buffer *out) {
    bool equals = is_keyword && style == LITERAL_PYTHON;
    if (equals || !accept_string(self, style, out)) {
        if (!is_keyword && style == LITERAL_PYTHON)
            scan_refuse(self);
        span key = scan_name(self, equals ? PYTHON_KEY_STOPS : GEMMA_KEY_STOPS);
        if (self->verdict == VALID)
            buffer_format(out, "\"%.*s\"", (int)key.length, key.data);
    }
    scan_expect(self, equals ? "=" : ":");
    if (self->verdict == VALID)
        buffer_append_text(out, ": ");
}

static void scan_value(scanner *self, literal_style style, size_t depth, buffer *out);

/* From after the opening bracket to before `closer`. At depth 0 they are a call's arguments. */
static void scan_items(scanner *self, literal_style style, const char *closer, size_t depth,
                       buffer *out) {
    if (depth == JSON_MAX_DEPTH)
        scan_refuse(self);
    for (size_t count = 0; count == 0 || scan_accept(self, ","); count++) {
        scanner ahead = *self;
        bool closed = scan_accept(&ahead, closer);
        self->verdict = ahead.verdict;
        if (closed || self->verdict != VALID)
            return;
        if (count > 0)
            buffer_append_text(out, ", ");
        if (depth == 0 || closer[0] == '}')
            scan_key(self, style, depth == 0, out);
        scan_value(self, style, depth + 1, out);
    }
}

static void scan_value(scanner *self, literal_style style, size_t depth, buffer *out) {
    static const struct {
        const char *open, *close, *json;
    } brackets[] = {{"{", "}", "{}"}, {"[", "]", "[]"}, {"(", ")", "[]"}};
    if (accept_string(self, style, out))
        return;
    for (size_t i = 0; i < COUNT_OF(brackets); i++) {
        if (!scan_accept(self, brackets[i].open))
            continue;
        buffer_append(out, brackets[i].json, 1);
        scan_items(self, style, brackets[i].close, depth, out);
        scan_expect(self, brackets[i].close);
        if (self->verdict == VALID)
            buffer_append(out, brackets[i].json + 1, 1);
        return;
    }
    for (size_t i = 0; i < COUNT_OF(constants); i++) {
        if (scan_accept(self, constants[i].written)) {
            buffer_append_text(out, constants[i].json);
            return;
        }
    }
    size_t start = self->at;
    scan_number(self);
    if (self->verdict == VALID)
        buffer_append(out, self->text.data + start, self->at - start);
}

void scan_literal(scanner *self, literal_style style, buffer *out) {
    scan_value(self, style, 1, out);
}

void scan_keywords(scanner *self, literal_style style, buffer *out) {
    scan_items(self, style, style == LITERAL_PYTHON ? ")" : "}", 0, out);
}
