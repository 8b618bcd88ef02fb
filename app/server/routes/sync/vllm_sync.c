/* vLLM's routes for a trainer's weights, and prime-rl's and SkyRL's forms of them. */
#include <stdlib.h>
#include <string.h>

#include "app/server/routes/sync/calls.h"
#include "app/server/routes/tables.h"
#include "app/server/routes/updates.h"
#include "base/error.h"
#include "base/sizes.h"

static const char group_name[] = "vllm"; /* its calls name none, so there is only one */

/* ---- Groups -------------------------------------------------------------------------------- */

static void remember(const http_request *request, berth_framing framing, size_t buffer_bytes) {
    transfer_state *state = &context_of(request)->transfer;
    pthread_mutex_lock(&state->lock);
    state->framing = framing;
    state->buffer_bytes = buffer_bytes;
    pthread_mutex_unlock(&state->lock);
}

static berth_broadcast remembered(const http_request *request) {
    transfer_state *state = &context_of(request)->transfer;
    pthread_mutex_lock(&state->lock);
    berth_broadcast broadcast = {
        .group = group_name, .framing = state->framing, .buffer_bytes = state->buffer_bytes};
    pthread_mutex_unlock(&state->lock);
    return broadcast;
}

static size_t read_buffer_bytes(json_reader *reader, json_object *info, size_t fallback) {
    return (size_t)reader_integer(reader, info, "packed_buffer_size_bytes", (int64_t)fallback, 16,
                                  (int64_t)(1024 * GIB));
}

static berth_status join_vllm(http_request *request, json_reader *reader, json_object *info) {
    json_object *encoded_id = json_member(info, "nccl_unique_id_b64");
    berth_group group =
        sync_read_group(reader, info, encoded_id ? NULL : "master_address", "master_port");
    reader_require(reader, info, "world_size");
    group.world_size = (size_t)reader_integer(reader, info, "world_size", 0, 1, INT32_MAX);
    group.name = group_name;
    group.rendezvous = BERTH_VLLM_GROUP;
    size_t bytes = BERTH_UNIQUE_ID_BYTES;
    void *id = encoded_id ? reader_base64(reader, encoded_id, "nccl_unique_id_b64", &bytes) : NULL;
    if (bytes != BERTH_UNIQUE_ID_BYTES || (encoded_id && json_member(info, "master_address")))
        reader_fail(reader, BERTH_INVALID,
                    "nccl_unique_id_b64 must hold %d bytes, and come without a master_address",
                    BERTH_UNIQUE_ID_BYTES);
    group.unique_id = id;
    berth_status status = reader->status;
    if (status == BERTH_OK)
        status = sync_join(request, group, false, reader->error);
    free(id);
    return status;
}

/* vLLM takes the backend from a flag. Here an init_info with no ranks in it is that of CUDA IPC. */
static berth_status init_transfer(http_request *request, berth_error *error) {
    json_reader body = {.source = "the body", .error = error};
    reader_require(&body, http_body_json(request), "init_info");
    json_object *info = reader_object(&body, http_body_json(request), "init_info");
    TRY(body.status);
    json_reader reader = {.source = "init_info", .error = error};
    bool packed = reader_boolean(&reader, info, "packed", false);
    size_t buffer_bytes = read_buffer_bytes(&reader, info, 0);
    TRY(reader.status);
    bool has_ranks = json_member(info, "rank_offset") || json_member(info, "world_size") ||
                     json_member(info, "master_address") || json_member(info, "nccl_unique_id_b64");
    /* NCCL does not compare the two sides' counts, so a wrong guess could give wrong weights. */
    if (has_ranks && packed && !http_service(request)->transfer.knows_layout)
        return fail(error, BERTH_UNSUPPORTED,
                    "the trainer packs its tensors, in one of two layouts that its calls don't "
                    "tell apart. Start the server with --weight-transfer-config "
                    "'{\"packed_layout\": \"chunks\"}' if the trainer has vLLM 0.35 or later, and "
                    "otherwise with \"buckets\"");
    TRY(has_ranks ? join_vllm(request, &reader, info) : sync_leave(request, group_name, error));
    berth_framing layout =
        http_service(request)->transfer.packs_buckets ? BERTH_PACKED_BUCKETS : BERTH_PACKED_CHUNKS;
    remember(request, packed ? layout : BERTH_ONE_BY_ONE, buffer_bytes);
    return http_reply_text(request, JSON_TYPE, "{\"message\":\"Weight transfer initialized\"}");
}

/* prime-rl counts only the engines' ranks. Its trainer comes before them. */
static berth_status init_broadcaster(http_request *request, berth_error *error) {
    json_object *json = http_body_json(request);
    json_reader body = {.source = "the body", .error = error};
    berth_group group = sync_read_group(&body, json, "host", "port");
    reader_require(&body, json, "inference_world_size");
    group.world_size =
        1 + (size_t)reader_integer(&body, json, "inference_world_size", 0, 1, INT32_MAX);
    group.rank_offset++;
    group.name = group_name;
    group.rendezvous = BERTH_VLLM_GROUP;
    if (reader_boolean(&body, json, "quantize_in_weight_transfer", false))
        reader_fail(&body, BERTH_UNSUPPORTED,
                    "quantize_in_weight_transfer sends the layouts of vLLM's kernels. Turn it off: "
                    "Berth quantizes floats as it writes them");
    TRY(body.status);
    TRY(sync_join(request, group, false, error));
    remember(request, BERTH_PRIME_RL, 0);
    return http_reply_text(request, JSON_TYPE, "{\"status\":\"ok\"}");
}

static berth_status shut_down_transfer(http_request *request, berth_error *error) {
    remember(request, BERTH_ONE_BY_ONE, 0);
    TRY(sync_leave(request, group_name, error));
    return http_reply_text(request, JSON_TYPE, "{\"message\":\"Weight transfer shut down\"}");
}

/* ---- update_info --------------------------------------------------------------------------- */

/* Up to 0.27 `packed` came with each call, and always meant buckets. */
static berth_status receive_info(http_request *request, sync_call *call, json_reader *reader,
                                 json_object *info) {
    berth_broadcast broadcast = remembered(request);
    if (json_member(info, "packed") || broadcast.framing == BERTH_PRIME_RL)
        broadcast.framing =
            reader_boolean(reader, info, "packed", false) ? BERTH_PACKED_BUCKETS : BERTH_ONE_BY_ONE;
    broadcast.buffer_bytes = read_buffer_bytes(reader, info, broadcast.buffer_bytes);
    broadcast.root = (size_t)reader_integer(reader, info, "src", 0, 0, INT32_MAX);
    if (json_member(info, "num_updates_list"))
        reader_fail(reader, BERTH_UNSUPPORTED,
                    "sparse updates are not supported; use the backend nccl");
    return sync_receive(request, call, reader, broadcast);
}

/* SkyRL, and vLLM up to 0.34, give the sizes of the tensors in a packed buffer. They add nothing to
 * the shapes. */
static berth_status import_info(http_request *request, sync_call *call, json_reader *reader,
                                json_object *info) {
    static const char key[] = "ipc_handles_pickled";
    bool has_sizes = json_member(info, "tensor_sizes") || json_member(info, "sizes");
    berth_handles handles = {.framing = has_sizes ? BERTH_FLATTENED : BERTH_PACKED_CHUNKS};
    handles.buffer_bytes =
        (size_t)reader_integer(reader, info, "chunk_capacity", 0, 16, (int64_t)(1024 * GIB));
    handles.last = reader_boolean(reader, info, "last", false);
    sync_read_pickles(call, reader, json_member(info, key), key);
    return sync_import(request, call, reader, handles);
}

/* There may be one for each worker, but every rank takes the same tensors. */
static json_object *find_info(json_reader *reader, json_object *fields) {
    json_object *given = json_member(fields, "update_info"), *info = given;
    for (size_t i = 0; i < json_length(given); i++)
        if (!json_object_equal(info = json_object_array_get_idx(given, i),
                               json_object_array_get_idx(given, 0)))
            reader_fail(reader, BERTH_UNSUPPORTED, "it differs from one worker to the next");
    if (!json_object_is_type(info, json_type_object))
        reader_fail(reader, BERTH_INVALID, "it must be an object");
    return info;
}

static berth_status take_info(http_request *request, json_object *fields, berth_error *error) {
    json_reader reader = {.source = "update_info", .error = error};
    json_object *info = find_info(&reader, fields);
    sync_call call = {0};
    update_read(request, fields, &call.update, &call.refusal);
    sync_read_tensors(&call, &reader, info, "dtype_names");
    return json_member(info, "ipc_handles_pickled") ? import_info(request, &call, &reader, info)
                                                    : receive_info(request, &call, &reader, info);
}

/* ---- Routes that carry weights in several ways --------------------------------------------- */

/* After /init_broadcaster, prime-rl's folder holds no weights. */
static berth_status take_prime_rl(http_request *request, json_object *json, berth_error *error) {
    json_reader body = {.source = "the body", .error = error};
    reader_require(&body, json, "weight_dir");
    const char *folder = reader_string(&body, json, "weight_dir", NULL);
    sync_call call = {0};
    berth_broadcast broadcast = remembered(request);
    berth_status status = update_read(request, json, &call.update, &call.refusal);
    if (broadcast.framing == BERTH_PRIME_RL)
        return sync_receive(request, &call, &body, broadcast);
    TRY(body.status);
    if (status != BERTH_OK)
        return fail(error, status, "%s", call.refusal.message);
    call.update.lone = true;
    return update_from_folder(request, &call.update, folder, error);
}

/* prime-rl and vLLM share this path, and differ in the key that they send. */
static berth_status update_weights(http_request *request, berth_error *error) {
    sync_take_call(request);
    json_object *json = http_body_json(request);
    bool is_vllm = json_member(json, "update_info") != NULL;
    TRY(is_vllm ? take_info(request, json, error) : take_prime_rl(request, json, error));
    return http_reply_text(request, JSON_TYPE,
                           is_vllm ? "{\"message\":\"Weights updated\"}" : "{\"status\":\"ok\"}");
}

static berth_status reload_weights(http_request *request, json_object *keywords,
                                   berth_error *error) {
    json_reader body = {.source = "the body", .error = error};
    const char *folder = reader_string(&body, keywords, "weights_path", NULL);
    /* Ignoring a path given this way would reload the old weights and report success. */
    if (json_length(reader_array(&body, http_body_json(request), "args")) > 0)
        reader_fail(&body, BERTH_INVALID,
                    "args must be empty; the folder goes in kwargs.weights_path");
    TRY(body.status);
    berth_update update;
    TRY(update_read(request, keywords, &update, error));
    return update_from_folder(request, &update, folder, error);
}

static berth_status skyrl_start(http_request *request, json_object *keywords, berth_error *error) {
    http_skip_on_failure(request);
    json_reader reader = {.source = "kwargs", .error = error};
    if (!reader_boolean(&reader, keywords, "is_checkpoint_format", true))
        reader_fail(&reader, BERTH_UNSUPPORTED,
                    "is_checkpoint_format must be true: Berth has no layouts of vLLM's kernels");
    TRY(reader.status);
    berth_update update;
    TRY(update_read(request, keywords, &update, error));
    return berth_update_start(http_service(request)->engine, &update, error);
}

static berth_status skyrl_finish(http_request *request, json_object *keywords, berth_error *error) {
    http_skip_on_failure(request);
    berth_update update;
    TRY(update_read(request, keywords, &update, error));
    return berth_update_publish(http_service(request)->engine, &update, error);
}

/* checkpoint-engine's exchange. */
static berth_status refuse_zeromq(http_request *request, json_object *keywords,
                                  berth_error *error) {
    (void)request, (void)keywords;
    return refuse_transport("ZeroMQ", error);
}

static berth_status collective_rpc(http_request *request, berth_error *error) {
    static const struct {
        const char *name;
        berth_status (*call)(http_request *request, json_object *keywords, berth_error *error);
    } methods[] = {
        {"reload_weights", reload_weights},           {"skyrl_start_weight_update", skyrl_start},
        {"update_weights_nccl", take_info},           {"update_weights_ipc", take_info},
        {"skyrl_finish_weight_update", skyrl_finish}, {"update_weights_from_ipc", refuse_zeromq}};
    sync_take_call(request);
    json_object *json = http_body_json(request);
    json_reader body = {.source = "the body", .error = error};
    reader_require(&body, json, "method");
    const char *method = reader_string(&body, json, "method", "");
    json_object *keywords = reader_object(&body, json, "kwargs");
    TRY(body.status);
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (strcmp(method, methods[i].name) == 0) {
            TRY(methods[i].call(request, keywords, error));
            return http_reply_text(request, JSON_TYPE, "{\"results\":[null]}");
        }
    return fail(error, BERTH_UNSUPPORTED,
                "the method is \"%.60s\", but must be reload_weights, or one of SkyRL's for an "
                "update",
                method);
}

/* TRL's own server, up to TRL 1.10. */
static berth_status refuse_old_trl(http_request *request, berth_error *error) {
    (void)request;
    return refuse_transport("the protocol of `trl vllm-serve`, which TRL has since left for vLLM's",
                            error);
}

/* clang-format off */
const route vllm_sync_routes[] = {
    {POST, "/init_weight_transfer_engine", init_transfer, "Join a trainer's NCCL group", COMMAND},
    {POST, "/init_broadcaster", init_broadcaster, "The same, for prime-rl", COMMAND},
    {POST, "/shutdown_weight_transfer_engine", shut_down_transfer, "Leave it", COMMAND,
     .body = BODY_IGNORED, .unblocks = true},
    {POST, "/update_weights", update_weights, "By NCCL or CUDA IPC, or from a folder", COMMAND,
     ANNOUNCES_BROADCASTS},
    {POST, "/collective_rpc", collective_rpc, "reload_weights, and SkyRL's methods", COMMAND,
     ANNOUNCES_BROADCASTS},
    {POST, "/init_communicator/", refuse_old_trl, "Refused", COMMAND, .body = BODY_IGNORED},
    {POST, "/update_named_param/", refuse_old_trl, "Refused", COMMAND, .body = BODY_IGNORED,
     CARRIES_WEIGHTS},
    {0},
};
/* clang-format on */
