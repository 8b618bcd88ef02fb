#include "app/hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "app/common/folders.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"

/* SIZE_MAX unless `path` leads to a regular file. */
static size_t size_of(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode) ? (size_t)facts.st_size : SIZE_MAX;
}

static bool is_file(const char *path) {
    return size_of(path) != SIZE_MAX;
}

static berth_status write_text(const char *path, const char *text, berth_error *error) {
    TRY(make_parents(path, error));
    FILE *file = fopen(path, "we");
    if (!file)
        return fail_errno(error, "create", path);
    bool written = fputs(text, file) != EOF;
    return fclose(file) == 0 && written ? BERTH_OK : fail_errno(error, "write", path);
}

berth_status hub_cache_locate(hub_cache *cache, const char *root, const char *id,
                              berth_error *error) {
    char name[PATH_MAX];
    int first = (int)strcspn(id, "/");
    TRY(id[first] ? path_format(name, error, "models--%.*s--%s", first, id, id + first + 1)
                  : path_format(name, error, "models--%s", id));
    TRY(path_join(cache->folder, root, name, error));
    return path_format(cache->locks, error, "%s/.locks/%s", root, name);
}

size_t hub_cache_free_bytes(const hub_cache *cache) {
    char path[PATH_MAX];
    struct statvfs facts;
    if (path_join(path, cache->folder, "blobs/", NULL) != BERTH_OK ||
        make_parents(path, NULL) != BERTH_OK || statvfs(path, &facts) != 0 || facts.f_blocks == 0)
        return SIZE_MAX;
    return size_multiply(facts.f_bavail, facts.f_frsize);
}

/* ---- Snapshots ----------------------------------------------------------------------------- */

berth_status hub_snapshot_locate(hub_snapshot *snapshot, const hub_cache *cache, const char *commit,
                                 berth_error *error) {
    snapshot->cache = cache;
    snprintf(snapshot->commit, sizeof snapshot->commit, "%s", commit);
    return path_format(snapshot->folder, error, "%s/snapshots/%s", cache->folder, commit);
}

bool hub_snapshot_find(hub_snapshot *snapshot, const hub_cache *cache, const char *revision) {
    char path[PATH_MAX];
    buffer text = {0};
    const char *commit = revision;
    if (!hub_is_commit(revision) &&
        path_format(path, NULL, "%s/refs/%s", cache->folder, revision) == BERTH_OK &&
        file_read_text(path, KIB, &text, NULL) == BERTH_OK) {
        /* A ref that was written with `echo` ends in a newline. */
        buffer_truncate(&text, strcspn(text.data, "\r\n"));
        commit = text.data;
    }
    bool found = hub_is_commit(commit) &&
                 hub_snapshot_locate(snapshot, cache, commit, NULL) == BERTH_OK &&
                 access(snapshot->folder, F_OK) == 0;
    buffer_free(&text);
    return found;
}

berth_status hub_snapshot_publish(const hub_snapshot *snapshot, const char *revision,
                                  berth_error *error) {
    /* Written to a temporary file and renamed. That file is outside refs/, where every file is
     * taken for a revision. Its name has the time because containers that share a cache often share
     * process ids too. */
    char path[PATH_MAX];
    char draft[PATH_MAX];
    TRY(path_format(path, error, "%s/refs/%s", snapshot->cache->folder, revision));
    TRY(path_format(draft, error, "%s/ref.%ld.%.9f", snapshot->cache->folder, (long)getpid(),
                    clock_seconds()));
    TRY(make_parents(path, error));
    berth_status status = write_text(draft, snapshot->commit, error);
    if (status == BERTH_OK && rename(draft, path) != 0)
        status = fail_errno(error, "write", path);
    if (status != BERTH_OK)
        unlink(draft);
    return status;
}

bool hub_snapshot_has(const hub_snapshot *snapshot, const char *name) {
    char path[PATH_MAX];
    return path_join(path, snapshot->folder, name, NULL) == BERTH_OK && is_file(path);
}

berth_status hub_snapshot_link(const hub_snapshot *snapshot, const char *name, const char *etag,
                               berth_error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, snapshot->folder, name, error));
    if (is_file(path))
        return BERTH_OK;
    TRY(make_parents(path, error));

    /* Relative, so that the cache can be moved or mounted elsewhere. */
    buffer target = {0};
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/'))
        buffer_append_text(&target, "../");
    buffer_format(&target, "../../blobs/%s", etag);
    if (target.failed) {
        buffer_free(&target);
        return fail_memory(error, path);
    }
    unlink(path); /* a link whose blob was deleted */
    berth_status status = BERTH_OK;
    if (symlink(target.data, path) != 0 && errno != EEXIST)
        status = fail_errno(error, "create the symbolic link", path);
    buffer_free(&target);
    return status;
}

static bool locate_mark(char path[PATH_MAX], const hub_snapshot *snapshot, const char *name) {
    return path_format(path, NULL, "%s/.no_exist/%s/%s", snapshot->cache->folder, snapshot->commit,
                       name) == BERTH_OK;
}

void hub_snapshot_mark_absent(const hub_snapshot *snapshot, const char *name) {
    char path[PATH_MAX];
    if (locate_mark(path, snapshot, name))
        write_text(path, "", NULL); /* a cache that is read-only can do without */
}

bool hub_snapshot_is_marked_absent(const hub_snapshot *snapshot, const char *name) {
    char path[PATH_MAX];
    return locate_mark(path, snapshot, name) && is_file(path);
}

json_object *hub_snapshot_saved_listing(const hub_snapshot *snapshot) {
    char path[PATH_MAX];
    json_object *saved = NULL;
    if (path_format(path, NULL, "%s/trees/%s.json", snapshot->cache->folder, snapshot->commit) !=
            BERTH_OK ||
        json_load_file(path, 64 * MIB, &saved, NULL) != BERTH_OK)
        return NULL;
    json_object *files = json_member(saved, "files");
    bool understood = json_object_get_int(json_member(saved, "format_version")) == 1 &&
                      json_object_is_type(files, json_type_object);
    files = understood ? json_object_get(files) : NULL;
    json_object_put(saved);
    return files;
}

/* ---- Blobs --------------------------------------------------------------------------------- */

berth_status hub_blob_locate(hub_blob *blob, const hub_cache *cache, const char *etag,
                             berth_error *error) {
    TRY(path_format(blob->path, error, "%s/blobs/%s", cache->folder, etag));
    TRY(path_format(blob->partial, error, "%s.incomplete", blob->path));
    return path_format(blob->lock, error, "%s/%s.lock", cache->locks, etag);
}

berth_status hub_blob_lock(const hub_blob *blob, const char *name, int *descriptor,
                           berth_error *error) {
    TRY(make_parents(blob->path, error));
    TRY(make_parents(blob->lock, error));
    *descriptor = open(blob->lock, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*descriptor < 0)
        return fail_errno(error, "create", blob->lock);
    /* Whatever the umask, so that a group can share the cache. Only the lock's owner can do it. */
    (void)fchmod(*descriptor, 0664);

    /* Some cluster file systems refuse to lock. That costs a second download, but not the file:
     * every writer puts the same bytes at the same offsets. */
    if (flock(*descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        fprintf(stderr, "Waiting for another process to download %s\n", name);
        while (flock(*descriptor, LOCK_EX) != 0 && errno == EINTR)
            continue;
    }
    return BERTH_OK;
}

bool hub_blob_is_whole(const hub_blob *blob, size_t size) {
    return size == HUB_UNKNOWN_SIZE ? is_file(blob->path) : size_of(blob->path) == size;
}

size_t hub_blob_partial_size(const hub_blob *blob, size_t size) {
    size_t held = size_of(blob->partial);
    return held <= size && held != SIZE_MAX ? held : 0;
}
