#include "app/hub/selection.h"

#include <string.h>

#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"

typedef struct side_file {
    const char *name; /* with a trailing slash, every file in that folder */
    hub_files group;
    bool is_last;
} side_file;

/* Downloads go in this order, and nearly every model has the last file of each group. So that file
 * in a snapshot shows, with no server to ask, that the optional ones before it were not skipped. */
static const side_file side_files[] = {
    {.name = "hf_quant_config.json", .group = HUB_CONFIG},
    {.name = "quant_model_description.json", .group = HUB_CONFIG},
    {.name = "config.json", .group = HUB_CONFIG, .is_last = true},
    {.name = "generation_config.json", .group = HUB_WITHOUT_WEIGHTS},
    {.name = "chat_template.jinja", .group = HUB_WITHOUT_WEIGHTS},
    {.name = "chat_template.json", .group = HUB_WITHOUT_WEIGHTS},
    {.name = "additional_chat_templates/", .group = HUB_WITHOUT_WEIGHTS},
    {.name = "special_tokens_map.json", .group = HUB_WITHOUT_WEIGHTS},
    {.name = "tokenizer_config.json", .group = HUB_WITHOUT_WEIGHTS},
    {.name = "tokenizer.json", .group = HUB_WITHOUT_WEIGHTS, .is_last = true},
};

bool hub_listing_has(json_object *listing, const char *name) {
    return json_object_object_get_ex(listing, name, NULL);
}

berth_status hub_listing_add(json_object *listing, const char *name, berth_error *error) {
    if (!listing || json_object_object_add(listing, name, NULL) != 0)
        return fail_memory(error, "a list of files");
    return BERTH_OK;
}

berth_status hub_listing_check(json_object *listing, hub_files files, berth_error *error) {
    if (!hub_listing_has(listing, "config.json"))
        return fail(error, BERTH_UNSUPPORTED,
                    "the repository has no config.json; Berth reads models in the Transformers "
                    "layout, and not GGUF files or adapters");
    if (files == HUB_EVERYTHING && !hub_listing_has(listing, HUB_WEIGHTS) &&
        !hub_listing_has(listing, HUB_INDEX))
        return fail(error, BERTH_UNSUPPORTED,
                    "the repository has neither " HUB_WEIGHTS " nor " HUB_INDEX
                    "; Berth reads weights only from safetensors");
    return BERTH_OK;
}

bool hub_select_needs_index(json_object *listing, hub_files files) {
    return files == HUB_EVERYTHING && !hub_listing_has(listing, HUB_WEIGHTS);
}

static berth_status choose(json_object *chosen, const char *name, const char *source,
                           berth_error *error) {
    if (!hub_is_inner_path(name))
        return fail(error, BERTH_INVALID, "%s names \"%.200s\", which is not a path inside a model",
                    source, name);
    return hub_listing_add(chosen, name, error);
}

static berth_status choose_side_file(json_object *listing, const char *pattern, json_object *chosen,
                                     berth_error *error) {
    size_t length = strlen(pattern);
    json_object_iter entry;
    json_object_object_foreachC(listing, entry) {
        if (strncmp(entry.key, pattern, length) == 0 &&
            (pattern[length - 1] == '/' || entry.key[length] == '\0'))
            TRY(choose(chosen, entry.key, "the repository", error));
    }
    return BERTH_OK;
}

static berth_status choose_shards(json_object *index, json_object *chosen, berth_error *error) {
    json_object *map = json_member(index, "weight_map");
    if (!json_object_is_type(map, json_type_object) || json_object_object_length(map) == 0)
        return fail(error, BERTH_INVALID, HUB_INDEX " has no weight_map that names a shard");
    json_reader reader = {.source = HUB_INDEX, .error = error};
    json_object_iter entry;
    json_object_object_foreachC(map, entry) {
        reader_require(&reader, map, entry.key);
        const char *shard = reader_string(&reader, map, entry.key, "");
        TRY(reader.status);
        TRY(choose(chosen, shard, HUB_INDEX, error));
    }
    return BERTH_OK;
}

berth_status hub_select(const hub_snapshot *snapshot, json_object *listing, hub_files files,
                        json_object *chosen, berth_error *error) {
    for (size_t i = 0; i < COUNT_OF(side_files) && side_files[i].group <= files; i++)
        TRY(choose_side_file(listing, side_files[i].name, chosen, error));
    if (!hub_select_needs_index(listing, files))
        return files == HUB_EVERYTHING ? hub_listing_add(chosen, HUB_WEIGHTS, error) : BERTH_OK;

    char path[PATH_MAX];
    json_object *index = NULL;
    TRY(path_join(path, snapshot->folder, HUB_INDEX, error));
    TRY(json_load_file(path, 256 * MIB, &index, error));
    berth_status status = choose_shards(index, chosen, error);
    json_object_put(index);
    return status;
}

void hub_snapshot_note_listing(const hub_snapshot *snapshot, json_object *listing) {
    for (size_t i = 0; i < COUNT_OF(side_files); i++)
        if (side_files[i].is_last && !hub_listing_has(listing, side_files[i].name))
            hub_snapshot_mark_absent(snapshot, side_files[i].name);
}

/* The files that the repository must have, as far as its snapshot shows. */
static berth_status infer_listing(const hub_snapshot *snapshot, json_object *listing,
                                  berth_error *error) {
    for (size_t i = 0; i < COUNT_OF(side_files); i++)
        if (side_files[i].is_last && !hub_snapshot_is_marked_absent(snapshot, side_files[i].name))
            TRY(hub_listing_add(listing, side_files[i].name, error));
    bool sharded =
        !hub_snapshot_has(snapshot, HUB_WEIGHTS) && hub_snapshot_has(snapshot, HUB_INDEX);
    return hub_listing_add(listing, sharded ? HUB_INDEX : HUB_WEIGHTS, error);
}

static berth_status check_listed(const hub_snapshot *snapshot, json_object *listing,
                                 hub_files files, json_object *chosen, berth_error *error) {
    TRY(hub_listing_check(listing, files, error));
    TRY(hub_select(snapshot, listing, files, chosen, error));
    json_object_iter entry;
    json_object_object_foreachC(chosen, entry) {
        if (!hub_snapshot_has(snapshot, entry.key))
            return fail(error, BERTH_NOT_FOUND, "%s is missing from %s", entry.key,
                        snapshot->folder);
    }
    return BERTH_OK;
}

berth_status hub_snapshot_check(const hub_snapshot *snapshot, hub_files files, berth_error *error) {
    berth_status status = BERTH_OK;
    json_object *listing = hub_snapshot_saved_listing(snapshot);
    if (!listing) {
        listing = json_object_new_object();
        status = infer_listing(snapshot, listing, error);
    }
    json_object *chosen = json_object_new_object();
    if (status == BERTH_OK)
        status = check_listed(snapshot, listing, files, chosen, error);
    json_object_put(chosen);
    json_object_put(listing);
    return status;
}
