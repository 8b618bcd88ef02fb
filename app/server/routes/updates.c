#include "app/server/routes/updates.h"

#include <stdio.h>
#include <string.h>

#include "app/common/flags.h"
#include "app/server/routes/arguments.h"
#include "app/server/routes/context.h"
#include "base/error.h"

/* 0 if it is absent. A malformed id becomes UINT64_MAX, which matches no update and no sender. */
static uint64_t read_id(const http_request *request, const char *key) {
    const char *text = http_query(request, key, 0);
    uint64_t number = 0;
    return !text ? 0 : read_digits(text, strlen(text), &number) && number ? number : UINT64_MAX;
}

static berth_update read_query(json_reader *query, const http_request *request) {
    return (berth_update){.size = sizeof(berth_update),
                          .id = read_id(request, "update"),
                          .version = http_query(request, "weight_version", 0),
                          .partial = reader_query_boolean(query, request, "partial", false),
                          .lone = reader_query_boolean(query, request, "lone", false),
                          .sender = read_id(request, "sender")};
}

berth_status update_read(const http_request *request, json_object *fields, berth_update *update,
                         berth_error *error) {
    json_reader query = {.source = "the query", .error = error};
    *update = read_query(&query, request);
    TRY(query.status);
    if (!fields)
        return BERTH_OK;
    json_reader body = {.source = "the body", .error = error};
    const char *version = reader_version(&body, fields, "weight_version");
    if (version && update->version && strcmp(version, update->version) != 0)
        reader_fail(&body, BERTH_INVALID, "weight_version is not the one in the query");
    update->version = version ? version : update->version;
    update->partial = reader_boolean(&body, fields, "partial", update->partial);
    update->id =
        (uint64_t)reader_integer(&body, fields, "update", (int64_t)update->id, 1, INT64_MAX);
    return body.status;
}

void update_report_failure(const http_request *request, const berth_error *cause) {
    berth_error ignored;
    berth_update update =
        read_query(&(json_reader){.source = "the query", .error = &ignored}, request);
    berth_update_fail(http_service(request)->engine, &update, cause->message);
}

berth_status update_from_folder(http_request *request, const berth_update *update,
                                const char *folder, berth_error *error) {
    model_path *path = &context_of(request)->model_path;
    http_skip_on_failure(request);
    TRY(berth_update_load(http_service(request)->engine, update, folder, error));
    if (folder && !update->partial) {
        pthread_mutex_lock(&path->lock);
        snprintf(path->text, sizeof path->text, "%s", folder);
        pthread_mutex_unlock(&path->lock);
    }
    return BERTH_OK;
}

berth_status refuse_transport(const char *transport, berth_error *error) {
    return fail(error, BERTH_UNSUPPORTED,
                "Berth does not take weights by %s. Send them by NCCL, CUDA IPC or gloo; or save "
                "them in a folder and POST "
                "/update_weights_from_disk {\"model_path\"}, /update_weights {\"weight_dir\"} or "
                "/collective_rpc {\"method\": \"reload_weights\"}, or POST safetensors files to "
                "/berth/weights",
                transport);
}
