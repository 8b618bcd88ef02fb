/* Normalizers and pre-tokenizers. Every one of them is a short list of six kinds of step, and a
 * piece of text passes through all the steps before the next piece is cut, so no list of pieces is
 * ever built. */
#ifndef BERTH_TEXT_TOKENIZER_PIPELINE_H
#define BERTH_TEXT_TOKENIZER_PIPELINE_H

#include "text/tokenizer/pattern.h"

enum { PIPELINE_MOST_STEPS = 32 };

typedef enum step_kind {
    STEP_NFC,
    STEP_PREPEND,
    STEP_REPLACE,
    STEP_SPLIT,
    STEP_CUT, /* into stretches of a bounded length */
    STEP_SPELL_BYTES
} step_kind;

typedef enum split_behavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS
} split_behavior;

typedef struct pipeline_step {
    step_kind kind;
    pcre2_code *pattern;     /* replace, split */
    buffer text;             /* replace, prepend */
    bool may_shrink;         /* replace: a match may be longer than `text` */
    bool unless_present;     /* prepend */
    bool first_only;         /* prepend */
    split_behavior behavior; /* split */
    bool invert;             /* split */
    size_t longest_piece;    /* cut: in characters */
    size_t longest_run;      /* cut: of spaces, or of other characters, within such a piece */
} pipeline_step;

typedef struct pipeline {
    pipeline_step steps[PIPELINE_MOST_STEPS];
    size_t count;
} pipeline;

/* Fills two zeroed pipelines, which must be freed even after a failure. */
berth_status pipeline_read(json_object *root, pipeline *normalizer, pipeline *pre_tokenizer,
                           berth_error *error);
void pipeline_free(pipeline *self);

/* Writes bytes as a byte-level vocabulary spells them. `out` is empty, and has room for twice as
 * many. */
void pipeline_spell_bytes(span text, buffer *out);

/* Metaspace's settings, which its decoder shares. */
typedef enum prepend_scheme { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER } prepend_scheme;
prepend_scheme pipeline_read_prepend_scheme(json_reader *reader, json_object *metaspace);

typedef struct text_piece {
    span text;
    bool first; /* it starts where the caller's whole text starts */
} text_piece;

static inline text_piece text_piece_cut(text_piece piece, size_t start, size_t end) {
    return (text_piece){span_cut(piece.text, start, end), piece.first && start == 0};
}

/* Receives each finished piece, never an empty one. The text is valid only during the call. */
typedef berth_status (*pipeline_sink)(void *context, text_piece piece);

/* One thread's use of a pipeline. */
typedef struct pipeline_run {
    const pipeline *pipeline;
    pipeline_sink sink;
    void *context;
    berth_error *error;
    berth_meter meter; /* none, unless it is set after pipeline_run_init */
    size_t allowance;  /* the bytes that steps may still write */
    pattern_matcher matcher;
    buffer codes; /* NFC's scratch */
    buffer outputs[PIPELINE_MOST_STEPS];
} pipeline_run;

/* `length` is that of the caller's whole text. Steps that blow it up are stopped with an error. */
void pipeline_run_init(pipeline_run *run, const pipeline *steps, size_t length, pipeline_sink sink,
                       void *context, berth_error *error);
berth_status pipeline_run_feed(pipeline_run *run, text_piece piece);
void pipeline_run_free(pipeline_run *run);

#endif
