#include "app/cli/answer.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>

#include "app/common/output.h"
#include "base/clock.h"
#include "base/error.h"

/* A signal handler may not call into Berth, so the reader looks at its flag this often. */
static const double poll_seconds = 0.05;

/* Atomic, because the handler may run on any thread. */
static atomic_bool interrupted;

static void note_interrupt(int number) {
    (void)number;
    interrupted = true;
}

/* Adds what is new in `text` to `kept`, and prints it on `stream`, unless that is NULL. */
static berth_status take_text(buffer *kept, const char *text, size_t length, FILE *stream,
                              berth_error *error) {
    size_t seen = kept->length;
    if (length <= seen)
        return BERTH_OK;
    buffer_append(kept, text + seen, length - seen);
    if (stream)
        output_model_text(stream, text + seen, length - seen);
    return kept->failed ? fail_memory(error, "the answer") : output_flush(error);
}

static berth_status take_parts(answer *result, const berth_answer *parts, bool shown,
                               berth_error *error) {
    TRY(take_text(&result->reasoning, parts->reasoning, parts->reasoning_length,
                  shown ? stderr : NULL, error));
    if (shown && parts->reasoning_length > 0 && result->text.length == 0 &&
        parts->content_length > 0)
        fputs("\n\n", stderr);
    return take_text(&result->text, parts->content, parts->content_length, shown ? stdout : NULL,
                     error);
}

static berth_status follow(berth_request *request, berth_parser *parser, double start, bool shown,
                           answer *result, berth_error *error) {
    berth_reply reply = {.size = sizeof reply};
    berth_sample sample = {.size = sizeof sample};
    for (size_t parsed = 0; !reply.ended; parsed = sample.text_length) {
        if (interrupted)
            berth_request_cancel(request);
        berth_request_wait_for_news(request, reply.news, poll_seconds);
        /* The reply is read before the sample, so that if it says the request has ended, the sample
         * is complete. */
        berth_request_reply(request, &reply);
        berth_request_sample(request, 0, &sample);

        double elapsed = clock_seconds() - start;
        if (result->early_tokens == 0) {
            result->early_tokens = sample.token_count;
            result->prefill_seconds = elapsed;
        }
        result->decode_seconds = elapsed - result->prefill_seconds;

        berth_answer parts = {
            .size = sizeof parts, .content = sample.text, .content_length = sample.text_length};
        if (parser)
            TRY(berth_parser_feed(parser, 0, sample.text + parsed, sample.text_length - parsed,
                                  reply.ended, &parts, error));
        TRY(take_parts(result, &parts, shown, error));
    }
    result->finish = sample.finish;
    result->tokens = sample.token_count;
    result->cached_tokens = reply.cached_tokens;
    return reply.status == BERTH_OK ? BERTH_OK : fail(error, reply.status, "%s", reply.message);
}

berth_status answer_generate(berth_engine *engine, const prompt *question,
                             const berth_sampling *sampling, bool shown, answer *result,
                             berth_error *error) {
    *result = (answer){0};
    double start = clock_seconds();
    berth_request *request = NULL;
    berth_sampling rules = *sampling;
    rules.kept_special = question->parser ? berth_parser_marks(question->parser) : NULL;
    TRY(berth_submit(engine, question->tokens, question->count, &rules, &request, error));

    /* SA_RESETHAND: a second Ctrl-C ends the program, even in the middle of a long step. */
    struct sigaction catching = {.sa_handler = note_interrupt,
                                 .sa_flags = (int)(SA_RESTART | SA_RESETHAND)};
    struct sigaction before;
    interrupted = false;
    sigaction(SIGINT, NULL, &before);
    /* A shell makes its background jobs ignore Ctrl-C, which is then meant for another program. */
    if (before.sa_handler != SIG_IGN)
        sigaction(SIGINT, &catching, NULL);
    berth_status status = follow(request, question->parser, start, shown, result, error);
    sigaction(SIGINT, &before, NULL);
    result->interrupted = interrupted;
    berth_request_close(request);

    if (shown && result->reasoning.length > 0 && result->text.length == 0)
        fputc('\n', stderr);
    if (shown)
        putchar('\n');
    return status == BERTH_OK ? output_flush(error) : status;
}

void answer_free(answer *self) {
    buffer_free(&self->text);
    buffer_free(&self->reasoning);
}

void answer_print_speed(const answer *self, const prompt *question) {
    fprintf(stderr, "[prompt: %zu tokens", question->count);
    if (self->cached_tokens)
        fprintf(stderr, ", %zu cached", self->cached_tokens);
    if (self->early_tokens)
        fprintf(stderr, ", %.1f tokens/s",
                (double)(question->count - self->cached_tokens) / self->prefill_seconds);
    fprintf(stderr, "; answer: %zu token%s", self->tokens, self->tokens == 1 ? "" : "s");
    if (self->tokens > self->early_tokens)
        fprintf(stderr, ", %.1f tokens/s",
                (double)(self->tokens - self->early_tokens) / self->decode_seconds);
    fputs("]\n", stderr);
}
