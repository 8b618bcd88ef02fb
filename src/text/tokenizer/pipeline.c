#include "text/tokenizer/pipeline.h"

#include "base/error.h"
#include "base/meter.h"
#include "base/sizes.h"

/* Published pipelines write a few bytes for each one they read, but steps that each double the
 * text would fill any memory. The cap lets the merger count a piece's symbols in 32 bits. */
enum { ALLOWANCE_AT_LEAST = 65536, ALLOWANCE_PER_BYTE = 64, ALLOWANCE_AT_MOST = INT32_MAX };

static berth_status run_from(pipeline_run *run, size_t index, text_piece piece);

static bool is_ascii(span text) {
    uint8_t bits = 0;
    for (size_t i = 0; i < text.length; i++)
        bits |= (uint8_t)text.data[i];
    return bits < 0x80;
}

static bool wants_prefix(const pipeline_step *step, text_piece piece) {
    return (piece.first || !step->first_only) &&
           !(step->unless_present && span_starts_with(piece.text, span_of(&step->text)));
}

void pipeline_spell_bytes(span text, buffer *out) {
    char *at = out->data;
    for (size_t i = 0; i < text.length; i++) {
        int32_t code = unicode_from_byte((uint8_t)text.data[i]);
        if (code >= 0x80)
            *at++ = (char)(0xc0 | code >> 6);
        *at++ = (char)(code >= 0x80 ? 0x80 | (code & 0x3f) : code);
    }
    *at = '\0';
    out->length = (size_t)(at - out->data);
}

static berth_status replace(pipeline_run *run, const pipeline_step *step, span text, buffer *out) {
    pattern_scan scan = {.pattern = step->pattern, .text = text};
    while (out->length <= run->allowance) {
        TRY(pattern_scan_next(&scan, &run->matcher, run->error));
        if (scan.finished)
            break;
        span part = scan.is_match ? span_of(&step->text) : span_cut(text, scan.start, scan.end);
        TRY(meter_append(run->meter, out, part.data, part.length, run->error));
    }
    return BERTH_OK;
}

/* Whether two neighbouring stretches belong to one piece. */
static bool joins(split_behavior behavior, bool left_is_delimiter, bool right_is_delimiter) {
    switch (behavior) {
    case SPLIT_MERGED_WITH_PREVIOUS:
        return !left_is_delimiter && right_is_delimiter;
    case SPLIT_MERGED_WITH_NEXT:
        return left_is_delimiter && !right_is_delimiter;
    case SPLIT_CONTIGUOUS:
        return left_is_delimiter == right_is_delimiter;
    default:
        return false;
    }
}

static berth_status split(pipeline_run *run, size_t index, text_piece piece) {
    const pipeline_step *step = &run->pipeline->steps[index];
    pattern_scan scan = {.pattern = step->pattern, .text = piece.text};
    size_t start = 0; /* of the piece being gathered */
    bool was_delimiter = false;
    do {
        TRY(pattern_scan_next(&scan, &run->matcher, run->error));
        bool is_delimiter = scan.is_match != step->invert;
        if (scan.finished || !joins(step->behavior, was_delimiter, is_delimiter)) {
            if (step->behavior != SPLIT_REMOVED || !was_delimiter)
                TRY(run_from(run, index + 1, text_piece_cut(piece, start, scan.start)));
            start = scan.start;
        }
        was_delimiter = is_delimiter;
    } while (!scan.finished);
    return BERTH_OK;
}

/* Spaces are what Python's str.isspace says, which takes in four separators of ASCII. */
static berth_status cut(pipeline_run *run, size_t index, text_piece piece) {
    const pipeline_step *step = &run->pipeline->steps[index];
    size_t start = 0, in_piece = 0, in_run = 0;
    bool was_space = false;
    for (size_t at = 0; at < piece.text.length; in_piece++, in_run++) {
        size_t here = at;
        int32_t code = unicode_next(piece.text, &at);
        bool is_space = unicode_is_space(code) || (code >= 0x1c && code <= 0x1f);
        in_run = is_space == was_space ? in_run : 0;
        was_space = is_space;
        if (in_piece < step->longest_piece && in_run < step->longest_run)
            continue;
        TRY(run_from(run, index + 1, text_piece_cut(piece, start, here)));
        start = here;
        in_piece = in_piece < step->longest_piece ? in_piece : 0;
        in_run = 0;
    }
    return run_from(run, index + 1, text_piece_cut(piece, start, piece.text.length));
}

static berth_status run_from(pipeline_run *run, size_t index, text_piece piece) {
    if (piece.text.length == 0)
        return BERTH_OK;
    if (index == run->pipeline->count)
        return run->sink(run->context, piece);

    const pipeline_step *step = &run->pipeline->steps[index];
    buffer *out = &run->outputs[index];
    buffer_truncate(out, 0);
    switch (step->kind) {
    case STEP_SPLIT:
        return split(run, index, piece);
    case STEP_CUT:
        return cut(run, index, piece);
    case STEP_NFC:
        if (is_ascii(piece.text))
            return run_from(run, index + 1, piece);
        TRY(unicode_append_nfc(out, piece.text, &run->codes, run->meter, run->error));
        break;
    case STEP_PREPEND:
        if (!wants_prefix(step, piece))
            return run_from(run, index + 1, piece);
        TRY(meter_reserve(run->meter, out, step->text.length + piece.text.length, run->error));
        buffer_append(out, step->text.data, step->text.length);
        buffer_append(out, piece.text.data, piece.text.length);
        break;
    case STEP_REPLACE:
        TRY(replace(run, step, piece.text, out));
        break;
    case STEP_SPELL_BYTES:
        TRY(meter_reserve(run->meter, out, 2 * piece.text.length, run->error));
        pipeline_spell_bytes(piece.text, out);
        break;
    }
    if (out->length > run->allowance)
        return fail(run->error, BERTH_INVALID,
                    "the steps in tokenizer.json grow this text past the limit of %d times its "
                    "size, or 2 GiB",
                    ALLOWANCE_PER_BYTE);
    run->allowance -= out->length;
    return run_from(run, index + 1, (text_piece){span_of(out), piece.first});
}

void pipeline_run_init(pipeline_run *run, const pipeline *steps, size_t length, pipeline_sink sink,
                       void *context, berth_error *error) {
    size_t allowance = size_add(ALLOWANCE_AT_LEAST, size_multiply(length, ALLOWANCE_PER_BYTE));
    *run = (pipeline_run){.pipeline = steps,
                          .sink = sink,
                          .context = context,
                          .error = error,
                          .allowance = size_min(allowance, ALLOWANCE_AT_MOST)};
}

berth_status pipeline_run_feed(pipeline_run *run, text_piece piece) {
    run->matcher.meter = run->meter;
    return run_from(run, 0, piece);
}

void pipeline_run_free(pipeline_run *run) {
    pattern_matcher_free(&run->matcher);
    buffer_free(&run->codes);
    for (size_t i = 0; i < run->pipeline->count; i++)
        buffer_free(&run->outputs[i]);
}
