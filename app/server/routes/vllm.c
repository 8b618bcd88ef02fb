/* vLLM's control routes. Those that carry weights are in sync/. */
#include "app/common/output.h"
#include "app/server/routes/arguments.h"
#include "app/server/routes/checker.h"
#include "app/server/routes/dialects.h"
#include "app/server/routes/pause.h"
#include "app/server/routes/tables.h"
#include "app/server/routes/updates.h"
#include "base/error.h"

static const keyword modes[] = {
    {"abort", BERTH_ABORT}, {"wait", BERTH_DRAIN}, {"keep", BERTH_KEEP}, {0}};

static berth_pause_mode read_mode(json_reader *query, const http_request *request) {
    return (berth_pause_mode)reader_keyword(query, "mode", http_query(request, "mode", 0), modes);
}

static berth_status sleep_engine(http_request *request, berth_error *error) {
    static const keyword levels[] = {{"1", 1}, {"2", 2}, {"0", 0}, {0}};
    json_reader query = {.source = "the query", .error = error};
    unsigned level = reader_keyword(&query, "level", http_query(request, "level", 0), levels);
    berth_pause_mode mode = read_mode(&query, request);
    TRY(query.status);
    TRY(level == 0 ? control_pause(request, PAUSED_BY_LEVEL_0_SLEEP, mode, error)
                   : control_sleep(request, (int)level, mode, error));
    json_object *reply = json_object_new_object();
    put_text(reply, "status", "sleeping");
    put_size(reply, "level", level);
    return http_reply_json(request, reply);
}

/* vLLM asks for a pause first. Here any requests wait, and are computed again after the wake. */
static berth_status release_kv_cache(http_request *request, berth_error *error) {
    TRY(berth_release(http_service(request)->engine, BERTH_KV_CACHE, BERTH_RETRACT, error));
    return http_reply_text(request, JSON_TYPE, "{\"status\":\"kv_cache_released\"}");
}

static berth_status reply_to_wake(http_request *request) {
    bool sleeps = service_report(http_service(request)).asleep ||
                  control_is_paused(request, PAUSED_BY_LEVEL_0_SLEEP);
    json_object *reply = json_object_new_object(), *tags = NULL;
    put_text(reply, "status", sleeps ? "sleeping" : "awake");
    if (http_query(request, "tags", 0))
        tags = put_list(reply, "tags");
    else
        put_text(reply, "tags", NULL);
    for (size_t i = 0; http_query(request, "tags", i); i++)
        put_text(tags, NULL, http_query(request, "tags", i));
    return http_reply_json(request, reply);
}

static berth_status wake_up(http_request *request, berth_error *error) {
    enum { MEMORY = BERTH_WEIGHTS | BERTH_KV_CACHE, SCHEDULING = 4 };
    static const keyword known[] = {
        {"weights", BERTH_WEIGHTS}, {"kv_cache", BERTH_KV_CACHE}, {"scheduling", SCHEDULING}, {0}};
    const service *served = http_service(request);
    json_reader query = {.source = "the query", .error = error};
    unsigned tags = 0;
    const char *tag = NULL;
    for (size_t i = 0; (tag = http_query(request, "tags", i)); i++)
        tags |= reader_keyword(&query, "tags", tag, known);
    TRY(query.status);
    if (tags != SCHEDULING)
        TRY(berth_wake(served->engine, tags & MEMORY, error));
    if (tags & SCHEDULING || !service_report(served).asleep)
        TRY(control_resume(request, PAUSED_BY_LEVEL_0_SLEEP, error));
    return reply_to_wake(request);
}

static berth_status pause_engine(http_request *request, berth_error *error) {
    json_reader query = {.source = "the query", .error = error};
    berth_pause_mode mode = read_mode(&query, request);
    bool clears = reader_query_boolean(&query, request, "clear_cache", true);
    if (reader_query_boolean(&query, request, "wait_for_inflight_requests", false))
        mode = BERTH_DRAIN;
    TRY(query.status);
    TRY(control_pause(request, PAUSED_BY_CLIENT,
                      mode == BERTH_KEEP && clears ? BERTH_RETRACT : mode, error));
    if (clears)
        TRY(berth_flush_cache(http_service(request)->engine, error));
    return http_reply_text(request, JSON_TYPE, "{\"status\":\"paused\"}");
}

static berth_status resume_engine(http_request *request, berth_error *error) {
    TRY(control_resume(request, PAUSED_BY_CLIENT, error));
    return http_reply_text(request, JSON_TYPE, "{\"status\":\"resumed\"}");
}

static berth_status abort_requests(http_request *request, berth_error *error) {
    if (!http_had_body(request))
        return fail(error, BERTH_INVALID, "the body is empty; {} aborts every request");
    json_reader body = {.source = "the body", .error = error};
    json_object *ids = reader_array(&body, http_body_json(request), "request_ids");
    for (size_t i = 0; i < json_length(ids); i++)
        reader_list_string(&body, ids, "request_ids", i);
    TRY(body.status);
    size_t count = 0;
    if (json_length(ids) == 0)
        TRY(control_abort_all(request, &count, error));
    else
        TRY(control_abort(request, ids, &count, error));
    json_object *reply = json_object_new_object();
    put_text(reply, "status", "aborted");
    put_size(reply, "aborted", count);
    return http_reply_json(request, reply);
}

/* Running requests keep their pages but share them no more, so this can't fail as vLLM's can. */
static berth_status reset_prefix_cache(http_request *request, berth_error *error) {
    json_reader query = {.source = "the query", .error = error};
    bool running_too = reader_query_boolean(&query, request, "reset_running_requests", false);
    TRY(query.status);
    if (running_too)
        TRY(berth_retract(http_service(request)->engine, error));
    else
        TRY(berth_flush_cache(http_service(request)->engine, error));
    return http_reply_text(request, JSON_TYPE, "{\"success\":true}");
}

/* Trainers reset the multimodal caches of every model, and a text model has none. */
static berth_status reset_absent_cache(http_request *request, berth_error *error) {
    (void)request, (void)error;
    return BERTH_OK;
}

static berth_status start_update(http_request *request, berth_error *error) {
    berth_update update;
    TRY(update_read(request, http_body_json(request), &update, error));
    TRY(berth_update_start(http_service(request)->engine, &update, error));
    json_object *reply = json_object_new_object();
    put_text(reply, "message", "Weight update started");
    put_size(reply, "update", update.id);
    return http_reply_json(request, reply);
}

static berth_status finish_update(http_request *request, berth_error *error) {
    berth_update update;
    TRY(update_read(request, http_body_json(request), &update, error));
    json_object *baseline = NULL;
    TRY(checker_read_baseline(request, &baseline, error));
    TRY(berth_update_publish(http_service(request)->engine, &update, error));
    json_object *reply = json_object_new_object();
    put_text(reply, "message", "Weight update finished");
    return baseline ? checker_reply_with_comparison(request, baseline, reply, error)
                    : http_reply_json(request, reply);
}

/* SGLang has this route too, and the reply suits both. */
static berth_status update_version(http_request *request, berth_error *error) {
    berth_engine *engine = http_service(request)->engine;
    json_object *json = http_body_json(request);
    json_reader body = {.source = "the body", .error = error};
    reader_require(&body, json, "new_version");
    const char *version = reader_version(&body, json, "new_version");
    bool aborts = reader_boolean(&body, json, "abort_all_requests", false);
    TRY(body.status);
    berth_update update;
    TRY(update_read(request, json, &update, error));
    update.version = version;
    if (aborts)
        TRY(control_abort_all(request, NULL, error));
    TRY(berth_update_name(engine, &update, error));
    json_object *reply = success_object("The weight version is set.");
    put_text(reply, "new_version", version);
    return http_reply_json(request, reply);
}

/* clang-format off */
const route vllm_routes[] = {
    {POST, "/sleep", sleep_engine, "Give memory back", COMMAND, .body = BODY_IGNORED},
    {POST, "/wake_up", wake_up, "Take it again", COMMAND, .body = BODY_IGNORED, .unblocks = true},
    {POST, "/release_kv_cache_memory", release_kv_cache, "Give back only the KV cache", COMMAND,
     .body = BODY_IGNORED},
    {POST, "/pause", pause_engine, "Stop generating", plain_error, COMMAND, .body = BODY_IGNORED},
    {POST, "/resume", resume_engine, "Lift a pause", plain_error, COMMAND, .body = BODY_IGNORED,
     .unblocks = true},
    {POST, "/abort_requests", abort_requests, "End some requests, or all", COMMAND, .unblocks = true},
    {POST, "/reset_prefix_cache", reset_prefix_cache, "Forget cached prefixes", COMMAND,
     .body = BODY_IGNORED},
    {POST, "/reset_mm_cache", reset_absent_cache, "Nothing to reset", COMMAND, .body = BODY_IGNORED},
    {POST, "/reset_encoder_cache", reset_absent_cache, "Nothing to reset", COMMAND,
     .body = BODY_IGNORED},
    {POST, "/start_weight_update", start_update, "Open an update", COMMAND},
    {POST, "/finish_weight_update", finish_update, "Publish it", COMMAND},
    {POST, "/update_weight_version", update_version, "Rename the weights", success_false, COMMAND},
    {0},
};
/* clang-format on */
