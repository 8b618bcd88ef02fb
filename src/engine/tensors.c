/* The public calls about weights. Each checks what it can on its caller's thread, so a
 * refusal never waits for a drain and a slow disk never stalls a step. */
#include <stdlib.h>

#include "base/file.h"
#include "base/floats.h"
#include "base/sized.h"
#include "checkpoint/folder.h"
#include "checkpoint/safetensors.h"
#include "engine/engine.h"
#include "weights/admission.h"

/* Posts the parcel if its checks passed, or else their refusal, which `order` holds. */
static berth_status deliver(berth_engine *engine, command *order, berth_status checked,
                            parcel *tensors, berth_error *error) {
    order->kind = checked == BERTH_OK ? COMMAND_WRITE : COMMAND_REFUSE;
    order->error.status = checked;
    order->write.tensors = tensors;
    berth_status status = engine_post_command(engine, order, error);
    parcel_free(tensors);
    return status;
}

static berth_status check_folder(berth_engine *engine, const char *folder, char path[PATH_MAX],
                                 checkpoint *files, parcel *tensors, berth_error *error) {
    if (folder) {
        TRY(path_absolute(path, folder, error));
    } else {
        pthread_mutex_lock(&engine->mail.lock);
        memcpy(path, engine->mail.folder, PATH_MAX);
        pthread_mutex_unlock(&engine->mail.lock);
    }
    return parcel_from_folder(tensors, &engine->design.weights, path, files, error);
}

berth_status berth_update_folder(berth_engine *engine, const char *folder, const char *version,
                                 berth_error *error) {
    char path[PATH_MAX];
    checkpoint files = {0};
    parcel tensors = {0};
    command order = {.write = {.version = version, .folder = path, .again = !folder}};
    berth_status status = check_version(version, &order.error);
    if (status == BERTH_OK)
        status = check_folder(engine, folder, path, &files, &tensors, &order.error);
    status = deliver(engine, &order, status, &tensors, error);
    checkpoint_close(&files);
    return status;
}

static bool is_on(const backend *device, const void *data) {
    return device->holds && device->holds(device, data);
}

static berth_status read_tensors(const backend *device, const berth_tensor *tensors, size_t count,
                                 tensor_source *sources, berth_error *error) {
    if (!sources)
        return fail_memory(error, "a list of tensors");
    const char *next = (const char *)tensors; /* the caller's berth_tensor may be another size */
    for (size_t i = 0; i < count; i++, next += sized_size(next)) {
        berth_tensor given;
        TRY(sized_read(&given, sizeof given, next, "berth_tensor", error));
        if (!given.name)
            return fail(error, BERTH_INVALID, "tensors[%zu] has no name", i);
        if (!given.data || !stored_type_name(given.dtype))
            return fail(error, BERTH_INVALID, "%.300s has no %s", given.name,
                        given.data ? "dtype" : "data");
        sources[i] = (tensor_source){.name = given.name,
                                     .dtype = given.dtype,
                                     .stored_type = stored_type_name(given.dtype),
                                     .rank = given.rank,
                                     .bytes = given.bytes,
                                     .data = given.data,
                                     .fetch = is_on(device, given.data) ? device->fetch : NULL,
                                     .device = device};
        memcpy(sources[i].shape, given.shape, sizeof given.shape);
    }
    return BERTH_OK;
}

berth_status berth_update_tensors(berth_engine *engine, const berth_tensor *tensors, size_t count,
                                  const char *version, berth_error *error) {
    tensor_source *sources = calloc(size_add(count, 1), sizeof *sources);
    parcel checked = {0};
    command order = {.write = {.version = version}};
    berth_status status = check_version(version, &order.error);
    if (status == BERTH_OK)
        status = read_tensors(&engine->ranks.own.device, tensors, count, sources, &order.error);
    if (status == BERTH_OK)
        status =
            parcel_check(&checked, &engine->design.weights, sources, count, false, &order.error);
    status = deliver(engine, &order, status, &checked, error);
    free(sources);
    return status;
}

berth_status berth_update_begin(berth_engine *engine, berth_error *error) {
    return engine_post_command(engine, &(command){.kind = COMMAND_BEGIN}, error);
}

berth_status berth_update_finish(berth_engine *engine, const char *version, berth_error *error) {
    TRY(check_version(version, error));
    command order = {.kind = COMMAND_FINISH, .write = {.version = version}};
    return engine_post_command(engine, &order, error);
}

berth_status berth_update_abandon(berth_engine *engine, berth_error *error) {
    return engine_post_command(engine, &(command){.kind = COMMAND_ABANDON}, error);
}

berth_status berth_set_version(berth_engine *engine, const char *version, berth_error *error) {
    TRY(check_version(version, error));
    command order = {.kind = COMMAND_SET_VERSION, .write = {.version = version}};
    return engine_post_command(engine, &order, error);
}

berth_status berth_forget_weights(berth_engine *engine, berth_error *error) {
    return engine_post_command(engine, &(command){.kind = COMMAND_FORGET}, error);
}

bool berth_tensor_name(const berth_engine *engine, size_t index, char name[BERTH_NAME_BYTES]) {
    const layout *model = &engine->design.weights;
    if (index < model->units)
        name_format(model->config->family->names, layout_key(model, index), name);
    return index < model->units;
}

/* For BERTH_DTYPE_AUTO, in the format of its slots. */
static berth_status describe(const layout *model, const char *name, berth_dtype dtype,
                             tensor_key *key, berth_tensor *tensor, berth_error *error) {
    TRY(find_tensor(model, name ? name : "NULL", key, error));
    *tensor = (berth_tensor){.name = name, .dtype = dtype ? dtype : tensor_dtype(model, *key)};
    if (!dtype_is_float(tensor->dtype))
        return fail(error, BERTH_INVALID, "dtype is %d, which is not a float berth_dtype",
                    (int)dtype);
    tensor->rank = layout_shape(model, *key, tensor->shape);
    tensor->bytes = dtype_size(tensor->dtype);
    for (size_t i = 0; i < tensor->rank; i++)
        tensor->bytes *= tensor->shape[i];
    return BERTH_OK;
}

berth_status berth_tensor_describe(const berth_engine *engine, const char *name,
                                   berth_tensor *tensor, berth_error *error) {
    tensor_key key;
    berth_tensor found;
    TRY(sized_check(tensor, "berth_tensor", error));
    TRY(describe(&engine->design.weights, name, BERTH_DTYPE_AUTO, &key, &found, error));
    sized_write(tensor, &found, sizeof found);
    return BERTH_OK;
}

berth_status berth_tensor_read(berth_engine *engine, const char *name, berth_dtype dtype,
                               void *data, size_t bytes, berth_error *error) {
    tensor_key key;
    berth_tensor found;
    TRY(describe(&engine->design.weights, name, dtype, &key, &found, error));
    if (!data || bytes != found.bytes)
        return fail(error, BERTH_INVALID, "%s is %zu bytes as %s, but the buffer has %zu", name,
                    found.bytes, dtype_name(found.dtype), data ? bytes : 0);
    if (is_on(&engine->ranks.own.device, data))
        return fail(error, BERTH_INVALID, "the buffer for %s must be in the host's memory", name);
    command order = {.kind = COMMAND_READ, .read = {&key, found.dtype, data}};
    return engine_post_command(engine, &order, error);
}

berth_status berth_digests(berth_engine *engine, uint64_t *digests, size_t count,
                           berth_error *error) {
    if (!digests || count != engine->design.weights.units)
        return fail(error, BERTH_INVALID,
                    "there is room for %zu digests, but the model has %zu tensors",
                    digests ? count : 0, engine->design.weights.units);
    command order = {.kind = COMMAND_DIGEST, .read = {.data = digests}};
    return engine_post_command(engine, &order, error);
}

static berth_status digest_model(berth_engine *engine, uint64_t *digest, berth_error *error) {
    size_t count = engine->design.weights.units;
    uint64_t *digests = calloc(count, sizeof *digests);
    berth_status status =
        digests ? berth_digests(engine, digests, count, error) : fail_memory(error, "a digest");
    if (status == BERTH_OK)
        *digest = XXH3_64bits(digests, count * sizeof *digests);
    free(digests);
    return status;
}

berth_status berth_digest(berth_engine *engine, const char *name, uint64_t *digest,
                          berth_error *error) {
    if (!name)
        return digest_model(engine, digest, error);
    tensor_key key;
    TRY(find_tensor(&engine->design.weights, name, &key, error));
    command order = {.kind = COMMAND_DIGEST, .read = {.key = &key, .data = digest}};
    return engine_post_command(engine, &order, error);
}
