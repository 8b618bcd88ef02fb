#include "app/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <nettle/base16.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>

#include "app/hub/progress.h"
#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"

enum { DIGEST_TEXT_BYTES = BASE16_ENCODE_LENGTH(SHA256_DIGEST_SIZE) + 1 };

/* A blob that is being downloaded. Bytes are hashed as they arrive, so that the file is never read
 * back. */
typedef struct blob_download {
    const char *path;
    int descriptor;
    struct sha256_ctx hash;
    size_t hashed_bytes;
    hub_progress progress;
} blob_download;

/* A server that ignores a Range header sends the file from its start again. */
static void hash_piece(blob_download *self, size_t offset, const char *bytes, size_t count) {
    if (offset == 0)
        sha256_init(&self->hash);
    sha256_update(&self->hash, count, (const uint8_t *)bytes);
    self->hashed_bytes = offset + count;
}

static void finish_hash(blob_download *self, char text[DIGEST_TEXT_BYTES]) {
    uint8_t digest[SHA256_DIGEST_SIZE];
    sha256_digest(&self->hash, sizeof digest, digest);
    base16_encode_update(text, sizeof digest, digest);
    text[DIGEST_TEXT_BYTES - 1] = '\0';
}

static berth_status write_piece(void *context, size_t offset, const char *bytes, size_t count,
                                berth_error *error) {
    blob_download *self = context;
    for (size_t done = 0; done < count;) {
        ssize_t put = pwrite(self->descriptor, bytes + done, count - done, (off_t)(offset + done));
        if (put < 0 && errno != EINTR)
            return fail_errno(error, "write", self->path);
        if (put > 0)
            done += (size_t)put;
    }
    hash_piece(self, offset, bytes, count);
    hub_progress_update(&self->progress, offset + count);
    return BERTH_OK;
}

static berth_status hash_held_bytes(blob_download *self, size_t held, berth_error *error) {
    char piece[64 * KIB];
    sha256_init(&self->hash);
    for (size_t offset = 0; offset < held; offset += sizeof piece) {
        size_t count = size_min(sizeof piece, held - offset);
        TRY(file_read_at(self->descriptor, self->path, offset, piece, count, error));
        hash_piece(self, offset, piece, count);
    }
    return BERTH_OK;
}

/* A file outside Git LFS has the hash of its Git blob for an ETag. That is checked only in place of
 * a size that the Hub did not give, since the hash begins with the size and so takes another pass.
 */
static berth_status check_git_hash(const blob_download *self, const char *etag,
                                   berth_error *error) {
    char piece[64 * KIB], found[BASE16_ENCODE_LENGTH(SHA1_DIGEST_SIZE) + 1] = "";
    uint8_t digest[SHA1_DIGEST_SIZE];
    struct sha1_ctx hash;
    sha1_init(&hash);
    int header = snprintf(piece, sizeof piece, "blob %zu", self->hashed_bytes);
    sha1_update(&hash, (size_t)header + 1, (const uint8_t *)piece);
    for (size_t offset = 0; offset < self->hashed_bytes; offset += sizeof piece) {
        size_t count = size_min(sizeof piece, self->hashed_bytes - offset);
        TRY(file_read_at(self->descriptor, self->path, offset, piece, count, error));
        sha1_update(&hash, count, (const uint8_t *)piece);
    }
    sha1_digest(&hash, sizeof digest, digest);
    base16_encode_update(found, sizeof digest, digest);
    if (strcmp(found, etag) == 0)
        return BERTH_OK;
    unlink(self->path);
    return fail(error, BERTH_IO, "the download has the Git hash %s, but the Hub announced %s",
                found, etag);
}

/* Completes the partial file, whose first `held` bytes are kept, and gives its digest. */
static berth_status fill(const hub_remote *remote, const hub_file *file, const char *path,
                         size_t held, char digest[DIGEST_TEXT_BYTES], berth_error *error) {
    blob_download self = {.path = path,
                          .descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666)};
    if (self.descriptor < 0)
        return fail_errno(error, "create", path);
    bool is_small = file->size == HUB_UNKNOWN_SIZE && !hub_is_sha256(file->etag);
    self.progress =
        hub_progress_start(file->name, file->size, held, remote->settings->quiet || is_small);
    berth_status status = hash_held_bytes(&self, held, error);
    if (status == BERTH_OK)
        status = hub_remote_read(remote, file, held, (hub_sink){write_piece, &self}, error);
    hub_progress_finish(&self.progress, self.hashed_bytes);
    finish_hash(&self, digest);
    if (status == BERTH_OK && is_small && hub_is_commit(file->etag))
        status = check_git_hash(&self, file->etag, error);

    /* A leftover may be longer than the file. And a blob is trusted for good once it has its name,
     * so its bytes must reach the disk before the name does. */
    if (status == BERTH_OK && (ftruncate(self.descriptor, (off_t)self.hashed_bytes) != 0 ||
                               fdatasync(self.descriptor) != 0))
        status = fail_errno(error, "write", path);
    close(self.descriptor);
    return status;
}

static berth_status fetch_blob(const hub_remote *remote, const hub_file *file, const hub_blob *blob,
                               berth_error *error) {
    /* Without a hash to check it by, a leftover can't be trusted. Such files are small. */
    bool has_hash = hub_is_sha256(file->etag);
    for (size_t held = has_hash ? hub_blob_partial_size(blob, file->size) : 0;; held = 0) {
        char digest[DIGEST_TEXT_BYTES];
        TRY(fill(remote, file, blob->partial, held, digest, error));
        if (!has_hash || strcmp(digest, file->etag) == 0)
            break;
        unlink(blob->partial);
        /* A resumed download may be wrong in the part that an earlier run left, so it is tried once
         * more from the start. */
        if (held == 0)
            return fail(error, BERTH_IO, "the download has SHA-256 %s, but the Hub announced %s",
                        digest, file->etag);
    }
    /* Where locks don't work, another process may have renamed it first. */
    if (rename(blob->partial, blob->path) != 0 &&
        (errno != ENOENT || !hub_blob_is_whole(blob, file->size)))
        return fail_errno(error, "create", blob->path);
    return BERTH_OK;
}

static berth_status fetch_file(const hub_remote *remote, const hub_snapshot *snapshot,
                               const hub_file *file, berth_error *error) {
    hub_blob blob;
    int lock = -1;
    TRY(hub_blob_locate(&blob, snapshot->cache, file->etag, error));
    TRY(hub_blob_lock(&blob, file->name, &lock, error));
    berth_status status =
        hub_blob_is_whole(&blob, file->size) ? BERTH_OK : fetch_blob(remote, file, &blob, error);
    if (status == BERTH_OK)
        status = hub_snapshot_link(snapshot, file->name, file->etag, error);
    close(lock);
    return status;
}

static berth_status check_room(const hub_cache *cache, const hub_file *files, size_t count,
                               berth_error *error) {
    /* Free space is read before the sizes of the partial files. In the other order, what another
     * process downloads in between would count as both missing and used. */
    size_t room = hub_cache_free_bytes(cache);
    size_t needed = 0;
    for (size_t i = 0; i < count; i++) {
        hub_blob blob;
        size_t size = files[i].size;
        TRY(hub_blob_locate(&blob, cache, files[i].etag, error));
        if (size != HUB_UNKNOWN_SIZE && !hub_blob_is_whole(&blob, size))
            needed = size_add(needed, size - hub_blob_partial_size(&blob, size));
    }
    if (needed > room)
        return fail(error, BERTH_IO,
                    "the download needs %s, but %s has %s free; make room, or set HF_HUB_CACHE to "
                    "a folder on a larger disk",
                    hub_size(needed).text, cache->folder, hub_size(room).text);
    return BERTH_OK;
}

static berth_status about(const char *name, berth_status status, berth_error *error) {
    if (status != BERTH_OK)
        error_prefix(error, "%s", name);
    return status;
}

static berth_status download_missing(const hub_remote *remote, const hub_snapshot *snapshot,
                                     json_object *names, hub_file *files, berth_error *error) {
    size_t count = 0;
    json_object_iter entry;
    json_object_object_foreachC(names, entry) {
        if (!hub_snapshot_has(snapshot, entry.key))
            TRY(about(entry.key, hub_remote_describe(remote, entry.key, &files[count++], error),
                      error));
    }
    TRY(check_room(snapshot->cache, files, count, error));
    for (size_t i = 0; i < count; i++)
        TRY(about(files[i].name, fetch_file(remote, snapshot, &files[i], error), error));
    return BERTH_OK;
}

berth_status hub_download(const hub_remote *remote, const hub_snapshot *snapshot,
                          json_object *names, berth_error *error) {
    hub_file *files = calloc((size_t)json_object_object_length(names), sizeof *files);
    if (!files)
        return fail_memory(error, "a list of files");
    berth_status status = download_missing(remote, snapshot, names, files, error);
    free(files);
    return status;
}
