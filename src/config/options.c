#include "config/options.h"

#include <math.h>
#include <string.h>

#include "balance/placement.h"
#include "base/error.h"
#include "base/link.h"
#include "base/parse.h"
#include "base/sizes.h"
#include "base/system.h"
#include "model/config.h"

enum {
    MAX_THREADS = 1024,
    MAX_BATCH = 65536,
    MAX_TOTAL_TOKENS = 1 << 30,
    MAX_REDUNDANT = MAX_SLOTS - MAX_EXPERTS
};

/* A choice is stored as its position, so the words follow the order of these enums. */
_Static_assert(BERTH_CPU == 1 && BERTH_CUDA == 2 && BERTH_ROCM == 3, "the order of --device");
_Static_assert(BERTH_BFLOAT16 == 1 && BERTH_FLOAT16 == 2 && BERTH_FLOAT32 == 3,
               "the order of DTYPE");
_Static_assert(BERTH_QUANTIZE_INT8 == 1 && BERTH_QUANTIZE_INT4 == 2, "the order of --quantization");
_Static_assert(BERTH_SPECULATION_NONE == 1 && BERTH_SPECULATION_SUFFIX == 2, "the order of method");
_Static_assert(BERTH_MAX_DRAFT_TOKENS == 15, "the help of --speculative-config");
_Static_assert(DEFAULT_RANK_TIMEOUT == 30, "the help of --rank-timeout");

/* clang-format off */
static const struct synonym dtype_synonyms[] = {
    {"half|fp16", "float16"}, {"bf16", "bfloat16"}, {"float|fp32", "float32"}, {0}};
static const struct synonym format_synonyms[] = {
    {"hf|safetensors|fastsafetensors|instanttensor|runai_streamer", "auto"}, {0}};
/* These say how the checkpoint is stored, which Berth finds out. api/args.c holds them to it. */
static const struct synonym method_synonyms[] = {
    {"fp8|mxfp4|awq|awq_marlin|gptq|gptq_marlin|moe_wna16|compressed-tensors|modelopt|"
     "modelopt_fp4|modelopt_fp8|w8a8_int8|w8a8_fp8|ascend", "auto"}, {0}};
static const struct synonym source_synonyms[] = {{"model", "auto"}, {"openai", "vllm"}, {0}};

#define FIELD(member) .field = #member, .offset = offsetof(berth_options, member), \
    .bytes = sizeof((berth_options){0}.member)
#define SWITCH(member) OPTION_SWITCH, FIELD(member)
#define SIZE(member, from, to) OPTION_SIZE, FIELD(member), .value = "N", .least = (from), .most = (to)
#define REAL(member, from, to) OPTION_REAL, FIELD(member), .least = (from), .most = (to)
#define CHOICE(member, words) OPTION_CHOICE, FIELD(member), .value = (words)
#define DTYPE(member) CHOICE(member, "auto|bfloat16|float16|float32"), .synonyms = dtype_synonyms
#define ALIAS(...) OPTION_ALIAS, .same_as = {__VA_ARGS__}
#define DEFAULT(number) .fallback = (number), .default_text = #number
#define SERVING .scope = BERTH_SERVING_FLAG
#define NO_FLAG .scope = BERTH_KEYWORD_ONLY
#define UNLISTED .scope = BERTH_UNLISTED_FLAG
#define JSON(member) OPTION_JSON, FIELD(member), .value = "JSON"

/* NOLINTBEGIN(bugprone-sizeof-expression) */
static const option own_options[] = {
    {"--load-format", CHOICE(dummy_weights, "auto|dummy"), .synonyms = format_synonyms,
     .advice = "Berth reads safetensors, as transformers saves them",
     .help = "dummy makes seeded random weights, and reads none"},
    {"--device", CHOICE(device, "auto|cpu|cuda|rocm"),
     .help = "Where the model runs", .default_text = "cpu"},
    {"--kernels", OPTION_TEXT, FIELD(kernels), .value = "NAME",
     .help = "On a CPU: auto (the fastest), portable (the same bits anywhere) or a set's name"},
    {"--threads", SIZE(threads, 1, MAX_THREADS),
     .help = "Threads of a rank", .default_text = "its share of the cores; with a GPU, a few"},
    {"--dtype", DTYPE(dtype),
     .help = "Format of the weights in memory", .default_text = "as stored; on a GPU, bfloat16"},
    {"--quantization", CHOICE(quantization, "auto|int8|int4"), .synonyms = method_synonyms,
     .advice = "a quantized checkpoint needs no flag",
     .help = "Quantize float matrices as they are written", .default_text = "as stored"},
    {"--kv-cache-dtype", DTYPE(kv_dtype), .fallback = BERTH_FLOAT16,
     .advice = "Berth has no quantized KV cache, so leave it out",
     .help = "Format of the KV cache", .default_text = "float16"},
    {"--max-total-tokens", SIZE(max_total_tokens, 1, MAX_TOTAL_TOKENS), .has_units = true,
     .help = "Capacity of the KV cache", .default_text = "up to 2 GiB; on a GPU, what is left"},
    {"--kv-cache-memory-bytes", SIZE(kv_cache_bytes, MIB, INFINITY), .has_units = true,
     .help = "The same in bytes, unless --max-total-tokens is given"},
    {"--max-mamba-cache-size", SIZE(max_mamba_cache_size, 1, 4 * MAX_BATCH),
     .help = "States of recurrent layers, running or cached", .default_text = "to fit the memory"},
    {"--gpu-memory-utilization", REAL(gpu_memory_utilization, 0.001, 1), .value = "F",
     .help = "Share of a GPU to take; KV gets what the weights leave", .default_text = "0.9"},
    {"--mem-fraction-static", ALIAS("--gpu-memory-utilization"), .value = "F",
     .help = "The same as --gpu-memory-utilization"},
    {"--max-model-len", SIZE(max_model_len, 1, INFINITY), .has_units = true, .harmless = "-1|auto",
     .help = "Longest sequence", .default_text = "the model's, if the KV cache holds it"},
    {"--max-num-seqs", SIZE(max_num_seqs, 1, MAX_BATCH), DEFAULT(256),
     .help = "Sequences in a step"},
    {"--max-num-batched-tokens", SIZE(max_batch_tokens, 1, MAX_BATCH), .fallback = 512,
     .has_units = true, .harmless = "-1", .is_capped = true,
     .help = "Tokens in a step, and so in a prefill's chunk", .default_text = "512; on a GPU, 4096"},
    {"--no-enable-prefix-caching", SWITCH(no_prefix_cache),
     .help = "Never reuse the KV of an earlier request"},
    {"--enable-prefix-caching", SWITCH(no_prefix_cache), .inverted = true, UNLISTED},
    {"--frozen-tensors", OPTION_TEXTS, FIELD(frozen_tensors), .value = "GLOB...",
     .help = "Tensors that an update may leave out, and that a deep sleep keeps"},
    {"--ignore-tensors", OPTION_TEXTS, FIELD(ignore_tensors), .value = "GLOB...",
     .help = "Tensors that the model does not use, to skip in every load and update"},
    {"--max-queued-requests", SIZE(max_requests, 1, INFINITY), .fallback = 4096, SERVING,
     .help = "Prompts running or waiting", .default_text = "16384 in a server, else 4096"},
    {"--update-timeout", REAL(update_idle_seconds, 0.001, INFINITY), DEFAULT(300), SERVING,
     .value = "SECONDS", .help = "For an open update that gets no weights"},

    /* Speculative decoding */
    {"--speculative-config", OPTION_OBJECT, .value = "JSON", .is_open = true,
     .help = "method (suffix, or none), num_speculative_tokens (15)"},
    {"--speculative-config.method", CHOICE(speculation, "auto|none|suffix"), NO_FLAG,
     .fallback = BERTH_SPECULATION_SUFFIX, .is_open = true, .advice = other_speculation},
    {"--speculative-config.num_speculative_tokens",
     SIZE(speculative_tokens, 1, BERTH_MAX_DRAFT_TOKENS), .fallback = BERTH_MAX_DRAFT_TOKENS,
     .is_capped = true, NO_FLAG},
    {"--speculative-config.suffix_decoding_min_token_prob", REAL(draft_min_chance, 0, 1), NO_FLAG,
     .value = "F"},
    {"--speculative-config.model", OPTION_IGNORED, NO_FLAG, .advice = other_speculation},

    /* In place of what the model's files say */
    {"--hf-overrides", JSON(hf_overrides),
     .help = "Keys that replace those of config.json"},
    {"--rope-scaling", ALIAS("--hf-overrides.rope_scaling"), .value = "JSON",
     .help = "Sets rope_scaling, such as YaRN's for a longer context"},
    {"--generation-config", OPTION_TEXT, FIELD(generation_config), .value = "auto|vllm|FOLDER",
     .synonyms = source_synonyms, .default_text = "auto, the model's",
     .help = "Whose generation_config.json gives default sampling; vllm for none"},
    {"--override-generation-config", JSON(override_generation_config),
     .help = "Default sampling that wins over that file, and max_new_tokens"},

    /* Ranks, which are counted as vLLM and SGLang count their GPUs */
    {"--tensor-parallel-size", SIZE(tensor_parallel_size, 1, BERTH_MAX_RANKS),
     .help = "Or --tp: ranks in this process, each with a GPU or a share of the cores",
     .default_text = "1"},
    {"--data-parallel-size", SIZE(data_parallel_size, 1, BERTH_MAX_RANKS),
     .help = "Or --dp: multiplies those ranks", .default_text = "1"},
    {"--enable-dp-attention", OPTION_SWITCH,
     .help = "As in SGLang: --dp divides the ranks of --tp, and adds none"},
    {"--data-parallel-size-local", OPTION_TEXT, .value = "N", UNLISTED},

    /* Expert parallel load balancing (EPLB) */
    {"--enable-eplb", OPTION_SWITCH,
     .help = "Rebalance the experts over the ranks every step_interval steps"},
    {"--eplb-config", OPTION_OBJECT, .value = "JSON",
     .help = "window_size (1000), step_interval (3000), num_redundant_experts (0)"},
    {"--eplb-config.window_size", SIZE(window_steps, 1, INT32_MAX), DEFAULT(1000), NO_FLAG},
    {"--eplb-config.step_interval", SIZE(rebalance_steps, 1, INT32_MAX), NO_FLAG},
    {"--eplb-config.num_redundant_experts", SIZE(redundant_experts, 0, MAX_REDUNDANT), NO_FLAG},
    {"--eplb-config.communicator", OPTION_IGNORED, NO_FLAG},
    {"--eplb-config.log_balancedness", OPTION_IGNORED, NO_FLAG},
    {"--eplb-config.log_balancedness_interval", OPTION_IGNORED, NO_FLAG},
    {"--eplb-config.policy", OPTION_IGNORED, NO_FLAG},
    {"--eplb-config.use_async", OPTION_IGNORED, NO_FLAG},
    {"--ep-num-redundant-experts", ALIAS("--eplb-config.num_redundant_experts"), .value = "N",
     .help = "Sets num_redundant_experts: extra expert slots in each layer"},
    /* SGLang plans for the steps since its last rebalance. */
    {"--eplb-rebalance-num-iterations",
     ALIAS("--eplb-config.step_interval", "--eplb-config.window_size"), .value = "N",
     .help = "Sets step_interval and window_size"},
    {"--init-expert-location", OPTION_TEXT, .value = "FILE",
     .help = "A placement of the experts to start with, or a load to plan one for"},
    {"--rank-timeout", REAL(rank_timeout_seconds, 1, INFINITY), .fallback = DEFAULT_RANK_TIMEOUT,
     .value = "SECONDS", .help = "A rank that is silent this long ends the job",
     .default_text = "30"},
};
/* NOLINTEND(bugprone-sizeof-expression) */
/* clang-format on */

size_t option_count(void) {
    return COUNT_OF(own_options) + foreign_option_count;
}

const option *option_at(size_t index) {
    size_t own = COUNT_OF(own_options);
    return index < own ? &own_options[index] : &foreign_options[index - own];
}

bool option_find(const char *name, size_t length, size_t *index) {
    for (*index = 0; *index < option_count(); ++*index) {
        const char *flag = option_at(*index)->name;
        bool as_keyword = name[0] != '-' && flag[1] == '-';
        if (is_spelling_of(flag + (as_keyword ? strlen("--") : 0), name, length))
            return true;
    }
    return false;
}

static bool is_enum(const option *row) {
    return row->kind == OPTION_CHOICE && row->bytes == sizeof(int);
}

static berth_status check_field(const option *row, const void *field, berth_error *error) {
    if (row->kind == OPTION_SIZE && (double)*(const size_t *)field > row->most)
        return fail(error, BERTH_INVALID, "%s is %zu, but can be at most %.0f", row->field,
                    *(const size_t *)field, row->most);
    if (row->kind == OPTION_REAL) {
        double real = *(const double *)field;
        if (!(real >= 0 && real <= row->most))
            return fail(error, BERTH_INVALID, "%s is %g, but must be from 0 to %g", row->field,
                        real, row->most);
    }
    if (is_enum(row)) {
        int choice = *(const int *)field, last = 0;
        for (const char *at = row->value; *at; at++)
            last += *at == '|';
        if (choice < 0 || choice > last)
            return fail(error, BERTH_INVALID, "%s is %d, but must be from 0 to %d (%s)", row->field,
                        choice, last, row->value);
    }
    return BERTH_OK;
}

berth_status options_check(const berth_options *options, berth_error *error) {
    if (!options->model || !options->model[0])
        return fail(error, BERTH_INVALID, "model must name a folder");
    for (const option *row = own_options; row < own_options + COUNT_OF(own_options); row++)
        if (row->field)
            TRY(check_field(row, (const char *)options + row->offset, error));
    return BERTH_OK;
}

berth_status options_count_ranks(const berth_options *options, berth_ranks *peers, size_t *local,
                                 berth_error *error) {
    size_t tensor = options->tensor_parallel_size, data = options->data_parallel_size;
    size_t count = size_max(tensor, 1) * size_max(data, 1);
    *local = 1;
    if (tensor + data == 0 || count == peers->count)
        return BERTH_OK;
    if (peers->count > 1)
        return fail(error, BERTH_INVALID,
                    "the job has %zu ranks, but tensor_parallel_size and data_parallel_size ask "
                    "for %zu; a job's processes have one rank each, so leave those out",
                    peers->count, count);
    if (count > BERTH_MAX_RANKS)
        return fail(error, BERTH_INVALID,
                    "tensor_parallel_size times data_parallel_size is %zu, but can be at most %d",
                    count, BERTH_MAX_RANKS);
    *peers = (berth_ranks){
        .size = sizeof *peers, .count = count, .on_this_host = count, .on_its_cores = count};
    *local = count;
    return BERTH_OK;
}

static void fill_field(const option *row, void *field) {
    if (row->kind == OPTION_SIZE && *(size_t *)field == 0)
        *(size_t *)field = (size_t)row->fallback;
    else if (row->kind == OPTION_REAL && *(double *)field == 0)
        *(double *)field = row->fallback;
    else if (is_enum(row) && *(int *)field == 0)
        *(int *)field = (int)row->fallback;
}

berth_status options_fill_defaults(berth_options *options, const berth_ranks *peers,
                                   berth_error *error) {
    for (const option *row = own_options; row < own_options + COUNT_OF(own_options); row++)
        if (row->field)
            fill_field(row, (char *)options + row->offset);
    if (options->threads == 0)
        options->threads = size_min(size_max(usable_cores() / peers->on_its_cores, 1), MAX_THREADS);
    options->max_num_seqs = size_min(options->max_num_seqs, options->max_batch_tokens);
    size_t most =
        MAX_REDUNDANT - (peers->count - 1); /* the slots are rounded up to fill each rank */
    if (options->redundant_experts > most)
        return fail(error, BERTH_INVALID, "redundant_experts is %zu, but can be at most %zu",
                    options->redundant_experts, most);
    return BERTH_OK;
}
