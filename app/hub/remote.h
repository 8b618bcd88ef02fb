/* One repository on the Hub: its requests, when to repeat them, and what their refusals mean.
 * No `error` may be NULL. */
#ifndef BERTH_APP_HUB_REMOTE_H
#define BERTH_APP_HUB_REMOTE_H

#include "app/hub/client.h"
#include "app/hub/names.h"
#include "base/json.h"

typedef struct hub_remote {
    const hub_settings *settings;
    hub_client *client;
    const char *id;
    const char *revision;
    char commit[HUB_COMMIT_LENGTH + 1]; /* set by hub_remote_list; all files are read at it */
} hub_remote;

typedef struct hub_file {
    const char *name;
    char etag[HUB_ETAG_LIMIT + 1];
    size_t size; /* may be HUB_UNKNOWN_SIZE */
} hub_file;

/* Where a file's bytes go. `write` gets them in order, but starts again from offset 0 when it
 * can't resume. It never gets a byte beyond the file's size. */
typedef struct hub_sink {
    berth_status (*write)(void *context, size_t offset, const char *bytes, size_t count,
                          berth_error *error);
    void *context;
} hub_sink;

/* Finds the revision's commit, and adds its file names, unchecked, to `listing`. */
berth_status hub_remote_list(hub_remote *remote, bool may_retry, json_object *listing,
                             berth_error *error);

/* `file` borrows `name`. */
berth_status hub_remote_describe(const hub_remote *remote, const char *name, hub_file *file,
                                 berth_error *error);

/* Reads from `offset` to the end of the file, resuming after interruptions. */
berth_status hub_remote_read(const hub_remote *remote, const hub_file *file, size_t offset,
                             hub_sink sink, berth_error *error);

#endif
