/* Python's strings, held as UTF-8. Text is checked where it enters, so a span is always valid. */
#ifndef BERTH_TEXT_JINJA_TEXT_H
#define BERTH_TEXT_JINJA_TEXT_H

#include <string.h>

#include "text/jinja/context.h"

/* Borrowed text. It may hold NULs and has none after it; `data` is never NULL. */
typedef struct jinja_span {
    const char *data;
    size_t length;
} jinja_span;

/* The two arguments of a "%.*s" in a message. */
#define JINJA_QUOTE(span) (int)size_min((span).length, 80), (span).data

#define JINJA_NOWHERE SIZE_MAX

static inline jinja_span jinja_span_of(const char *text) {
    return (jinja_span){text, strlen(text)};
}

static inline jinja_span jinja_cut(jinja_span text, size_t start, size_t end) {
    return (jinja_span){text.data + start, end - start};
}

static inline jinja_span jinja_after(jinja_span text, size_t start) {
    return jinja_cut(text, start, text.length);
}

static inline bool jinja_starts_with(jinja_span text, jinja_span start) {
    return text.length >= start.length && memcmp(text.data, start.data, start.length) == 0;
}

static inline bool jinja_ends_with(jinja_span text, jinja_span end) {
    return text.length >= end.length &&
           jinja_starts_with(jinja_after(text, text.length - end.length), end);
}

static inline bool jinja_same(jinja_span a, jinja_span b) {
    return a.length == b.length && jinja_starts_with(a, b);
}

static inline bool jinja_is(jinja_span text, const char *word) {
    return jinja_same(text, jinja_span_of(word));
}

/* True if `code` is one of the ASCII characters in `set`; never for NUL. */
static inline bool jinja_one_of(int32_t code, const char *set) {
    return code > 0 && code < 0x80 && strchr(set, code);
}

/* ---- Building -------------------------------------------------------------------------------- */

/* Text that grows in the arena. A zeroed struct is empty. */
typedef struct jinja_writer {
    char *data;
    size_t length, capacity;
} jinja_writer;

void jinja_write(jinja_context *context, jinja_writer *writer, jinja_span text);
void jinja_write_text(jinja_context *context, jinja_writer *writer, const char *text);
void jinja_write_code(jinja_context *context, jinja_writer *writer, int32_t code);

static inline jinja_span jinja_written(const jinja_writer *writer) {
    return (jinja_span){writer->data ? writer->data : "", writer->length};
}

/* A copy in the arena, followed by a NUL. */
jinja_span jinja_copy(jinja_context *context, jinja_span text);

/* Fails if a string of that many bytes is over the limit. */
void jinja_check_length(jinja_context *context, size_t length);

/* ---- Characters ------------------------------------------------------------------------------ */

/* The length of the longest prefix that is valid UTF-8. */
size_t jinja_valid_prefix(jinja_span bytes);

/* These return the code point that starts, or ends, at `*offset`, and move the offset over it. */
int32_t jinja_next(jinja_context *context, jinja_span text, size_t *offset);
int32_t jinja_previous(jinja_context *context, jinja_span text, size_t *offset);

size_t jinja_count_characters(jinja_context *context, jinja_span text);

/* Where the character with that index starts; the text's length if there are too few. */
size_t jinja_offset_of(jinja_context *context, jinja_span text, size_t index);

bool jinja_is_space(int32_t code);

/* ---- Searching and editing ------------------------------------------------------------------- */

/* Byte offsets, or JINJA_NOWHERE. */
size_t jinja_find(jinja_context *context, jinja_span text, jinja_span wanted);
size_t jinja_find_last(jinja_context *context, jinja_span text, jinja_span wanted);

typedef enum jinja_side { JINJA_LEFT = 1, JINJA_RIGHT = 2, JINJA_BOTH = 3 } jinja_side;

/* Strips the characters in `set`, or white space if it is NULL. */
jinja_span jinja_strip(jinja_context *context, jinja_span text, jinja_side side,
                       const jinja_span *set);

/* Replaces the first `count` matches, or all if it is negative. */
jinja_span jinja_replace(jinja_context *context, jinja_span text, jinja_span old,
                         jinja_span replacement, int64_t count);

/* Takes the first line off `*text`, and returns it with its ending if `keep_ending` is set. */
jinja_span jinja_take_line(jinja_context *context, jinja_span *text, bool keep_ending);

jinja_span jinja_escape_html(jinja_context *context, jinja_span text);

/* ---- Letter case (letter_case.c) ------------------------------------------------------------- */

typedef enum jinja_case {
    JINJA_LOWER,
    JINJA_UPPER,
    JINJA_CAPITALIZED,
    JINJA_TITLE_METHOD, /* str.title: a word starts after anything that is not a cased letter */
    JINJA_TITLE_FILTER  /* Jinja's title: after white space, a hyphen or an opening bracket */
} jinja_case;

jinja_span jinja_change_case(jinja_context *context, jinja_span text, jinja_case style);

/* True if the text has cased letters, and all are JINJA_LOWER, or all JINJA_UPPER. */
bool jinja_has_case(jinja_context *context, jinja_span text, jinja_case style);

#endif
