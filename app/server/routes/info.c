/* Read-only routes: health, state and settings. They answer from the engine's last report, and so
 * never wait. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "app/common/output.h"
#include "app/server/routes/arguments.h"
#include "app/server/routes/dialects.h"
#include "app/server/routes/pause.h"
#include "app/server/routes/tables.h"
#include "base/error.h"
#include "base/floats.h"

static berth_status health(http_request *request, berth_error *error) {
    if (service_report(http_service(request)).state == BERTH_STATE_FAILED)
        return fail(error, BERTH_RANK_LOST, "a rank has died or stalled; restart the server");
    return http_check_running(request, error);
}

static berth_status check_ready(http_request *request, berth_error *error) {
    const service *served = http_service(request);
    berth_report now = service_report(served);
    TRY(health(request, error));
    if (now.state != BERTH_STATE_SERVING)
        return fail(error, BERTH_CONFLICT, "the state is %s", state_names[now.state]);
    if (control_is_pausing(request))
        return fail(error, BERTH_CONFLICT, "a pause is waiting for requests to finish");
    if (now.requests >= served->limits.queued)
        return fail(error, BERTH_BUSY, "the queue is full (--max-queued-requests)");
    return http_check_capacity(request, error);
}

static berth_status ready(http_request *request, berth_error *error) {
    http_describe_error(request, HTTP_UNAVAILABLE, NULL);
    return check_ready(request, error);
}

static void put_model_path(json_object *reply, const char *key, const http_request *request) {
    model_path *path = &context_of(request)->model_path;
    pthread_mutex_lock(&path->lock);
    put_text(reply, key, path->text);
    pthread_mutex_unlock(&path->lock);
}

static void put_model(json_object *model, const service *served) {
    const berth_info *info = &served->info;
    put_text(model, "name", served->name);
    put_text(model, "family", info->family);
    put_size(model, "parameters", info->parameters);
    put_size(model, "layers", info->layers);
    put_size(model, "experts", info->experts);
    put_size(model, "experts_per_token", info->experts_per_token);
    put_size(model, "expert_slots", info->expert_slots);
}

static berth_status status(http_request *request, berth_error *error) {
    (void)error;
    const service *served = http_service(request);
    berth_report now = service_report(served);
    json_object *reply = json_object_new_object();
    put_text(reply, "state", state_names[now.state]);
    put_text(reply, "weight_version", now.weight_version);
    put_size(reply, "missing_tensors", now.missing_tensors);
    put_size(reply, "plans_captured", now.plans_captured);
    put_size(reply, "ranks", served->info.ranks);
    json_object *memory = put_object(reply, "memory");
    put_size(memory, "weights_bytes", now.weights_bytes);
    put_size(memory, "kv_bytes", now.kv_bytes);
    put_size(memory, "scratch_bytes", now.scratch_bytes);
    put_boolean(reply, "paused", now.paused);
    json_object *asleep = put_list(reply, "asleep");
    if (now.asleep & BERTH_WEIGHTS)
        put_text(asleep, NULL, "weights");
    if (now.asleep & BERTH_KV_CACHE)
        put_text(asleep, NULL, "kv_cache");
    put_size(reply, "running", now.running);
    put_size(reply, "waiting", waiting_samples(&now));
    put_size(reply, "kv_tokens_used", now.kv_tokens_used);
    put_size(reply, "kv_tokens", kv_capacity(&served->info));
    put_size(reply, "state_slots", served->info.state_slots * served->info.ranks);
    put_size(reply, "snapshots_evicted", now.snapshots_evicted);
    put_size(reply, "drafts", now.drafts);
    put_size(reply, "draft_tokens", now.draft_tokens);
    put_size(reply, "accepted_tokens", now.accepted_tokens);
    put_model(put_object(reply, "model"), served);
    return http_reply_json(request, reply);
}

static berth_status is_sleeping(http_request *request, berth_error *error) {
    (void)error;
    json_object *reply = json_object_new_object();
    put_boolean(reply, "is_sleeping",
                service_report(http_service(request)).asleep ||
                    control_is_paused(request, PAUSED_BY_LEVEL_0_SLEEP));
    return http_reply_json(request, reply);
}

static berth_status is_paused(http_request *request, berth_error *error) {
    (void)error;
    json_object *reply = json_object_new_object();
    put_boolean(reply, "is_paused", control_is_paused(request, PAUSED_BY_CLIENT));
    return http_reply_json(request, reply);
}

/* Without the data-parallel ranks, vLLM gives the tensor_parallel_size that it was started with. */
static berth_status world_size(http_request *request, berth_error *error) {
    json_reader query = {.source = "the query", .error = error};
    bool all = reader_query_boolean(&query, request, "include_dp", true);
    TRY(query.status);
    json_object *reply = json_object_new_object();
    const berth_info *info = &http_service(request)->info;
    put_size(reply, "world_size", all ? info->ranks : info->tensor_parallel_size);
    return http_reply_json(request, reply);
}

static berth_status release(http_request *request, berth_error *error) {
    (void)error;
    json_object *reply = json_object_new_object();
    put_text(reply, "version", berth_version());
    return http_reply_json(request, reply);
}

static berth_status weight_version(http_request *request, berth_error *error) {
    (void)error;
    berth_report now = service_report(http_service(request));
    json_object *reply = json_object_new_object();
    put_text(reply, "weight_version", now.weight_version);
    return http_reply_json(request, reply);
}

static json_object *model_object(const http_request *request) {
    const service *served = http_service(request);
    berth_report now = service_report(served);
    json_object *reply = json_object_new_object();
    put_model_path(reply, "model_path", request);
    put_text(reply, "tokenizer_path", served->tokenizer ? served->model : NULL);
    put_text(reply, "served_model_name", served->name);
    put_text(reply, "weight_version", now.weight_version);
    return reply;
}

static berth_status model_info(http_request *request, berth_error *error) {
    (void)error;
    json_object *reply = model_object(request);
    put_boolean(reply, "is_generation", true);
    put_boolean(reply, "has_image_understanding", false);
    put_boolean(reply, "has_audio_understanding", false);
    put_text(reply, "model_type", http_service(request)->info.family);
    json_object *names = put_list(reply, "architectures");
    if (http_service(request)->architecture)
        put_text(names, NULL, http_service(request)->architecture);
    return http_reply_json(request, reply);
}

/* SGLang counts every rank in tp_size, and dp_size and ep_size say how those same ranks divide
 * attention and experts. Trainers take tp_size times pp_size for the number of devices. */
static void put_parallelism(json_object *reply, const berth_info *info) {
    put_size(reply, "tp_size", info->ranks);
    put_size(reply, "dp_size", info->ranks);
    put_size(reply, "ep_size", info->ranks);
    put_size(reply, "pp_size", 1);
    put_boolean(reply, "enable_dp_attention", info->ranks > 1);
    if (info->local_ranks == info->ranks) /* the engine does not know where other processes run */
        put_size(reply, "nnodes", 1);
    json_object *states = put_list(reply, "internal_states");
    for (size_t rank = 0; rank < info->ranks; rank++) {
        json_object *state = put_object(states, NULL);
        put_size(state, "world_size", info->ranks);
        put_size(state, "effective_max_running_requests_per_dp", info->max_num_seqs);
    }
}

/* What trainers read of vLLM's config. With no lora_config, TRL merges an adapter before it sends.
 */
static void put_vllm_config(json_object *config, const service *served) {
    const berth_info *info = &served->info;
    bool is_processed =
        served->has_logprobs_mode && served->logprobs_mode == BERTH_LOGPROBS_PROCESSED;
    char dtype[32];
    snprintf(dtype, sizeof dtype, "torch.%s", dtype_name(info->dtype));
    json_object *model = put_object(config, "model_config");
    put_text(model, "model", served->model);
    put_text(model, "served_model_name", served->name);
    put_text(model, "dtype", dtype);
    put_size(model, "max_model_len", info->max_model_len);
    put_text(model, "logprobs_mode", is_processed ? "processed_logprobs" : "raw_logprobs");
    put_boolean(model, "return_sampling_mask", served->return_sampling_mask);
    put_boolean(model, "enable_return_routed_experts", served->return_routed_experts);
    put_boolean(model, "enable_sleep_mode", served->sleep_mode);
    json_object *parallel = put_object(config, "parallel_config");
    put_size(parallel, "tensor_parallel_size", info->tensor_parallel_size);
    put_size(parallel, "data_parallel_size", info->ranks / info->tensor_parallel_size);
    put_size(parallel, "pipeline_parallel_size", 1);
    json_object *transfer = put_object(config, "weight_transfer_config");
    put_text(transfer, "backend", served->transfer.echoes_ipc ? "ipc" : "nccl");
    if (served->transfer.knows_layout)
        put_text(transfer, "packed_layout", served->transfer.packs_buckets ? "buckets" : "chunks");
    put_text(config, "lora_config", NULL);
    if (info->speculative_tokens == 0) {
        put_text(config, "speculative_config", NULL);
        return;
    }
    json_object *speculation = put_object(config, "speculative_config");
    put_text(speculation, "method", "suffix");
    put_size(speculation, "num_speculative_tokens", info->speculative_tokens);
}

/* Under SGLang's names, but for vllm_config. SGLang's own reply includes the API keys; this one
 * never does. */
static berth_status server_info(http_request *request, berth_error *error) {
    (void)error;
    const service *served = http_service(request);
    const berth_info *info = &served->info;
    json_object *reply = model_object(request);
    put_parallelism(reply, info);
    put_text(reply, "disaggregation_mode", "null");
    put_text(reply, "dtype", dtype_name(info->dtype));
    put_text(reply, "kv_cache_dtype", dtype_name(info->kv_dtype));
    put_text(reply, "quantization",
             strcmp(info->quantization, "none") != 0 ? info->quantization : NULL);
    put_text(reply, "kernels", info->kernels);
    put_size(reply, "threads", info->threads);
    put_size(reply, "context_length", info->max_model_len);
    put_size(reply, "max_total_num_tokens", info->max_total_tokens);
    put_size(reply, "max_running_requests", info->max_num_seqs * info->ranks);
    put_size(reply, "chunked_prefill_size", info->max_batch_tokens);
    put_size(reply, "ep_num_redundant_experts", info->expert_slots - info->experts);
    put_boolean(reply, "enable_eplb", info->rebalance_steps > 0);
    put_size(reply, "eplb_rebalance_num_iterations", info->rebalance_steps);
    put_size(reply, "expert_distribution_recorder_buffer_size", info->window_steps);
    put_boolean(reply, "enable_deterministic_inference", true);
    put_boolean(reply, "enable_memory_saver", served->memory_saver);
    put_boolean(reply, "enable_return_routed_experts", served->return_routed_experts);
    put_boolean(reply, "enable_sleep_mode", served->sleep_mode);
    put_vllm_config(put_object(reply, "vllm_config"), served);
    put_text(reply, "version", berth_version());
    return http_reply_json(request, reply);
}

/* One entry for all ranks, since a client can't choose among them. */
static berth_status loads(http_request *request, berth_error *error) {
    (void)error;
    const service *served = http_service(request);
    /* In this order, a request on its way to the engine is never missed. */
    size_t waiting = registry_count_preparing(&http_state(request)->registry);
    berth_report now = service_report(served);
    waiting += waiting_samples(&now);
    char timestamp[32];
    strftime(timestamp, sizeof timestamp, "%FT%T+00:00",
             gmtime_r(&(time_t){time(NULL)}, &(struct tm){0}));
    json_object *reply = json_object_new_object();
    put_text(reply, "timestamp", timestamp);
    json_object *load = put_object(put_list(reply, "loads"), NULL);
    put_size(load, "dp_rank", 0);
    put_size(load, "num_running_reqs", now.running);
    put_size(load, "num_waiting_reqs", waiting);
    put_size(load, "num_total_reqs", now.running + waiting);
    put_size(load, "num_used_tokens", now.kv_tokens_used);
    put_size(load, "max_total_num_tokens", kv_capacity(&served->info));
    put_real(load, "token_usage", (double)now.kv_tokens_used / (double)kv_capacity(&served->info));
    put_size(load, "max_running_requests", served->info.max_num_seqs * served->info.ranks);
    return http_reply_json(request, reply);
}

/* clang-format off */
#define SGLANG .format_error = sglang_error, .lane = LANE_INSTANT
const route info_routes[] = {
    {GET, "/health", health, "200 until shutdown begins or a rank is lost",
     .access = ACCESS_OPEN, .lane = LANE_INSTANT},
    {GET, "/ready", ready, "200 only while a request would run",
     .access = ACCESS_OPEN, .lane = LANE_INSTANT},
    {GET | POST, "/ping", health, "/health, for SageMaker",
     .access = ACCESS_OPEN, .lane = LANE_INSTANT},
    {GET, "/health_generate", health, "/health, for SGLang's router", SGLANG},
    {GET, "/version", release, "Berth's release", .lane = LANE_INSTANT},
    {GET, "/berth/status", status, "State, weight version and memory", .lane = LANE_INSTANT,
     .polled = true},
    {GET, "/is_sleeping", is_sleeping, "Whether any part sleeps", .lane = LANE_INSTANT},
    {GET, "/is_paused", is_paused, "Whether generation is paused", .lane = LANE_INSTANT},
    {GET, "/get_world_size", world_size, "The number of ranks", .lane = LANE_INSTANT},
    /* TRL asks these before it reaches the refusal that says how to send weights. */
    {GET, "/health/", health, "As TRL spells it", .lane = LANE_INSTANT},
    {GET, "/get_world_size/", world_size, "As TRL spells it", .lane = LANE_INSTANT},
    {GET, "/weight_info", weight_version, "The weight version", .lane = LANE_INSTANT},
    {GET, "/get_weight_version", weight_version, "The weight version", SGLANG},
    {GET, "/model_info", model_info, "The model's path, type and version", SGLANG},
    {GET, "/get_model_info", model_info, "The same", SGLANG},
    {GET, "/server_info", server_info, "The server's settings", SGLANG},
    {GET, "/get_server_info", server_info, "The same", SGLANG},
    {GET, "/v1/loads", loads, "Running and waiting requests", SGLANG},
    {0},
};
/* clang-format on */
