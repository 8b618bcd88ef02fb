/* The filters skip and bin tokens. Here they are compared with sorting them all. */
#include "testing.h"

#include <math.h>
#include <stdlib.h>

#include "backend/cpu/sampler.h"
#include "base/random.h"

enum { VOCABULARY = 3001 };

static int likelier_first(const void *left, const void *right) {
    const berth_token_value *a = left, *b = right;
    return a->value != b->value ? (a->value < b->value ? 1 : -1) : a->token - b->token;
}

/* How many of the sorted tokens are kept, if top-p is off by `slack`. */
static size_t kept_by(const berth_sampling *params, const berth_token_value *sorted, double slack) {
    double weights[VOCABULARY], total = 0, sum = 0;
    size_t count = 0, kept = 0;
    for (; count < (params->top_k ? params->top_k : VOCABULARY); count++) {
        weights[count] = exp((sorted[count].value - sorted[0].value) / params->temperature);
        if (weights[count] < params->min_p || isinf(sorted[count].value))
            break;
        total += weights[count];
    }
    while (kept < count && (params->top_p == 1 || sum < (params->top_p + slack) * total))
        sum += weights[kept++];
    return kept;
}

static void filters_keep_the_likeliest_tokens_and_ties_go_to_the_lower_id(void **state) {
    (void)state;
    void *workspace = malloc(sampler_workspace_bytes(VOCABULARY));
    for (uint64_t seed = 0; seed < 480; seed++) {
        float logits[VOCABULARY];
        berth_token_value sorted[VOCABULARY], top[5];
        for (int32_t token = 0; token < VOCABULARY; token++) {
            /* Coarse, so that there are ties; and some whole blocks are hopeless or banned. */
            double fraction = random_fraction(random_at(random_mix(seed), (uint64_t)token));
            logits[token] = (float)(floor(pow(fraction, 1 + (double)(seed % 5) * 40) * 96) / 8);
            logits[token] -= token / 600 == 1 ? 200 : token / 600 == 3 ? INFINITY : 0;
            sorted[token] = (berth_token_value){token, logits[token]};
        }
        qsort(sorted, VOCABULARY, sizeof *sorted, likelier_first);
        berth_sampling params = {.temperature = (double[]){1, 0.5}[seed / 5 % 2],
                                 .top_k = (size_t[]){0, 0, 7, 2900}[seed / 10 % 4],
                                 .top_p = (double[]){0.3, 0.95, 1}[seed / 40 % 3],
                                 .min_p = (double[]){0, 0.01}[seed / 120 % 2],
                                 .seed = seed};
        int32_t mask[VOCABULARY];
        sampler_output result = {.top = top, .top_count = 5, .mask = mask};
        assert_true(sample_token((logit_vector){logits, VOCABULARY, workspace, NULL}, &params,
                                 &(token_history){.length = 1}, 0, &result));
        assert_in_range(result.mask_count, kept_by(&params, sorted, -1e-6),
                        kept_by(&params, sorted, 1e-6));
        bool likely[VOCABULARY] = {false};
        for (size_t i = 0; i < result.mask_count; i++)
            likely[sorted[i].token] = true;
        for (size_t i = 0; i < result.mask_count; i++)
            assert_true(likely[mask[i]]);
        assert_true(likely[result.token]);
        for (size_t i = 0; i < 5; i++)
            assert_int_equal(top[i].token, sorted[i].token);
    }
    free(workspace);
}

static void one_bad_logit_anywhere_gives_no_token(void **state) {
    (void)state;
    void *workspace = malloc(sampler_workspace_bytes(VOCABULARY));
    for (size_t i = 0; i < 36; i++) {
        float logits[VOCABULARY] = {0};
        logits[(size_t[]){0, 1500, VOCABULARY - 1}[i % 3]] =
            (float[]){NAN, -NAN, INFINITY}[i / 3 % 3];
        berth_sampling params = {.temperature = (double[]){0, 1, 2, 1}[i / 9], .top_k = i / 27};
        logit_vector row = {logits, VOCABULARY, workspace, NULL};
        assert_false(
            sample_token(row, &params, &(token_history){.length = 1}, 0, &(sampler_output){0}));
        assert_false(score_token(row, &(sampler_output){.token = 7}));
    }
    free(workspace);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(filters_keep_the_likeliest_tokens_and_ties_go_to_the_lower_id),
        cmocka_unit_test(one_bad_logit_anywhere_gives_no_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
