/* One step of a trainer that embeds Berth: sample, sleep, wake, reload, move experts, sample again.
 * Usage: rl_step MODEL_FOLDER */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "berth.h"

static berth_error error;

static void quit(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void check(berth_status status) {
    if (status != BERTH_OK)
        quit(error.message);
}

static void roll_out(berth_engine *engine, const int32_t *prompt, size_t count) {
    berth_sampling sampling = {
        .size = sizeof sampling, .n = 2, .max_tokens = 12, .temperature = 1, .has_seed = true};
    berth_request *request = NULL;
    check(berth_submit(engine, prompt, count, &sampling, &request, &error));
    berth_request_wait(request, INFINITY);
    berth_reply reply = {.size = sizeof reply};
    berth_request_reply(request, &reply);
    if (reply.status != BERTH_OK)
        quit(reply.message);
    berth_sample sample = {.size = sizeof sample};
    for (size_t i = 0; berth_request_sample(request, i, &sample); i++) {
        double logprob = 0;
        for (size_t t = 0; t < sample.token_count; t++)
            logprob += sample.logprobs[t];
        printf("[%s] %a %.*s\n", sample.last_version, logprob, (int)sample.text_length,
               sample.text);
    }
    berth_request_close(request);
}

static void reverse_experts(berth_engine *engine) {
    berth_info info = {.size = sizeof info};
    berth_get_info(engine, &info);
    size_t count = info.layers * info.expert_slots;
    int32_t *placement = calloc(count + 1, sizeof *placement);
    for (size_t i = 0; placement && i < count; i++)
        placement[i] = (int32_t)(info.experts - 1 - i % info.experts);
    check(berth_set_placement(engine, placement, count, NULL, &error));
    free(placement);
}

int main(int argc, char **argv) {
    berth_options options = {
        .size = sizeof options, .model = argc > 1 ? argv[1] : NULL, .max_total_tokens = 1024};
    berth_engine *engine = NULL;
    check(berth_open(&options, &engine, &error));
    const char *text = "The capital of France is";
    int32_t *prompt = NULL;
    size_t count = 0;
    check(berth_encode(berth_get_tokenizer(engine), text, strlen(text), true, &prompt, &count,
                       &error));
    roll_out(engine, prompt, count);

    check(berth_sleep(engine, 2, BERTH_DRAIN, &error));
    /* The trainer has the memory now. It would save its new weights to a folder. */
    check(berth_update_folder(engine, options.model, "step-1", &error));
    reverse_experts(engine);
    check(berth_wake(engine, 0, &error));
    roll_out(engine, prompt, count);

    berth_free(prompt);
    berth_close(engine);
    return 0;
}
