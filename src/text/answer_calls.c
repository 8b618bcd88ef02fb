/* Reads one tool call, in each of the syntaxes of markup.h. A call that is still being written is
 * read again from its start, and then gives the same arguments with more after them. */
#include "text/answer.h"

/* ---- Strict tools ---------------------------------------------------------------------------- */

/* Whether the call is of a strict tool, whose schema rules out the arguments from `start` on. The
 * byte there is their opening brace, or the comma before one of them. */
static bool breaks_schema(call_reading *self, size_t start, bool is_part) {
    json_object *function = tools_find(self->tools, self->name);
    if (!tool_is_strict(function) || self->arguments.failed)
        return false;
    buffer object = {0};
    buffer_append_text(&object, "{");
    buffer_append(&object, self->arguments.data + start + 1, self->arguments.length - start - 1);
    buffer_append_text(&object, "}");
    self->arguments.failed = object.failed;
    bool breaks =
        !object.failed && self->rules_out(json_member(function, "parameters"), &object, is_part);
    buffer_free(&object);
    return breaks;
}

/* ---- JSON ------------------------------------------------------------------------------------ */

static void scan_json_arguments(call_reading *self) {
    scanner *scan = &self->scan;
    scan_blanks(scan);
    if (scan_has_more(scan) && scan->text.data[scan->at] != '{')
        scan_refuse(scan);
    span json = scan_json(scan);
    buffer_append(&self->arguments, json.data, json.length - (scan->verdict == VALID));
}

static bool accept_key(scanner *scan, const char *key) {
    scanner probe = *scan;
    bool found = key && scan_accept(&probe, "\"") && scan_accept(&probe, key) &&
                 scan_one_of(&probe, "\"") && scan_accept(&probe, ":");
    scan->verdict = probe.verdict;
    scan->at = found ? probe.at : scan->at;
    return found;
}

/* With no mark before it, only a tool's name tells a call from an answer in JSON. */
static void scan_quoted_name(call_reading *self) {
    scanner *scan = &self->scan;
    scan_expect(scan, "\"");
    span name = scan_name(scan, "");
    if (!scan_one_of(scan, "\"") || (self->row->unmarked && !tools_find(self->tools, name)))
        scan_refuse(scan);
    if (scan->verdict == VALID)
        self->name = name;
}

/* The members may come in any order. Any other makes the call malformed, since it would be lost. */
static void scan_object(call_reading *self) {
    scanner *scan = &self->scan;
    scan_expect(scan, "{");
    do {
        if (self->name.length == 0 && accept_key(scan, "name"))
            scan_quoted_name(self);
        else if (self->arguments.length == 0 &&
                 (accept_key(scan, self->row->arguments_key) || accept_key(scan, "arguments")))
            scan_json_arguments(self);
        else if (accept_key(scan, self->row->spare_key))
            scan_json(scan);
        else
            scan_refuse(scan);
    } while (scan_accept(scan, ","));
    scan_expect(scan, "}");
    if (self->name.length == 0 || (self->needs_arguments && self->arguments.length == 0))
        scan_refuse(scan);
}

/* ---- Tagged values --------------------------------------------------------------------------- */

static span scan_name_before(scanner *scan, const char *closer) {
    span name = scan_name(scan, mark_stop(closer, (char[2]){0}));
    scan_expect(scan, closer);
    return name;
}

/* Whether the next argument begins here, or the call ends. Models leave out a value's closing tag.
 */
static verdict next_markup(const call_markup *row, scanner ahead) {
    if (scan_accept(&ahead, row->key_open))
        scan_name_before(&ahead, row->key_close);
    else if (!scan_accept(&ahead, row->close) ||
             !(scan_at_end(&ahead) || (row->list_close && scan_accept(&ahead, row->list_close)) ||
               scan_accept(&ahead, row->open)))
        scan_refuse(&ahead);
    return ahead.verdict;
}

/* Gives the value, as far as it is certain. Its layout's line breaks are no part of it. */
static span scan_bare_text(scanner *scan, const call_markup *row, bool *closed) {
    bool lined = row->value_close[0] == '\n';
    if (lined)
        scan_one_of(scan, "\n");
    size_t start = scan->at, end = start;
    *closed = false;
    for (; scan_has_more(scan); end = ++scan->at) {
        if (scan->text.data[end] != '<')
            continue;
        *closed = scan_accept(scan, row->value_close);
        verdict next = *closed ? VALID : next_markup(row, *scan);
        if (next != MALFORMED) {
            scan->verdict = next;
            break;
        }
    }
    if (lined && end > start && scan->text.data[end - 1] == '\n')
        end--;
    return span_cut(scan->text, start, end);
}

static unsigned kind_begun_by(char letter) {
    switch (letter) {
    case '"':
    case '\'':
        return VALUE_STRING;
    case '{':
        return VALUE_OBJECT;
    case '[':
        return VALUE_LIST;
    case 't':
    case 'T':
    case 'f':
    case 'F':
        return VALUE_BOOLEAN;
    case 'n':
    case 'N':
        return VALUE_NULL;
    case '(':
        return 0; /* far more often prose than a tuple */
    default:
        return VALUE_NUMBER;
    }
}

/* Takes a list or an object in JSON, with its closing tag, since its strings may hold markup. The
 * value is empty until it is whole. */
static bool accept_json_value(scanner *scan, const call_markup *row, unsigned kinds, span *value) {
    scanner probe = *scan;
    scan_blanks(&probe);
    if (!scan_has_more(&probe) ||
        !(kind_begun_by(probe.text.data[probe.at]) & kinds & (VALUE_LIST | VALUE_OBJECT)))
        return false;
    span json = scan_json(&probe);
    scan_expect(&probe, row->value_close);
    if (probe.verdict == MALFORMED || (probe.verdict == UNFINISHED && probe.ended))
        return false;
    *value = span_cut(json, 0, probe.verdict == VALID ? json.length : 0);
    *scan = probe;
    return true;
}

/* Appends the literal that the value spells, if it is one of `kinds`. UNFINISHED means that the
 * value may yet become one. After a whole value comes a byte of markup, which ends a number. */
static verdict put_literal(buffer *out, span value, bool whole, unsigned kinds) {
    scanner inside = {.text = {value.data, value.length + whole}};
    size_t before = out->length;
    scan_blanks(&inside);
    if (scan_has_more(&inside) && !(kind_begun_by(inside.text.data[inside.at]) & kinds))
        return MALFORMED;
    scan_literal(&inside, LITERAL_PYTHON, out);
    while (inside.verdict == VALID && inside.at < value.length)
        if (!scan_one_of(&inside, " \n\t\r"))
            scan_refuse(&inside);
    if (whole && inside.verdict == VALID)
        return VALID;
    buffer_truncate(out, before);
    return whole || inside.verdict == MALFORMED ? MALFORMED : UNFINISHED;
}

/* The kinds of literal that an argument's text may spell. Any other text is a string, even against
 * the schema: that is for the tool to refuse. */
static unsigned scan_literal_kinds(call_reading *self, json_object *function, span key) {
    if (self->row->says_type) {
        if (scan_accept(&self->scan, "true\">"))
            return 0;
        scan_expect(&self->scan, "false\">");
        return VALUE_ANY;
    }
    unsigned kinds = tool_argument_kinds(function, key);
    if (kinds & VALUE_STRING)
        return kinds & ~(unsigned)VALUE_STRING;
    return kinds ? kinds | VALUE_NULL : 0;
}

static void scan_tagged_arguments(call_reading *self) {
    scanner *scan = &self->scan;
    buffer *out = &self->arguments;
    json_object *function = tools_find(self->tools, self->name);
    while (scan_accept(scan, self->row->key_open)) {
        span key = scan_name_before(scan, self->row->key_close);
        unsigned kinds = scan_literal_kinds(self, function, key);
        if (scan->verdict != VALID)
            return;
        size_t start = out->length;
        buffer_format(out, "%s\"%.*s\": ", start > 0 ? ", " : "{", (int)key.length, key.data);
        size_t after_key = out->length;
        span value;
        bool closed = accept_json_value(scan, self->row, kinds, &value);
        if (!closed)
            value = scan_bare_text(scan, self->row, &closed);
        bool whole = scan->verdict == VALID;
        verdict literal = put_literal(out, value, whole, kinds);
        /* Where a string or a number over 10 may stand, 7 is a string. */
        if (literal == MALFORMED || (literal == VALID && breaks_schema(self, start, true))) {
            buffer_truncate(out, after_key);
            buffer_append_text(out, "\"");
            append_escaped(out, value);
            buffer_append_text(out, whole ? "\"" : "");
        }
        /* So many tags are missing that the value has run on into another call. */
        if (!closed && span_find(value, mark_head(self->row->open)))
            scan_refuse(scan);
    }
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static void scan_function_name(call_reading *self) {
    scan_accept(&self->scan, self->row->name_prefix);
    span name = scan_name_before(&self->scan, self->row->name_close);
    if (self->scan.verdict == VALID)
        self->name = name;
}

static void begin_empty_arguments(call_reading *self) {
    if (self->scan.verdict == VALID && self->arguments.length == 0)
        buffer_append_text(&self->arguments, "{");
}

static void end_call(call_reading *self) {
    begin_empty_arguments(self);
    if (self->scan.verdict == VALID && breaks_schema(self, 0, false))
        scan_refuse(&self->scan);
}

void scan_call(call_reading *self) {
    scanner *scan = &self->scan;
    call_syntax syntax = self->row->syntax;
    scan_expect(scan, self->row->open);
    if (syntax == CALL_OBJECT)
        scan_object(self);
    else
        scan_function_name(self);
    if (syntax == CALL_TAGGED) {
        scan_tagged_arguments(self);
    } else if (syntax == CALL_PYTHON || syntax == CALL_GEMMA) {
        begin_empty_arguments(self);
        scan_keywords(scan, syntax == CALL_GEMMA ? LITERAL_GEMMA : LITERAL_PYTHON,
                      &self->arguments);
    } else if (syntax != CALL_OBJECT) {
        scan_json_arguments(self);
    }
    /* JSON shows its own end, and the closing tag may have been the request's stop. */
    if ((syntax != CALL_OBJECT && syntax != CALL_JSON) || !scan_at_end(scan))
        scan_expect(scan, self->row->close);
    end_call(self);
}

void scan_call_message(call_reading *self) {
    if (self->row->syntax == CALL_OBJECT) {
        scan_object(self);
        end_call(self);
        return;
    }
    static const span recipient = {"to=", 3};
    scanner header = {.text = span_cut(self->scan.text, 0, self->scan.at)};
    const char *found = span_find(header.text, recipient);
    header.at = found ? (size_t)(found - header.text.data) + recipient.length : header.text.length;
    scan_accept(&header, self->row->name_prefix);
    self->name = scan_name(&header, " ");
    if (self->name.length == 0)
        scan_refuse(&self->scan);
    scan_json_arguments(self);
    end_call(self);
}
