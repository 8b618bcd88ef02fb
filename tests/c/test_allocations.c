/* Steps and moves allocate nothing, and a wake or a start survives any failed allocation. */
#include "rig.h"

#include <math.h>

enum { TOKENS = 40 };

static berth_request *submit(berth_engine *engine, size_t n) {
    const int32_t prompt[20] = {1, 2, 3, 4, 5};
    berth_sampling sampling = {.size = sizeof sampling,
                               .n = n,
                               .max_tokens = TOKENS,
                               .temperature = 1,
                               .top_p = 0.9,
                               .repetition_penalty = 1.1,
                               .has_seed = true,
                               .top_logprobs = 3,
                               .prompt_logprobs = true,
                               .routed_experts = true};
    berth_request *request = NULL;
    assert_int_equal(berth_submit(engine, prompt, 20, &sampling, &request, NULL), BERTH_OK);
    return request;
}

static float last_logprob(berth_request *request) {
    berth_sample sample = {.size = sizeof sample};
    assert_true(berth_request_wait(request, INFINITY));
    assert_true(berth_request_sample(request, 0, &sample));
    assert_int_equal(sample.token_count, TOKENS);
    float logprob = sample.logprobs[TOKENS - 1];
    berth_request_close(request);
    return logprob;
}

static berth_options with_drafts(void) {
    berth_options drafting = options;
    drafting.speculation = BERTH_SPECULATION_SUFFIX;
    drafting.draft_min_chance = 0.01;
    return drafting;
}

static void steps_and_moves_allocate_nothing_while_the_cache_is_full(void **state) {
    berth_engine *engine = NULL;
    (void)state;
    berth_options drafting = with_drafts();
    assert_int_equal(berth_open(&drafting, &engine, NULL), BERTH_OK);
    float alone = last_logprob(submit(engine, 1));
    assert_int_equal(berth_pause(engine, BERTH_KEEP, NULL), BERTH_OK);
    berth_request *request = submit(engine, 8);
    arm(&allocations, SIZE_MAX);
    assert_int_equal(berth_resume(engine, NULL), BERTH_OK);
    for (size_t turn = 1; turn == 1 || !berth_request_wait(request, 0); turn++) {
        int32_t placement[LAYERS * SLOTS];
        for (size_t i = 0; i < (size_t)LAYERS * SLOTS; i++)
            placement[i] = (int32_t)((i % SLOTS + turn) % EXPERTS);
        size_t moved = 0;
        assert_int_equal(
            berth_set_placement(engine, placement, (size_t)LAYERS * SLOTS, &moved, NULL), BERTH_OK);
        assert_int_equal(moved, LAYERS * SLOTS);
    }
    assert_int_equal(berth_rebalance(engine, NULL, NULL), BERTH_OK);
    assert_true(last_logprob(request) == alone);
    assert_int_equal(atomic_load(&allocations.passed), 0);
    assert_true(report_of(engine).preemptions > 0 && report_of(engine).accepted_tokens > 0);
    berth_close(engine);
}

static void a_wake_whose_nth_allocation_fails_stays_asleep(void **state) {
    berth_engine *engine = NULL;
    (void)state;
    assert_int_equal(berth_open(&options, &engine, NULL), BERTH_OK);
    float before = last_logprob(submit(engine, 1));
    assert_int_equal(berth_sleep(engine, 2, BERTH_ABORT, NULL), BERTH_OK);
    size_t failures = 0;
    for (berth_status status; arm(&allocations, failures), (status = berth_wake(engine, 0, NULL));
         failures++) {
        berth_report report = report_of(engine);
        assert_int_equal(status, BERTH_NO_MEMORY);
        assert_int_equal(report.asleep, BERTH_WEIGHTS | BERTH_KV_CACHE);
        assert_int_equal(report.weights_bytes + report.kv_bytes + report.scratch_bytes, 0);
    }
    arm(&allocations, SIZE_MAX);
    assert_int_equal(failures, 3 * (options.tensor_parallel_size ? RANKS : 1));
    assert_int_equal(berth_update_folder(engine, NULL, NULL, NULL), BERTH_OK);
    assert_true(last_logprob(submit(engine, 1)) == before);
    berth_close(engine);
}

/* Under the address sanitizer, this also shows that no failure leaks. */
static void a_start_whose_nth_allocation_fails_says_so(void **state) {
    berth_engine *engine = NULL;
    berth_error error;
    (void)state;
    berth_options drafting = with_drafts();
    size_t failures = 0;
    for (; arm(&allocations, failures), berth_open(&drafting, &engine, &error); failures++)
        assert_int_equal(error.status, BERTH_NO_MEMORY);
    assert_int_equal(atomic_load(&allocations.passed), failures);
    arm(&allocations, SIZE_MAX);
    berth_close(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ALONE_AND_ON_RANKS(steps_and_moves_allocate_nothing_while_the_cache_is_full),
        ALONE_AND_ON_RANKS(a_wake_whose_nth_allocation_fails_stays_asleep),
        ALONE_AND_ON_RANKS(a_start_whose_nth_allocation_fails_says_so),
    };
    return cmocka_run_group_tests(tests, write_config, remove_config);
}
