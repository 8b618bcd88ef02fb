/* Which of a repository's files Berth reads, and whether a snapshot holds them all.
 * A listing is a JSON object whose keys are file names. It serves as a set that keeps its order. */
#ifndef BERTH_APP_HUB_SELECTION_H
#define BERTH_APP_HUB_SELECTION_H

#include "app/hub/cache.h"
#include "app/hub/hub.h"

bool hub_listing_has(json_object *listing, const char *name);
berth_status hub_listing_add(json_object *listing, const char *name, berth_error *error);

/* Fails if the names alone show that the repository is not a model that Berth can read. */
berth_status hub_listing_check(json_object *listing, hub_files files, berth_error *error);

/* The index that hub_select will read, which the snapshot must then hold; or NULL. */
const char *hub_select_index(json_object *listing, hub_files files);

/* Adds the files to download to `chosen`, in the order in which to download them. */
berth_status hub_select(const hub_snapshot *snapshot, json_object *listing, hub_files files,
                        json_object *chosen, berth_error *error);

/* Records what hub_snapshot_check will need to know of `listing`. */
void hub_snapshot_note_listing(const hub_snapshot *snapshot, json_object *listing);

/* Fails, naming a missing file, unless the snapshot is complete. Needs no network. */
berth_status hub_snapshot_check(const hub_snapshot *snapshot, hub_files files, berth_error *error);

#endif
