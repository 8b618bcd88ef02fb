/* The calls of berth_parser. */
#include <stdlib.h>

#include "base/error.h"
#include "base/sizes.h"
#include "grammar/schema.h"
#include "grammar/tag.h"
#include "text/answer.h"

struct berth_parser {
    answer_format format;
    bool was_fed;
    size_t count;
    progress answers[];
};

berth_status berth_parser_feed(berth_parser *parser, size_t index, const char *text, size_t length,
                               bool last, berth_answer *answer, berth_error *error) {
    if (!parser || (!text && length > 0) || !answer || answer->size < sizeof answer->size)
        return fail(error, BERTH_INVALID,
                    "berth_parser_feed needs a parser, a text and an answer with its size set");
    if (index >= parser->count)
        return fail(error, BERTH_INVALID, "there is no answer %zu: the parser was opened for %zu",
                    index, parser->count);
    parser->was_fed = true;
    progress *self = &parser->answers[index];
    if (self->stage != STAGE_ENDED)
        progress_read(self, &parser->format, (span){text, length}, last);
    else if (length > 0)
        return fail(error, BERTH_INVALID, "answer %zu has ended, but got more text", index);
    if (self->held.failed || self->gap.failed || self->reasoning.failed || self->content.failed ||
        self->streamed.failed || self->calls.failed)
        return fail_memory(error, "the parsed answer");
    berth_answer view = {.size = answer->size,
                         .reasoning = span_of(&self->reasoning).data,
                         .reasoning_length = self->reasoning.length,
                         .content = span_of(&self->content).data,
                         .content_length = self->content.length,
                         .calls = (const berth_tool_call *)self->calls.data,
                         .call_count = self->calls.length / sizeof(berth_tool_call),
                         .streamed = (const berth_streamed_call *)self->streamed.data,
                         .streamed_count = self->streamed.length / sizeof(berth_streamed_call)};
    memcpy(answer, &view, size_min(view.size, sizeof view));
    return BERTH_OK;
}

berth_status berth_parser_open(const berth_chat *chat, const char *json, size_t json_length,
                               const char *prompt, size_t prompt_length, size_t answers,
                               berth_parser **parser, berth_error *error) {
    if (!chat || !json || !prompt || !parser)
        return fail(error, BERTH_INVALID, "berth_parser_open got a NULL argument");
    if (answers == 0 || answers > BERTH_MAX_SAMPLES)
        return fail(error, BERTH_INVALID, "a parser was asked for %zu answers, but takes 1 to %d",
                    answers, BERTH_MAX_SAMPLES);
    answer_format format;
    span rendered = {prompt, prompt_length};
    TRY(answer_format_choose(chat, (span){json, json_length}, rendered, &format, error));
    berth_parser *self = malloc(sizeof *self + answers * sizeof *self->answers);
    if (!self) {
        answer_format_free(&format);
        return fail_memory(error, "a parser");
    }
    self->format = format;
    self->format.rules_out = schema_rules_out;
    self->was_fed = false;
    self->count = answers;
    for (size_t i = 0; i < answers; i++)
        self->answers[i] = (progress){.stage = format.first_stage, .after_tag = format.after_tag};
    *parser = self;
    return BERTH_OK;
}

berth_status berth_parser_expect(berth_parser *parser, const char *structured_outputs,
                                 berth_error *error) {
    if (!parser || parser->was_fed)
        return fail(error, BERTH_INVALID,
                    "berth_parser_expect needs a parser that was not fed yet");
    bool is_tag = false;
    if (structured_outputs) {
        buffer unused = {0};
        berth_status status = tag_write_constraint(&unused, structured_outputs, &is_tag, error);
        buffer_free(&unused);
        TRY(status);
    }
    parser->format.has_format = structured_outputs && !is_tag;
    return BERTH_OK;
}

const char *berth_parser_marks(const berth_parser *parser) {
    return span_of(&parser->format.marks).data;
}

void berth_parser_close(berth_parser *parser) {
    if (!parser)
        return;
    for (size_t i = 0; i < parser->count; i++)
        progress_free(&parser->answers[i]);
    answer_format_free(&parser->format);
    free(parser);
}
