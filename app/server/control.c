#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "app/output.h"
#include "app/server/core.h"
#include "base/error.h"
#include "base/sizes.h"

const char *const state_names[STATE_KINDS] = {
    [BERTH_STATE_SERVING] = "serving",       [BERTH_STATE_PAUSED] = "paused",
    [BERTH_STATE_ASLEEP] = "asleep",         [BERTH_STATE_UPDATING] = "updating",
    [BERTH_STATE_INCOMPLETE] = "incomplete", [BERTH_STATE_FAILED] = "failed"};

void controls_open(controls *self, const service *served) {
    *self = (controls){.holds_lock = PTHREAD_MUTEX_INITIALIZER,
                       .refusal_lock = PTHREAD_MUTEX_INITIALIZER,
                       .path_lock = PTHREAD_MUTEX_INITIALIZER,
                       .snapshot_lock = PTHREAD_MUTEX_INITIALIZER,
                       .recorder.lock = PTHREAD_MUTEX_INITIALIZER};
    snprintf(self->model_path, sizeof self->model_path, "%s", served->model);
}

void controls_close(controls *self) {
    buffer_free(&self->snapshot);
    free(self->recorder.counts);
}

controls *controls_of(const exchange *call) {
    return &call->server->controls;
}

berth_report report_of(const service *served) {
    berth_report report = {.size = sizeof report};
    berth_get_report(served->engine, &report);
    return report;
}

size_t waiting_samples(const berth_report *report) {
    return size_max(report->running + report->waiting, report->requests) - report->running;
}

size_t kv_capacity(const berth_info *info) {
    return info->max_total_tokens * info->ranks;
}

berth_status control_hold(exchange *call, hold reason, berth_pause_mode mode, berth_error *error) {
    const service *served = exchange_service(call);
    controls *self = controls_of(call);
    /* A repeat spares what has arrived since the first call, as the engine does. */
    if (mode == BERTH_ABORT && !report_of(served).paused)
        submissions_forestall(call->server);
    atomic_fetch_add(&self->arriving[reason], 1);
    berth_status status = berth_pause(served->engine, mode, error);
    pthread_mutex_lock(&self->holds_lock);
    /* A lift may have come between the pause and the lock. */
    if (status == BERTH_OK && !report_of(served).paused)
        status = berth_pause(served->engine, BERTH_KEEP, error);
    if (status == BERTH_OK)
        atomic_fetch_or(&self->holds, 1U << reason);
    atomic_fetch_sub(&self->arriving[reason], 1);
    pthread_mutex_unlock(&self->holds_lock);
    return status;
}

/* It also calls off a hold that is still draining, which would otherwise land after its lift. */
berth_status control_lift(exchange *call, hold reason, berth_error *error) {
    controls *self = controls_of(call);
    pthread_mutex_lock(&self->holds_lock);
    unsigned before = atomic_fetch_and(&self->holds, ~(1U << reason));
    bool frees = before ? before == 1U << reason : atomic_load(&self->arriving[reason]) > 0;
    berth_status status = frees ? berth_resume(exchange_service(call)->engine, error) : BERTH_OK;
    pthread_mutex_unlock(&self->holds_lock);
    return status;
}

bool control_is_held(const exchange *call, hold reason) {
    return atomic_load(&controls_of(call)->holds) & 1U << reason;
}

berth_status control_abort(exchange *call, json_object *ids, size_t *count, berth_error *error) {
    return submissions_abort(call, ids, count, error);
}

berth_status control_abort_all(exchange *call, size_t *count, berth_error *error) {
    size_t unsubmitted = submissions_forestall(call->server);
    TRY(berth_abort_all(exchange_service(call)->engine, count, error));
    if (count)
        *count += unsubmitted;
    return BERTH_OK;
}

berth_status control_sleep(exchange *call, int level, berth_pause_mode mode, berth_error *error) {
    const service *served = exchange_service(call);
    if (mode == BERTH_ABORT && !report_of(served).asleep)
        submissions_forestall(call->server);
    return berth_sleep(served->engine, level, mode, error);
}

/* The engine refuses an empty upload, which fails an update that was begun and touches no other.
 * False if there is one that had failed already. */
static bool send_empty_part(berth_engine *engine) {
    berth_upload *empty = NULL;
    berth_status status = berth_upload_open(engine, 0, NULL, &empty, NULL);
    if (status == BERTH_OK) {
        berth_upload_finish(empty, NULL, NULL);
        berth_upload_close(empty);
    }
    return status != BERTH_CONFLICT;
}

/* Some trainers ignore an error and go on to finish, which would publish old or mixed weights. */
void control_report_refusals(exchange *call) {
    berth_engine *engine = exchange_service(call)->engine;
    controls *self = controls_of(call);
    /* Held throughout, so that no finish overtakes a report that is on its way. */
    pthread_mutex_lock(&self->refusal_lock);
    if (atomic_exchange(&self->part_refused, false) && send_empty_part(engine))
        atomic_store(&self->part_lost, !send_empty_part(engine));
    pthread_mutex_unlock(&self->refusal_lock);
}

void control_hand_over(exchange *call) {
    call->weights_at_stake = false;
}

berth_status control_update_folder(exchange *call, const char *folder, const char *version,
                                   berth_error *error) {
    controls *self = controls_of(call);
    control_hand_over(call);
    TRY(berth_update_folder(exchange_service(call)->engine, folder, version, error));
    if (folder) {
        pthread_mutex_lock(&self->path_lock);
        snprintf(self->model_path, sizeof self->model_path, "%s", folder);
        pthread_mutex_unlock(&self->path_lock);
    }
    return BERTH_OK;
}

/* The engine writes a folder as an update of its own once the begun one has failed. Abandoning
 * comes last, so that a bad folder neither ends a lone upload nor lets the rest of a failed update
 * in. */
berth_status control_replace_weights(exchange *call, const char *folder, const char *version,
                                     berth_error *error) {
    berth_engine *engine = exchange_service(call)->engine;
    send_empty_part(engine);
    bool was_begun = !send_empty_part(engine);
    TRY(control_update_folder(call, folder, version, error));
    return was_begun ? berth_update_abandon(engine, error) : BERTH_OK;
}

berth_status refuse_transport(const char *transport, berth_error *error) {
    return fail(error, BERTH_UNSUPPORTED,
                "Berth does not take weights by %s. Save them in a folder and POST "
                "/update_weights_from_disk {\"model_path\"}, /update_weights {\"weight_dir\"} or "
                "/collective_rpc {\"method\": \"reload_weights\"}, or POST safetensors files to "
                "/berth/weights",
                transport);
}

unsigned reader_choice(json_reader *reader, const char *name, const char *text,
                       const choice *choices) {
    buffer words = {0};
    const choice *row = choices;
    for (; text && row->word && strcasecmp(text, row->word) != 0; row++)
        buffer_format(&words, "%s%s", row == choices ? "" : ", ", row->word);
    if (!row->word)
        reader_fail(reader, BERTH_INVALID, "%s is \"%.60s\", but must be one of %s", name, text,
                    words.data ? words.data : "a few words");
    buffer_free(&words);
    return row->word ? row->value : choices->value;
}

bool reader_query_boolean(json_reader *reader, const exchange *call, const char *name,
                          bool fallback) {
    static const choice spellings[] = {{"true", 1}, {"false", 0}, {"1", 1},   {"0", 0}, {"yes", 1},
                                       {"no", 0},   {"on", 1},    {"off", 0}, {0}};
    const char *text = exchange_query(call, name, 0);
    return text ? reader_choice(reader, name, text, spellings) : fallback;
}

const char *reader_version(json_reader *reader, json_object *object, const char *key) {
    const char *version = reader_string(reader, object, key, NULL);
    if (!version)
        return NULL;
    size_t length = 0;
    while (version[length] >= ' ' && version[length] <= '~')
        length++;
    if (length == 0 || length >= BERTH_VERSION_BYTES || version[length] != '\0')
        reader_fail(reader, BERTH_INVALID, "%s must be 1 to %d printable ASCII characters", key,
                    BERTH_VERSION_BYTES - 1);
    return version;
}

const char *reader_list_string(json_reader *reader, json_object *list, const char *name,
                               size_t index) {
    json_object *element = json_object_array_get_idx(list, index);
    if (json_object_is_type(element, json_type_string))
        return json_object_get_string(element);
    reader_fail(reader, BERTH_INVALID, "%s[%zu] is %s, but must be a string", name, index,
                json_type_to_name(json_object_get_type(element)));
    return "";
}

bool exchange_had_body(const exchange *call) {
    return call->received_bytes > 0;
}

berth_status reply_text(exchange *call, const char *type, const char *text) {
    buffer body = {0};
    buffer_append_text(&body, text);
    exchange_reply(call, MHD_HTTP_OK, type, &body);
    return BERTH_OK;
}

berth_status reply_object(exchange *call, json_object *reply) {
    exchange_reply_json(call, reply);
    return BERTH_OK;
}

json_object *success_object(const char *message) {
    json_object *reply = json_object_new_object();
    put_boolean(reply, "success", true);
    put_text(reply, "message", message);
    return reply;
}

berth_status control_check_ticket(const exchange *call, berth_error *error) {
    const char *given = exchange_query(call, "update", 0);
    char latest[24];
    snprintf(latest, sizeof latest, "%zu", atomic_load(&controls_of(call)->ticket));
    if (given && strcmp(given, latest) != 0)
        return fail(error, BERTH_CONFLICT,
                    "update %.20s has been abandoned, or another has been begun since", given);
    return BERTH_OK;
}
