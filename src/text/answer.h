/* The streaming reasoning parser and tool-call parser behind berth_parser. It splits a model's
 * answer into reasoning, content and tool calls, by the rows of markup.h. */
#ifndef BERTH_TEXT_ANSWER_H
#define BERTH_TEXT_ANSWER_H

#include "base/json.h"
#include "text/markup.h"
#include "text/tokenizer/unicode.h"

/* ---- Scanning text that may be unfinished (answer_scan.c) ------------------------------------ */

/* More text never changes a verdict of VALID or MALFORMED. That is why the way in which an answer
 * is cut into pieces can't matter. */
typedef enum verdict { VALID, UNFINISHED, MALFORMED } verdict;

/* Once its verdict is not VALID, nothing moves a scanner, so its user checks once at the end. */
typedef struct scanner {
    span text;
    size_t at;
    verdict verdict;
    bool ended; /* no more text will come */
} scanner;

enum { MOST_NAME_BYTES = 256 };

static inline bool is_blank(char letter) {
    return letter == ' ' || letter == '\n' || letter == '\t' || letter == '\r';
}

static inline span span_of_text(const char *text) {
    return (span){text, strlen(text)};
}

static inline bool span_is(span text, const char *word) {
    return span_equal(text, span_of_text(word));
}

static inline const char *span_find(span text, span word) {
    return memmem(text.data, text.length, word.data, word.length);
}

/* Finds the text malformed, unless it is unfinished. */
void scan_refuse(scanner *self);

/* Whether a byte is there to read. At the end of the text the verdict becomes UNFINISHED. */
bool scan_has_more(scanner *self);

/* Whether the answer has ended, with only white space left. */
bool scan_at_end(const scanner *self);

void scan_blanks(scanner *self);
bool scan_one_of(scanner *self, const char *letters);

/* Takes a word, or a mark as markup.h spells it; NULL is always there. White space may come before
 * it, and before a `<` or `[` in it. The first does not move unless it returns true, and the second
 * refuses anything else. */
bool scan_accept(scanner *self, const char *mark);
void scan_expect(scanner *self, const char *mark);

/* What a mark starts with, up to where white space may come. */
span mark_head(const char *mark);

/* The mark's first letter that is no white space, as a text in `stop`, which is returned. */
const char *mark_stop(const char *mark, char stop[2]);

/* Ignores white space at the end of `prompt`. */
bool prompt_ends_in(span prompt, const char *tag);

/* A template may open the reasoning and never write its end. NULL if the prompt opens none. */
const reasoning_markup *reasoning_opened_by(span prompt);

/* A function's or an argument's name, without the white space around it. It needs no escapes in
 * JSON, and ends at a `<` or at one of `stops`. Empty unless the verdict is VALID. */
span scan_name(scanner *self, const char *stops);

/* Whether scan_name would read all of `name`. */
bool name_is_readable(const char *name, const char *stops);

/* Strict JSON. The second gives one value as it is written, as far as it was read. */
void scan_number(scanner *self);
span scan_json(scanner *self);

/* ---- Values that are not written as JSON (answer_literals.c) --------------------------------- */

/* These append JSON to `out` as they read, and what they have appended stands whatever follows. */

#define GEMMA_QUOTE "<|\"|>"

/* What ends a bare key. */
#define PYTHON_KEY_STOPS "=,()[]{}'"
#define GEMMA_KEY_STOPS ":,[]{}"

typedef enum literal_style {
    LITERAL_PYTHON, /* or JSON, or any mixture of the two */
    LITERAL_GEMMA   /* bare keys, and strings between GEMMA_QUOTE */
} literal_style;

void scan_literal(scanner *self, literal_style style, buffer *out);

/* The arguments of a call, up to its closing bracket, as the members of an object. */
void scan_keywords(scanner *self, literal_style style, buffer *out);

/* The inside of a JSON string. The text may begin or end within a character. */
void append_escaped(buffer *out, span text);

/* ---- What a tool's schema allows (answer_schema.c) ------------------------------------------- */

typedef enum value_kind {
    VALUE_STRING = 1,
    VALUE_NUMBER = 2,
    VALUE_BOOLEAN = 4,
    VALUE_NULL = 8,
    VALUE_LIST = 16,
    VALUE_OBJECT = 32,
    VALUE_ANY = 63
} value_kind;

/* The function of that name in a request's list of tools, or NULL. */
json_object *tools_find(json_object *tools, span name);

static inline bool tool_is_strict(json_object *function) {
    return json_object_get_boolean(json_member(function, "strict"));
}

/* The kinds of value that an argument may have; none if the function does not declare it. */
unsigned tool_argument_kinds(json_object *function, span key);

/* ---- Tool calls (answer_calls.c) ------------------------------------------------------------- */

/* Whether a schema rules out a JSON object; if `is_part`, whatever members are added to it. */
typedef bool schema_test(json_object *schema, const buffer *object, bool is_part);

typedef struct call_reading {
    scanner scan;
    const call_markup *row;
    json_object *tools;
    schema_test *rules_out; /* a strict tool's call is malformed unless it fits its schema */
    bool needs_arguments;   /* to be written out, even if there are none */
    span name;              /* empty until it is known */
    buffer arguments; /* the JSON so far, which never has the closing brace; the caller frees it */
} call_reading;

/* From the call's `open` to the end of its `close`. */
void scan_call(call_reading *self);

/* For a call that is a message of its own: the scanner stands after its header. */
void scan_call_message(call_reading *self);

/* ---- What to expect (answer_format.c) -------------------------------------------------------- */

typedef enum stage {
    STAGE_OPENING, /* the reasoning may come first */
    STAGE_HEADER,  /* of a message */
    STAGE_REASONING,
    STAGE_CONTENT,
    STAGE_FORMATTED, /* content under a response format, in which nothing is markup */
    STAGE_CALL,      /* one may have begun, but there is no verdict on it */
    STAGE_ENDED
} stage;

/* Where the answers to a chat request begin. `row` may be NULL. */
stage first_stage_of(const reasoning_markup *row, json_object *request, span prompt);

/* Between the reasoning and formatted content. */
enum { MOST_LINE_BREAKS = 2 };

typedef enum stop_kind { STOP_CALL, STOP_REASONING_END, STOP_MESSAGE_END, STOP_WRAPPER } stop_kind;

/* The marks that interrupt plain text. */
typedef struct text_stops {
    struct text_stop {
        span mark;
        stop_kind kind;
    } at[8];
    size_t count;
} text_stops;

typedef struct answer_format {
    markup markup; /* without calls if the request wants none */
    stage first_stage;
    bool after_tag;  /* the prompt opened the reasoning */
    bool has_format; /* an answer is calls, or else content that keeps to a response format */
    text_stops in_reasoning, in_content;
    json_object *tools;
    schema_test *rules_out; /* the caller sets it, since schemas are src/grammar's to judge */
    buffer marks;           /* what berth_parser_marks gives */
} answer_format;

/* After a success, the caller frees `format`. */
berth_status answer_format_choose(const berth_chat *chat, span json, span prompt,
                                  answer_format *format, berth_error *error);
void answer_format_free(answer_format *format);

static inline const message_markup *answer_messages(const answer_format *format) {
    return format->markup.reasoning ? format->markup.reasoning->messages : NULL;
}

/* ---- One answer (answer_stages.c) ------------------------------------------------------------ */

typedef enum call_entry {
    ENTRY_MARK,
    ENTRY_BARE,     /* the start of the content, where Llama writes a call with no mark */
    ENTRY_FOLLOWER, /* after a call: its list may end, or go on */
    ENTRY_HEADER
} call_entry;

typedef struct progress {
    stage stage;
    stage around_call; /* the reasoning or the content */
    call_entry entry;
    bool after_tag;      /* so line breaks are dropped */
    bool after_call;     /* so a gap at the very end is dropped */
    bool tried_bare;     /* ENTRY_BARE */
    bool reasoned;       /* the reasoning has been closed */
    bool streaming;      /* the last of `streamed` is still being written */
    size_t line_breaks;  /* that were dropped before the content */
    size_t header_bytes; /* ENTRY_HEADER: at the start of `held` */
    size_t next_scan;    /* the size of `held` at which an open call is scanned again */
    buffer held;
    buffer gap; /* white space that goes only if markup follows it */
    buffer reasoning, content;
    buffer streamed; /* berth_streamed_call; each name starts an allocation with both strings */
    buffer calls;    /* berth_tool_call, with the strings of those that are whole */
} progress;

void progress_read(progress *self, const answer_format *format, span piece, bool last);
void progress_free(progress *self);

#endif
