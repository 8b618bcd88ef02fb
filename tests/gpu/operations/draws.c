/* Sampling on the card against backend/cpu/sampler.c, over random rules. */
#include "backend/cpu/sampler.h"
#include "base/token_bits.h"
#include "trial.h"

static bool one_in(trial *self, size_t odds) {
    return pick(self, 1, odds) == 1;
}

static int32_t *random_tokens(trial *self, size_t count, size_t vocabulary) {
    int32_t *tokens = zeros(self, count * sizeof *tokens);
    for (size_t i = 0; i < count; i++)
        tokens[i] = (int32_t)pick(self, 0, one_in(self, 2) ? vocabulary - 1 : 4);
    return tokens;
}

/* Flat or steep, with the first tokens among the likeliest; sometimes full of ties, or unsound. */
static float *random_logits(trial *self, size_t vocabulary) {
    float *logits = zeros(self, vocabulary * sizeof *logits);
    float spread = (const float[]){0.1F, 3, 12, 60}[pick(self, 0, 3)];
    bool ties = one_in(self, 4), sparse = one_in(self, 8);
    for (size_t i = 0; i < vocabulary; i++) {
        float value = spread * (i < 3 ? 1 : random_value(self, BERTH_FLOAT32));
        logits[i] = sparse && i % 97 != 1 ? -INFINITY : ties ? roundf(value) : value;
    }
    if (one_in(self, 30))
        logits[pick(self, 0, vocabulary - 1)] = one_in(self, 2) ? -NAN : INFINITY;
    return logits;
}

static berth_sampling random_rules(trial *self, size_t vocabulary) {
    berth_sampling params = {
        .temperature = (const double[]){0, 1, 1, 0.6, 1.7, 1e-40}[pick(self, 0, 5)],
        .min_p = one_in(self, 4) ? 0.05 : 0,
        .top_k = one_in(self, 3) ? pick(self, 1, one_in(self, 3) ? vocabulary + 1 : 40) : 0,
        .top_p =
            one_in(self, 3) ? (double)pick(self, 1, 99) / 100 + 1e-3 : (double)pick(self, 0, 1),
        .seed = pick(self, 0, UINT32_MAX),
        .logprobs_mode = (berth_logprobs_mode)pick(self, 0, 2),
        .top_logprobs = one_in(self, 2) ? pick(self, 1, one_in(self, 8) ? 1024 : 8) : 0,
        .sampling_mask = one_in(self, 2),
        .min_tokens = one_in(self, 5) ? 20 : 0,
        .stop_tokens = random_tokens(self, 3, vocabulary),
        .stop_token_count = 3};
    if (params.top_logprobs > 0 && one_in(self, 3)) {
        params.logprob_token_count = pick(self, 1, params.top_logprobs);
        params.logprob_tokens = random_tokens(self, params.logprob_token_count, vocabulary);
    }
    if (one_in(self, 4)) {
        const int32_t *tokens = random_tokens(self, params.logit_bias_count = 8, vocabulary);
        berth_token_value *biases = zeros(self, 8 * sizeof *biases);
        for (size_t i = 0; i < 8; i++)
            biases[i] = (berth_token_value){tokens[i],
                                            i ? 5 * random_value(self, BERTH_FLOAT32) : -INFINITY};
        params.logit_bias = biases;
    }
    if (one_in(self, 4)) {
        params.repetition_penalty = one_in(self, 2) ? 1.3 : 0;
        params.presence_penalty = 0.4;
        params.frequency_penalty = one_in(self, 2) ? -0.2 : 0;
    }
    return params;
}

/* Words that are empty, full or mixed, as a grammar's are. */
static uint32_t *random_allowed(trial *self, size_t vocabulary) {
    uint32_t *bits = zeros(self, token_bits_bytes(vocabulary));
    for (size_t i = 0; i < token_bits_words(vocabulary); i++)
        bits[i] = (const uint32_t[]){0, UINT32_MAX,
                                     (uint32_t)pick(self, 0, UINT32_MAX)}[pick(self, 0, 2)];
    return bits;
}

static sampling_job random_draw(trial *self, size_t vocabulary) {
    sampling_job made = {.params = random_rules(self, vocabulary),
                         .logits = random_logits(self, vocabulary),
                         .prompt_length = pick(self, 1, 40),
                         .sample_index = pick(self, 0, 3),
                         .given = one_in(self, 6) ? *random_tokens(self, 1, vocabulary) : -1,
                         .result = zeros(self, sizeof(sampling_result))};
    if (one_in(self, 3))
        made.allowed = random_allowed(self, vocabulary);
    made.length = made.prompt_length + pick(self, 0, 40);
    if (has_penalties(&made.params))
        made.history = random_tokens(self, made.length, vocabulary);
    made.top = zeros(self, made.params.top_logprobs * sizeof *made.top);
    if (made.params.sampling_mask)
        made.mask = zeros(self, mask_capacity(&made.params, vocabulary) * sizeof *made.mask);
    return made;
}

/* Only a double's logarithm may differ, in its last bit. */
static bool same_logprob(float found, float expected) {
    return found == expected || fabsf(found - expected) <= 2e-7F * fabsf(expected);
}

static void check_draw(trial *self, const sampling_job *made, size_t index, logit_vector row) {
    sampler_output expected = {.token = made->given,
                               .top = zeros(self, made->params.top_logprobs * sizeof *expected.top),
                               .top_count = made->params.top_logprobs,
                               .listed = made->params.logprob_tokens,
                               .listed_count = made->params.logprob_token_count,
                               .mask =
                                   made->mask ? zeros(self, row.count * sizeof(int32_t)) : NULL};
    token_history history = {made->history, made->prompt_length, made->length};
    bool valid = made->given >= 0
                     ? score_token(row, &expected)
                     : sample_token(row, &made->params, &history, made->sample_index, &expected);
    const sampling_result *found = made->result;
    if (!expect(self, found->valid == valid, "draw %zu: only one side finds it sound", index) ||
        !valid)
        return;
    expect(self, found->token == expected.token && same_logprob(found->logprob, expected.logprob),
           "draw %zu: token %d at %.9g, and not %d at %.9g", index, found->token, found->logprob,
           expected.token, expected.logprob);
    expect(self, found->rank == expected.rank, "draw %zu: the rank differs", index);
    size_t same = 0;
    while (same < expected.top_count && made->top[same].token == expected.top[same].token &&
           same_logprob(made->top[same].value, expected.top[same].value))
        same++;
    expect(self, same == expected.top_count, "draw %zu: top token %zu differs", index, same);
    expect(self,
           found->mask_count == expected.mask_count &&
               (!made->mask ||
                memcmp(made->mask, expected.mask, expected.mask_count * sizeof(int32_t)) == 0),
           "draw %zu: the masks differ, with %u and %zu tokens", index, found->mask_count,
           expected.mask_count);
}

/* With `hurries`, the launches are those for plain draws, so one block finishes most rows alone. */
static void try_some_draws(trial *self, size_t vocabulary, size_t count, bool hurries) {
    begin(self, 1, "%zu draws among %zu", count, vocabulary);
    sampling_job *draws = zeros(self, count * sizeof *draws);
    for (size_t i = 0; i < count; i++)
        draws[i] = random_draw(self, vocabulary);
    /* In two calls, so that the second finds what the first has left in the workspace. */
    void *room = zeros(self, gpu_sampler_workspace_bytes(count, vocabulary));
    const sampling_job *told = hurries ? zeros(self, count * sizeof *draws) : draws;
    size_t first = count / 4;
    gpu_launch_sampler(&self->queue, draws, told, first, vocabulary, room);
    gpu_launch_sampler(&self->queue, draws + first, told + first, count - first, vocabulary, room);
    card_wait();
    void *workspace = zeros(self, sampler_workspace_bytes(vocabulary));
    for (size_t i = 0; i < count; i++)
        check_draw(self, &draws[i], i,
                   (logit_vector){draws[i].logits, vocabulary, workspace, draws[i].allowed});
}

void try_draws(trial *self) {
    try_some_draws(self, 5, 60, false);
    try_some_draws(self, 300, 200, false); /* more than are taken at once */
    try_some_draws(self, 1300, 80, false);
    try_some_draws(self, 9001, 36, false); /* from here on, blocks share a row */
    try_some_draws(self, 4200, 16, true);
    if (self->large) {
        try_some_draws(self, 151936, 200, false);
        try_some_draws(self, 151936, 12, false);
    }
}
