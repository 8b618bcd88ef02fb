/* Berth's own routes for an update: the upload, and the abandon. */
#include "app/common/output.h"
#include "app/server/routes/tables.h"
#include "app/server/routes/updates.h"
#include "base/error.h"

static berth_status copy_body(http_request *request, berth_upload *into, size_t *tensors,
                              berth_error *error) {
    for (;;) {
        const void *bytes = NULL;
        size_t count = 0;
        TRY(http_read_body(request, &bytes, &count, error));
        if (count == 0)
            return berth_upload_finish(into, tensors, error);
        TRY(berth_upload_write(into, bytes, count, error));
    }
}

static berth_status upload(http_request *request, berth_error *error) {
    const service *served = http_service(request);
    berth_upload *file = NULL;
    size_t tensors = 0;
    berth_update update;
    TRY(update_read(request, NULL, &update, error));
    http_skip_on_failure(request);
    TRY(berth_update_upload(served->engine, &update, http_content_length(request), &file, error));
    berth_status status = copy_body(request, file, &tensors, error);
    berth_upload_close(file);
    TRY(status);
    berth_report now = service_report(served);
    json_object *reply = json_object_new_object();
    put_size(reply, "tensors_written", tensors);
    put_text(reply, "weight_version", now.weight_version);
    return http_reply_json(request, reply);
}

static berth_status abandon(http_request *request, berth_error *error) {
    berth_update update;
    TRY(update_read(request, http_body_json(request), &update, error));
    TRY(berth_update_cancel(http_service(request)->engine, &update,
                            http_query(request, "reason", 0), error));
    return http_reply_text(request, JSON_TYPE, "{\"message\":\"Weight update abandoned\"}");
}

/* clang-format off */
const route weights_routes[] = {
    {POST | PUT, "/berth/weights", upload, "Write the tensors of a safetensors file", COMMAND,
     .body = BODY_STREAMED, CARRIES_WEIGHTS},
    {POST, "/berth/abandon_update", abandon, "End the open update as a failure", COMMAND,
     .unblocks = true},
    {0},
};
/* clang-format on */
