/* Scans marks, names and strict JSON. json-c is not used here: it accepts what clients' parsers
 * refuse, and a call's arguments reach them as the model wrote them. */
#include "text/answer.h"

void scan_refuse(scanner *self) {
    if (self->verdict == VALID)
        self->verdict = MALFORMED;
}

bool scan_has_more(scanner *self) {
    if (self->verdict == VALID && self->at == self->text.length)
        self->verdict = UNFINISHED;
    return self->verdict == VALID;
}

bool scan_one_of(scanner *self, const char *letters) {
    if (!scan_has_more(self) || !self->text.data[self->at] ||
        !strchr(letters, self->text.data[self->at]))
        return false;
    self->at++;
    return true;
}

void scan_blanks(scanner *self) {
    while (scan_has_more(self) && is_blank(self->text.data[self->at]))
        self->at++;
}

bool scan_at_end(const scanner *self) {
    scanner rest = *self;
    scan_blanks(&rest);
    return self->ended && self->verdict == VALID && rest.verdict == UNFINISHED;
}

static bool accept_digits(scanner *self) {
    size_t start = self->at;
    while (scan_one_of(self, "0123456789"))
        continue;
    return self->at > start;
}

bool scan_accept(scanner *self, const char *mark) {
    scanner probe = *self;
    bool matches = true;
    for (const char *letter = mark; letter && *letter && matches; letter++) {
        if (is_blank(*letter))
            continue;
        if (letter == mark || is_blank(letter[-1]) || *letter == '<' || *letter == '[')
            scan_blanks(&probe);
        matches = *letter == '#' ? accept_digits(&probe)
                                 : scan_has_more(&probe) && probe.text.data[probe.at++] == *letter;
    }
    self->verdict = probe.verdict;
    if (!matches || probe.verdict != VALID)
        return false;
    self->at = probe.at;
    return true;
}

void scan_expect(scanner *self, const char *mark) {
    if (!scan_accept(self, mark))
        scan_refuse(self);
}

span mark_head(const char *mark) {
    mark += strspn(mark, " \n");
    return (span){mark, 1 + strcspn(mark + 1, " \n<[")};
}

const char *mark_stop(const char *mark, char stop[2]) {
    stop[0] = stop[1] = '\0';
    if (mark)
        stop[0] = mark[strspn(mark, " \n")];
    return stop;
}

span scan_name(scanner *self, const char *stops) {
    scan_blanks(self);
    size_t start = self->at, end = start;
    for (; scan_has_more(self); self->at++) {
        char letter = self->text.data[self->at];
        if ((uint8_t)letter < 0x20 || strchr("\"\\<", letter) || strchr(stops, letter))
            break;
        if (self->at - start == MOST_NAME_BYTES) {
            scan_refuse(self);
            break;
        }
        if (letter != ' ')
            end = self->at + 1;
    }
    if (end == start)
        scan_refuse(self);
    return span_cut(self->text, start, self->verdict == VALID ? end : start);
}

bool name_is_readable(const char *name, const char *stops) {
    /* The name's NUL ends it, as markup would. */
    scanner scan = {.text = {name, strlen(name) + 1}};
    return scan_name(&scan, stops).length == strlen(name) && scan.verdict == VALID;
}

static void scan_escape(scanner *self) {
    if (scan_one_of(self, "\"\\/bfnrt"))
        return;
    if (!scan_one_of(self, "u"))
        scan_refuse(self);
    for (int i = 0; i < 4; i++)
        if (!scan_one_of(self, "0123456789abcdefABCDEF"))
            scan_refuse(self);
}

/* From after the opening quote. */
static void scan_string(scanner *self) {
    while (scan_has_more(self)) {
        uint8_t letter = (uint8_t)self->text.data[self->at++];
        if (letter == '"')
            return;
        if (letter < 0x20)
            scan_refuse(self);
        else if (letter == '\\')
            scan_escape(self);
    }
}

static void scan_digits(scanner *self) {
    if (!accept_digits(self))
        scan_refuse(self);
}

void scan_number(scanner *self) {
    scan_one_of(self, "-");
    if (!scan_one_of(self, "0"))
        scan_digits(self);
    if (scan_one_of(self, "."))
        scan_digits(self);
    if (scan_one_of(self, "eE")) {
        scan_one_of(self, "+-");
        scan_digits(self);
    }
}

static void scan_value(scanner *self, size_t depth);

/* From after the opening bracket. */
static void scan_items(scanner *self, bool keyed, size_t depth) {
    const char *closer = keyed ? "}" : "]";
    if (depth == JSON_MAX_DEPTH)
        scan_refuse(self);
    if (scan_accept(self, closer))
        return;
    do {
        if (keyed) {
            scan_expect(self, "\"");
            scan_string(self);
            scan_expect(self, ":");
        }
        scan_value(self, depth + 1);
    } while (scan_accept(self, ","));
    scan_expect(self, closer);
}

static void scan_value(scanner *self, size_t depth) {
    scan_blanks(self);
    if (scan_accept(self, "{"))
        scan_items(self, true, depth);
    else if (scan_accept(self, "["))
        scan_items(self, false, depth);
    else if (scan_accept(self, "\""))
        scan_string(self);
    else if (!scan_accept(self, "true") && !scan_accept(self, "false") &&
             !scan_accept(self, "null"))
        scan_number(self);
}

span scan_json(scanner *self) {
    scan_blanks(self);
    size_t start = self->at;
    scan_value(self, 0);
    return span_cut(self->text, start, self->at);
}
