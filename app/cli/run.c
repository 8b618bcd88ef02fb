/* berth run: answers one prompt, or chats. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "app/cli/answer.h"
#include "app/cli/chat_flags.h"
#include "app/cli/command.h"
#include "app/cli/launch.h"
#include "app/common/output.h"
#include "app/common/sampling.h"
#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"

typedef struct run_settings {
    launch engine;
    const char *prompt, *system;
    bool raw;
    berth_chat_options template;
    berth_sampling sampling;
    bool is_given[sizeof(berth_sampling)]; /* by a flag, at each field's offset */
    const char *stop_strings[BERTH_MAX_STOP_STRINGS];
} run_settings;

typedef struct chat {
    berth_engine *engine;
    berth_info info;
    berth_sampling sampling;
    conversation history;
    bool interactive, told_of_template;
} chat;

static berth_sampling with_suggestions(const run_settings *settings, const berth_info *info) {
    berth_sampling sampling = settings->sampling;
    berth_sampling_field field;
    for (size_t i = 0; sampling_field_at(i, &field); i++)
        if (field.suggestion && !settings->is_given[field.offset])
            sampling_store(&field, sampling_suggestion(&field, info, 0), &sampling);
    if (info->max_new_tokens && sampling.max_tokens == BERTH_REST_OF_CONTEXT)
        sampling.max_tokens = info->max_new_tokens;
    sampling.stop_strings = settings->stop_strings;
    return sampling;
}

static berth_status respond(chat *self, const prompt *question, berth_error *error) {
    size_t context = self->info.max_model_len;
    berth_sampling sampling = self->sampling;
    sampling.max_tokens = size_min(sampling.max_tokens, context - question->count);
    answer result;
    berth_status status = answer_generate(self->engine, question, &sampling, true, &result, error);
    if (status == BERTH_OK) {
        if (result.finish == BERTH_LENGTH && result.tokens < self->sampling.max_tokens)
            notice("the answer was cut off where the context of %zu tokens ends", context);
        answer_print_speed(&result, question);
        status = conversation_add_answer(&self->history, &result.text, &result.reasoning, error);
    }
    answer_free(&result);
    /* SIGINT is raised again, since a shell script stops at Ctrl-C only if its child dies of the
     * signal. */
    if (result.interrupted && !self->interactive)
        raise(SIGINT);
    return status;
}

static berth_status take_turn(chat *self, const char *text, size_t length, berth_error *error) {
    size_t context = self->info.max_model_len;
    size_t room = size_min(self->sampling.max_tokens, divide_up(context, 4));
    prompt question;
    berth_status status =
        conversation_ask(&self->history, text, length, context, room, &question, error);
    if (status != BERTH_OK && self->interactive) {
        notice("%s", error->message);
        return BERTH_OK;
    }
    TRY(status);
    if (question.lacks_template && !self->told_of_template)
        notice("the model has no chat template, so the text is continued as it is; give one with "
               "--chat-template");
    self->told_of_template |= question.lacks_template;
    if (question.forgotten_turns)
        notice("the context of %zu tokens is full: forgot the oldest %zu turn%s", context,
               question.forgotten_turns, question.forgotten_turns == 1 ? "" : "s");
    status = respond(self, &question, error);
    prompt_release(&question);
    return status;
}

static berth_status converse(chat *self, berth_error *error) {
    self->interactive = isatty(STDIN_FILENO);
    if (self->interactive)
        fputs("Ctrl-C stops an answer, and Ctrl-D ends the chat.\n", stderr);
    berth_status status = BERTH_OK;
    char *line = NULL;
    size_t capacity = 0;
    while (status == BERTH_OK) {
        if (self->interactive)
            fputs("\n> ", stderr);
        ssize_t length = getline(&line, &capacity, stdin);
        if (length < 0) {
            status = feof(stdin) ? BERTH_OK : fail_errno(error, "read", "standard input");
            break;
        }
        while (length > 0 && (line[length - 1] == '\n' || line[length - 1] == '\r'))
            length--;
        size_t mark = byte_order_mark(line);
        if ((size_t)length > mark)
            status = take_turn(self, line + mark, (size_t)length - mark, error);
    }
    if (self->interactive)
        fputc('\n', stderr);
    free(line);
    return status;
}

static berth_status talk(chat *self, const run_settings *settings, berth_error *error) {
    const char *folder = settings->engine.folder;
    const berth_tokenizer *tokenizer = berth_get_tokenizer(self->engine);
    if (!tokenizer)
        return fail(error, BERTH_NOT_FOUND,
                    "%s has no tokenizer.json, nor Kimi's tiktoken.model with its "
                    "tokenizer_config.json, so it can't read text",
                    folder);
    self->sampling = with_suggestions(settings, &self->info);
    launch_announce_sampling(&settings->engine, &self->info);
    self->history.tokenizer = tokenizer;
    return settings->prompt ? take_turn(self, settings->prompt, strlen(settings->prompt), error)
                            : converse(self, error);
}

static berth_status run(const char *model, void *parsed, berth_error *error) {
    run_settings *settings = parsed;
    chat self = {0};
    TRY(launch_resolve(&settings->engine, model, HUB_EVERYTHING, error));
    /* First, so that a mistake in a flag does not wait for the weights. */
    berth_status status =
        conversation_open(&self.history, settings->engine.folder,
                          settings->raw ? NULL : &settings->template, settings->system, error);
    if (status == BERTH_OK)
        status = launch_open(&settings->engine, &self.engine, &self.info, error);
    if (status == BERTH_OK)
        status = talk(&self, settings, error);
    conversation_close(&self.history);
    berth_close(self.engine);
    return status;
}

static berth_status parse_value(const berth_sampling_field *field, const char *text,
                                berth_sampling *sampling, berth_error *error) {
    if (field->kind == BERTH_FIELD_SEED) {
        sampling->has_seed = true;
        if (read_digits(text, strlen(text), &sampling->seed))
            return BERTH_OK;
        return fail(error, BERTH_INVALID, "%s is \"%s\", but must be a whole number below 2^64",
                    field->flag, text);
    }
    double value = 1; /* a switch's */
    if (field->kind == BERTH_FIELD_REAL) {
        TRY(text_to_real(field->flag, text, field->least, field->most, &value, error));
    } else if (field->kind == BERTH_FIELD_COUNT) {
        size_t count = 0;
        if (field->least >= 0 || strcmp(text, "-1") != 0)
            TRY(text_to_size(field->flag, text, field->least, field->most, &count, error));
        value = (double)count;
    }
    sampling_store(field, value, sampling);
    return BERTH_OK;
}

static berth_status parse_sampling(const flag *self, const char *text, void *parsed,
                                   berth_error *error) {
    run_settings *settings = parsed;
    berth_sampling_field field;
    for (size_t i = 0; sampling_field_at(i, &field) && field.flag != self->name;)
        i++;
    settings->is_given[field.offset] = true;
    return parse_value(&field, text, &settings->sampling, error);
}

static bool generate_sampling_flag(size_t index, flag *made) {
    berth_sampling_field field;
    for (size_t i = 0; sampling_field_at(i, &field); i++)
        if (field.flag && index-- == 0) {
            *made = (flag){.name = field.flag,
                           .value = field.value,
                           .parse = parse_sampling,
                           .help = field.help};
            return true;
        }
    return false;
}

static berth_status parse_stop(const flag *self, const char *text, void *field,
                               berth_error *error) {
    run_settings *settings = field;
    size_t *count = &settings->sampling.stop_string_count;
    if (*count == COUNT_OF(settings->stop_strings))
        return fail(error, BERTH_INVALID, "%s is given more than %zu times", self->name, *count);
    return parse_text(self, text, &settings->stop_strings[(*count)++], error);
}

/* clang-format off */
static const flag text_flags[] = {
    {.name = "--prompt", .alias = "-p", .value = "TEXT", .parse = parse_text,
     .offset = offsetof(run_settings, prompt),
     .help = "Answer this and exit"},
    {.name = "--system", .value = "TEXT", .parse = parse_text,
     .offset = offsetof(run_settings, system),
     .help = "The system message"},
    {.name = "--raw", .parse = parse_switch, .offset = offsetof(run_settings, raw),
     .help = "Continue the text as it is, without the chat template"},
    {.name = "--max-tokens", .value = "N", .parse = parse_size,
     .offset = offsetof(run_settings, sampling.max_tokens), .least = 1, .most = INT32_MAX,
     .help = "Longest answer (default: the rest of the context)"},
    {.name = "--stop", .value = "TEXT", .parse = parse_stop,
     .help = "End an answer before this text; may be repeated"},
    {0},
};
/* clang-format on */

static const flag sampling_flags[] = {{.generate = generate_sampling_flag}, {0}};

static const run_settings defaults = {
    .template.size = sizeof(berth_chat_options),
    .sampling = {.size = sizeof(berth_sampling), .max_tokens = BERTH_REST_OF_CONTEXT}};

const command run_command = {
    .name = "run",
    .operand = "MODEL",
    .summary = "Answers one prompt, or chats",
    .details = "Without a prompt, each line of standard input is a turn of one conversation.",
    .groups = (const flag_group[]){{"Text", text_flags, 0},
                                   {"Chat", chat_flags, offsetof(run_settings, template)},
                                   {"Sampling (default: as generation_config.json suggests)",
                                    sampling_flags, 0},
                                   {"Engine", engine_flags, offsetof(run_settings, engine)},
                                   {0}},
    .defaults = &defaults,
    .settings_size = sizeof defaults,
    .run = run,
};
