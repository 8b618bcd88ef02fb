/* berth inspect: what an engine would be, from config.json alone. */
#include <stdio.h>

#include "app/cli/command.h"
#include "app/cli/launch.h"
#include "app/common/output.h"
#include "base/error.h"
#include "base/floats.h"
#include "base/sizes.h"

typedef struct inspect_settings {
    launch engine;
    berth_ranks ranks; /* only their counts */
    bool json;
} inspect_settings;

static size_t total_bytes(const berth_info *info) {
    return size_add(info->weights_bytes, size_add(info->kv_bytes, info->scratch_bytes));
}

/* As if all the ranks ran on this host. What is available of a GPU is already one rank's share. */
static size_t sharers(const berth_info *info) {
    return info->device == BERTH_CPU ? info->ranks : 1;
}

static size_t job_bytes(const berth_info *info) {
    return size_multiply(total_bytes(info), sharers(info));
}

static bool fits(const berth_info *info) {
    return job_bytes(info) <= info->available_bytes;
}

static void print_info(const berth_info *info) {
    printf("supported   yes, as %s, on %s kernels\n", info->family, info->kernels);
    printf("shape       %zu layer%s, hidden size %zu, vocabulary %zu\n", info->layers,
           info->layers == 1 ? "" : "s", info->hidden_size, info->vocabulary);
    if (info->experts)
        printf("experts     %zu a layer in %zu slots, %zu for each token\n", info->experts,
               info->expert_slots, info->experts_per_token);
    else
        printf("experts     none: the model is dense\n");
    printf("parameters  %s, of which %s are active\n", in_words(info->parameters).text,
           in_words(info->active_parameters).text);
    printf("context     %zu tokens, of the model's %zu\n", info->max_model_len,
           info->trained_model_len);
    if (info->ranks > 1)
        printf("ranks       %zu, each with %s: %zu slots of a layer, and the memory below\n",
               info->ranks, in_bytes(total_bytes(info)).text, info->expert_slots / info->ranks);
    printf("weights     %s in %s\n", in_bytes(info->weights_bytes).text, weights_format(info));
    size_t states = size_min(size_multiply(info->state_slots, info->state_bytes), info->kv_bytes);
    printf("KV cache    %s in %s, for %zu tokens\n", in_bytes(info->kv_bytes - states).text,
           dtype_name(info->kv_dtype), info->max_total_tokens);
    if (states > 0)
        printf("states      %s in float32, for %zu sequences and snapshots of %s\n",
               in_bytes(states).text, info->state_slots, in_bytes(info->state_bytes).text);
    printf("scratch     %s, for steps of %zu tokens and %zu sequences\n",
           in_bytes(info->scratch_bytes).text, info->max_batch_tokens, info->max_num_seqs);
    printf("fits here   %s: %s %s, and %s is available\n", fits(info) ? "yes" : "no",
           sharers(info) > 1 ? "together they need" : "it needs", in_bytes(job_bytes(info)).text,
           in_bytes(info->available_bytes).text);
}

static void put_info(json_object *reply, const berth_info *info) {
    put_size(reply, "total_bytes", total_bytes(info));
    put_size(reply, "available_bytes", info->available_bytes);
    put_boolean(reply, "fits", fits(info));
    put_size(reply, "layers", info->layers);
    put_size(reply, "hidden_size", info->hidden_size);
    put_size(reply, "vocabulary", info->vocabulary);
    put_size(reply, "experts", info->experts);
    put_size(reply, "expert_slots", info->expert_slots);
    put_size(reply, "expert_bytes", info->expert_bytes);
    put_size(reply, "experts_per_token", info->experts_per_token);
    put_size(reply, "parameters", info->parameters);
    put_size(reply, "active_parameters", info->active_parameters);
    put_size(reply, "trained_model_len", info->trained_model_len);
    put_size(reply, "max_model_len", info->max_model_len);
    put_size(reply, "max_total_tokens", info->max_total_tokens);
    put_size(reply, "state_bytes", info->state_bytes);
    put_size(reply, "max_mamba_cache_size", info->state_slots);
    put_size(reply, "window_size", info->window_steps);
    put_size(reply, "step_interval", info->rebalance_steps);
    put_size(reply, "max_num_seqs", info->max_num_seqs);
    put_size(reply, "max_num_batched_tokens", info->max_batch_tokens);
}

/* That a model is not supported is a result, and is reported. Other failures, such as the
 * network's, are errors. */
static berth_status report(launch *engine, const char *model, json_object *reply,
                           berth_error *error) {
    berth_info info = {.size = sizeof info};
    berth_status status = launch_resolve(engine, model, HUB_CONFIG, error);
    bool has_verdict = status == BERTH_UNSUPPORTED;
    if (status == BERTH_OK) {
        status = berth_inspect(&engine->options, &info, error);
        has_verdict =
            status == BERTH_OK || status == BERTH_UNSUPPORTED || status == BERTH_NOT_FOUND;
    }
    if (!has_verdict)
        return status;
    put_boolean(reply, "supported", status == BERTH_OK);
    if (status != BERTH_OK) {
        put_text(reply, "reason", error->message);
        if (!reply)
            puts("supported   no");
    } else if (reply) {
        launch_describe(engine, &info, reply);
        put_info(reply, &info);
    } else {
        print_info(&info);
    }
    TRY(reply_print(reply, error));
    return status;
}

static berth_status inspect(const char *model, void *parsed, berth_error *error) {
    inspect_settings *settings = parsed;
    json_object *reply = NULL;
    berth_ranks *ranks = &settings->ranks;
    if (ranks->count) {
        ranks->on_this_host = ranks->on_its_cores = ranks->count;
        settings->engine.options.ranks = ranks;
    }
    TRY(reply_start(settings->json, model, &reply, error));
    berth_status status = report(&settings->engine, model, reply, error);
    json_object_put(reply);
    return status;
}

/* clang-format off */
static const flag inspect_flags[] = {
    {.name = "--ranks", .value = "N", .parse = parse_size,
     .offset = offsetof(inspect_settings, ranks.count), .least = 1, .most = BERTH_MAX_RANKS,
     .help = "Describe one of this many ranks (default: those of --tp or mpirun)"},
    {.name = "--json", .parse = parse_switch, .offset = offsetof(inspect_settings, json),
     .help = "Print one JSON object"},
    {0},
};
/* clang-format on */

const command inspect_command = {
    .name = "inspect",
    .operand = "MODEL",
    .summary = "Says whether a model is supported, and what memory it takes",
    .details = "It needs only config.json, and downloads no weights.",
    .groups = (const flag_group[]){{"Flags", inspect_flags, 0},
                                   {"Engine", engine_flags, offsetof(inspect_settings, engine)},
                                   {0}},
    .defaults = &(const inspect_settings){.ranks.size = sizeof(berth_ranks)},
    .settings_size = sizeof(inspect_settings),
    .run = inspect,
};
