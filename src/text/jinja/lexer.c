#include "text/jinja/lexer.h"

#include "text/jinja/number.h"

typedef struct lexer {
    jinja_context *context; /* its `line` is the line of `offset` */
    jinja_span source;
    size_t offset;
    jinja_token *tokens;
    size_t count, capacity;
} lexer;

static jinja_span remaining(const lexer *self) {
    return jinja_after(self->source, self->offset);
}

/* NUL past the end. */
static char byte_at(jinja_span text, size_t offset) {
    return (char)(offset < text.length ? text.data[offset] : '\0');
}

static jinja_span advance(lexer *self, size_t count) {
    jinja_span passed = jinja_cut(remaining(self), 0, count);
    for (size_t i = 0; i < count; i++)
        self->context->line += passed.data[i] == '\n';
    self->offset += count;
    return passed;
}

static bool take(lexer *self, const char *text) {
    bool found = jinja_starts_with(remaining(self), jinja_span_of(text));
    advance(self, found ? strlen(text) : 0);
    return found;
}

static void skip_space(lexer *self) {
    jinja_span rest = remaining(self);
    advance(self, rest.length - jinja_strip(self->context, rest, JINJA_LEFT, NULL).length);
}

static jinja_token *emit(lexer *self, jinja_token_kind kind, jinja_span text) {
    self->tokens = jinja_reserve(self->context, self->tokens, self->count, 1, &self->capacity,
                                 sizeof *self->tokens);
    self->tokens[self->count] =
        (jinja_token){.kind = kind, .line = self->context->line, .text = text};
    return &self->tokens[self->count++];
}

/* ---- Inside a tag ---------------------------------------------------------------------------- */

/* Reads from `least` to `most` digits of a numeric escape. */
static int32_t read_code(lexer *self, int base, size_t least, size_t most) {
    jinja_span rest = remaining(self);
    size_t count = 0;
    while (count < size_min(most, rest.length) &&
           jinja_digits_length(jinja_cut(rest, count, count + 1), base))
        count++;
    int64_t code = 0;
    if (count < least || !jinja_parse_integer(self->context, advance(self, count), base, &code))
        jinja_fail(self->context, "an escape has %zu digits, but needs %zu", count, least);
    if (code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
        jinja_fail(self->context, "U+%04X is not a character", (unsigned)code);
    return (int32_t)code;
}

/* Reads what follows a backslash. An escape that Python does not know stays as it is. */
static void read_escape(lexer *self, jinja_writer *text) {
    static const char letters[] = "abfnrtv\\'\"", meanings[] = "\a\b\f\n\r\t\v\\'\"";
    jinja_context *context = self->context;
    char letter = byte_at(remaining(self), 0);
    if (letter == 'N' || (letter & 0x80))
        jinja_refuse(context, "the escape at '\\%.*s'", JINJA_QUOTE(remaining(self)));
    if (jinja_one_of(letter, letters)) {
        advance(self, 1);
        jinja_write_code(context, text, meanings[strchr(letters, letter) - letters]);
    } else if (jinja_one_of(letter, "xuU")) {
        size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
        advance(self, 1);
        jinja_write_code(context, text, read_code(self, 16, digits, digits));
    } else if (jinja_one_of(letter, "01234567")) {
        jinja_write_code(context, text, read_code(self, 8, 1, 3));
    } else if (!take(self, "\n")) {
        jinja_write_text(context, text, "\\");
    }
}

static jinja_value read_string(lexer *self) {
    uint32_t line = self->context->line;
    jinja_span quote = advance(self, 1);
    jinja_writer text = {0};
    while (self->offset < self->source.length) {
        jinja_span byte = advance(self, 1);
        if (jinja_same(byte, quote))
            return jinja_string(jinja_written(&text));
        if (jinja_is(byte, "\\"))
            read_escape(self, &text);
        else
            jinja_write(self->context, &text, byte);
    }
    self->context->line = line;
    jinja_fail(self->context, "a string is never closed");
}

/* Extends `length` over one of `marks`, then one of `signs`, then digits, if the digits exist. */
static size_t extend_number(jinja_span text, size_t length, const char *marks, const char *signs) {
    if (!jinja_one_of(byte_at(text, length), marks))
        return length;
    size_t start = length + 1 + jinja_one_of(byte_at(text, length + 1), signs);
    size_t digits = jinja_digits_length(jinja_after(text, start), 10);
    return digits ? start + digits : length;
}

static jinja_value read_number(lexer *self) {
    jinja_span rest = remaining(self);
    int letter = rest.data[0] == '0' ? byte_at(rest, 1) | 0x20 : 0;
    int base = letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 10;
    bool is_index = self->source.data[self->offset - 1] == '.'; /* `pairs.0.1` holds no float */
    advance(self, base == 10 ? 0 : 2);
    rest = remaining(self);
    size_t whole = jinja_digits_length(rest, base), length = whole;
    if (base == 10 && !is_index)
        length = extend_number(rest, extend_number(rest, whole, ".", ""), "eE", "+-");

    jinja_span digits = advance(self, length);
    jinja_value number = {.kind = length == whole ? JINJA_INTEGER : JINJA_REAL};
    if (length == whole ? !jinja_parse_integer(self->context, digits, base, &number.integer)
                        : !jinja_parse_real(self->context, digits, &number.real))
        jinja_fail(self->context, "a number in base %d has no digits", base);
    return number;
}

static bool is_digit(char byte) {
    return byte >= '0' && byte <= '9';
}

static size_t name_length(jinja_span text) {
    size_t length = 0;
    for (char byte; (byte = byte_at(text, length)); length++)
        if (!is_digit(byte) && byte != '_' && !((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z'))
            break;
    return length;
}

static size_t symbol_length(jinja_span text) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if (jinja_starts_with(text, jinja_span_of(pairs[i])))
            return 2;
    return jinja_one_of(text.data[0], "+-*/%~[](){}<>=.:|,");
}

static void read_token(lexer *self) {
    jinja_span rest = remaining(self);
    char first = rest.data[0];
    if (first == '"' || first == '\'' || is_digit(first)) {
        size_t start = self->offset;
        jinja_value literal = is_digit(first) ? read_number(self) : read_string(self);
        emit(self, TOKEN_LITERAL, jinja_cut(self->source, start, self->offset))->literal = literal;
    } else if (name_length(rest)) {
        emit(self, TOKEN_NAME, advance(self, name_length(rest)));
    } else if (symbol_length(rest)) {
        emit(self, TOKEN_SYMBOL, advance(self, symbol_length(rest)));
    } else {
        jinja_fail(self->context, "unexpected character '%.*s'",
                   (int)jinja_offset_of(self->context, rest, 1), rest.data);
    }
}

/* ---- Tags and the text between them ---------------------------------------------------------- */

/* Takes `closer` with its mark, and the white space that goes with them. */
static bool take_closer(lexer *self, const char *closer, bool trim_newline) {
    char mark = byte_at(remaining(self), 0);
    bool marked = mark == '-' || (mark == '+' && trim_newline);
    if (!jinja_starts_with(jinja_after(remaining(self), marked), jinja_span_of(closer)))
        return false;
    advance(self, marked + strlen(closer));
    if (mark == '-')
        skip_space(self);
    else if (!marked && trim_newline)
        take(self, "\n");
    return true;
}

static void read_tag(lexer *self, bool is_statement) {
    const char *opener = is_statement ? "{%" : "{{", *closer = is_statement ? "%}" : "}}";
    uint32_t opened = emit(self, TOKEN_DELIMITER, jinja_span_of(opener))->line;
    size_t braces = 0; /* the "}}" that closes two dicts does not close the tag */
    for (skip_space(self); self->offset < self->source.length; skip_space(self)) {
        uint32_t line = self->context->line;
        if (braces == 0 && take_closer(self, closer, is_statement)) {
            emit(self, TOKEN_DELIMITER, jinja_span_of(closer))->line = line;
            return;
        }
        char first = remaining(self).data[0];
        braces += first == '{';
        braces -= first == '}' && braces;
        read_token(self);
    }
    self->context->line = opened;
    jinja_fail(self->context, "'%s' is never closed by '%s'", opener, closer);
}

/* Emits the next `length` bytes as text, and passes the opener that follows, if any. */
static void read_text(lexer *self, size_t length) {
    jinja_context *context = self->context;
    jinja_span rest = remaining(self), text = jinja_cut(rest, 0, length);
    char kind = byte_at(rest, length + 1), mark = byte_at(rest, length + 2);
    if (mark == '-') {
        text = jinja_strip(context, text, JINJA_RIGHT, NULL);
    } else if (mark != '+' && jinja_one_of(kind, "%#")) {
        const char *newline = memrchr(text.data, '\n', text.length);
        size_t line_start = newline ? (size_t)(newline - text.data) + 1 : 0;
        if ((newline || self->offset == 0 || text.data[-1] == '\n') &&
            jinja_strip(context, jinja_after(text, line_start), JINJA_LEFT, NULL).length == 0)
            text.length = line_start;
    }
    if (text.length)
        emit(self, TOKEN_TEXT, text);
    advance(self, size_min(length + 2 + jinja_one_of(mark, "+-"), rest.length));
}

/* The distance to the next "{" at or after `start` that one of `kinds` follows, or to the end. */
static size_t find_opener(const lexer *self, size_t start, const char *kinds) {
    jinja_span rest = remaining(self);
    while (start < rest.length &&
           !(rest.data[start] == '{' && jinja_one_of(byte_at(rest, start + 1), kinds)))
        start++;
    return start;
}

/* Takes the rest of a statement that is only `word`, or takes nothing. */
static bool take_statement(lexer *self, const char *word, bool trim_newline) {
    size_t offset = self->offset;
    uint32_t line = self->context->line;
    skip_space(self);
    if (take(self, word)) {
        skip_space(self);
        if (take_closer(self, "%}", trim_newline))
            return true;
    }
    self->offset = offset;
    self->context->line = line;
    return false;
}

static void read_raw(lexer *self) {
    jinja_span rest = remaining(self);
    uint32_t line = self->context->line;
    for (size_t at = 0; (at = find_opener(self, at, "%")) < rest.length; at++) {
        lexer ahead = *self;
        ahead.offset += at + 2 + jinja_one_of(byte_at(rest, at + 2), "+-");
        if (take_statement(&ahead, "endraw", true)) {
            self->context->line = line;
            read_text(self, at);
            take_statement(self, "endraw", true);
            return;
        }
    }
    jinja_fail(self->context, "'raw' is never closed by 'endraw'");
}

static void skip_comment(lexer *self) {
    jinja_span rest = remaining(self);
    size_t end = jinja_find(self->context, rest, jinja_span_of("#}"));
    if (end == JINJA_NOWHERE)
        jinja_fail(self->context, "'{#' is never closed by '#}'");
    advance(self, end - (end && jinja_one_of(rest.data[end - 1], "+-")));
    take_closer(self, "#}", true);
}

/* A copy in which every line ends in "\n", except the last. */
static jinja_span clean_source(lexer *self, jinja_span source) {
    jinja_context *context = self->context;
    size_t valid = jinja_valid_prefix(source);
    if (valid < source.length) {
        self->source = source;
        advance(self, valid);
        jinja_fail(context, "the byte 0x%02x is not valid UTF-8", source.data[valid] & 0xff);
    }
    jinja_span newline = jinja_span_of("\n");
    source = jinja_replace(context, source, jinja_span_of("\r\n"), newline, -1);
    source = jinja_replace(context, source, jinja_span_of("\r"), newline, -1);
    source.length -= jinja_ends_with(source, newline);
    return jinja_copy(context, source);
}

const jinja_token *jinja_tokenize(jinja_context *context, jinja_span source) {
    lexer self = {.context = context};
    context->line = 1;
    self.source = clean_source(&self, source);
    while (self.offset < self.source.length) {
        size_t length = find_opener(&self, 0, "{%#");
        char kind = byte_at(remaining(&self), length + 1);
        read_text(&self, length);
        if (kind == '#')
            skip_comment(&self);
        else if (kind == '%' && take_statement(&self, "raw", false))
            read_raw(&self);
        else if (kind)
            read_tag(&self, kind == '%');
    }
    emit(&self, TOKEN_END, jinja_span_of(""));
    return self.tokens;
}
