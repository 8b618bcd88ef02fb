/* SGLang's routes for weights from a trainer's group or GPUs, as slime, miles and AReaL call them.
 * flush_cache is never read: no prefix outlives an update, whatever it says. */
#include "app/common/output.h"
#include "app/server/routes/arguments.h"
#include "app/server/routes/dialects.h"
#include "app/server/routes/pause.h"
#include "app/server/routes/sync/calls.h"
#include "app/server/routes/tables.h"
#include "app/server/routes/updates.h"
#include "base/error.h"

static const char *read_group_name(json_reader *body, json_object *json) {
    return reader_string(body, json, "group_name", "weight_update_group");
}

static berth_status init_group(http_request *request, berth_error *error) {
    static const keyword backends[] = {{"nccl", false}, {"gloo", true}, {0}};
    json_object *json = http_body_json(request);
    json_reader body = {.source = "the body", .error = error};
    berth_group group = sync_read_group(&body, json, "master_address", "master_port");
    reader_require(&body, json, "world_size");
    group.world_size = (size_t)reader_integer(&body, json, "world_size", 0, 1, INT32_MAX);
    group.name = read_group_name(&body, json);
    bool by_gloo =
        reader_keyword(&body, "backend", reader_string(&body, json, "backend", NULL), backends);
    TRY(body.status);
    TRY(sync_join(request, group, by_gloo, error));
    return http_reply_json(request, success_object("The group is initialized."));
}

static berth_status destroy_group(http_request *request, berth_error *error) {
    json_reader body = {.source = "the body", .error = error};
    const char *name = read_group_name(&body, http_body_json(request));
    TRY(body.status);
    TRY(sync_leave(request, name, error));
    return http_reply_json(request, success_object("The group is destroyed."));
}

/* What the calls with weights share, none of which bears on what the sender sends. */
static berth_status read_intent(http_request *request, berth_update *update, berth_error *error) {
    json_object *json = http_body_json(request);
    TRY(update_read(request, json, update, error));
    json_reader body = {.source = "the body", .error = error};
    reader_selector(&body, json);
    bool aborts = reader_boolean(&body, json, "abort_all_requests", false);
    TRY(body.status);
    return aborts ? control_abort_all(request, NULL, error) : BERTH_OK;
}

static berth_framing read_format(json_reader *body, json_object *json) {
    static const keyword formats[] = {
        {"auto", BERTH_ONE_BY_ONE}, {"flattened_bucket", BERTH_FLATTENED}, {0}};
    return (berth_framing)reader_keyword(body, "load_format",
                                         reader_string(body, json, "load_format", NULL), formats);
}

static berth_status update_from_group(http_request *request, berth_error *error) {
    sync_take_call(request);
    json_object *json = http_body_json(request);
    json_reader body = {.source = "the body", .error = error};
    berth_broadcast broadcast = {.group = read_group_name(&body, json)};
    broadcast.framing = read_format(&body, json);
    sync_call call = {0};
    reader_require(&body, json, "names");
    sync_read_tensors(&call, &body, json, "dtypes");
    if (body.status == BERTH_OK)
        read_intent(request, &call.update, &call.refusal);
    TRY(sync_receive(request, &call, &body, broadcast));
    return http_reply_json(request, success_object("The weights are written."));
}

/* A pickle says for itself whether it is a flattened bucket. */
static berth_status update_from_handles(http_request *request, berth_error *error) {
    static const char key[] = "serialized_named_tensors";
    json_object *json = http_body_json(request);
    json_reader body = {.source = "the body", .error = error};
    sync_call call = {0};
    reader_require(&body, json, key);
    sync_read_pickles(&call, &body, reader_array(&body, json, key), key);
    if (body.status == BERTH_OK && read_intent(request, &call.update, &call.refusal) == BERTH_OK)
        read_format(&(json_reader){.source = "the body", .error = &call.refusal}, json);
    TRY(sync_import(request, &call, &body, (berth_handles){.framing = BERTH_SGLANG_PICKLES}));
    return http_reply_json(request, success_object("The weights are written."));
}

static berth_status begin_update(http_request *request, berth_error *error) {
    berth_update update;
    TRY(read_intent(request, &update, error));
    TRY(berth_update_start(http_service(request)->engine, &update, error));
    json_object *reply = success_object("The update has begun.");
    put_size(reply, "update", update.id);
    return http_reply_json(request, reply);
}

static berth_status end_update(http_request *request, berth_error *error) {
    berth_update update;
    TRY(update_read(request, http_body_json(request), &update, error));
    TRY(berth_update_publish(http_service(request)->engine, &update, error));
    return http_reply_json(request, success_object("The update is published."));
}

/* slime has SGLang unpack quantized weights before an update, and pack them after it. Berth packs
 * each tensor as it is written. */
static berth_status post_process(http_request *request, berth_error *error) {
    (void)error;
    return http_reply_json(request, success_object("There is nothing to do."));
}

/* checkpoint-engine's exchange. */
static berth_status refuse_zeromq(http_request *request, berth_error *error) {
    (void)request;
    return refuse_transport("ZeroMQ", error);
}

/* clang-format off */
#define SGLANG success_false, COMMAND
const route sglang_sync_routes[] = {
    {POST, "/init_weights_update_group", init_group, "Join a trainer's NCCL or gloo group", SGLANG},
    {POST, "/destroy_weights_update_group", destroy_group, "Leave it", SGLANG, .unblocks = true},
    {POST, "/update_weights_from_distributed", update_from_group, "Receive its broadcasts", SGLANG,
     ANNOUNCES_BROADCASTS},
    {POST, "/update_weights_from_tensor", update_from_handles, "Write tensors shared by CUDA IPC",
     SGLANG, CARRIES_WEIGHTS},
    {POST, "/begin_weight_update", begin_update, "Open an update", SGLANG},
    {POST, "/end_weight_update", end_update, "Publish it", SGLANG},
    {POST, "/post_process_weights", post_process, "Nothing to do", SGLANG, .body = BODY_IGNORED},
    {POST, "/update_weights_from_ipc", refuse_zeromq, "Refused", SGLANG, .body = BODY_IGNORED,
     CARRIES_WEIGHTS},
    {0},
};
/* clang-format on */
