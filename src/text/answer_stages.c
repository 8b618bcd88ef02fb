/* The parser's state machine. Text waits in `held` until nothing that may follow could change what
 * it is. Only the white space that templates put around markup is dropped, so a parsed answer
 * renders as the model wrote it. */
#include <stdlib.h>

#include "base/sizes.h"
#include "text/answer.h"

enum {
    MOST_HEADER_BYTES = MOST_NAME_BYTES + 128,
    /* Scanning an open call for every token would take quadratic time. It is scanned again once it
     * has grown by this part of its length, which for a short call is every token. */
    RESCAN_FRACTION = 128
};

/* The steps below take what they can from `*rest`, and return true if another step should run. */

static void advance(span *rest, size_t count) {
    *rest = span_cut(*rest, count, rest->length);
}

static void close_gap(progress *self, buffer *into) {
    buffer_append(into, self->gap.data, self->gap.length);
    buffer_truncate(&self->gap, 0);
}

static buffer *text_of(progress *self, stage which) {
    return which == STAGE_REASONING ? &self->reasoning : &self->content;
}

static bool enter_call(progress *self, stage around, call_entry entry) {
    self->stage = STAGE_CALL;
    self->around_call = around;
    self->entry = entry;
    return true;
}

static bool read_opening(progress *self, const answer_format *format, span *rest, bool last) {
    scanner start = {.text = *rest};
    if (!format->has_format)
        scan_blanks(&start);
    buffer_append(&self->gap, rest->data, start.at); /* not to be scanned again for every piece */
    advance(rest, start.at);
    span open = span_of_text(format->markup.reasoning->open);
    if (rest->length < open.length && span_starts_with(open, *rest) && !last)
        return false;
    self->after_tag = span_starts_with(*rest, open);
    self->stage = self->after_tag ? STAGE_REASONING : STAGE_CONTENT;
    if (self->after_tag) {
        buffer_truncate(&self->gap, 0);
        advance(rest, open.length);
    }
    return true;
}

/* ---- Messages -------------------------------------------------------------------------------- */

/* 0 if no header ends in the text. */
static size_t header_length(const message_markup *row, span text) {
    size_t length = 0;
    for (size_t i = 0; i < COUNT_OF(row->header_ends) && row->header_ends[i]; i++) {
        span mark = span_of_text(row->header_ends[i]);
        const char *found = span_find(text, mark);
        if (found)
            text.length = length = (size_t)(found - text.data) + mark.length;
    }
    return length;
}

static bool read_header(progress *self, const answer_format *format, span *rest, bool last) {
    const message_markup *row = answer_messages(format);
    span header = span_cut(*rest, 0, size_min(rest->length, MOST_HEADER_BYTES));
    header.length = header_length(row, header);
    if (header.length == 0 && rest->length < MOST_HEADER_BYTES) {
        scanner cut = {.text = *rest};
        if (!last)
            return false;
        /* A header that was cut short is no answer. */
        if (scan_accept(&cut, "<|") || scan_accept(&cut, "to=") || cut.verdict == UNFINISHED)
            advance(rest, rest->length);
    }
    if (format->markup.calls && row->call_sign && span_find(header, span_of_text(row->call_sign))) {
        self->header_bytes = header.length;
        return enter_call(self, STAGE_CONTENT, ENTRY_HEADER);
    }
    bool thinks = span_find(header, span_of_text(row->reasoning_sign));
    self->stage = thinks ? STAGE_REASONING : STAGE_CONTENT;
    advance(rest, header.length);
    if (header.length > 0 && text_of(self, self->stage)->length > 0)
        buffer_append_text(&self->gap, "\n");
    return true;
}

/* ---- Text ------------------------------------------------------------------------------------ */

/* Where the first stop is, or else where the text ends in a beginning of one, or else the text's
 * end. `*found` is set only for a whole stop. */
static size_t find_stop(const progress *self, const text_stops *stops, span text, bool last,
                        const struct text_stop **found) {
    for (size_t at = 0; stops->count > 0 && at < text.length; at++) {
        bool begun = false;
        for (const struct text_stop *stop = stops->at; stop < stops->at + stops->count; stop++) {
            if (text.data[at] != stop->mark.data[0] ||
                (stop->kind == STOP_WRAPPER && !self->reasoned))
                continue;
            span tail = span_cut(text, at, text.length);
            if (span_starts_with(tail, stop->mark)) {
                *found = stop;
                return at;
            }
            begun |= !last && span_starts_with(stop->mark, tail);
        }
        if (begun)
            return at;
    }
    return text.length;
}

static bool pass_stop(progress *self, const struct text_stop *stop, span *rest) {
    if (stop->kind == STOP_CALL)
        return enter_call(self, self->stage, ENTRY_MARK);
    advance(rest, stop->mark.length);
    if (stop->kind == STOP_MESSAGE_END && self->stage == STAGE_CONTENT && !self->after_call)
        close_gap(self, &self->content);
    buffer_truncate(&self->gap, 0);
    self->stage = stop->kind == STOP_MESSAGE_END ? STAGE_HEADER : STAGE_CONTENT;
    self->after_tag = stop->kind != STOP_MESSAGE_END;
    self->reasoned = true;
    return true;
}

/* Beside a response format, a call can only come first. Anything else begins the content. */
static bool begin_formatted(progress *self, const answer_format *format, span rest, bool last) {
    const struct text_stop *stop = NULL;
    if (self->content.length == 0 && find_stop(self, &format->in_content, rest, last, &stop) == 0) {
        if (!stop)
            return false;
        if (stop->kind == STOP_CALL)
            return enter_call(self, STAGE_CONTENT, ENTRY_MARK);
    }
    self->stage = STAGE_FORMATTED;
    return true;
}

/* Only a mark that the constraint itself puts after the content is dropped. */
static bool read_formatted(progress *self, const answer_format *format, span *rest, bool last) {
    const char *mark = last_message_end(answer_messages(format));
    span end = span_of_text(mark ? mark : "");
    size_t solid = rest->length - size_min(rest->length, end.length);
    while (!span_starts_with(end, span_cut(*rest, solid, rest->length)))
        solid++;
    if (last && rest->length - solid < end.length)
        solid = rest->length;
    buffer_append(&self->content, rest->data, solid);
    advance(rest, solid);
    return false;
}

static void drop_line_breaks(progress *self, span *rest, bool are_counted) {
    while (self->after_tag && rest->length > 0 && rest->data[0] == '\n' &&
           !(are_counted && self->line_breaks++ == MOST_LINE_BREAKS))
        advance(rest, 1);
    self->after_tag &= rest->length == 0;
}

static bool read_text(progress *self, const answer_format *format, span *rest, bool last) {
    bool thinks = self->stage == STAGE_REASONING;
    bool awaits_format = format->has_format && !thinks && self->calls.length == 0;
    buffer *into = text_of(self, self->stage);
    drop_line_breaks(self, rest, awaits_format);
    const call_markup *calls = format->markup.calls;
    if (!thinks && calls && calls->unmarked && !self->tried_bare && rest->length > 0) {
        self->tried_bare = true;
        return enter_call(self, STAGE_CONTENT, ENTRY_BARE);
    }
    if (awaits_format)
        return begin_formatted(self, format, *rest, last);
    const text_stops *stops = thinks ? &format->in_reasoning : &format->in_content;
    const struct text_stop *stop = NULL;
    size_t end = find_stop(self, stops, *rest, last, &stop), solid = end;
    while (stops->count > 0 && solid > 0 &&
           (thinks ? rest->data[solid - 1] == '\n' : is_blank(rest->data[solid - 1])))
        solid--;
    if (solid > 0) {
        close_gap(self, into);
        buffer_append(into, rest->data, solid);
        self->after_call = false;
    }
    buffer_append(&self->gap, rest->data + solid, end - solid);
    advance(rest, end);
    if (stop)
        return pass_stop(self, stop, rest);
    if (last && !self->after_call)
        close_gap(self, into);
    return false;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

/* Puts the call, as far as it was read, at the end of `streamed`. */
static void report_call(progress *self, const call_reading *call, bool ended) {
    bool whole = call->scan.verdict == VALID;
    buffer both = {.failed = call->arguments.failed};
    buffer_append(&both, call->name.data, call->name.length);
    buffer_append(&both, "", 1);
    buffer_append(&both, call->arguments.data, call->arguments.length);
    buffer_append_text(&both, whole ? "}" : "");
    self->streamed.failed |= both.failed;
    if (!self->streaming)
        buffer_append(&self->streamed, &(berth_streamed_call){0}, sizeof(berth_streamed_call));
    if (self->streamed.failed) {
        buffer_free(&both);
        return;
    }
    berth_streamed_call *latest =
        (berth_streamed_call *)(self->streamed.data + self->streamed.length) - 1;
    free((void *)latest->name);
    char *text = buffer_take(&both);
    *latest = (berth_streamed_call){text, text + call->name.length + 1,
                                    call->arguments.length + whole, ended, whole};
    self->streaming = !ended;
    if (whole)
        buffer_append(&self->calls, &(berth_tool_call){latest->name, latest->arguments},
                      sizeof(berth_tool_call));
}

/* Reads what comes before the call itself, and says whether a call can follow. */
static bool scan_entry(scanner *scan, const call_markup *row, call_entry entry) {
    if (entry == ENTRY_FOLLOWER) {
        /* A call that has a mark of its own is found by that. */
        if ((row->list_close && scan_accept(scan, row->list_close)) || row->open)
            return false;
        scan_accept(scan, row->separator);
        return true;
    }
    bool listed = (row->list_open && scan_accept(scan, row->list_open)) ||
                  (row->other_list_open && scan_accept(scan, row->other_list_open));
    if (!listed && !row->open && entry != ENTRY_BARE)
        scan_refuse(scan);
    return true;
}

/* What was read of a call that is none becomes text. The search goes on from there, so that no
 * text is read twice. */
static void keep_as_text(progress *self, span *rest, size_t length) {
    while (length > 0 && is_blank(rest->data[length - 1]))
        length--;
    length =
        size_max(length, self->entry == ENTRY_MARK); /* or the same mark would be found again */
    if (length == 0)
        return;
    buffer *into = text_of(self, self->around_call);
    close_gap(self, into);
    buffer_append(into, rest->data, length);
    advance(rest, length);
    self->after_call = false;
}

/* A call that the reasoning only sketches must not take the answer with it. */
static void stop_at_reasoning_end(scanner *scan, const reasoning_markup *row) {
    const char *end = span_find(span_cut(scan->text, 0, scan->at), span_of_text(row->close));
    if (end) {
        scan->at = (size_t)(end - scan->text.data);
        scan->verdict = MALFORMED;
    }
}

static bool read_call(progress *self, const answer_format *format, span *rest, bool last) {
    call_reading call = {.scan = {.text = *rest, .ended = last},
                         .row = format->markup.calls,
                         .tools = format->tools,
                         .rules_out = format->rules_out,
                         .needs_arguments = format->has_format && self->entry == ENTRY_BARE,
                         .name = {"", 0}};
    bool is_message = self->entry == ENTRY_HEADER;
    bool is_call = is_message || scan_entry(&call.scan, call.row, self->entry);
    if (is_message) {
        call.scan.at = self->header_bytes;
        scan_call_message(&call);
    } else if (is_call) {
        scan_call(&call);
    }
    if (self->around_call == STAGE_REASONING)
        stop_at_reasoning_end(&call.scan, format->markup.reasoning);
    bool valid = call.scan.verdict == VALID, ended = last || call.scan.verdict != UNFINISHED;
    /* Reasoning often sketches a call, so there only a whole one counts. */
    if (call.name.length > 0 && call.arguments.length > 0 &&
        (valid || self->around_call == STAGE_CONTENT))
        report_call(self, &call, ended);
    self->streamed.failed |= call.arguments.failed;
    buffer_free(&call.arguments);
    if (!ended) {
        self->next_scan = rest->length + rest->length / RESCAN_FRACTION;
        return false;
    }
    self->stage = self->around_call;
    if (!valid) {
        keep_as_text(self, rest, call.scan.at);
        return true;
    }
    advance(rest, call.scan.at);
    buffer_truncate(&self->gap, 0);
    self->after_call = true;
    return is_call && !is_message ? enter_call(self, self->stage, ENTRY_FOLLOWER) : true;
}

static bool step(progress *self, const answer_format *format, span *rest, bool last) {
    switch (self->stage) {
    case STAGE_OPENING:
        return read_opening(self, format, rest, last);
    case STAGE_HEADER:
        return read_header(self, format, rest, last);
    case STAGE_CALL:
        return read_call(self, format, rest, last);
    case STAGE_FORMATTED:
        return read_formatted(self, format, rest, last);
    default:
        return read_text(self, format, rest, last);
    }
}

void progress_read(progress *self, const answer_format *format, span piece, bool last) {
    buffer_append(&self->held, piece.data, piece.length);
    if (self->held.failed ||
        (!last && self->stage == STAGE_CALL && self->held.length < self->next_scan))
        return;
    span rest = span_of(&self->held);
    while (step(self, format, &rest, last))
        continue;
    if (rest.length > 0)
        memmove(self->held.data, rest.data, rest.length);
    buffer_truncate(&self->held, rest.length);
    if (last)
        self->stage = STAGE_ENDED;
}

void progress_free(progress *self) {
    const berth_streamed_call *calls = (const berth_streamed_call *)self->streamed.data;
    for (size_t i = 0; i < self->streamed.length / sizeof *calls; i++)
        free((void *)calls[i].name);
    buffer_free(&self->held);
    buffer_free(&self->gap);
    buffer_free(&self->reasoning);
    buffer_free(&self->content);
    buffer_free(&self->streamed);
    buffer_free(&self->calls);
}
