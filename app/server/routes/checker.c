/* SGLang's and vLLM's weight checkers. A checksum is a tensor's berth_digest, so it can be compared
 * only with another of Berth's. */
#include "app/server/routes/checker.h"

#include <stdlib.h>
#include <string.h>

#include <xxhash.h>

#include "app/common/output.h"
#include "app/server/routes/arguments.h"
#include "app/server/routes/context.h"
#include "app/server/routes/dialects.h"
#include "app/server/routes/tables.h"
#include "base/error.h"

static size_t count_tensors(const berth_engine *engine) {
    char name[BERTH_NAME_BYTES];
    size_t count = 0;
    while (berth_tensor_name(engine, count, name))
        count++;
    return count;
}

static berth_status digest_each(http_request *request, buffer *digests, berth_error *error) {
    berth_engine *engine = http_service(request)->engine;
    size_t count = count_tensors(engine);
    if (!buffer_reserve(digests, count * sizeof(uint64_t)))
        return fail_memory(error, "the digests");
    digests->length = count * sizeof(uint64_t);
    berth_status status = berth_digests(engine, (void *)digests->data, count, error);
    if (status == BERTH_INCOMPLETE) /* a failed check, which a retry would not mend */
        http_describe_error(request, HTTP_BAD_REQUEST, NULL);
    return status;
}

static uint64_t digest_at(const buffer *digests, size_t index) {
    uint64_t digest;
    memcpy(&digest, digests->data + index * sizeof digest, sizeof digest);
    return digest;
}

/* `skipped` is SGLang's skip_tensor_list, of parts of names. It may be NULL. */
static bool is_skipped(json_object *skipped, const char *name) {
    for (size_t i = 0; i < json_length(skipped); i++)
        if (strstr(name, json_object_get_string(json_object_array_get_idx(skipped, i))))
            return true;
    return false;
}

/* Gives the hash of the digests that it lists. With all, that is the whole model's digest. */
static uint64_t put_checksums(json_object *checksums, const berth_engine *engine, buffer *digests,
                              json_object *skipped) {
    char name[BERTH_NAME_BYTES];
    size_t kept = 0;
    for (size_t i = 0; berth_tensor_name(engine, i, name); i++) {
        uint64_t digest = digest_at(digests, i);
        if (is_skipped(skipped, name))
            continue;
        put_text(checksums, name, in_hexadecimal(digest).text);
        memcpy(digests->data + kept++ * sizeof digest, &digest, sizeof digest);
    }
    return XXH3_64bits(digests->data, kept * sizeof(uint64_t));
}

/* ---- SGLang's ------------------------------------------------------------------------------ */

static berth_status compare(const berth_engine *engine, const buffer *snapshot,
                            const buffer *digests, json_object *skipped, berth_error *error) {
    if (snapshot->length == 0)
        return fail(error, BERTH_INVALID, "there is no snapshot to compare with");
    char name[BERTH_NAME_BYTES], first[BERTH_NAME_BYTES] = "";
    size_t count = 0, changed = 0;
    for (; berth_tensor_name(engine, count, name); count++)
        if (digest_at(snapshot, count) != digest_at(digests, count) && !is_skipped(skipped, name) &&
            changed++ == 0)
            memcpy(first, name, sizeof first);
    if (changed > 0)
        return fail(error, BERTH_INVALID, "%zu of %zu tensors differ from the snapshot, first %s",
                    changed, count, first);
    return BERTH_OK;
}

/* One entry stands for all ranks, since the digests do not depend on how the model is split. */
static void put_ranks(json_object *reply, const berth_engine *engine, buffer *digests,
                      json_object *skipped) {
    static const char *const places[][2] = {
        {"tp_rank", "tp_size"}, {"dp_rank", "dp_size"}, {"pp_rank", "pp_size"}, {"rank", "size"}};
    json_object *rank = put_object(put_list(reply, "ranks"), NULL);
    phrase whole =
        in_hexadecimal(put_checksums(put_object(rank, "checksums"), engine, digests, skipped));
    put_text(rank, "per_gpu_checksum", whole.text);
    json_object *place = put_object(put_list(rank, "parallelism_info"), NULL);
    put_text(place, "role", "target");
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        put_size(place, places[i][0], 0);
        put_size(place, places[i][1], 1);
    }
    put_text(reply, "per_engine_checksum", whole.text);
}

/* The engine forgets all tensors or none, so a reset may skip only those that the model lacks, such
 * as a vision tower's. */
static berth_status reset(http_request *request, json_object *skipped, berth_error *error) {
    berth_engine *engine = http_service(request)->engine;
    char name[BERTH_NAME_BYTES];
    for (size_t i = 0; berth_tensor_name(engine, i, name); i++)
        if (is_skipped(skipped, name))
            return fail(error, BERTH_UNSUPPORTED,
                        "skip_tensor_list matches %s, but a reset covers all tensors", name);
    TRY(berth_forget_weights(engine, error));
    return http_reply_json(request, success_object("Every tensor is missing until it is written."));
}

static json_object *read_skipped(json_reader *body, json_object *json) {
    enum { MOST_PATTERNS = 256 };
    json_object *skipped = reader_array(body, json, "skip_tensor_list");
    for (size_t i = 0; i < json_length(skipped); i++)
        reader_list_string(body, skipped, "skip_tensor_list", i);
    if (json_length(skipped) > MOST_PATTERNS)
        reader_fail(body, BERTH_INVALID, "skip_tensor_list may have at most %d entries",
                    MOST_PATTERNS);
    /* These choose among SGLang's own parameters, for its raw_checksum. */
    if (json_length(reader_array(body, json, "names")) > 0)
        reader_fail(body, BERTH_UNSUPPORTED,
                    "names is not supported: every action covers all tensors");
    reader_selector(body, json);
    return skipped;
}

static berth_status check_for_sglang(http_request *request, berth_error *error) {
    enum { CHECKSUM, SNAPSHOT, RESET, COMPARE };
    static const keyword actions[] = {{"checksum", CHECKSUM},
                                      {"snapshot", SNAPSHOT},
                                      {"reset_tensors", RESET},
                                      {"compare", COMPARE},
                                      {0}};
    berth_engine *engine = http_service(request)->engine;
    json_reader body = {.source = "the body", .error = error};
    unsigned action = reader_keyword(
        &body, "action", reader_string(&body, http_body_json(request), "action", NULL), actions);
    json_object *skipped = read_skipped(&body, http_body_json(request));
    TRY(body.status);
    if (action == RESET)
        return reset(request, skipped, error);
    weights_snapshot *snapshot = &context_of(request)->snapshot;
    buffer digests = {0};
    berth_status status = digest_each(request, &digests, error);
    pthread_mutex_lock(&snapshot->lock);
    if (status == BERTH_OK && action == COMPARE)
        status = compare(engine, &snapshot->digests, &digests, skipped, error);
    if (status == BERTH_OK && action == SNAPSHOT) {
        buffer_free(&snapshot->digests);
        snapshot->digests = digests;
        digests = (buffer){0};
    }
    pthread_mutex_unlock(&snapshot->lock);
    if (status == BERTH_OK) {
        json_object *reply = success_object("Success.");
        if (action == CHECKSUM)
            put_ranks(reply, engine, &digests, skipped);
        http_reply_json(request, reply);
    }
    buffer_free(&digests);
    return status;
}

/* ---- vLLM's -------------------------------------------------------------------------------- */

berth_status checker_read_baseline(http_request *request, json_object **baseline,
                                   berth_error *error) {
    json_reader body = {.source = "the body", .error = error};
    *baseline = reader_object(&body, http_body_json(request), "baseline");
    return body.status;
}

/* Fills in an object, which may be NULL after an allocation has failed. */
static berth_status list_checksums(http_request *request, json_object *checksums,
                                   berth_error *error) {
    buffer digests = {0};
    berth_status status =
        checksums ? digest_each(request, &digests, error) : fail_memory(error, "the checksums");
    if (status == BERTH_OK)
        put_checksums(checksums, http_service(request)->engine, &digests, NULL);
    buffer_free(&digests);
    return status;
}

static int compare_names(const void *first, const void *second) {
    return strcmp(json_object_get_string(*(json_object *const *)first),
                  json_object_get_string(*(json_object *const *)second));
}

static void put_mismatches(json_object *reply, json_object *checksums, json_object *baseline) {
    json_object *mismatches = put_list(reply, "mismatches");
    json_object_object_foreach(checksums, name, checksum) {
        if (!json_object_equal(checksum, json_member(baseline, name)))
            put_text(mismatches, NULL, name);
    }
    json_object_object_foreach(baseline, other_name, other) {
        if (other && !json_member(checksums, other_name))
            put_text(mismatches, NULL, other_name);
    }
    if (json_length(mismatches) > 0)
        json_object_array_sort(mismatches, compare_names);
    put_boolean(reply, "match", mismatches && json_length(mismatches) == 0);
}

static berth_status conclude(http_request *request, berth_status status, json_object *reply) {
    if (status == BERTH_OK)
        return http_reply_json(request, reply);
    json_object_put(reply);
    return status;
}

berth_status checker_reply_with_comparison(http_request *request, json_object *baseline,
                                           json_object *reply, berth_error *error) {
    json_object *checksums = json_object_new_object();
    berth_status status = list_checksums(request, checksums, error);
    if (status == BERTH_OK)
        put_mismatches(reply, checksums, baseline);
    json_object_put(checksums);
    return conclude(request, status, reply);
}

static berth_status check_for_vllm(http_request *request, berth_error *error) {
    enum { CHECKSUM, RESET, COMPARE };
    static const keyword actions[] = {
        {"checksum", CHECKSUM}, {"reset", RESET}, {"compare", COMPARE}, {0}};
    json_object *json = http_body_json(request), *baseline = NULL;
    json_reader body = {.source = "the body", .error = error};
    reader_require(&body, json, "action");
    unsigned action =
        reader_keyword(&body, "action", reader_string(&body, json, "action", NULL), actions);
    if (action == COMPARE)
        reader_require(&body, json, "baseline");
    TRY(body.status);
    TRY(checker_read_baseline(request, &baseline, error));
    if (action == RESET) {
        TRY(berth_forget_weights(http_service(request)->engine, error));
        return http_reply_text(request, JSON_TYPE, "{\"status\":\"reset\"}");
    }
    json_object *reply = json_object_new_object();
    if (action == COMPARE)
        return checker_reply_with_comparison(request, baseline, reply, error);
    return conclude(request, list_checksums(request, put_object(reply, "checksums"), error), reply);
}

/* clang-format off */
const route checker_routes[] = {
    {GET | POST, "/weights_checker", check_for_sglang, "Checksum, snapshot, reset or compare",
     success_false, COMMAND},
    {POST, "/weight_checker", check_for_vllm, "Checksum, reset or compare, as in vLLM", COMMAND},
    {0},
};
/* clang-format on */
