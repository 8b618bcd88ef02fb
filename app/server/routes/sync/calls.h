/* What the routes that take weights from a trainer's group or GPUs share. */
#ifndef BERTH_SERVER_ROUTES_SYNC_CALLS_H
#define BERTH_SERVER_ROUTES_SYNC_CALLS_H

#include "app/server/routes/context.h"

/* For a row whose request may announce broadcasts. If it fails before its handler, nobody receives
 * those, and they would be taken for the next call's. So that call first leaves every group. */
#define ANNOUNCES_BROADCASTS .on_failure = sync_report_missed_call
failure_hook sync_report_missed_call;

/* The handler of such a row calls this first. */
void sync_take_call(http_request *request);

/* Reads `rank_offset`, and the store's host and port under the given keys. */
berth_group sync_read_group(json_reader *reader, json_object *fields, const char *host_key,
                            const char *port_key);
berth_status sync_join(http_request *request, berth_group group, bool by_gloo, berth_error *error);
berth_status sync_leave(http_request *request, const char *name, berth_error *error);

/* One call with weights. A zeroed one is empty. */
typedef struct sync_call {
    berth_update update;
    berth_error refusal; /* a fault that leaves it clear what the sender will send */
    berth_sent_tensor *tensors;
    size_t count;
    size_t *extents;
    berth_pickle *pickles;
    size_t pickle_count;
} sync_call;

/* Reads the lists `names`, `shapes` and `dtypes_key`. They are lent from `fields`. */
void sync_read_tensors(sync_call *self, json_reader *reader, json_object *fields,
                       const char *dtypes_key);

/* Decodes `value`, a string of base64 or a list of them. */
void sync_read_pickles(sync_call *self, json_reader *reader, json_object *value, const char *name);

/* These two fill in what `self` has, make the call, and free `self`. `reader` has read it; after a
 * failure there, the first leaves the group. */
berth_status sync_receive(http_request *request, sync_call *self, const json_reader *reader,
                          berth_broadcast broadcast);
berth_status sync_import(http_request *request, sync_call *self, const json_reader *reader,
                         berth_handles handles);

/* Decodes base64 into memory that the caller frees; NULL after a failure. */
void *reader_base64(json_reader *reader, json_object *text, const char *name, size_t *bytes);

#endif
