#include "grammar/pattern.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "text/tokenizer/unicode.h"

enum { ASCII = 128, MOST_GROUP_DEPTH = 32, SHORTHAND = -1 };

#define ANY_TEXT "[^\\u0000-\\u001f\\u0022\\u005c]*"
#define WIDE_SPACES "\\u0085\\u00a0\\u1680\\u2000-\\u200a\\u2028\\u2029\\u202f\\u205f\\u3000\\ufeff"

typedef struct character_set {
    bool ascii[ASCII];
    buffer wide;   /* ranges beyond ASCII, as a class spells them */
    bool has_rest; /* by \S: everything beyond ASCII but its spaces */
    /* Regex dialects differ on what \d and \w take beyond ASCII, so none of that is written. */
    bool is_vague;
} character_set;

typedef struct group {
    bool began_late;          /* something may come before it */
    bool has_anchor, has_end; /* in any of its alternatives */
} group;

typedef struct translator {
    span text;
    size_t at;
    buffer *out;
    const char *problem;
    group groups[MOST_GROUP_DEPTH];
    size_t depth;
    bool is_late, has_ended; /* in this alternative, something came before; a $ did */
} translator;

static bool accept(translator *self, const char *word) {
    bool found = strncmp(self->text.data + self->at, word, strlen(word)) == 0;
    self->at += found ? strlen(word) : 0;
    return found;
}

static bool has_more(const translator *self) {
    return !self->problem && self->at < self->text.length;
}

static void write_range(buffer *out, int32_t first, int32_t last) {
    buffer_format(out, first > 0xffff ? "\\u{%x}" : "\\u%04x", (unsigned)first);
    if (last > first)
        buffer_format(out, last > 0xffff ? "-\\u{%x}" : "-\\u%04x", (unsigned)last);
}

static void add_range(character_set *set, int32_t first, int32_t last) {
    for (; first <= last && first < ASCII; first++)
        set->ascii[first] = true;
    if (first <= last)
        write_range(&set->wide, first, last);
}

static void add_shorthand(character_set *set, int letter) {
    int kind = letter | ' ';
    for (int code = 0; code < ASCII; code++) {
        bool is_in = kind == 'd' ? isdigit(code) : kind == 's' ? isspace(code) : isalnum(code);
        set->ascii[code] |= (is_in || (kind == 'w' && code == '_')) == (letter == kind);
    }
    if (letter == 's')
        buffer_append_text(&set->wide, WIDE_SPACES);
    set->has_rest |= letter == 'S';
    set->is_vague |= letter != 's';
}

static int32_t read_hexadecimal(translator *self, size_t digits) {
    char text[8] = {0};
    size_t found = strspn(self->text.data + self->at, "0123456789abcdefABCDEF");
    if (found < digits) {
        self->problem = "an unfinished escape";
        return 0;
    }
    memcpy(text, self->text.data + self->at, digits);
    self->at += digits;
    return (int32_t)strtol(text, NULL, 16);
}

/* One character; or else SHORTHAND, and then that is added to `set`. */
static int32_t read_character(translator *self, character_set *set) {
    static const char controls[] = "tnvfr";
    int32_t code = unicode_next(self->text, &self->at);
    if (code != '\\')
        return code;
    if (!has_more(self)) {
        self->problem = "an unfinished escape";
        return 0;
    }
    code = unicode_next(self->text, &self->at);
    if (code >= ASCII || !isalnum(code))
        return code;
    if (strchr("dDsSwW", code)) {
        add_shorthand(set, code);
        return SHORTHAND;
    }
    /* As write_range spells it: a tagged argument's schema is rewritten a second time. */
    if (code == 'u' && accept(self, "{")) {
        size_t digits = strcspn(self->text.data + self->at, "}");
        code = read_hexadecimal(self, digits > 0 && digits < 6 ? digits : 6);
        if (!accept(self, "}") || code > 0x10ffff)
            self->problem = "an unfinished escape";
        return code;
    }
    if (code == 'x' || code == 'u')
        return read_hexadecimal(self, code == 'x' ? 2 : 4);
    const char *control = strchr(controls, code);
    if (!control)
        self->problem = "an escape such as \\b, \\p or \\1";
    return control ? '\t' + (int32_t)(control - controls) : 0;
}

static void read_class(translator *self, character_set *set) {
    while (!accept(self, "]")) {
        if (!has_more(self)) {
            self->problem = self->problem ? self->problem : "an unclosed [";
            return;
        }
        int32_t first = read_character(self, set), last = first;
        const char *next = self->text.data + self->at;
        if (first != SHORTHAND && next[0] == '-' && next[1] && next[1] != ']') {
            self->at++;
            last = read_character(self, set);
        }
        if (last < first)
            self->problem = "a bad range";
        else if (first != SHORTHAND)
            add_range(set, first, last);
    }
}

static void write_set(translator *self, const character_set *set, bool negated) {
    bool lists_others = negated ? !set->is_vague : set->has_rest;
    bool listed[ASCII + 1] = {0}, is_empty = !lists_others && (negated || set->wide.length == 0);
    for (int32_t code = 0; code < ASCII; code++) {
        bool is_in = set->ascii[code] != negated && code >= ' ' && code != '"' && code != '\\';
        listed[code] = is_in != lists_others;
        is_empty &= !is_in;
    }
    if (is_empty && !self->problem)
        self->problem = "a character that JSON escapes";
    buffer_append_text(self->out, lists_others ? "[^" : "[");
    for (int32_t first = 0, end; first < ASCII; first = end + 1) {
        for (end = first; listed[end];)
            end++;
        if (end > first)
            write_range(self->out, first, end - 1);
    }
    if (negated == lists_others)
        buffer_append(self->out, span_of(&set->wide).data, set->wide.length);
    else if (lists_others)
        buffer_append_text(self->out, WIDE_SPACES);
    buffer_append_text(self->out, "]");
    self->out->failed |= set->wide.failed;
}

static void translate_atom(translator *self) {
    character_set set = {0};
    bool negated = true;
    if (accept(self, "[")) {
        negated = accept(self, "^");
        read_class(self, &set);
    } else if (!accept(self, ".")) {
        int32_t code = read_character(self, &set);
        if (code != SHORTHAND)
            add_range(&set, code, code);
        negated = false;
    }
    write_set(self, &set, negated);
    buffer_free(&set.wide);
    if (self->has_ended)
        self->problem = "a $ before its end";
    self->is_late = true;
}

static size_t quantifier_length(const char *text) {
    if (text[0] != '{')
        return text[0] && strchr("*+?", text[0]);
    size_t length = 1 + strspn(text + 1, "0123456789,");
    return length > 1 && text[length] == '}' ? length + 1 : 0;
}

static void open_group(translator *self) {
    const char *next = self->text.data + self->at;
    if (accept(self, "?P<") || (strncmp(next, "?<", 2) == 0 && isalpha((unsigned char)next[2])))
        self->at += strcspn(self->text.data + self->at, ">");
    if (self->text.data + self->at > next ? !accept(self, ">")
                                          : !accept(self, "?:") && *next == '?')
        self->problem = "a lookaround or a flag";
    else if (self->has_ended)
        self->problem = "a $ before its end";
    else if (self->depth + 1 == MOST_GROUP_DEPTH)
        self->problem = "too many nested groups";
    else
        self->groups[++self->depth] = (group){.began_late = self->is_late};
    buffer_append_text(self->out, "(");
}

static void close_group(translator *self) {
    if (self->depth == 0) {
        self->problem = "an unopened )";
        return;
    }
    const group *closed = &self->groups[self->depth--];
    const char *next = self->text.data + self->at;
    if (closed->has_anchor && quantifier_length(next) > 0 && *next != '?')
        self->problem = "a repeated ^ or $";
    self->groups[self->depth].has_anchor |= closed->has_anchor;
    self->groups[self->depth].has_end |= self->has_ended = closed->has_end;
    self->is_late = true;
    buffer_append_text(self->out, ")");
}

/* Anchors say nothing in a whole match, once they are known to be at its ends. */
static void translate_next(translator *self) {
    group *inside = &self->groups[self->depth];
    const char *next = self->text.data + self->at;
    size_t quantifier = quantifier_length(next);
    if (quantifier > 0) {
        buffer_append(self->out, next, quantifier);
        self->at += quantifier;
        accept(self, "?"); /* laziness changes no set of texts */
    } else if (accept(self, "^")) {
        inside->has_anchor = true;
        self->problem = self->is_late ? "a ^ after its start" : NULL;
    } else if (accept(self, "$")) {
        inside->has_anchor = inside->has_end = self->has_ended = true;
    } else if (accept(self, "|")) {
        self->is_late = inside->began_late;
        self->has_ended = false;
        buffer_append_text(self->out, "|");
    } else if (accept(self, "(")) {
        open_group(self);
    } else if (accept(self, ")")) {
        close_group(self);
    } else {
        translate_atom(self);
    }
}

const char *pattern_rewrite(const char *pattern, buffer *out) {
    buffer body = {0};
    translator self = {.text = {pattern, strlen(pattern)}, .out = &body};
    while (has_more(&self))
        translate_next(&self);
    /* With one anchor, such as ^https://, the other end is free. With none, the pattern is taken
     * for the whole string, which is what its author nearly always meant. */
    bool has_end = self.groups[0].has_end;
    buffer_format(out, "%s(%s)%s", has_end && !strchr(pattern, '^') ? ANY_TEXT : "",
                  span_of(&body).data,
                  !pattern[0] || (pattern[0] == '^' && !has_end) ? ANY_TEXT : "");
    out->failed |= body.failed;
    buffer_free(&body);
    return self.problem || self.depth == 0 ? self.problem : "an unclosed (";
}
