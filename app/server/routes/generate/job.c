#include "app/server/routes/generate/job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "app/server/routes/generate/reply_estimate.h"
#include "app/server/routes/generate/reply_limit.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"
#include "base/system.h"

/* Totals over a batch, whose prompts multiply what the other limits allow. A rule is one logit
 * bias, stop token or byte of a stop string, and the engine copies them for each prompt. */
enum { MOST_CHOICES = 16384, MOST_RULES = 1 << 25 };
enum { BAD_WORD_RULES = 8 }; /* for each byte, since they are tokenized for each prompt */

/* The engine allocates results by whole memory pages, so each choice may pass the limit of a reply
 * by this much. */
#define RESULT_SLACK_BYTES (32 * KIB)

/* What json-c takes for one value of a list, and the server for one request to the engine. */
enum { VALUE_BYTES = 80, SUBMISSION_BYTES = 1024 };

void job_destroy(job *self) {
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
    if (self->format_state)
        self->format->release(self->format_state);
    berth_parser_close(self->parser);
    buffer_free(&self->head);
    buffer_free(&self->prompt_logprob_list);
    buffer_free(&self->prompt_top_list);
    free(self->tasks);
    reservation_clear(&self->queued);
    reservation_clear(&self->results);
    reservation_clear(&self->kept);
    free(self);
}

berth_status job_create(http_request *request, const reply_format *format, size_t batch_size,
                        bool streamed, job **created, berth_error *error) {
    const service *served = http_service(request);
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
    *self = (job){.request = request,
                  .served = served,
                  .format = format,
                  .nonce = fresh_seed(),
                  .created = time(NULL),
                  .started = clock_seconds(),
                  .streamed = streamed,
                  .batch = batch_size > 0,
                  .tasks = tasks,
                  .task_count = count,
                  .queued = http_reservation(request, STAGE_QUEUEING),
                  .results = http_reservation(request, STAGE_ANSWERING),
                  .kept = http_reservation(request, STAGE_ANSWERING),
                  .most_results = reply_limit(served)};
    *created = self;
    return BERTH_OK;
}

/* SGLang's choices have an id for each prompt, and the others one for the whole reply. */
static char *make_id(const job *self, const task *next, const generate_params *params) {
    buffer id = {0};
    size_t number = self->format->id_key ? 0 : (size_t)(next - self->tasks);
    if (params->id && params->id[0])
        buffer_append_text(&id, params->id);
    else
        buffer_format(&id, "%s%016" PRIx64, self->format->id_prefix,
                      random_at(self->nonce, number));
    return buffer_take(&id);
}

static berth_status add_results(job *self, size_t bytes, berth_error *error) {
    if (size_add(atomic_load(&self->results.bytes), bytes) > atomic_load(&self->most_results))
        return refuse_long_reply(self->served, SHORTER_REPLY, error);
    return reservation_add(&self->results, bytes, error);
}

/* A task's berth_meter. The first refusal of results ends all the job's requests. */
static berth_status charge(void *context, size_t bytes, berth_error *error) {
    task *owner = context;
    job *self = owner->job;
    if (pthread_equal(owner->submitter, pthread_self()))
        return reservation_add(&self->queued, bytes, error);
    if (!atomic_load(&self->refused)) {
        if (add_results(self, bytes, &self->refusal) == BERTH_OK)
            return BERTH_OK;
        atomic_store(&self->refused, true);
        http_cancel_submissions(self->request);
    }
    *error = self->refusal;
    return error->status;
}

static size_t stop_string_bytes(const berth_sampling *rules) {
    size_t bytes = 0;
    for (size_t i = 0; i < rules->stop_string_count; i++)
        bytes += strlen(rules->stop_strings[i]);
    return bytes;
}

/* What the server keeps for a task while it waits and runs. A batch may share its stop lists.
 */
static size_t task_bytes(const job *self, const task *next, const generate_params *params) {
    const berth_sampling *rules = &params->sampling;
    size_t bytes = SUBMISSION_BYTES + rules->n * sizeof(choice) + next->prompt.length +
                   next->prompt.count * sizeof *next->prompt.tokens;
    if (next == self->tasks || next[-1].stop_tokens != params->stop_tokens)
        bytes += rules->stop_token_count * VALUE_BYTES;
    if (next == self->tasks || next[-1].stop_strings != params->stop_strings)
        bytes += rules->stop_string_count * VALUE_BYTES + stop_string_bytes(rules);
    return bytes;
}

static berth_status submit(job *self, http_request *request, task *next,
                           const generate_params *params, berth_error *error) {
    prompt_truncate(&next->prompt, params_encoding(params).kept_tokens);
    if (!params->output.echo)
        prompt_drop_text(&next->prompt);
    else if (self->served->tokenizer)
        TRY(prompt_decode(&next->prompt, request, error));
    TRY(reply_estimate(&self->least_reply_bytes, params, &next->prompt, error));
    TRY(reservation_add(&self->queued, task_bytes(self, next, params), error));
    berth_sampling rules = params_sampling(params, next->prompt.count);
    rules.meter = (berth_meter){charge, next};
    service_seed(self->served, &rules);
    rules.kept_special = self->parser ? berth_parser_marks(self->parser) : NULL;
    atomic_fetch_add(&self->most_results, rules.n * RESULT_SLACK_BYTES);
    next->job = self;
    next->submitter = pthread_self();
    next->output = params->output;
    next->top_stride = rules.top_logprobs;
    next->scored = rules.prompt_logprobs;
    next->keeps_special = rules.keep_special_text || rules.structured_outputs;
    next->stop_strings = json_object_get(params->stop_strings);
    next->stop_tokens = json_object_get(params->stop_tokens);
    next->id = make_id(self, next, params);
    next->choices = calloc(rules.n, sizeof *next->choices);
    if (!next->id || !next->choices)
        return fail_memory(error, "the request");
    next->choice_count = rules.n;
    return http_submit(request, next->id, next->prompt.tokens, next->prompt.count, &rules,
                       &next->engine_request, error);
}

static size_t count_rules(const berth_sampling *rules) {
    size_t count = rules->logit_bias_count + rules->allowed_token_count + rules->stop_token_count;
    for (size_t i = 0; i < rules->bad_word_count; i++)
        count += BAD_WORD_RULES * strlen(rules->bad_words[i]);
    return count + stop_string_bytes(rules);
}

berth_status job_submit(job *self, http_request *request, task *next, const generate_params *params,
                        berth_error *error) {
    TRY(http_check_client(request, error));
    /* Counted as if the prompts to come were like this one, to refuse before any work starts. */
    size_t left = self->task_count - (size_t)(next - self->tasks);
    size_t choices = self->choice_count + left * params->sampling.n;
    size_t own_rules = count_rules(&params->sampling);
    size_t rules = self->rule_count + left * own_rules;
    if (choices > MOST_CHOICES)
        return fail(error, BERTH_INVALID,
                    "%zu prompts with their n make %zu choices; the limit is %d", self->task_count,
                    choices, MOST_CHOICES);
    if (rules > MOST_RULES)
        return fail(error, BERTH_INVALID,
                    "logit_bias, allowed_token_ids, stop_token_ids, stop and bad_words come to "
                    "%zu entries for %zu prompts; the limit is %d",
                    rules, self->task_count, MOST_RULES);
    self->choice_count += params->sampling.n;
    self->rule_count += own_rules;
    return job_name_task(self, next, submit(self, request, next, params, error), error);
}

berth_status job_name_task(const job *self, const task *culprit, berth_status status,
                           berth_error *error) {
    if (status != BERTH_OK && self->task_count > 1)
        error_prefix(error, "prompt %td", culprit - self->tasks);
    return status;
}
