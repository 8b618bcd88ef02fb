#include "checkpoint/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"
#include "base/system.h"
#include "checkpoint/model_files.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/shard_index.h"

/* True also if that can't be told, so that opening the file says why. */
static bool folder_has(const char *folder, const char *name) {
    char path[PATH_MAX];
    struct stat about;
    return path_join(path, folder, name, NULL) == BERTH_OK &&
           (lstat(path, &about) == 0 || errno != ENOENT);
}

/* Adds the file's tensors: all of them, or those that the index places in it. Those are taken out
 * of `unfound`. */
static berth_status add_shard(checkpoint *self, const char *folder, const char *name,
                              json_object *unfound, berth_error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    shard *added = &self->shards[self->shard_count++];
    *added = (shard){.file = {.path = strdup(path), .descriptor = -1}};
    if (!added->file.path)
        return fail_memory(error, "a path");
    size_t size = 0, count = 0;
    int descriptor = -1;
    TRY(file_open(path, &descriptor, &size, error));
    added->file.descriptor = descriptor;
    TRY(source_identify(&added->file, error));
    TRY(safetensors_list(&added->file, size, &added->listed, &count, error));

    tensor_source *grown = reallocarray(self->tensors, self->count + count + 1, sizeof *grown);
    if (!grown)
        return fail_memory(error, "the list of tensors");
    self->tensors = grown;
    for (const tensor_source *tensor = added->listed; tensor < added->listed + count; tensor++) {
        if (unfound) {
            json_object *home = json_member(unfound, tensor->name);
            if (!home || strcmp(json_object_get_string(home), name) != 0)
                continue;
            json_object_object_del(unfound, tensor->name);
        }
        self->tensors[self->count++] = *tensor;
    }
    return BERTH_OK;
}

static berth_status follow_index(checkpoint *self, const char *folder, const char *path,
                                 const shard_index *index, berth_error *error) {
    self->shards = calloc((size_t)json_object_object_length(index->shards), sizeof *self->shards);
    if (!self->shards)
        return fail_memory(error, "the list of shards");
    json_object_iter member;
    json_object_object_foreachC(index->shards, member) {
        TRY(add_shard(self, folder, member.key, index->homes, error));
    }
    json_object_object_foreachC(index->homes, member) {
        return fail(error, BERTH_INVALID, "%s puts %s in %s, which does not hold it", path,
                    member.key, json_object_get_string(member.val));
    }
    return BERTH_OK;
}

static berth_status open_indexed(checkpoint *self, const char *folder, const char *index_name,
                                 berth_error *error) {
    char path[PATH_MAX];
    shard_index index;
    TRY(path_join(path, folder, index_name, error));
    TRY(shard_index_read(path, &index, error));
    berth_status status = follow_index(self, folder, path, &index, error);
    shard_index_free(&index);
    return status;
}

/* A sharded save leaves an older single file where it is, and the other way round, so there is no
 * telling which of the two holds the weights that are meant. */
static berth_status refuse_rival_index(const char *folder, const char *name, berth_error *error) {
    char index_name[NAME_MAX], path[PATH_MAX];
    snprintf(index_name, sizeof index_name, "%s.index.json", name);
    if (!folder_has(folder, index_name))
        return BERTH_OK;
    shard_index index;
    TRY(path_join(path, folder, index_name, error));
    TRY(shard_index_read(path, &index, error));
    bool names_only_it = json_object_object_length(index.shards) == 1 &&
                         json_object_object_get_ex(index.shards, name, NULL);
    shard_index_free(&index);
    if (names_only_it)
        return BERTH_OK;
    return fail(error, BERTH_INVALID,
                "%s has both %s and %s, which names other files; remove the one that is stale",
                folder, name, index_name);
}

/* For a folder without safetensors: names a file of weights that it has instead. */
static berth_status refuse_other_format(const char *folder, berth_error *error) {
    static const char *const patterns[] = {"pytorch_model*.bin", "*.gguf", "*.pth", "*.distcp"};
    DIR *listing = opendir(folder);
    berth_status status = BERTH_OK;
    for (struct dirent *entry; listing && status == BERTH_OK && (entry = readdir(listing));)
        for (size_t i = 0; i < COUNT_OF(patterns); i++)
            if (fnmatch(patterns[i], entry->d_name, 0) == 0)
                status = fail(error, BERTH_NOT_FOUND,
                              "%s has %s, but Berth reads only model.safetensors or its shards; "
                              "load the model in transformers and call save_pretrained",
                              folder, entry->d_name);
    if (listing)
        closedir(listing);
    return status;
}

static berth_status open_files(checkpoint *self, const char *folder, berth_error *error) {
    for (size_t i = 0; i < COUNT_OF(weights_files); i++) {
        const char *name = weights_files[i].name;
        if (!folder_has(folder, name))
            continue;
        if (weights_files[i].is_index)
            return open_indexed(self, folder, name, error);
        TRY(refuse_rival_index(folder, name, error));
        self->shards = calloc(1, sizeof *self->shards);
        return self->shards ? add_shard(self, folder, name, NULL, error)
                            : fail_memory(error, "the list of shards");
    }
    TRY(refuse_other_format(folder, error));
    return fail(error, BERTH_NOT_FOUND,
                "%s has neither model.safetensors nor model.safetensors.index.json", folder);
}

/* Files are opened by their paths, and a trainer may point `latest` elsewhere meanwhile. */
static berth_status open_one_folder(checkpoint *self, const char *folder, berth_error *error) {
    struct stat before, after;
    bool found = stat(folder, &before) == 0;
    if (!found && errno != ENOENT && errno != ENOTDIR)
        return fail_errno(error, "open", folder);
    if (!found || !S_ISDIR(before.st_mode))
        return fail(error, BERTH_NOT_FOUND, "%s is not a folder", folder);
    TRY(open_files(self, folder, error));
    if (stat(folder, &after) != 0 || after.st_ino != before.st_ino || after.st_dev != before.st_dev)
        return fail(error, BERTH_IO, "%s was replaced while it was being opened", folder);
    return BERTH_OK;
}

berth_status checkpoint_open(const char *folder, checkpoint *opened, berth_error *error) {
    *opened = (checkpoint){0};
    berth_status status = open_one_folder(opened, folder, error);
    if (status != BERTH_OK)
        checkpoint_close(opened);
    trim_heap(); /* parsed headers take tens of megabytes for a large model */
    return status;
}

void checkpoint_close(checkpoint *self) {
    for (size_t i = 0; i < self->shard_count; i++) {
        if (self->shards[i].file.descriptor >= 0)
            close(self->shards[i].file.descriptor);
        free(self->shards[i].file.path);
        free(self->shards[i].listed);
    }
    free(self->shards);
    free(self->tensors);
    *self = (checkpoint){0};
}
