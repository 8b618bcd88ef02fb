/* What clients and routers ask before they send work: the model, its tokenizer, and the load. */
#include <string.h>

#include "app/common/output.h"
#include "app/server/http/request.h"
#include "app/server/routes/tables.h"
#include "base/error.h"

#define MODEL_PATH "/v1/models/"

static json_object *put_card(json_object *model, const char *name, const http_request *request) {
    const service *served = http_service(request);
    put_text(model, "id", name);
    put_text(model, "object", "model");
    put_size(model, "created", http_state(request)->started);
    put_text(model, "owned_by", "berth");
    put_text(model, "root", served->model);
    put_text(model, "parent", NULL);
    put_size(model, "max_model_len", served->info.max_model_len);
    return model;
}

static berth_status list_models(http_request *request, berth_error *error) {
    (void)error;
    json_object *reply = json_object_new_object();
    put_text(reply, "object", "list");
    const service *served = http_service(request);
    json_object *cards = put_list(reply, "data");
    put_card(put_object(cards, NULL), served->name, request);
    for (size_t i = 0; i < served->other_name_count; i++)
        put_card(put_object(cards, NULL), served->other_names[i], request);
    return http_reply_json(request, reply);
}

static berth_status get_model(http_request *request, berth_error *error) {
    const service *served = http_service(request);
    const char *name = http_path(request) + strlen(MODEL_PATH);
    const char *id = strcmp(name, served->model) == 0 ? served->name : name;
    if (service_has_name(served, name))
        return http_reply_json(request, put_card(json_object_new_object(), id, request));
    http_describe_error(request, HTTP_NOT_FOUND, "model");
    return fail(error, BERTH_NOT_FOUND, "model is '%.200s', but this server has '%s'", name,
                served->name);
}

static berth_status tokenizer_info(http_request *request, berth_error *error) {
    const service *served = http_service(request);
    if (!served->tokenizer)
        return fail(error, BERTH_UNSUPPORTED, "%s has no tokenizer", served->name);
    const char *description = berth_chat_describe(served->chat);
    TRY(http_reserve_reply(request, strlen(description), error));
    return http_reply_text(request, JSON_TYPE, description);
}

static berth_status server_load(http_request *request, berth_error *error) {
    (void)error;
    /* In this order, a request on its way to the engine is never missed. */
    size_t preparing = registry_count_preparing(&http_state(request)->registry);
    json_object *reply = json_object_new_object();
    put_size(reply, "server_load", preparing + service_report(http_service(request)).requests);
    return http_reply_json(request, reply);
}

const route discovery_routes[] = {
    {GET, "/v1/models", list_models, "The served model, in a list", .lane = LANE_INSTANT},
    {GET, MODEL_PATH "*", get_model, "The served model, by name", .lane = LANE_INSTANT},
    {GET, "/tokenizer_info", tokenizer_info, "The tokenizer's settings and the chat template",
     .body = BODY_IGNORED},
    {GET, "/load", server_load, "How many prompts are running or waiting", .lane = LANE_INSTANT},
    {0},
};
