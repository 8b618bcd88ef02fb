/* The linker sends the library's allocations through here, to be counted or failed. */
#include "testing.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "threaded_ranks.h"

static atomic_size_t allocations, failing_at = SIZE_MAX;

static bool refuse(void) {
    if (atomic_fetch_add(&allocations, 1) != atomic_load(&failing_at))
        return false;
    errno = ENOMEM;
    return true;
}

static void fail_allocation(size_t index) {
    atomic_store(&failing_at, index);
    atomic_store(&allocations, 0);
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses) */
#define WRAP(type, name, failure, when, parameters, ...)                                           \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters {                                                                \
        return (when) && refuse() ? (failure) : __real_##name(__VA_ARGS__);                        \
    }
WRAP(void *, malloc, NULL, true, (size_t size), size)
WRAP(void *, calloc, NULL, true, (size_t count, size_t size), count, size)
WRAP(void *, realloc, NULL, true, (void *old, size_t size), old, size)
WRAP(void *, reallocarray, NULL, true, (void *old, size_t count, size_t size), old, count, size)
WRAP(void *, aligned_alloc, NULL, true, (size_t alignment, size_t size), alignment, size)
WRAP(void *, mmap, MAP_FAILED, true,
     (void *at, size_t size, int access, int flags, int file, off_t offset), at, size, access,
     flags, file, offset)
WRAP(int, mprotect, -1, access != PROT_NONE, (void *at, size_t size, int access), at, size, access)
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */

enum { LAYERS = 2, EXPERTS = 6, SLOTS = 9, RANKS = 3, TOKENS = 40 };

static char folder[] = "/tmp/berth-allocations-XXXXXX", config_path[PATH_MAX];

static berth_options options = {.size = sizeof options,
                                .model = folder,
                                .threads = 3,
                                .max_total_tokens = 96,
                                .max_batch_tokens = 16,
                                .redundant_experts = SLOTS - EXPERTS,
                                .dummy_weights = true};

static int write_config(void **state) {
    (void)state;
    if (!mkdtemp(folder) || path_join(config_path, folder, "config.json", NULL) != BERTH_OK)
        return -1;
    FILE *file = fopen(config_path, "w");
    if (!file)
        return -1;
    fprintf(file,
            "{\"model_type\": \"qwen3_moe\", \"vocab_size\": 300, \"hidden_size\": 40,"
            " \"num_hidden_layers\": %d, \"num_attention_heads\": 4, \"num_experts\": %d,"
            " \"num_experts_per_tok\": 2, \"moe_intermediate_size\": 24}",
            LAYERS, EXPERTS);
    return fclose(file);
}

static int remove_config(void **state) {
    (void)state;
    return unlink(config_path) | rmdir(folder);
}

static network *net;
static pthread_t followers[RANKS];

static void *follow(void *table) {
    return berth_follow(table, NULL) == BERTH_OK ? table : NULL;
}

static int start_ranks(void **state) {
    (void)state;
    net = network_create(RANKS);
    options.ranks = network_rank(net, 0);
    for (size_t rank = 1; rank < RANKS; rank++)
        if (pthread_create(&followers[rank], NULL, follow, (void *)network_rank(net, rank)) != 0)
            return -1;
    /* Once they have been in an engine, the followers allocate nothing until the next. */
    berth_engine *engine = NULL;
    berth_status status = berth_open(&options, &engine, NULL);
    berth_close(engine);
    return (int)status;
}

static int stop_ranks(void **state) {
    (void)state;
    bool failed = berth_dismiss(options.ranks, NULL) != BERTH_OK;
    for (size_t rank = 1; rank < RANKS; rank++) {
        void *ended_well = NULL;
        failed |= pthread_join(followers[rank], &ended_well) != 0 || !ended_well;
    }
    network_destroy(net);
    options.ranks = NULL;
    return failed;
}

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

static berth_report report_of(berth_engine *engine) {
    berth_report report = {.size = sizeof report};
    berth_get_report(engine, &report);
    return report;
}

static void steps_and_moves_allocate_nothing_while_the_cache_is_full(void **state) {
    berth_engine *engine = NULL;
    (void)state;
    assert_int_equal(berth_open(&options, &engine, NULL), BERTH_OK);
    float alone = last_logprob(submit(engine, 1));
    assert_int_equal(berth_pause(engine, BERTH_KEEP, NULL), BERTH_OK);
    berth_request *request = submit(engine, 8);
    fail_allocation(SIZE_MAX);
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
    assert_int_equal(atomic_load(&allocations), 0);
    assert_true(report_of(engine).preemptions > 0);
    berth_close(engine);
}

static void a_wake_whose_nth_allocation_fails_stays_asleep(void **state) {
    berth_engine *engine = NULL;
    (void)state;
    assert_int_equal(berth_open(&options, &engine, NULL), BERTH_OK);
    float before = last_logprob(submit(engine, 1));
    assert_int_equal(berth_sleep(engine, 2, BERTH_ABORT, NULL), BERTH_OK);
    size_t failures = 0;
    for (berth_status status; fail_allocation(failures), (status = berth_wake(engine, 0, NULL));
         failures++) {
        berth_report report = report_of(engine);
        assert_int_equal(status, BERTH_NO_MEMORY);
        assert_int_equal(report.asleep, BERTH_WEIGHTS | BERTH_KV_CACHE);
        assert_int_equal(report.weights_bytes + report.kv_bytes + report.scratch_bytes, 0);
    }
    fail_allocation(SIZE_MAX);
    assert_int_equal(failures, 3 * (options.ranks ? RANKS : 1));
    assert_int_equal(berth_update_folder(engine, NULL, NULL, NULL), BERTH_OK);
    assert_true(last_logprob(submit(engine, 1)) == before);
    berth_close(engine);
}

/* Under the address sanitizer, this also shows that no failure leaks. */
static void a_start_whose_nth_allocation_fails_says_so(void **state) {
    berth_engine *engine = NULL;
    berth_error error;
    (void)state;
    size_t failures = 0;
    for (; fail_allocation(failures), berth_open(&options, &engine, &error); failures++)
        assert_int_equal(error.status, BERTH_NO_MEMORY);
    assert_int_equal(atomic_load(&allocations), failures);
    fail_allocation(SIZE_MAX);
    berth_close(engine);
}

#define ALONE_AND_ON_RANKS(test)                                                                   \
    cmocka_unit_test(test), cmocka_unit_test_setup_teardown(test, start_ranks, stop_ranks)

int main(void) {
    const struct CMUnitTest tests[] = {
        ALONE_AND_ON_RANKS(steps_and_moves_allocate_nothing_while_the_cache_is_full),
        ALONE_AND_ON_RANKS(a_wake_whose_nth_allocation_fails_stays_asleep),
        ALONE_AND_ON_RANKS(a_start_whose_nth_allocation_fails_says_so),
    };
    return cmocka_run_group_tests(tests, write_config, remove_config);
}
