/* berth serve: the flags, and the way from them to a running server. */
#include <stdlib.h>
#include <string.h>

#include "app/cli/chat_flags.h"
#include "app/cli/command.h"
#include "app/cli/launch.h"
#include "app/common/output.h"
#include "app/server/server.h"
#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"

#define LARGEST_DOCUMENT (64 * MIB)

typedef struct serve_settings {
    launch engine;
    server_options options;
    service served;
    berth_chat_options template;
    atomic_size_t seeds_drawn;
} serve_settings;

static berth_status parse_logprobs_mode(const flag *self, const char *text, void *field,
                                        berth_error *error) {
    service *served = field;
    int processed = 0;
    TRY(parse_keyword(self, text, &processed, error));
    served->has_logprobs_mode = true;
    served->logprobs_mode = processed ? BERTH_LOGPROBS_PROCESSED : BERTH_LOGPROBS_RAW;
    return BERTH_OK;
}

static berth_status parse_routing_format(const flag *self, const char *text, void *field,
                                         berth_error *error) {
    int compact = 0;
    TRY(parse_keyword(self, text, &compact, error));
    *(bool *)field = compact;
    return BERTH_OK;
}

static berth_status read_transfer_config(const char *name, json_object *config,
                                         transfer_settings *settings, berth_error *error) {
    json_reader reader = {.source = name, .error = error};
    const char *backend = reader_string(&reader, config, "backend", "nccl");
    const char *layout = reader_string(&reader, config, "packed_layout", "chunks");
    json_object_object_foreach(config, key, value) {
        if (value && word_position("backend|packed_layout", key) < 0)
            reader_fail(&reader, BERTH_INVALID,
                        "\"%.60s\" is not a key; it takes backend and packed_layout", key);
    }
    TRY(reader.status);
    int ipc = 0, buckets = 0;
    TRY(text_to_choice("--weight-transfer-config's backend", backend, "nccl|ipc", &ipc, error));
    TRY(text_to_choice("--weight-transfer-config's packed_layout", layout, "chunks|buckets",
                       &buckets, error));
    settings->echoes_ipc = ipc;
    settings->knows_layout = json_member(config, "packed_layout") != NULL;
    settings->packs_buckets = buckets;
    return BERTH_OK;
}

static berth_status parse_transfer_config(const flag *self, const char *text, void *field,
                                          berth_error *error) {
    json_object *config = NULL;
    TRY(json_load_text(text, strlen(text), self->name, &config, error));
    berth_status status = read_transfer_config(self->name, config, field, error);
    json_object_put(config);
    return status;
}

static berth_status parse_max_logprobs(const flag *self, const char *text, void *field,
                                       berth_error *error) {
    if (strcmp(text, "-1") != 0)
        return parse_size(self, text, field, error);
    *(size_t *)field = BERTH_MAX_TOP_LOGPROBS;
    return BERTH_OK;
}

static berth_status parse_name(const flag *self, const char *text, void *field,
                               berth_error *error) {
    service *served = field;
    if (!served->name)
        return parse_text(self, text, &served->name, error);
    if (served->other_name_count == MOST_OTHER_NAMES)
        return fail(error, BERTH_INVALID, "%s takes at most %d names", self->name,
                    MOST_OTHER_NAMES + 1);
    return parse_text(self, text, &served->other_names[served->other_name_count++], error);
}

static berth_status parse_seed(const flag *self, const char *text, void *field,
                               berth_error *error) {
    serve_settings *settings = field;
    if (!read_digits(text, strlen(text), &settings->served.seed))
        return fail(error, BERTH_INVALID, "%s is \"%s\", but must be a whole number below 2^64",
                    self->name, text);
    settings->served.seeds_drawn = &settings->seeds_drawn;
    return BERTH_OK;
}

static berth_status parse_control_network(const flag *self, const char *text, void *field,
                                          berth_error *error) {
    server_options *options = field;
    if (options->control_network_count == MOST_CONTROL_NETWORKS)
        return fail(error, BERTH_INVALID, "%s takes at most %d networks", self->name,
                    MOST_CONTROL_NETWORKS);
    if (!network_parse(text, &options->control_networks[options->control_network_count++]))
        return fail(error, BERTH_INVALID,
                    "%s has \"%s\", but takes addresses, and networks such as 10.0.0.0/8",
                    self->name, text);
    return BERTH_OK;
}

/* Other users of the machine can read a command line, but not an environment. */
static berth_status find_key(const char **key, const char *variable, berth_error *error) {
    if (!*key)
        *key = getenv(variable);
    if (*key && !**key)
        return fail(error, BERTH_INVALID, "%s is empty; unset it to serve without that key",
                    variable);
    return BERTH_OK;
}

static void warn_if_exposed(const server_options *options, const listener *port) {
    if (port->loopback || options->key)
        return;
    notice("warning: there is no --api-key, so anyone who can reach %s can generate", port->url);
    if (!options->admin_key && options->control_network_count == 0)
        notice("only this host may change state or read weights; a trainer on another needs "
               "--admin-api-key or --allow-control-from");
}

static berth_status read_architecture(serve_settings *self, json_object **config,
                                      berth_error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, self->engine.folder, "config.json", error));
    TRY(json_load_file(path, LARGEST_DOCUMENT, config, error));
    json_object *names = json_member(*config, "architectures");
    if (json_length(names) > 0)
        self->served.architecture = json_object_get_string(json_object_array_get_idx(names, 0));
    return BERTH_OK;
}

/* Room for the largest request that the other limits allow, and more beside a large KV cache, since
 * the results of running requests grow with their tokens. */
static size_t usual_budget(const service *served) {
    size_t for_cache = served->info.ranks * served->info.kv_bytes / 8;
    return size_max(size_max(GIB, 32 * served->limits.body_bytes), for_cache);
}

/* What `serve` releases, however far it got. */
typedef struct resources {
    listener port;
    json_object *config;
    berth_chat *chat;
} resources;

static berth_status open_and_run(serve_settings *self, resources *held, berth_error *error) {
    service *served = &self->served;
    TRY(find_key(&self->options.key, "BERTH_API_KEY", error));
    TRY(find_key(&self->options.admin_key, "BERTH_ADMIN_API_KEY", error));
    served->transfer.python = getenv("BERTH_PYTHON");
    TRY(listener_open(&held->port, &self->options, error));
    warn_if_exposed(&self->options, &held->port);
    TRY(launch_resolve(&self->engine, served->model, HUB_EVERYTHING, error));
    /* First, so that a mistake in a flag does not wait for the weights. */
    TRY(berth_chat_open_with(self->engine.folder, &self->template, &held->chat, error));
    TRY(launch_open(&self->engine, &served->engine, &served->info, error));
    TRY(read_architecture(self, &held->config, error));
    if (served->limits.memory_bytes == 0)
        served->limits.memory_bytes = usual_budget(served);
    served->transfer.seconds = self->engine.options.update_idle_seconds;
    served->folder = self->engine.folder;
    served->tokenizer = berth_get_tokenizer(served->engine);
    served->chat = served->tokenizer ? held->chat : NULL;
    launch_announce_sampling(&self->engine, &served->info);
    launch_describe(&self->engine, &served->info, NULL);
    return server_run(served, &self->options, &held->port, error);
}

static berth_status serve(const char *model, void *parsed, berth_error *error) {
    serve_settings *self = parsed;
    self->served.model = model;
    if (!self->served.name)
        self->served.name = model;
    self->served.limits.queued = self->engine.options.max_requests;
    resources held = {.port.socket = -1};
    berth_status status = open_and_run(self, &held, error);
    listener_close(&held.port);
    json_object_put(held.config);
    berth_chat_close(held.chat);
    berth_close(self->served.engine);
    return status;
}

/* clang-format off */
#define AT(field) .offset = offsetof(serve_settings, field)
static const flag server_flags[] = {
    {.name = "--host", .value = "ADDRESS", .parse = parse_text, AT(options.host),
     .help = "Where to listen (default: 127.0.0.1)"},
    {.name = "--port", .value = "N", .parse = parse_size, AT(options.port), .most = UINT16_MAX,
     .help = "0 takes a free one (default: 8000)"},
    {.name = "--api-key", .value = "KEY", .parse = parse_text, AT(options.key),
     .help = "For every route but /health, /ping, /ready and / (or BERTH_API_KEY)"},
    {.name = "--admin-api-key", .value = "KEY", .parse = parse_text, AT(options.admin_key),
     .help = "For changing state or reading weights (or BERTH_ADMIN_API_KEY)"},
    {.name = "--allow-control-from", .value = "CIDR...", .parse = parse_control_network,
     AT(options), .many = true,
     .help = "Who may do those without a key (default: loopback alone)"},
    {.name = "--trust-request-chat-template", .parse = parse_switch, AT(served.trusts_templates),
     .help = "Run a request's own chat_template"},
    {.name = "--served-model-name", .value = "NAME...", .parse = parse_name, AT(served),
     .many = true, .yields_to_operand = true,
     .help = "What clients call the model; replies give the first (default: MODEL)"},
    {.name = "--seed", .value = "N", .parse = parse_seed,
     .help = "Seeds the requests that have none, in the order of their arrival"},
    {.name = "--random-seed", .value = "N", .parse = parse_seed},
    {.name = "--return-tokens-as-token-ids", .parse = parse_switch, AT(served.tokens_as_ids),
     .help = "On OpenAI's routes, logprobs name tokens by id unless a request says otherwise"},
    {.name = "--logprobs-mode", .value = "raw_logprobs|processed_logprobs",
     .parse = parse_logprobs_mode, AT(served),
     .help = "For every route (default: as the route's own engine has it)"},
    {.name = "--disable-access-log", .parse = parse_switch, AT(options.quiet),
     .help = "Log only the requests that fail, and changes of state"},
    {.name = "--disable-uvicorn-access-log", .parse = parse_switch, AT(options.quiet)},
    {.name = "--enable-sleep-mode", .parse = parse_switch, AT(served.sleep_mode),
     .help = "Always works; echoed by /server_info"},
    {.name = "--enable-memory-saver", .parse = parse_switch, AT(served.memory_saver),
     .help = "Always works; echoed by /server_info"},
    {.name = "--enable-return-routed-experts", .parse = parse_switch,
     AT(served.return_routed_experts),
     .help = "On vLLM's routes, for every request; SGLang's clients ask for themselves"},
    {.name = "--routed-experts-format", .value = "vllm|prime-rl", .parse = parse_routing_format,
     AT(served.compact_routing),
     .help = "How vLLM's routes encode them (default: vllm)"},
    {.name = "--return-sampling-mask", .parse = parse_switch, AT(served.return_sampling_mask),
     .help = "On /inference/v1/generate, for every request that filters tokens"},
    {.name = "--weight-transfer-config", .value = "JSON", .parse = parse_transfer_config,
     AT(served.transfer),
     .help = "backend (nccl or ipc; both always work), packed_layout (chunks or buckets)"},
    {.name = "--nccl-library", .value = "PATH", .parse = parse_text,
     AT(served.transfer.nccl_library),
     .help = "The trainer's own NCCL or RCCL, to join its group with (default: libnccl.so.2, librccl.so.1)"},
    {0},
};

static const flag limit_flags[] = {
    {.name = "--max-connections", .value = "N", .parse = parse_size, AT(served.limits.connections),
     .least = 1, .most = 1e6,
     .help = "Connections that may generate at once (default: 8192)"},
    {.generate = generate_serving_flag, AT(engine)},
    {.name = "--max-body-bytes", .value = "N", .parse = parse_size, AT(served.limits.body_bytes),
     .least = 1, .most = INT32_MAX,
     .help = "Of a JSON body; scales the limits on parsing and replies (default: 32 MiB)"},
    {.name = "--memory-budget", .value = "BYTES", .parse = parse_size,
     AT(served.limits.memory_bytes), .least = 4 * MIB, .most = 1e15,
     .help = "For all requests together (default: 1 GiB, more beside a large KV cache)"},
    {.name = "--max-logprobs", .value = "N", .parse = parse_max_logprobs,
     AT(served.limits.logprobs), .most = BERTH_MAX_TOP_LOGPROBS,
     .help = "Likeliest tokens at one position (default and -1: 1024)"},
    {.name = "--idle-timeout", .value = "SECONDS", .parse = parse_real,
     AT(served.limits.idle_seconds), .least = 1, .most = 1e6,
     .help = "For a client that neither sends nor reads (default: 300)"},
    {.name = "--shutdown-timeout", .value = "SECONDS", .parse = parse_real,
     AT(options.shutdown_seconds), .most = 1e6,
     .help = "For running requests after SIGTERM (default: 25)"},
    {0},
};
/* clang-format on */

const command serve_command = {
    .name = "serve",
    .operand = "MODEL",
    .summary = "Serves OpenAI's, vLLM's and SGLang's routes on one port",
    .details = "The page at / lists the routes.",
    .groups = (const flag_group[]){{"Server", server_flags, 0},
                                   {"Chat", chat_flags, offsetof(serve_settings, template)},
                                   {"Limits", limit_flags, 0},
                                   {"Engine", engine_flags, offsetof(serve_settings, engine)},
                                   {0}},
    /* Kubernetes kills a pod 30 s after SIGTERM, so the drain ends before that. */
    .defaults =
        &(const serve_settings){
            .template.size = sizeof(berth_chat_options),
            .engine.options = {.max_requests = 16384, .update_idle_seconds = 300},
            .options = {.host = "127.0.0.1", .port = 8000, .shutdown_seconds = 25},
            .served.limits = {.body_bytes = 32 * MIB,
                              .prompts = 4096,
                              .logprobs = BERTH_MAX_TOP_LOGPROBS,
                              .connections = 8192,
                              .idle_seconds = 300}},
    .settings_size = sizeof(serve_settings),
    .run = serve,
};
