/* The state machine of weight updates: which update a call belongs to, when that update fails, and
 * when it publishes a version. Every way in comes through here, and nothing else keeps any of this.
 * It is pure: it touches no weight, thread or clock.
 *
 *                 a start, or a part            its finish, if it has written
 *                 that is no other's            every required tensor
 *         ENDED -----------------------> OPEN ---------------------------------> ENDED, published
 *                                         |  \__ any other finish; an abandon __> ENDED
 *              a refused part, a second   |
 *              start, another version,    v       its finish; an abandon
 *              a timeout, lost weights  FAILED ----------------------------------> ENDED
 *
 * There is one update at a time, and what an unpublished one has touched becomes missing. A failed
 * update lingers only to refuse its remaining parts; the next one takes its place.
 *
 * A transport calls update_admit before it writes a part, update_touch before each write, and then
 * update_end_part, or update_fail. */
#ifndef BERTH_WEIGHTS_UPDATE_STATE_H
#define BERTH_WEIGHTS_UPDATE_STATE_H

#include "weights/validity.h"

typedef enum update_stage { UPDATE_ENDED, UPDATE_OPEN, UPDATE_FAILED } update_stage;

/* What opened an update decides what finishes it. */
typedef enum update_opener {
    OPENED_BY_START,       /* its finish */
    OPENED_BY_CALL,        /* the end of that one call */
    OPENED_WHILE_SUSPENDED /* by a part, in a pause or a sleep: the resume or wake that ends those
                            */
} update_opener;

typedef struct update_record {
    update_stage stage;
    update_opener opener;
    uint64_t id, sender;
    bool partial;
    bool has_parts;
    bool suspended;   /* it opened in a pause or a sleep that has not ended */
    bool needs_id;    /* so a call without it is another sender's */
    bool needs_name;  /* a part has named its version, so every part without the id must */
    bool interrupted; /* a pause or a sleep, as a new sender would make, came after its last part */
    bool unchanged;   /* the weights are whole, and none of its writes has changed them */
    size_t uploads;   /* under way */
    int cut_tensors;  /* of which one call has written a part, and a later one is to write the rest
                       */
    uint64_t folder_stamp;             /* if it has read a whole folder; otherwise 0 */
    char version[BERTH_VERSION_BYTES]; /* that its calls have named, or "" */
    berth_error failure;
} update_record;

typedef struct update_state {
    update_record latest;
    validity_table validity;
    char version[BERTH_VERSION_BYTES]; /* that is published */
    bool finish_repeats;               /* the latest call was a finish that published */
    uint64_t name_seed;
    /* The latest whole folder gets its version back when the same files are read again. */
    uint64_t folder_stamp;
    char folder_version[BERTH_VERSION_BYTES];
    bool holds_folder; /* nothing has been written since it was published */
} update_state;

/* Ids and generated names come from `seed`, so those of an earlier process mean nothing to this
 * one. Destroy the state even if this fails. */
berth_status update_state_create(update_state *self, const layout *model, uint64_t seed,
                                 berth_error *error);
void update_state_destroy(update_state *self);

/* Whether `call` speaks for this update, open or failed. */
bool update_owns(const update_record *self, const berth_update *call);

/* ---- A sender's calls. After one succeeds, `latest` is the update that it belongs to ---- */

/* `suspended` says that the engine is paused, or that some part of it sleeps. */
berth_status update_start(update_state *self, const berth_update *call, bool suspended,
                          berth_error *error);

/* Takes a call with weights into an update, which it may open. `tensors` is NULL if they are not
 * known yet. Asking first whether it would be refused changes nothing. */
berth_status update_admit(update_state *self, const berth_update *call, const weight_batch *tensors,
                          bool suspended, berth_error *error);
bool update_would_refuse(const update_state *self, const berth_update *call,
                         const weight_batch *tensors, bool suspended);

/* Called before the weight batch's first byte is written. As validity_touch. */
bool update_touch(update_state *self, const weight_batch *tensors);

/* Whether the writer should tell `latest.unchanged` if the next write changes a value, since an
 * update with no version keeps the name of weights that it leaves as they were. */
bool update_watches_changes(const update_state *self);

/* Called once an admitted call has written all that it had. */
berth_status update_end_part(update_state *self, const berth_update *call, berth_error *error);

/* Names the open update's version or, if there is none, renames the weights. */
berth_status update_name(update_state *self, const berth_update *call, berth_error *error);

berth_status update_finish(update_state *self, const berth_update *call, berth_error *error);
berth_status update_abandon(update_state *self, const berth_update *call, const char *reason,
                            berth_error *error);

/* BERTH_CONFLICT, with the reason, unless the update with this id is open. */
berth_status update_require_open(const update_state *self, uint64_t id, berth_error *error);

/* ---- What happens to an update ---- */

/* Fails the open update, if there is one. Returns the status of `cause`. */
berth_status update_fail(update_state *self, const berth_error *cause);

/* A call with weights failed its checks. Some senders ignore errors, so its update fails too. */
berth_status update_refuse(update_state *self, const berth_update *call, berth_error *cause);

/* The engine has been paused or put to sleep. */
void update_note_suspension(update_state *self);

/* A resume or a wake has left the engine neither paused nor asleep. */
berth_status update_end_suspension(update_state *self, berth_error *error);

/* Makes every tensor missing, as validity_drop does, and fails an update that had written any. */
void update_lose_weights(update_state *self, bool keeps_optional);

#endif
