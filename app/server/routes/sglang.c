/* SGLang's control routes. Those for a trainer's group or GPUs are in sync/. */
#include "app/common/output.h"
#include "app/server/routes/arguments.h"
#include "app/server/routes/dialects.h"
#include "app/server/routes/pause.h"
#include "app/server/routes/tables.h"
#include "app/server/routes/updates.h"
#include "base/error.h"

static berth_status flush_cache(http_request *request, berth_error *error) {
    TRY(berth_flush_cache(http_service(request)->engine, error));
    return http_reply_text(request, TEXT_TYPE, "Cache flushed.\n");
}

/* Berth's graphs hold no memory of their own, so "cuda_graph" alone leaves `*tags` at 0. */
static berth_status read_tags(http_request *request, unsigned *tags, berth_error *error) {
    static const keyword known[] = {
        {"weights", BERTH_WEIGHTS}, {"kv_cache", BERTH_KV_CACHE}, {"cuda_graph", 0}, {0}};
    json_reader body = {.source = "the body", .error = error};
    json_object *list = reader_array(&body, http_body_json(request), "tags");
    *tags = json_length(list) == 0 ? BERTH_WEIGHTS | BERTH_KV_CACHE : 0;
    for (size_t i = 0; i < json_length(list); i++)
        *tags |= reader_keyword(&body, "a tag", reader_list_string(&body, list, "tags", i), known);
    return body.status;
}

static berth_status release_memory(http_request *request, berth_error *error) {
    unsigned tags = 0;
    TRY(read_tags(request, &tags, error));
    if (tags)
        TRY(berth_release(http_service(request)->engine, tags, BERTH_RETRACT, error));
    return http_reply_text(request, JSON_TYPE, "null");
}

static berth_status resume_memory(http_request *request, berth_error *error) {
    unsigned tags = 0;
    TRY(read_tags(request, &tags, error));
    if (tags)
        TRY(berth_wake(http_service(request)->engine, tags, error));
    return http_reply_text(request, JSON_TYPE, "null");
}

static berth_status pause_generation(http_request *request, berth_error *error) {
    static const keyword modes[] = {
        {"abort", BERTH_ABORT}, {"retract", BERTH_RETRACT}, {"in_place", BERTH_KEEP}, {0}};
    json_reader body = {.source = "the body", .error = error};
    unsigned mode = reader_keyword(
        &body, "mode", reader_string(&body, http_body_json(request), "mode", NULL), modes);
    TRY(body.status);
    TRY(control_pause(request, PAUSED_BY_CLIENT, (berth_pause_mode)mode, error));
    return http_reply_text(request, JSON_TYPE,
                           "{\"message\":\"Generation paused successfully.\",\"status\":\"ok\"}");
}

static berth_status continue_generation(http_request *request, berth_error *error) {
    TRY(control_resume(request, PAUSED_BY_CLIENT, error));
    return http_reply_text(
        request, JSON_TYPE,
        "{\"message\":\"Generation continued successfully.\",\"status\":\"ok\"}");
}

static berth_status abort_request(http_request *request, berth_error *error) {
    json_reader body = {.source = "the body", .error = error};
    const char *id = reader_string(&body, http_body_json(request), "rid", NULL);
    bool all = reader_boolean(&body, http_body_json(request), "abort_all", false);
    TRY(body.status);
    if (all)
        TRY(control_abort_all(request, NULL, error));
    else if (id)
        TRY(control_abort(request, json_member(http_body_json(request), "rid"), &(size_t){0},
                          error));
    return BERTH_OK;
}

/* flush_cache is not read: no prefix outlives an update, whatever it says. */
static berth_status update_from_disk(http_request *request, berth_error *error) {
    static const keyword formats[] = {{"auto", 0}, {"safetensors", 0}, {0}};
    const service *served = http_service(request);
    json_object *json = http_body_json(request);
    json_reader body = {.source = "the body", .error = error};
    reader_require(&body, json, "model_path");
    const char *folder = reader_string(&body, json, "model_path", NULL);
    bool aborts = reader_boolean(&body, json, "abort_all_requests", false);
    reader_keyword(&body, "load_format", reader_string(&body, json, "load_format", NULL), formats);
    TRY(body.status);
    berth_update update;
    TRY(update_read(request, json, &update, error));
    update.lone = true;
    if (aborts)
        TRY(control_abort_all(request, NULL, error));
    TRY(update_from_folder(request, &update, folder, error));
    berth_report now = service_report(served);
    json_object *reply = success_object("The weights are updated.");
    put_size(reply, "num_paused_requests", now.paused ? now.requests : 0);
    return http_reply_json(request, reply);
}

/* clang-format off */
#define SGLANG sglang_error, COMMAND
const route sglang_routes[] = {
    {GET | POST, "/flush_cache", flush_cache, "Forget cached prefixes", SGLANG, .body = BODY_IGNORED},
    {GET | POST, "/release_memory_occupation", release_memory, "Give memory back", SGLANG},
    {GET | POST, "/resume_memory_occupation", resume_memory, "Take it again", SGLANG,
     .unblocks = true},
    {POST, "/pause_generation", pause_generation, "Stop generating", SGLANG},
    {POST, "/continue_generation", continue_generation, "Lift a pause", SGLANG, .body = BODY_IGNORED,
     .unblocks = true},
    {POST, "/abort_request", abort_request, "End one request, or all", SGLANG, .unblocks = true},
    {POST, "/update_weights_from_disk", update_from_disk, "Update from a folder", success_false,
     COMMAND, CARRIES_WEIGHTS},
    {0},
};
/* clang-format on */
