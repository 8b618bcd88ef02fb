/* Which update a call belongs to, and what its success or refusal does to that update. */
#include <stdio.h>
#include <string.h>

#include "app/server/core.h"
#include "base/error.h"

berth_status control_check_ticket(const exchange *call, berth_error *error) {
    const char *given = exchange_query(call, "update", 0);
    char latest[24];
    snprintf(latest, sizeof latest, "%zu", atomic_load(&controls_of(call)->ticket));
    if (given && strcmp(given, latest) != 0)
        return fail(error, BERTH_CONFLICT,
                    "update %.20s has been abandoned, or another has been begun since", given);
    return BERTH_OK;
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
