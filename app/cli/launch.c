#include "app/cli/launch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "app/cli/mpirun.h"
#include "app/common/output.h"
#include "app/common/sampling.h"
#include "base/buffer.h"
#include "base/error.h"
#include "base/floats.h"

static berth_status open_args(launch *self, berth_error *error) {
    self->options.size = sizeof self->options;
    return self->args ? BERTH_OK : berth_args_open(&self->options, &self->args, error);
}

static void close_args(void *field) {
    berth_args_close(((launch *)field)->args);
}

static berth_status parse_option(const flag *self, const char *text, void *field,
                                 berth_error *error) {
    launch *settings = field;
    if (!self->value)
        TRY(parse_switch(self, text, &(bool){false}, error));
    TRY(open_args(settings, error));
    return berth_args_set(settings->args, self->name, text ? text : "true", error);
}

static bool option_as_flag(berth_option_scope scope, size_t index, flag *made) {
    berth_option option = {.size = sizeof option};
    if (!berth_option_describe(index, &option))
        return false;
    *made = option.scope != scope ? (flag){.name = ""}
                                  : (flag){.name = option.name,
                                           .value = option.value,
                                           .parse = parse_option,
                                           .offset = made->offset,
                                           .help = option.help,
                                           .many = option.is_list,
                                           .default_text = option.default_text,
                                           .has_forms = true};
    return true;
}

static bool generate_engine_flag(size_t index, flag *made) {
    return option_as_flag(BERTH_ENGINE_FLAG, index, made);
}

static bool generate_unlisted_flag(size_t index, flag *made) {
    return option_as_flag(BERTH_UNLISTED_FLAG, index, made);
}

bool generate_serving_flag(size_t index, flag *made) {
    return option_as_flag(BERTH_SERVING_FLAG, index, made);
}

/* The Hub's client takes its settings from the environment, as huggingface_hub does. */
static berth_status set_variable(const char *variable, const flag *self, const char *text,
                                 berth_error *error) {
    TRY(parse_text(self, text, &(const char *){NULL}, error));
    return setenv(variable, text, true) == 0 ? BERTH_OK : fail_memory(error, self->name);
}

static berth_status parse_download_dir(const flag *self, const char *text, void *field,
                                       berth_error *error) {
    (void)field;
    return set_variable("HF_HUB_CACHE", self, text, error);
}

static berth_status parse_hf_token(const flag *self, const char *text, void *field,
                                   berth_error *error) {
    (void)field;
    return set_variable("HF_TOKEN", self, text, error);
}

static berth_status check_tokenizer(const void *field, const char *model, berth_error *error) {
    const char *tokenizer = *(const char *const *)field;
    if (!tokenizer || strcmp(tokenizer, model) == 0)
        return BERTH_OK;
    return fail(error, BERTH_UNSUPPORTED,
                "--tokenizer is %.200s, but Berth reads the model's own; copy its files into the "
                "model's folder",
                tokenizer);
}

/* clang-format off */
const flag engine_flags[] = {
    {.name = "--model", .alias = "--model-path", .value = "MODEL", .is_operand = true},
    {.name = "--tokenizer", .alias = "--tokenizer-path", .value = "MODEL", .parse = parse_text,
     .offset = offsetof(launch, tokenizer), .check = check_tokenizer},
    {.name = "--download-dir", .value = "FOLDER", .parse = parse_download_dir,
     .help = "The cache of Hub models, in place of HF_HUB_CACHE"},
    {.name = "--hf-token", .value = "TOKEN", .parse = parse_hf_token,
     .help = "For the Hub, in place of HF_TOKEN"},
    {.name = "--revision", .value = "REV", .parse = parse_text,
     .offset = offsetof(launch, revision),
     .help = "Branch, tag or commit of a Hub model (default: main)"},
    {.generate = generate_engine_flag, .release = close_args},
    {.generate = generate_unlisted_flag},
    {0},
};
/* clang-format on */

static const char *network_name(const berth_info *info) {
    return info->device == BERTH_ROCM ? "RCCL" : "NCCL";
}

/* A model that can't be run is refused from its config, before its weights are downloaded. */
static berth_status refuse_unsupported(const void *options, berth_error *error) {
    berth_info info = {.size = sizeof info};
    return berth_inspect(options, &info, error) == BERTH_UNSUPPORTED ? BERTH_UNSUPPORTED : BERTH_OK;
}

berth_status launch_resolve(launch *self, const char *model, hub_files files, berth_error *error) {
    const char *warning = NULL;
    if (files != HUB_CONFIG)
        TRY(mpirun_check_launcher(error));
    TRY(open_args(self, error));
    TRY(berth_args_finish(self->args, &warning, error));
    if (warning)
        notice("%s", warning);
    for (size_t i = 0; berth_args_note(self->args, i); i++)
        notice("%s", berth_args_note(self->args, i));
    self->options.model = self->folder;
    if (!self->options.ranks)
        self->options.ranks = mpirun_ranks();
    if (self->options.dummy_weights && files == HUB_EVERYTHING)
        files = HUB_WITHOUT_WEIGHTS;
    hub_query query = {model, self->revision, files,
                       files == HUB_CONFIG ? NULL : refuse_unsupported, &self->options};
    TRY(hub_resolve(query, self->folder, error));
    return berth_args_place_experts(self->args, error);
}

berth_status launch_open(const launch *self, berth_engine **engine, berth_info *info,
                         berth_error *error) {
    mpirun_check_binding(self->options.threads);
    TRY(berth_open(&self->options, engine, error));
    *info = (berth_info){.size = sizeof *info};
    berth_get_info(*engine, info);
    if (self->options.max_model_len == 0 && info->max_model_len < info->trained_model_len)
        notice("the longest sequence is lowered from %zu to %zu tokens to fit the KV cache "
               "(--max-total-tokens)",
               info->trained_model_len, info->max_model_len);
    if (info->max_num_seqs < info->asked_num_seqs)
        notice("--max-num-seqs is lowered from %zu to %zu to fit the recurrent states "
               "(--max-mamba-cache-size)",
               info->asked_num_seqs, info->max_num_seqs);
    if (info->device != BERTH_CPU && strcmp(info->transport, "exchange") == 0)
        notice("tokens go between the ranks through the host's memory, which is slow: either some "
               "share a GPU, or %s could not be started",
               network_name(info));
    if (info->skipped_tensors > 0)
        notice("skipping %zu tensors of a vision tower, draft layers or a value head%s",
               info->skipped_tensors,
               self->options.ignore_tensor_count > 0 ? ", or named by --ignore-tensors" : "");
    if (info->stored_dtype && !self->options.dtype)
        notice("the checkpoint's %s weights are served as %s", dtype_name(info->stored_dtype),
               dtype_name(info->dtype));
    return BERTH_OK;
}

void launch_announce_sampling(const launch *self, const berth_info *info) {
    buffer values = {0};
    berth_sampling_field field;
    for (size_t i = 0; sampling_field_at(i, &field); i++) {
        double value = sampling_suggestion(&field, info, field.fallback);
        if (value != field.fallback)
            buffer_format(&values, ", %s %.10g", field.name, value);
    }
    if (info->max_new_tokens)
        buffer_format(&values, ", max_new_tokens %zu", info->max_new_tokens);
    if (values.data)
        notice("default sampling is %s%s", values.data + strlen(", "),
               self->options.override_generation_config
                   ? ", with --override-generation-config"
                   : ", from generation_config.json; --generation-config vllm turns that off");
    buffer_free(&values);
}

bool is_quantized(const berth_info *info) {
    return strcmp(info->quantization, "none") != 0;
}

const char *weights_format(const berth_info *info) {
    return is_quantized(info) ? info->quantization : dtype_name(info->dtype);
}

/* Whatever the flags called it, no matrix is split. */
static void print_split(const berth_info *info) {
    bool has_network = strcmp(info->transport, "nccl") == 0;
    printf("%zu ranks%s%s%s with data-parallel attention, each with ", info->ranks,
           info->local_ranks > 1 ? " in one process" : "", has_network ? " over " : "",
           has_network ? network_name(info) : "");
    if (info->experts)
        printf("%zu of a layer's %zu expert slots and all else: ", info->expert_slots / info->ranks,
               info->expert_slots);
    else
        printf("the whole model: ");
}

void launch_describe(const launch *self, const berth_info *info, json_object *reply) {
    if (!reply) {
        printf("%s, ", info->family);
        if (info->ranks > 1)
            print_split(info);
        printf("%s of %s%s weights on the %s, %s kernels, %zu thread%s\n",
               in_bytes(info->weights_bytes).text, self->options.dummy_weights ? "dummy " : "",
               weights_format(info), info->device == BERTH_CPU ? "CPU" : "GPU", info->kernels,
               info->threads, info->threads == 1 ? "" : "s");
    }
    put_text(reply, "family", info->family);
    put_text(reply, "dtype", dtype_name(info->dtype));
    put_text(reply, "quantization", info->quantization);
    put_text(reply, "kv_cache_dtype", dtype_name(info->kv_dtype));
    put_boolean(reply, "dummy_weights", self->options.dummy_weights);
    put_text(reply, "device",
             info->device == BERTH_CPU    ? "cpu"
             : info->device == BERTH_CUDA ? "cuda"
                                          : "rocm");
    put_text(reply, "kernels", info->kernels);
    put_size(reply, "ranks", info->ranks);
    put_size(reply, "local_ranks", info->local_ranks);
    put_text(reply, "transport", info->transport);
    put_size(reply, "threads", info->threads);
    put_size(reply, "weights_bytes", info->weights_bytes);
    put_size(reply, "kv_bytes", info->kv_bytes);
    put_size(reply, "scratch_bytes", info->scratch_bytes);
}
