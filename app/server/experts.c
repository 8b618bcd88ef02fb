#include "app/server/experts.h"

#include <stdlib.h>
#include <string.h>

#include "app/output.h"
#include "app/server/control.h"
#include "base/error.h"

static const char map_key[] = "physical_to_logical_map";

size_t placement_slots(json_object *document) {
    json_object *rows = json_member(document, map_key);
    return json_length(rows) > 0 ? json_length(json_object_array_get_idx(rows, 0)) : 0;
}

/* Marks the layers that have experts, and counts them. */
static size_t find_sparse_layers(const service *served, bool *sparse) {
    static const char prefix[] = "model.layers.";
    char name[BERTH_NAME_BYTES];
    size_t count = 0;
    for (size_t i = 0; berth_tensor_name(served->engine, i, name); i++) {
        if (strncmp(name, prefix, strlen(prefix)) != 0 || !strstr(name, ".experts."))
            continue;
        size_t layer = strtoul(name + strlen(prefix), NULL, 10);
        count += !sparse[layer];
        sparse[layer] = true;
    }
    return count;
}

static void read_row(json_reader *reader, json_object *rows, size_t index, const berth_info *info,
                     int32_t *slots) {
    json_object *row = json_object_array_get_idx(rows, index);
    if (json_length(row) != info->expert_slots)
        reader_fail(reader, BERTH_INVALID, "%s[%zu] has %zu slots, but a layer has %zu", map_key,
                    index, json_length(row), info->expert_slots);
    for (size_t i = 0; reader->status == BERTH_OK && i < info->expert_slots; i++) {
        json_object *value = json_object_array_get_idx(row, i);
        int64_t expert = 0;
        if (!json_whole_number(value, &expert) || expert < 0 || expert >= (int64_t)info->experts)
            reader_fail(reader, BERTH_INVALID,
                        "%s[%zu][%zu] is %.60s, but experts go from 0 to %zu", map_key, index, i,
                        json_object_to_json_string(value), info->experts - 1);
        slots[i] = (int32_t)expert;
    }
}

static berth_status read_rows(const service *served, json_object *document, json_reader *reader,
                              bool *sparse, int32_t *placement) {
    const berth_info *info = &served->info;
    reader_require(reader, document, map_key);
    json_object *rows = reader_array(reader, document, map_key);
    size_t given = json_length(rows), sparse_layers = find_sparse_layers(served, sparse);
    if (given != info->layers && given != sparse_layers)
        reader_fail(reader, BERTH_INVALID,
                    "%s has %zu rows, but the model has %zu layers, %zu of them with experts",
                    map_key, given, info->layers, sparse_layers);
    for (size_t layer = 0, row = 0; reader->status == BERTH_OK && layer < info->layers; layer++) {
        if (sparse[layer])
            read_row(reader, rows, row, info, placement + layer * info->expert_slots);
        row += sparse[layer] || given == info->layers;
    }
    return reader->status;
}

berth_status require_experts(const berth_info *info, berth_error *error) {
    if (info->experts > 0)
        return BERTH_OK;
    return fail(error, BERTH_INVALID, "this %s model is dense, so it has no experts to place",
                info->family);
}

berth_status placement_apply(const service *served, json_object *document, const char *source,
                             size_t *slots_moved, berth_error *error) {
    const berth_info *info = &served->info;
    TRY(require_experts(info, error));
    size_t count = info->layers * info->expert_slots;
    json_reader reader = {.source = source, .error = error};
    int32_t *placement = calloc(count, sizeof *placement);
    bool *sparse = calloc(info->layers, sizeof *sparse);
    berth_status status = placement && sparse
                              ? read_rows(served, document, &reader, sparse, placement)
                              : fail_memory(error, "a placement");
    if (status == BERTH_OK)
        status = berth_set_placement(served->engine, placement, count, slots_moved, error);
    free(sparse);
    free(placement);
    return status;
}

static berth_status set_experts(exchange *call, berth_error *error) {
    size_t moved = 0;
    TRY(placement_apply(exchange_service(call), exchange_body(call), "the body", &moved, error));
    json_object *reply = json_object_new_object();
    put_size(reply, "slots_moved", moved);
    return reply_object(call, reply);
}

static json_object *describe(const berth_info *info, const int32_t *placement,
                             const uint64_t *load) {
    json_object *reply = json_object_new_object();
    json_object *map = put_list(reply, map_key), *counts = put_list(reply, "logical_count");
    json_object *rank_load = put_list(reply, "rank_load");
    for (size_t layer = 0; layer < info->layers; layer++) {
        json_object *slots = put_list(map, NULL), *experts = put_list(counts, NULL);
        uint64_t total = 0;
        for (size_t i = 0; i < info->expert_slots; i++)
            put_size(slots, NULL, (size_t)*placement++);
        for (size_t i = 0; i < info->experts; i++) {
            put_size(experts, NULL, *load);
            total += *load++;
        }
        put_size(put_list(rank_load, NULL), NULL, total);
    }
    put_real(reply, "balancedness", 1); /* the mean load of the ranks over the greatest, for one */
    return reply;
}

static berth_status get_experts(exchange *call, berth_error *error) {
    const service *served = exchange_service(call);
    const berth_info *info = &served->info;
    TRY(require_experts(info, error));
    size_t slots = info->layers * info->expert_slots, experts = info->layers * info->experts;
    int32_t *placement = calloc(slots, sizeof *placement);
    uint64_t *load = calloc(experts, sizeof *load);
    berth_status status = placement && load
                              ? berth_get_placement(served->engine, placement, slots, error)
                              : fail_memory(error, "a placement");
    if (status == BERTH_OK)
        status = berth_get_expert_load(served->engine, load, experts, false, error);
    if (status == BERTH_OK)
        exchange_reply_json(call, describe(info, placement, load));
    free(load);
    free(placement);
    return status;
}

/* clang-format off */
const route experts_routes[] = {
    {GET, "/berth/experts", get_experts, "The placement and the load", .lane = LANE_CONTROL,
     .body = BODY_IGNORED, .polled = true},
    {POST, "/berth/experts", set_experts, "Move experts to a placement", COMMAND},
    {0},
};
/* clang-format on */
