#include "app/launch.h"

#include <stdio.h>
#include <string.h>

#include "app/output.h"
#include "base/error.h"
#include "base/floats.h"

/* parse_choice stores a word's position, so the words below follow the order of these enums. */
_Static_assert(BERTH_CPU == 1 && BERTH_CUDA == 2, "the order of --device");
_Static_assert(BERTH_BFLOAT16 == 1 && BERTH_FLOAT16 == 2 && BERTH_FLOAT32 == 3,
               "the order of DTYPES");
_Static_assert(BERTH_QUANTIZE_INT8 == 1 && BERTH_QUANTIZE_INT4 == 2, "the order of --quantization");
#define DTYPES "auto|bfloat16|float16|float32"

static berth_status parse_eplb_config(const flag *self, const char *text, void *field,
                                      berth_error *error) {
    static const char known[] = "num_redundant_experts";
    launch *settings = field;
    json_object *config = NULL;
    TRY(json_load_text(text, strlen(text), self->name, &config, error));
    json_reader reader = {.source = self->name, .error = error};
    struct json_object_iter member;
    json_object_object_foreachC(config, member) {
        if (strcmp(member.key, known) != 0)
            reader_fail(&reader, BERTH_INVALID, "found the key %s, but expected only %s",
                        member.key, known);
    }
    settings->options.redundant_experts =
        (size_t)reader_integer(&reader, config, known, 0, 0, UINT16_MAX);
    settings->has_redundant_experts = json_member(config, known) != NULL;
    json_object_put(config);
    return reader.status;
}

/* clang-format off */
#define OPTION(name) offsetof(launch, options.name)
const flag engine_flags[] = {
    {.name = "--revision", .value = "REV", .parse = parse_text,
     .offset = offsetof(launch, revision),
     .help = "Branch, tag or commit of a Hub model (default: main)"},
    {.name = "--load-format", .value = "auto|dummy", .parse = parse_choice,
     .offset = offsetof(launch, load_format),
     .help = "dummy makes seeded random weights, and reads none"},
    {.name = "--device", .value = "auto|cpu|cuda", .parse = parse_choice, .offset = OPTION(device),
     .help = "Where the model runs"},
    {.name = "--kernels", .value = "NAME", .parse = parse_text, .offset = OPTION(kernels),
     .help = "avx512, avx2, neon or reference (default: the fastest here)"},
    {.name = "--threads", .value = "N", .parse = parse_size, .offset = OPTION(threads),
     .least = 1, .most = 1024,
     .help = "Compute threads (default: the cores that this process may use)"},
    {.name = "--dtype", .value = DTYPES, .parse = parse_choice, .offset = OPTION(dtype),
     .help = "Format of the weights in memory (default: as stored)"},
    {.name = "--quantization", .value = "auto|int8|int4", .parse = parse_choice,
     .offset = OPTION(quantization),
     .help = "Quantize float matrices as they are written (default: as stored)"},
    {.name = "--kv-cache-dtype", .value = DTYPES, .parse = parse_choice, .offset = OPTION(kv_dtype),
     .help = "Format of the KV cache (default: float16)"},
    {.name = "--max-total-tokens", .value = "N", .parse = parse_size,
     .offset = OPTION(max_total_tokens), .least = 1, .most = INT32_MAX,
     .help = "Capacity of the KV cache (default: up to 2 GiB of it)"},
    {.name = "--max-model-len", .value = "N", .parse = parse_size, .offset = OPTION(max_model_len),
     .least = 1, .most = INT32_MAX,
     .help = "Longest sequence (default: the model's, if the KV cache holds it)"},
    {.name = "--max-num-seqs", .value = "N", .parse = parse_size, .offset = OPTION(max_num_seqs),
     .least = 1, .most = INT32_MAX,
     .help = "Sequences in a step (default: 256)"},
    {.name = "--max-num-batched-tokens", .value = "N", .parse = parse_size,
     .offset = OPTION(max_batch_tokens), .least = 1, .most = INT32_MAX,
     .help = "Tokens in a step, and so in a chunk of a prompt (default: 512)"},
    {.name = "--no-enable-prefix-caching", .parse = parse_switch, .offset = OPTION(no_prefix_cache),
     .help = "Never reuse the KV of an earlier request"},
    {.name = "--eplb-config", .value = "JSON", .parse = parse_eplb_config,
     .help = "{\"num_redundant_experts\": N} adds N expert slots to each layer"},
    {0},
};
/* clang-format on */

berth_status launch_resolve(launch *self, const char *model, hub_files files, berth_error *error) {
    self->options.size = sizeof self->options;
    self->options.model = self->folder;
    self->options.dummy_weights = self->load_format == LOAD_DUMMY;
    if (self->options.dummy_weights && files == HUB_EVERYTHING)
        files = HUB_WITHOUT_WEIGHTS;
    return hub_resolve(model, self->revision, files, self->folder, error);
}

berth_status launch_open(const launch *self, berth_engine **engine, berth_info *info,
                         berth_error *error) {
    TRY(berth_open(&self->options, engine, error));
    *info = (berth_info){.size = sizeof *info};
    berth_get_info(*engine, info);
    if (self->options.max_model_len == 0 && info->max_model_len < info->trained_model_len)
        notice("the longest sequence is lowered from %zu to %zu tokens to fit the KV cache "
               "(--max-total-tokens)",
               info->trained_model_len, info->max_model_len);
    return BERTH_OK;
}

void launch_describe(const launch *self, const berth_info *info, json_object *reply) {
    if (!reply)
        printf("%s, %s of %s%s weights, %s kernels on %zu thread%s\n", info->family,
               in_bytes(info->weights_bytes).text, self->options.dummy_weights ? "dummy " : "",
               dtype_name(info->dtype), info->kernels, info->threads,
               info->threads == 1 ? "" : "s");
    put_text(reply, "family", info->family);
    put_text(reply, "dtype", dtype_name(info->dtype));
    put_text(reply, "kv_cache_dtype", dtype_name(info->kv_dtype));
    put_boolean(reply, "dummy_weights", self->options.dummy_weights);
    put_text(reply, "kernels", info->kernels);
    put_size(reply, "threads", info->threads);
    put_size(reply, "weights_bytes", info->weights_bytes);
    put_size(reply, "kv_bytes", info->kv_bytes);
    put_size(reply, "scratch_bytes", info->scratch_bytes);
}
