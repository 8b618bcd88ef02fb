/* Follows one request to its end, printing its text as it comes. */
#ifndef BERTH_CLI_ANSWER_H
#define BERTH_CLI_ANSWER_H

#include "app/cli/conversation.h"
#include "base/buffer.h"
#include "berth.h"

typedef struct answer {
    buffer text, reasoning; /* without their markup */
    berth_finish finish;
    bool interrupted;
    size_t tokens, cached_tokens;
    size_t early_tokens;    /* those that were there when the first was seen */
    double prefill_seconds; /* until then */
    double decode_seconds;  /* from then on */
} answer;

/* If `shown`, the text streams to stdout and the reasoning to stderr, and their last lines are
 * ended. The caller frees `result`, even after a failure. Ctrl-C ends the answer instead of the
 * program, and keeps what had come. */
berth_status answer_generate(berth_engine *engine, const prompt *question,
                             const berth_sampling *sampling, bool shown, answer *result,
                             berth_error *error);

void answer_free(answer *self);

/* Prints the tokens per second of prompt and answer on stderr. */
void answer_print_speed(const answer *self, const prompt *question);

#endif
