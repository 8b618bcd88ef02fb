/* berth check: tries each promise on this model and machine, and prints one line for it. */
#include <stdio.h>
#include <string.h>

#include "app/cli/answer.h"
#include "app/cli/check/drill.h"
#include "app/cli/command.h"
#include "app/common/output.h"
#include "base/clock.h"

/* Enough to try replicas, and few enough that a model which barely fits can still be drilled. */
enum { DEFAULT_REDUNDANT_EXPERTS = 2 };

enum { LONGEST_ANSWER = 64 };
static const char question[] = "In one sentence, why is the sky blue?";

typedef struct check_settings {
    launch engine;
    bool json;
} check_settings;

typedef struct promise {
    const char *name, *key;
    trial *run;
} promise;

static const promise promises[] = {
    {"The same bits", "same_bits", try_same_bits},
    {"An expert is one thing", "expert_is_one_thing", try_expert_moves},
    {"One way in", "one_way_in", try_one_way_in},
    {"Whole or refused", "whole_or_refused", try_whole_updates},
    {"One address", "one_address", try_one_address},
    {"One copy", "one_copy", try_one_copy},
    /* Only on several ranks, and last: the whole model on one rank would spoil the peak. */
    {"The same bits alone", "same_bits_alone", try_one_process},
};

typedef enum verdict { HELD, BROKEN, SKIPPED, VERDICTS } verdict;
static const char *const verdict_names[VERDICTS] = {"held", "broken", "skipped"};

static berth_status ask(drill *self, conversation *chat, json_object *reply, berth_error *error) {
    size_t context = self->info.max_model_len;
    prompt asked;
    TRY(conversation_ask(chat, question, strlen(question), context, 1, &asked, error));
    if (!reply)
        printf("\n> %s\n", question);
    berth_sampling greedy = {.size = sizeof greedy,
                             .max_tokens = size_min(LONGEST_ANSWER, context - asked.count)};
    answer result;
    berth_status status = answer_generate(self->engine, &asked, &greedy, !reply, &result, error);
    if (status == BERTH_OK && result.interrupted)
        status = fail(error, BERTH_CONFLICT, "interrupted");
    put_text(reply, "question", question);
    put_text(reply, "answer", result.text.data ? result.text.data : "");
    answer_free(&result);
    prompt_release(&asked);
    return status;
}

/* The trials only compare Berth with itself. A readable answer shows that the model was also loaded
 * correctly. */
static berth_status show_answer(drill *self, json_object *reply, berth_error *error) {
    const berth_tokenizer *tokenizer = berth_get_tokenizer(self->engine);
    if (!tokenizer)
        return BERTH_OK;
    conversation chat;
    berth_chat_options own = {.size = sizeof own};
    berth_status status = conversation_open(&chat, self->options.model, &own, NULL, error);
    chat.tokenizer = tokenizer;
    if (status == BERTH_OK)
        status = ask(self, &chat, reply, error);
    conversation_close(&chat);
    return status;
}

static verdict try_promise(drill *self, const promise *row, json_object *list,
                           berth_error *reason) {
    json_object *entry = put_object(list, NULL);
    put_text(entry, "promise", row->key);
    finding result = {.figures = put_object(entry, "figures")};
    double start = clock_seconds();
    bool held = row->run(self, &result, reason) == BERTH_OK;
    verdict outcome = !held ? BROKEN : result.skipped ? SKIPPED : HELD;
    const char *summary = !held ? reason->message : result.summary.data ? result.summary.data : "";
    put_text(entry, "verdict", verdict_names[outcome]);
    put_text(entry, "summary", summary);
    put_real(entry, "seconds", clock_seconds() - start);
    if (!list)
        printf("%-8s%-24s%s\n", verdict_names[outcome], row->name, summary);
    buffer_free(&result.summary);
    return outcome;
}

static berth_status try_promises(drill *self, json_object *reply, berth_error *error) {
    json_object *list = put_list(reply, "promises");
    size_t counts[VERDICTS] = {0}, tried = COUNT_OF(promises) - (self->info.ranks == 1);
    double start = clock_seconds();
    verdict outcome = HELD;
    if (!reply)
        putchar('\n');
    for (size_t i = 0; i < tried; i++) {
        /* A trial that failed may have left the engine asleep, or with other weights. */
        if (outcome == BROKEN)
            STAGE("restarting after a broken promise", drill_restart(self, &self->options, error));
        TRY(output_flush(error));
        berth_error reason = {0};
        outcome = try_promise(self, &promises[i], list, &reason);
        counts[outcome]++;
        if (reason.status == BERTH_RANK_LOST)
            return fail(error, BERTH_RANK_LOST, "%s", reason.message);
    }
    put_boolean(reply, "passed", counts[BROKEN] == 0);
    TRY(reply_print(reply, error));
    if (counts[BROKEN])
        return fail(error, BERTH_CONFLICT, "%zu of %zu promises did not hold", counts[BROKEN],
                    tried);
    if (!reply)
        printf("\nAll %zu promises%s held, in %s.\n", counts[HELD],
               counts[SKIPPED] ? " that could be tried" : "",
               in_seconds(clock_seconds() - start).text);
    return BERTH_OK;
}

static berth_status check(const char *model, void *parsed, berth_error *error) {
    check_settings *settings = parsed;
    TRY(launch_resolve(&settings->engine, model, HUB_EVERYTHING, error));
    json_object *reply = NULL;
    drill self = {0};
    berth_status status = reply_start(settings->json, model, &reply, error);
    if (status == BERTH_OK)
        status = drill_open(&self, &settings->engine, error);
    if (status == BERTH_OK) {
        launch_describe(&settings->engine, &self.info, reply);
        status = show_answer(&self, reply, error);
    }
    if (status == BERTH_OK)
        status = try_promises(&self, reply, error);
    drill_close(&self);
    json_object_put(reply);
    return status;
}

/* clang-format off */
static const flag check_flags[] = {
    {.name = "--json", .parse = parse_switch, .offset = offsetof(check_settings, json),
     .help = "Print one JSON object"},
    {0},
};
/* clang-format on */

const command check_command = {
    .name = "check",
    .operand = "MODEL",
    .summary = "Drills sleep, updates and expert moves on a model; exits 0 if every promise held",
    .details =
        "Here the defaults are 4096 tokens of KV, 16 recurrent states and 2 redundant experts.",
    .groups = (const flag_group[]){{"Flags", check_flags, 0},
                                   {"Engine", engine_flags, offsetof(check_settings, engine)},
                                   {0}},
    .defaults =
        &(const check_settings){.engine = {.options.max_total_tokens = MEASURING_KV_TOKENS,
                                           .options.max_mamba_cache_size = MEASURING_STATES,
                                           .options.redundant_experts = DEFAULT_REDUNDANT_EXPERTS}},
    .settings_size = sizeof(check_settings),
    .run = check,
};
