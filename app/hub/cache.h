/* One repository's part of the Hugging Face cache, laid out as huggingface_hub lays it out.
 * Every name, etag and commit passed in must have passed its check in names.h. */
#ifndef BERTH_APP_HUB_CACHE_H
#define BERTH_APP_HUB_CACHE_H

#include <limits.h>

#include "app/hub/names.h"
#include "base/json.h"

typedef struct hub_cache {
    char folder[PATH_MAX]; /* CACHE/models--OWNER--NAME */
    char locks[PATH_MAX];  /* CACHE/.locks/models--OWNER--NAME */
} hub_cache;

/* A commit's files as they are on disk, which may be none of them. */
typedef struct hub_snapshot {
    const hub_cache *cache;
    char commit[HUB_COMMIT_LENGTH + 1];
    char folder[PATH_MAX];
} hub_snapshot;

typedef struct hub_blob {
    char path[PATH_MAX];
    char partial[PATH_MAX]; /* where its bytes go until all have come and been checked */
    char lock[PATH_MAX];
} hub_blob;

/* These three work out paths, and create nothing. */
berth_status hub_cache_locate(hub_cache *cache, const char *root, const char *id,
                              berth_error *error);
berth_status hub_snapshot_locate(hub_snapshot *snapshot, const hub_cache *cache, const char *commit,
                                 berth_error *error);
berth_status hub_blob_locate(hub_blob *blob, const hub_cache *cache, const char *etag,
                             berth_error *error);

/* Finds the snapshot that `revision` last stood for. False if there is none. */
bool hub_snapshot_find(hub_snapshot *snapshot, const hub_cache *cache, const char *revision);

/* Makes `revision` stand for the snapshot, in one step. */
berth_status hub_snapshot_publish(const hub_snapshot *snapshot, const char *revision,
                                  berth_error *error);

bool hub_snapshot_has(const hub_snapshot *snapshot, const char *name);
berth_status hub_snapshot_link(const hub_snapshot *snapshot, const char *name, const char *etag,
                               berth_error *error);

/* A note that the commit has no such file, as opposed to one not yet downloaded. */
void hub_snapshot_mark_absent(const hub_snapshot *snapshot, const char *name);
bool hub_snapshot_is_marked_absent(const hub_snapshot *snapshot, const char *name);

/* The commit's file names as the keys of an object, if huggingface_hub has saved them; otherwise
 * NULL. The caller releases it. */
json_object *hub_snapshot_saved_listing(const hub_snapshot *snapshot);

/* Makes the folders that the blob needs, and waits until no other process is writing it. Closing
 * `*descriptor` releases the lock. */
berth_status hub_blob_lock(const hub_blob *blob, const char *name, int *descriptor,
                           berth_error *error);

bool hub_blob_is_whole(const hub_blob *blob, size_t size);

/* The length of an unfinished download that can be resumed, or 0. */
size_t hub_blob_partial_size(const hub_blob *blob, size_t size);

/* The bytes that this user may still write; SIZE_MAX if the file system does not say. */
size_t hub_cache_free_bytes(const hub_cache *cache);

#endif
