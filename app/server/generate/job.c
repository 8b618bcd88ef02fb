#include "app/server/generate/job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"
#include "base/system.h"

/* Prompts multiply what the other limits allow. The engine copies the rules for each one. */
enum { MOST_CHOICES = 16384, MOST_RULES = 1 << 25 };

static void release(void *state) {
    job *self = state;
    for (task *each = self->tasks; each < self->tasks + self->task_count; each++) {
        for (size_t i = 0; i < each->choice_count; i++) {
            buffer_free(&each->choices[i].logprob_list);
            buffer_free(&each->choices[i].top_list);
        }
        prompt_free(&each->prompt);
        json_object_put(each->stop_strings);
        json_object_put(each->stop_tokens);
        free(each->choices);
        free(each->id);
    }
    berth_parser_close(self->parser);
    buffer_free(&self->head);
    free(self->tasks);
    free(self);
}

static const follower job_follower = {.reply = job_reply, .stream = job_stream, .release = release};

berth_status job_open(exchange *call, const reply_format *format, size_t batch_size, bool streamed,
                      job **opened, berth_error *error) {
    const service *served = exchange_service(call);
    if (batch_size > served->limits.prompts)
        return fail(error, BERTH_INVALID, "the request has %zu prompts; the limit is %zu",
                    batch_size, served->limits.prompts);
    size_t count = size_max(batch_size, 1);
    job *self = malloc(sizeof *self);
    task *tasks = calloc(count, sizeof *tasks);
    if (!self || !tasks) {
        free(self);
        free(tasks);
        return fail_memory(error, "the request");
    }
    *self = (job){.served = served,
                  .format = format,
                  .nonce = fresh_seed(),
                  .created = time(NULL),
                  .started = clock_seconds(),
                  .streamed = streamed,
                  .batch = batch_size > 0,
                  .tasks = tasks,
                  .task_count = count};
    exchange_follow(call, &job_follower, self, streamed);
    *opened = self;
    return BERTH_OK;
}

/* Choices that stand alone have an id for each prompt. */
static char *make_id(const job *self, const task *next, const order *given) {
    buffer id = {0};
    size_t number = self->format->id_key ? 0 : (size_t)(next - self->tasks);
    if (given->id && given->id[0])
        buffer_append_text(&id, given->id);
    else
        buffer_format(&id, "%s%016" PRIx64, self->format->id_prefix,
                      random_at(self->nonce, number));
    return buffer_take(&id);
}

static size_t prompt_limit(const order *given) {
    size_t context = given->served->info.max_model_len, output = given->sampling.max_tokens;
    if (given->prompt_limit != NOT_ASKED)
        return given->prompt_limit ? given->prompt_limit : SIZE_MAX;
    return context - (output < context ? output : 1);
}

static berth_status submit(job *self, exchange *call, task *next, const order *given,
                           berth_error *error) {
    prompt_truncate(&next->prompt, prompt_limit(given));
    if (given->wishes.echo && self->served->tokenizer)
        TRY(prompt_decode(&next->prompt, self->served, error));
    TRY(reply_reserve(&self->certain_bytes, given, &next->prompt, error));
    berth_sampling rules = order_sampling(given, next->prompt.count);
    next->wishes = given->wishes;
    next->top_stride = rules.top_logprobs;
    next->scored = rules.prompt_logprobs;
    next->stop_strings = json_object_get(given->stop_strings);
    next->stop_tokens = json_object_get(given->stop_tokens);
    next->id = make_id(self, next, given);
    next->choices = calloc(rules.n, sizeof *next->choices);
    if (!next->id || !next->choices)
        return fail_memory(error, "the request");
    next->choice_count = rules.n;
    return exchange_submit(call, next->id, next->prompt.tokens, next->prompt.count, &rules,
                           &next->request, error);
}

static size_t count_rules(const berth_sampling *rules) {
    size_t count = rules->logit_bias_count + rules->stop_token_count;
    for (size_t i = 0; i < rules->stop_string_count; i++)
        count += strlen(rules->stop_strings[i]);
    return count;
}

berth_status job_submit(job *self, exchange *call, task *next, const order *given,
                        berth_error *error) {
    TRY(exchange_check_client(call, error));
    /* Counted as if the prompts to come were like this one, to refuse before any work starts. */
    size_t left = self->task_count - (size_t)(next - self->tasks);
    size_t choices = self->choice_count + left * given->sampling.n;
    size_t own_rules = count_rules(&given->sampling);
    size_t rules = self->rule_count + left * own_rules;
    if (choices > MOST_CHOICES)
        return fail(error, BERTH_INVALID,
                    "%zu prompts with their n make %zu choices; the limit is %d", self->task_count,
                    choices, MOST_CHOICES);
    if (rules > MOST_RULES)
        return fail(error, BERTH_INVALID,
                    "logit_bias, allowed_token_ids, stop_token_ids and the bytes of stop come to "
                    "%zu entries for %zu prompts; the limit is %d",
                    rules, self->task_count, MOST_RULES);
    self->choice_count += given->sampling.n;
    self->rule_count += own_rules;
    return job_name_task(self, next, submit(self, call, next, given, error), error);
}

berth_status job_name_task(const job *self, const task *culprit, berth_status status,
                           berth_error *error) {
    if (status != BERTH_OK && self->task_count > 1)
        error_prefix(error, "prompt %td", culprit - self->tasks);
    return status;
}
