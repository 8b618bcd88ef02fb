#include "app/server/routes/sync/calls.h"

#include <stdlib.h>
#include <string.h>

#include <nettle/base64.h>

#include "app/server/routes/arguments.h"
#include "app/server/routes/updates.h"
#include "base/error.h"
#include "base/parse.h"

/* Only a shutdown ends a command's wait. One whose client leaves is still carried out, and then its
 * trainer may still be broadcasting. */
static berth_status check_client(void *request, berth_error *error) {
    return http_check_client(request, error);
}

/* ---- Groups -------------------------------------------------------------------------------- */

void sync_report_missed_call(const http_request *request, const berth_error *cause) {
    atomic_store(&context_of(request)->transfer.missed_a_call, true);
    update_report_failure(request, cause);
}

void sync_take_call(http_request *request) {
    http_set_on_failure(request, update_report_failure);
}

berth_status sync_leave(http_request *request, const char *name, berth_error *error) {
    relay_leave(&context_of(request)->transfer.relays, name);
    return berth_group_leave(http_service(request)->engine, name, error);
}

static void leave_if_out_of_step(http_request *request) {
    if (atomic_exchange(&context_of(request)->transfer.missed_a_call, false))
        sync_leave(request, NULL, NULL);
}

/* AReaL sends the port as a string. */
static size_t read_port(json_reader *reader, json_object *fields, const char *key) {
    json_object *value = json_member(fields, key);
    uint64_t port = 0;
    if (!json_object_is_type(value, json_type_string))
        return (size_t)reader_integer(reader, fields, key, 0, 1, UINT16_MAX);
    if (!read_digits(json_object_get_string(value), (size_t)json_object_get_string_len(value),
                     &port) ||
        port < 1 || port > UINT16_MAX)
        reader_fail(reader, BERTH_INVALID, "%s must be a number from 1 to %d", key, UINT16_MAX);
    return port;
}

berth_group sync_read_group(json_reader *reader, json_object *fields, const char *host_key,
                            const char *port_key) {
    berth_group group = {.size = sizeof group};
    if (host_key) {
        reader_require(reader, fields, host_key);
        reader_require(reader, fields, port_key);
        group.host = reader_string(reader, fields, host_key, NULL);
        group.port = read_port(reader, fields, port_key);
    }
    reader_require(reader, fields, "rank_offset");
    group.rank_offset = (size_t)reader_integer(reader, fields, "rank_offset", 0, 0, INT32_MAX);
    return group;
}

berth_status sync_join(http_request *request, berth_group group, bool by_gloo, berth_error *error) {
    const service *served = http_service(request);
    relay_table *relays = &context_of(request)->transfer.relays;
    group.nccl_library = served->transfer.nccl_library;
    group.watch = (berth_watch){check_client, request};
    leave_if_out_of_step(request);
    if (by_gloo) {
        TRY(berth_group_leave(served->engine, group.name, error));
        return relay_join(relays, served, &group, error);
    }
    relay_leave(relays, group.name);
    return berth_group_join(served->engine, &group, error);
}

/* ---- Reading a call ------------------------------------------------------------------------ */

static void read_shape(json_reader *reader, json_object *shapes, size_t index, size_t *extents) {
    json_object *shape = json_object_array_get_idx(shapes, index);
    bool is_shape = json_object_is_type(shape, json_type_array);
    for (size_t axis = 0; is_shape && axis < json_length(shape); axis++) {
        int64_t extent = 0;
        is_shape =
            json_whole_number(json_object_array_get_idx(shape, axis), &extent) && extent >= 0;
        extents[axis] = (size_t)extent;
    }
    if (!is_shape)
        reader_fail(reader, BERTH_INVALID, "shapes[%zu] is not a list of sizes", index);
}

static const char *read_text(json_reader *reader, json_object *list, const char *name,
                             size_t index) {
    const char *text = reader_list_string(reader, list, name, index);
    if (strlen(text) != (size_t)json_object_get_string_len(json_object_array_get_idx(list, index)))
        reader_fail(reader, BERTH_INVALID, "%s[%zu] holds a NUL", name, index);
    return text;
}

void sync_read_tensors(sync_call *self, json_reader *reader, json_object *fields,
                       const char *dtypes_key) {
    json_object *names = reader_array(reader, fields, "names");
    json_object *dtypes = reader_array(reader, fields, dtypes_key);
    json_object *shapes = reader_array(reader, fields, "shapes");
    size_t count = json_length(names), extents = 0;
    if (json_length(dtypes) != count || json_length(shapes) != count)
        reader_fail(reader, BERTH_INVALID, "there are %zu names, %zu %s and %zu shapes", count,
                    json_length(dtypes), dtypes_key, json_length(shapes));
    if (reader->status != BERTH_OK)
        return;
    for (size_t i = 0; i < count; i++)
        extents += json_length(json_object_array_get_idx(shapes, i));
    self->tensors = calloc(count + 1, sizeof *self->tensors);
    size_t *next = self->extents = calloc(extents + 1, sizeof *self->extents);
    if (!self->tensors || !self->extents) {
        reader_fail(reader, BERTH_NO_MEMORY, "out of memory for a list of tensors");
        return;
    }
    for (; self->count < count; next += self->tensors[self->count++].rank) {
        size_t i = self->count;
        read_shape(reader, shapes, i, next);
        self->tensors[i] = (berth_sent_tensor){read_text(reader, names, "names", i),
                                               read_text(reader, dtypes, dtypes_key, i), next,
                                               json_length(json_object_array_get_idx(shapes, i))};
    }
}

void *reader_base64(json_reader *reader, json_object *text, const char *name, size_t *bytes) {
    size_t length = (size_t)json_object_get_string_len(text);
    uint8_t *data = malloc(*bytes = BASE64_DECODE_LENGTH(length) + 1);
    struct base64_decode_ctx decoder;
    base64_decode_init(&decoder);
    if (data && json_object_is_type(text, json_type_string) &&
        base64_decode_update(&decoder, bytes, data, length, json_object_get_string(text)) &&
        base64_decode_final(&decoder))
        return data;
    reader_fail(reader, data ? BERTH_INVALID : BERTH_NO_MEMORY, "%s can't be read as base64", name);
    free(data);
    return NULL;
}

void sync_read_pickles(sync_call *self, json_reader *reader, json_object *value, const char *name) {
    bool is_list = json_object_is_type(value, json_type_array);
    size_t count = is_list ? json_length(value) : 1;
    if (!(self->pickles = calloc(count + 1, sizeof *self->pickles))) {
        reader_fail(reader, BERTH_NO_MEMORY, "out of memory for %s", name);
        return;
    }
    for (; self->pickle_count < count && reader->status == BERTH_OK; self->pickle_count++) {
        berth_pickle *next = &self->pickles[self->pickle_count];
        next->data = reader_base64(
            reader, is_list ? json_object_array_get_idx(value, self->pickle_count) : value, name,
            &next->bytes);
    }
}

/* ---- Making it ----------------------------------------------------------------------------- */

static void free_call(sync_call *self) {
    for (size_t i = 0; i < self->pickle_count; i++)
        free((void *)self->pickles[i].data);
    free(self->pickles);
    free(self->tensors);
    free(self->extents);
}

berth_status sync_receive(http_request *request, sync_call *self, const json_reader *reader,
                          berth_broadcast broadcast) {
    const service *served = http_service(request);
    relay_table *relays = &context_of(request)->transfer.relays;
    broadcast.size = sizeof broadcast;
    broadcast.tensors = self->tensors;
    broadcast.count = self->count;
    broadcast.refusal = &self->refusal;
    broadcast.watch = (berth_watch){check_client, request};
    leave_if_out_of_step(request);
    berth_status status = reader->status;
    if (status != BERTH_OK) {
        sync_leave(request, broadcast.group, NULL);
    } else {
        http_skip_on_failure(request);
        status =
            relay_has_group(relays, broadcast.group)
                ? relay_receive(relays, served, &self->update, &broadcast, reader->error)
                : berth_update_receive(served->engine, &self->update, &broadcast, reader->error);
    }
    free_call(self);
    return status;
}

berth_status sync_import(http_request *request, sync_call *self, const json_reader *reader,
                         berth_handles handles) {
    handles.size = sizeof handles;
    handles.pickles = self->pickles;
    handles.pickle_count = self->pickle_count;
    handles.tensors = self->tensors;
    handles.count = self->count;
    handles.refusal = &self->refusal;
    handles.watch = (berth_watch){check_client, request};
    berth_status status = reader->status;
    if (status == BERTH_OK) {
        http_skip_on_failure(request);
        status = berth_update_import(http_service(request)->engine, &self->update, &handles,
                                     reader->error);
    }
    free_call(self);
    return status;
}
