/* What an engine asks of the driver, and what becomes of it when the driver fails. With ON_ROCM
 * the driver is HIP, whose stand-in takes its trouble by the names of CUDA's calls. */
#include "testing.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/gpu/vendor/hip_api.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"
#include "fake.h"

enum { EXPERTS = 4, VOCABULARY = 600, TOKENS = 2, LONG_PROMPT = 65 };

#ifdef ON_ROCM
static const berth_device device = BERTH_ROCM;
static const char *const usual_card = "mi300x";
#else
static const berth_device device = BERTH_CUDA;
static const char *const usual_card = "h100";
#endif

static char folder[] = "/tmp/berth-gpu-XXXXXX", config_path[PATH_MAX];
static berth_options options;
static berth_error error;
static float expected; /* the last logprob, on one sound GPU */

static fake_counts counted(void) {
    fake_counts counts;
    fake_get_counts(&counts);
    return counts;
}

static void set_machine(size_t gpus, const char *card, size_t driver_version) {
    fake_set_machine(&(fake_machine){gpus, 8 * GIB, card ? card : usual_card, driver_version});
}

static berth_report report_of(berth_engine *engine) {
    berth_report report = {.size = sizeof report};
    berth_get_report(engine, &report);
    return report;
}

static berth_info info_of(const berth_engine *engine) {
    berth_info info = {.size = sizeof info};
    berth_get_info(engine, &info);
    return info;
}

static berth_status generate(berth_engine *engine, size_t tokens, bool routed, float *last) {
    berth_sampling rules = {.size = sizeof rules,
                            .max_tokens = tokens,
                            .temperature = 1,
                            .has_seed = true,
                            .routed_experts = routed};
    berth_request *request = NULL;
    TRY(berth_submit(engine, (int32_t[]){1, 2}, 2, &rules, &request, &error));
    berth_reply reply = {.size = sizeof reply};
    berth_sample sample = {.size = sizeof sample};
    berth_request_wait(request, INFINITY);
    berth_request_reply(request, &reply);
    berth_request_sample(request, 0, &sample);
    if (reply.status == BERTH_OK)
        *last = sample.logprobs[tokens - 1];
    berth_request_close(request);
    return reply.status;
}

/* It may fail, but never answers wrongly. */
static berth_status answer(berth_engine *engine) {
    float last = NAN;
    TRY(generate(engine, TOKENS, true, &last));
    assert_true(last == expected);
    return BERTH_OK;
}

static berth_status rotate_experts(berth_engine *engine, int32_t turn) {
    int32_t placement[EXPERTS];
    for (int32_t slot = 0; slot < EXPERTS; slot++)
        placement[slot] = (slot + turn) % EXPERTS;
    return berth_set_placement(engine, placement, EXPERTS, NULL, &error);
}

static berth_status live(berth_engine *engine) {
    TRY(rotate_experts(engine, 1));
    TRY(berth_sleep(engine, 1, BERTH_DRAIN, &error));
    TRY(rotate_experts(engine, 3));
    TRY(berth_digest(engine, "model.layers.0.mlp.gate.weight", &(uint64_t){0}, &error));
    TRY(berth_wake(engine, 0, &error));
    return answer(engine);
}

static berth_engine *open_engine(void) {
    berth_engine *engine = NULL;
    if (berth_open(&options, &engine, &error) != BERTH_OK)
        print_error("%s\n", error.message);
    assert_non_null(engine);
    return engine;
}

static void start_ranks(size_t ranks, size_t gpus) {
    set_machine(gpus, NULL, 0);
    options.tensor_parallel_size = ranks;
}

/* Every test, and every round of some, must leave the driver with nothing, and signals to the
 * program. */
static int reset(void **state) {
    (void)state;
    fake_set_trouble(TROUBLE_NONE, NULL, 0);
    set_machine(1, NULL, 0);
    options = (berth_options){.size = sizeof options,
                              .model = folder,
                              .device = device,
                              .threads = 1,
                              .max_total_tokens = 32,
                              .max_batch_tokens = 2,
                              .dummy_weights = true};
    return counted().objects != 0 || counted().unmasked_thread_starts != 0;
}

static int prepare(void **state) {
    if (!mkdtemp(folder) || path_join(config_path, folder, "config.json", NULL) != BERTH_OK)
        return -1;
    FILE *file = fopen(config_path, "w");
    if (!file)
        return -1;
    fprintf(file,
            "{\"model_type\": \"mixtral\", \"vocab_size\": %d, \"hidden_size\": 16,"
            " \"num_hidden_layers\": 1, \"num_attention_heads\": 1, \"num_key_value_heads\": 1,"
            " \"num_local_experts\": %d, \"num_experts_per_tok\": 3, \"intermediate_size\": 8}",
            VOCABULARY, EXPERTS);
    fclose(file);
    reset(state);
    berth_engine *engine = open_engine();
    berth_status status = generate(engine, TOKENS, false, &expected);
    berth_close(engine);
    return status != BERTH_OK;
}

static int clean_up(void **state) {
    (void)state;
    return unlink(config_path) | rmdir(folder);
}

static void graphs_outlive_sleep_reloads_and_moves(void **state) {
    (void)state;
    fake_counts before = counted();
    berth_engine *engine = open_engine();
    fake_counts awake = counted();
    assert_int_equal(awake.graphs_made - before.graphs_made, 2); /* for one row, and for two */
    assert_int_equal(awake.early_launches > before.early_launches, device == BERTH_CUDA);
    assert_int_equal(live(engine), BERTH_OK);

    assert_int_equal(berth_sleep(engine, 1, BERTH_DRAIN, NULL), BERTH_OK);
    size_t asleep = counted().mapped_bytes[0];
    berth_info info = info_of(engine);
    assert_true(asleep + info.weights_bytes + info.kv_bytes <= awake.mapped_bytes[0]);
    assert_int_equal(berth_sleep(engine, 2, BERTH_DRAIN, NULL), BERTH_OK);
    assert_int_equal(counted().mapped_bytes[0], asleep);
    assert_int_equal(berth_wake(engine, 0, NULL), BERTH_OK);
    assert_int_equal(answer(engine), BERTH_INCOMPLETE);
    assert_int_equal(berth_update_folder(engine, NULL, NULL, NULL), BERTH_OK);
    assert_int_equal(answer(engine), BERTH_OK);

    fake_counts after = counted();
    assert_int_equal(after.graphs_made, awake.graphs_made);
    assert_int_equal(after.objects, awake.objects);
    assert_int_equal(after.mapped_bytes[0], awake.mapped_bytes[0]);
    berth_close(engine);
}

static void a_step_is_one_graph_and_one_wait_and_its_logits_stay(void **state) {
    (void)state;
    enum { STEPS = 6 };
    berth_engine *engine = open_engine();
    fake_counts before = counted();
    assert_int_equal(generate(engine, STEPS, false, &(float){0}), BERTH_OK);
    fake_counts after = counted();
    assert_int_equal(after.graph_runs - before.graph_runs, STEPS);
    assert_int_equal(after.waits - before.waits, STEPS);
    assert_true(after.bytes_to_host - before.bytes_to_host < VOCABULARY * sizeof(float));
    berth_close(engine);
}

static void a_step_is_queued_while_the_one_before_it_runs(void **state) {
    (void)state;
    enum { STEPS = 6 };
    berth_engine *engine = open_engine();
    for (int routed = 0; routed < 2; routed++) {
        size_t before = counted().graph_runs_ahead;
        assert_int_equal(generate(engine, STEPS, routed, &(float){0}), BERTH_OK);
        assert_int_equal(counted().graph_runs_ahead - before, STEPS - 1);
    }
    berth_close(engine);
}

static void expect_refusal(const char *words) {
    berth_engine *engine = NULL;
    assert_int_equal(berth_open(&options, &engine, &error), BERTH_UNSUPPORTED);
    assert_non_null(strstr(error.message, words));
}

#ifdef ON_ROCM

static void each_chip_gets_its_own_code(void **state) {
    (void)state;
    set_machine(1, "mi250x", 60342134);
    berth_engine *engine = open_engine();
    assert_int_equal(answer(engine), BERTH_OK);
    berth_close(engine);
}

static void a_card_or_a_driver_that_is_too_old_is_named(void **state) {
    (void)state;
    set_machine(1, "h100", 0);
    expect_refusal("device rocm needs a GPU");
    set_machine(1, "mi100", 0);
    expect_refusal("is a gfx908, but");
    set_machine(1, NULL, 50221153);
    expect_refusal("HIP is version 5.2");
    set_machine(1, NULL, 80000000);
    expect_refusal("HIP is version 8.0");
}

static void a_mapping_that_failed_in_silence_is_noticed(void **state) {
    (void)state;
    berth_engine *engine = open_engine();
    assert_int_equal(berth_sleep(engine, 1, BERTH_DRAIN, NULL), BERTH_OK);
    fake_set_trouble(TROUBLE_ONCE, "cuMemMap", 0);
    assert_int_equal(berth_wake(engine, 0, &error), BERTH_RANK_LOST);
    assert_non_null(strstr(error.message, "hipMemSetAccess"));
    berth_close(engine);
}

static void a_sleep_leaves_no_mapping_for_the_cpu(void **state) {
    (void)state;
    berth_engine *engine = open_engine();
    assert_int_equal(berth_sleep(engine, 2, BERTH_DRAIN, NULL), BERTH_OK);
    FILE *maps = fopen("/proc/self/maps", "r");
    assert_non_null(maps);
    for (char line[PATH_MAX]; fgets(line, sizeof line, maps);)
        assert_null(strstr(line, FAKE_KEPT_MEMORY));
    fclose(maps);
    berth_close(engine);
}

static void an_engine_takes_the_callers_gpu_and_changes_nobodys(void **state) {
    for (int ranks = 1; ranks <= 2; ranks++) {
        start_ranks((size_t)ranks, 3);
        int current = 2;
        hipSetDevice(current);
        berth_engine *engine = open_engine();
        assert_int_equal(counted().mapped_bytes[2] > 0, ranks == 1);
        assert_int_equal(live(engine), BERTH_OK);
        berth_close(engine);
        hipGetDevice(&current);
        assert_int_equal(current, 2);
        hipSetDevice(0);
        assert_int_equal(reset(state), 0);
    }
}

#else

/* Generations differ in how their tensor cores round. */
static void every_card_since_ampere_answers_and_only_a_newer_one_needs_the_ptx(void **state) {
    (void)state;
    static const char *const cards[] = {"a100", "a10",  "rtx3090", "l40s",  "rtx4090",
                                        "h200", "b200", "rtx5090", "future"};
    for (size_t i = 0; i < COUNT_OF(cards); i++) {
        set_machine(1, cards[i], 0);
        fake_counts before = counted();
        berth_engine *engine = open_engine();
        float last = NAN;
        assert_int_equal(generate(engine, TOKENS, false, &last), BERTH_OK);
        assert_true(fabsf(last - expected) < 1e-4F);
        assert_int_equal(counted().modules_compiled - before.modules_compiled,
                         strcmp(cards[i], "future") == 0);
        berth_close(engine);
    }
}

static void a_card_or_a_driver_that_is_too_old_is_named(void **state) {
    (void)state;
    set_machine(0, NULL, 0);
    expect_refusal("needs a GPU");
    set_machine(1, "t4", 0);
    expect_refusal("compute capability 7.5 and 64 KiB");
    set_machine(1, NULL, 11080);
    expect_refusal("driver is too old: it is for CUDA 11.8");
    fake_set_trouble(TROUBLE_OLD_COMPILER, "cuModuleLoadData", 0);
    set_machine(1, "future", 0);
    expect_refusal("driver is too old");
}

#endif

static void fail_each_call(fake_trouble kind, size_t stride) {
    size_t lost = 0;
    for (size_t spared = 0;; spared += stride) {
        size_t failures = counted().failures;
        berth_engine *engine = NULL;
        fake_set_trouble(kind, NULL, spared);
        berth_status status = berth_open(&options, &engine, &error);
        if (status != BERTH_OK) {
            assert_non_null(strstr(error.message, "a planned failure"));
        } else if ((status = live(engine)) != BERTH_OK) {
            assert_int_equal(status, BERTH_RANK_LOST);
            assert_int_equal(berth_wake(engine, 0, &error), BERTH_RANK_LOST);
            assert_non_null(strstr(error.message, "a planned failure"));
            assert_int_equal(report_of(engine).state, BERTH_STATE_FAILED);
            lost++;
        }
        berth_close(engine);
        assert_int_equal(counted().objects, 0);
        if (counted().failures == failures)
            break;
    }
    assert_true(lost > 0);
}

static void any_call_may_fail_once(void **state) {
    (void)state;
    fail_each_call(TROUBLE_ONCE, 1);
}

static void every_call_may_fail_from_some_point_on(void **state) {
    (void)state;
    fail_each_call(TROUBLE_FOR_GOOD, 7);
}

static void a_start_without_memory_says_so(void **state) {
    (void)state;
    size_t refusals = 0;
    berth_engine *engine = NULL;
    for (size_t failures = SIZE_MAX, spared = 0; failures != counted().failures; spared++) {
        failures = counted().failures;
        fake_set_trouble(TROUBLE_NO_MEMORY, NULL, spared);
        if (berth_open(&options, &engine, &error) == BERTH_OK) {
            fake_set_trouble(TROUBLE_NONE, NULL, 0);
            assert_int_equal(answer(engine), BERTH_OK);
            berth_close(engine);
        } else {
            assert_int_equal(error.status, BERTH_NO_MEMORY);
            refusals++;
        }
        assert_int_equal(counted().objects, 0);
    }
    assert_true(refusals > 0);
}

static void a_wake_without_memory_keeps_the_weights_on_the_host(void **state) {
    for (size_t ranks = 1; ranks <= 2; ranks++) {
        if (ranks > 1)
            start_ranks(2, 2);
        berth_engine *engine = open_engine();
        assert_int_equal(berth_sleep(engine, 1, BERTH_DRAIN, NULL), BERTH_OK);
        size_t objects = counted().objects, refusals = 0;
        for (; fake_set_trouble(TROUBLE_NO_MEMORY, NULL, refusals), berth_wake(engine, 0, &error);
             refusals++) {
            assert_int_equal(error.status, BERTH_NO_MEMORY);
            assert_int_equal(report_of(engine).asleep, BERTH_WEIGHTS | BERTH_KV_CACHE);
            assert_int_equal(counted().objects, objects);
        }
        fake_set_trouble(TROUBLE_NONE, NULL, 0);
        assert_int_equal(refusals, ranks * 3 * 3); /* three calls for each of three regions */
        assert_int_equal(answer(engine), BERTH_OK);
        berth_close(engine);
        assert_int_equal(reset(state), 0);
    }
}

static void ranks_use_nccl_if_all_can_and_give_the_same_bits_either_way(void **state) {
    static const struct {
        size_t gpus;
        const char *failing, *transport;
    } cases[] = {{2, NULL, "nccl"},
                 {1, NULL, "exchange"},
                 {2, "ncclGetUniqueId", "exchange"},
                 {2, "ncclCommInitRank", "exchange"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start_ranks(2, cases[i].gpus);
        fake_set_trouble(cases[i].failing ? TROUBLE_ONCE : TROUBLE_NONE, cases[i].failing, 0);
        berth_engine *engine = open_engine();
        assert_string_equal(info_of(engine).transport, cases[i].transport);
        fake_counts before = counted();
        assert_int_equal(before.mapped_bytes[1] > 0, cases[i].gpus == 2);
        assert_int_equal(rotate_experts(engine, 2), BERTH_OK);
        assert_int_equal(counted().bytes_by_network - before.bytes_by_network,
                         i == 0 ? EXPERTS * info_of(engine).expert_bytes : 0);
        assert_int_equal(
            counted().bytes_to_host - before.bytes_to_host < info_of(engine).expert_bytes, i == 0);
        assert_int_equal(live(engine), BERTH_OK);
        berth_close(engine);
        assert_int_equal(reset(state), 0);
    }
}

/* The engine also reads the experts' load, at most once a second and when it falls idle. Each time,
 * a rank may wait for its step and for the copy. */
static void a_step_on_four_ranks_is_one_graph_and_one_wait_on_each(void **state) {
    (void)state;
    enum { RANKS = 4, STEPS = 28 };
    start_ranks(RANKS, RANKS);
    berth_engine *engine = open_engine();
    fake_counts before = counted();
    double start = clock_seconds();
    assert_int_equal(generate(engine, STEPS, false, &(float){0}), BERTH_OK);
    fake_counts after = counted();
    size_t reads_of_load = 2 + (size_t)(clock_seconds() - start);
    assert_int_equal(after.graph_runs - before.graph_runs, RANKS * STEPS);
    assert_in_range(after.waits - before.waits, RANKS * (STEPS - 1),
                    RANKS * (STEPS + 2 * reads_of_load));
    assert_true(after.graph_runs_ahead > before.graph_runs_ahead);
    assert_int_equal(answer(engine), BERTH_OK);
    berth_close(engine);
}

/* The routed experts are read while the next step runs. */
static void no_wait_beside_a_steps_transfers_lacks_a_time_limit(void **state) {
    (void)state;
    start_ranks(2, 2);
    berth_engine *engine = open_engine();
    size_t before = counted().waits_beside_transfers;
    assert_int_equal(generate(engine, 8, true, &(float){0}), BERTH_OK);
    assert_int_equal(counted().waits_beside_transfers, before);
    berth_close(engine);
}

static void a_lost_rank_ends_the_engine_at_once_and_leaves_nothing_behind(void **state) {
    static const struct {
        const char *call;
        size_t spared;
    } faults[] = {{"cuGraphLaunch", 0}, {"cuGraphLaunch", 3}, {"cuEventQuery", 0},
                  {"cuEventRecord", 1}, {"cuStreamQuery", 0}, {"cuLaunchKernelEx", 0},
                  {"cuMemcpyAsync", 9}};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        start_ranks(2, 2);
        options.rank_timeout_seconds = 3600;
        berth_engine *engine = open_engine();
        fake_set_trouble(TROUBLE_ONCE, faults[i].call, faults[i].spared);
        assert_int_equal(answer(engine), BERTH_RANK_LOST);
        assert_int_equal(berth_wake(engine, 0, &error), BERTH_RANK_LOST);
        assert_non_null(strstr(error.message, "a planned failure"));
        berth_close(engine);
        assert_int_equal(reset(state), 0);
    }
}

static void a_transfer_that_never_ends_holds_up_the_ranks_only_so_long(void **state) {
    (void)state;
    start_ranks(2, 2);
    options.rank_timeout_seconds = 0.3;
    berth_engine *engine = open_engine();
    fake_set_trouble(TROUBLE_NETWORK_DOWN, NULL, 0);
    assert_int_equal(answer(engine), BERTH_RANK_LOST);
    assert_int_equal(report_of(engine).state, BERTH_STATE_FAILED);
    berth_close(engine);
}

static void a_capture_that_fails_on_one_rank_fails_the_start(void **state) {
    static const char *const calls[] = {"ncclSend", "ncclGroupEnd", "cuGraphUpload"};
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        start_ranks(2, 2);
        fake_set_trouble(TROUBLE_ONCE, calls[i], 3);
        berth_engine *engine = NULL;
        assert_int_equal(berth_open(&options, &engine, &error), BERTH_RANK_LOST);
        assert_non_null(strstr(error.message, "a planned failure"));
        assert_int_equal(reset(state), 0);
    }
}

static berth_status prefill(berth_engine *engine) {
    static const int32_t prompt[LONG_PROMPT];
    berth_sampling rules = {.size = sizeof rules, .max_tokens = 1};
    berth_request *request = NULL;
    TRY(berth_submit(engine, prompt, LONG_PROMPT, &rules, &request, &error));
    berth_reply reply = {.size = sizeof reply};
    berth_request_wait(request, INFINITY);
    berth_request_reply(request, &reply);
    berth_request_close(request);
    return reply.status;
}

/* The host sizes its messages, which go by a second stream. */
static void so_does_one_that_is_lost_in_prefill(void **state) {
    static const char *const calls[] = {"cuStreamQuery", "cuStreamWaitEvent", "ncclRecv",
                                        "ncclGroupEnd"};
    for (size_t i = 0; i < 2 * COUNT_OF(calls); i++) {
        start_ranks(2, 2);
        options.rank_timeout_seconds = 3600;
        options.max_num_seqs = 1;
        options.max_batch_tokens = options.max_total_tokens = 2 * (size_t)LONG_PROMPT;
        berth_engine *engine = open_engine();
        fake_set_trouble(TROUBLE_ONCE, calls[i / 2], i % 2);
        assert_int_equal(prefill(engine), BERTH_RANK_LOST);
        berth_close(engine);
        assert_int_equal(reset(state), 0);
    }
}

#define TEST(name) cmocka_unit_test_teardown(name, reset)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(graphs_outlive_sleep_reloads_and_moves),
        TEST(a_step_is_one_graph_and_one_wait_and_its_logits_stay),
        TEST(a_step_is_queued_while_the_one_before_it_runs),
#ifdef ON_ROCM
        TEST(each_chip_gets_its_own_code),
        TEST(a_mapping_that_failed_in_silence_is_noticed),
        TEST(a_sleep_leaves_no_mapping_for_the_cpu),
        TEST(an_engine_takes_the_callers_gpu_and_changes_nobodys),
#else
        TEST(every_card_since_ampere_answers_and_only_a_newer_one_needs_the_ptx),
#endif
        TEST(a_card_or_a_driver_that_is_too_old_is_named),
        TEST(any_call_may_fail_once),
        TEST(every_call_may_fail_from_some_point_on),
        TEST(a_start_without_memory_says_so),
        TEST(a_wake_without_memory_keeps_the_weights_on_the_host),
        TEST(ranks_use_nccl_if_all_can_and_give_the_same_bits_either_way),
        TEST(a_step_on_four_ranks_is_one_graph_and_one_wait_on_each),
        TEST(no_wait_beside_a_steps_transfers_lacks_a_time_limit),
        TEST(a_lost_rank_ends_the_engine_at_once_and_leaves_nothing_behind),
        TEST(so_does_one_that_is_lost_in_prefill),
        TEST(a_transfer_that_never_ends_holds_up_the_ranks_only_so_long),
        TEST(a_capture_that_fails_on_one_rank_fails_the_start),
    };
    return cmocka_run_group_tests(tests, prepare, clean_up);
}
