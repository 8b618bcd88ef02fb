#include "app/hub/remote.h"

#include <ctype.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "app/hub/selection.h"
#include "base/buffer.h"
#include "base/error.h"
#include "base/sizes.h"

enum { LISTING_LIMIT = 64 * MIB, LONGEST_PAUSE_SECONDS = 300, LONGEST_SILENT_PAUSE_SECONDS = 2 };

/* The backoff between attempts, unless the Hub names a time. Together they outlast a minute's
 * outage. */
static const double usual_pauses[] = {0.1, 0.5, 2, 4, 8, 16, 30};

/* Reads a decimal number that the character `end` follows. */
static bool read_size(const char *text, char end, size_t *size) {
    size_t digits = strspn(text, "0123456789");
    if (digits == 0 || digits > 18 || text[digits] != end)
        return false;
    *size = strtoull(text, NULL, 10);
    return true;
}

static void append_encoded(buffer *path, const char *text, const char *kept) {
    for (; *text; text++)
        if (isalnum((unsigned char)*text) || strchr("-._~", *text) || strchr(kept, *text))
            buffer_append(path, text, 1);
        else
            buffer_format(path, "%%%02X", (unsigned char)*text);
}

static berth_status judge(const hub_remote *remote, const hub_reply *reply, berth_error *error) {
    long status = reply->status;
    if (status < 400)
        return BERTH_OK;
    const char *advice = remote->settings->token[0]
                             ? "check that your token is valid and may read it"
                             : "set HF_TOKEN to a token that may read it";
    if (strcmp(reply->error_code, "GatedRepo") == 0)
        return fail(error, BERTH_NOT_FOUND,
                    "the model is gated; ask for access at https://huggingface.co/%s, then %s",
                    remote->id, advice);
    if (strcmp(reply->error_code, "RevisionNotFound") == 0)
        return fail(error, BERTH_NOT_FOUND, "the Hub has no branch, tag or commit named \"%s\"",
                    remote->revision);
    if (status == 401 && (strstr(reply->error_message, "Invalid credentials") ||
                          strstr(reply->error_message, "expired")))
        return fail(error, BERTH_IO,
                    "the Hub rejects the token in HF_TOKEN or the token file, and shows no public "
                    "model of this name; replace the token");
    /* The Hub hides a private repository by answering as it does for a missing one. */
    if (strcmp(reply->error_code, "RepoNotFound") == 0 ||
        ((status == 401 || status == 404) && !remote->commit[0]))
        return fail(error, BERTH_NOT_FOUND,
                    "no folder has this name, and the Hub shows no such model (HTTP %ld); check "
                    "the spelling or, if it is private, %s",
                    status, advice);
    bool may_pass = status == 408 || status == 429 || status == 500 || status == 502 ||
                    status == 503 || status == 504;
    berth_status result = may_pass ? BERTH_BUSY : status == 404 ? BERTH_NOT_FOUND : BERTH_IO;
    return fail(error, result, "the Hub answered HTTP %ld%s%s", status,
                reply->error_message[0] ? ": " : "", reply->error_message);
}

static berth_status attempt(const hub_remote *remote, const hub_request *request, hub_reply *reply,
                            berth_error *error) {
    TRY(hub_client_send(remote->client, request, reply, error));
    if (reply->status != 401 || !hub_client_has_token(remote->client))
        return judge(remote, reply, error);

    /* An expired token fails even a request that needs none. */
    hub_request anonymous = *request;
    hub_reply refusal = *reply;
    anonymous.anonymous = true;
    TRY(hub_client_send(remote->client, &anonymous, reply, error));
    if (reply->status == 401)
        *reply = refusal;
    if (reply->status < 400) {
        fprintf(stderr, "The Hub rejects the token in HF_TOKEN or the token file; going on "
                        "without it\n");
        hub_client_drop_token(remote->client);
    }
    return judge(remote, reply, error);
}

/* The RateLimit header of every reply says what is left of a limit and when its window ends, as in
 * `"api";r=0;t=55`. That explains a 429 only if nothing is left. The seconds are rounded, so one is
 * added. */
static bool read_window(const hub_reply *reply, size_t *seconds) {
    char digits[10];
    const char *fields = strchr(reply->rate_limit, ';');
    if (reply->status != 429 || !fields || sscanf(fields, "; r = 0 ; t = %9[0-9]", digits) != 1)
        return false;
    *seconds = strtoul(digits, NULL, 10) + 1;
    return true;
}

/* Counts an attempt's result, and waits if it deserves another. Giving up is BERTH_IO. */
static bool try_again(berth_status *status, size_t *failures, const hub_reply *reply,
                      berth_error *error) {
    if (*status != BERTH_BUSY)
        return false;
    if (++*failures > COUNT_OF(usual_pauses)) {
        *status = error->status = BERTH_IO;
        error_prefix(error, "gave up after %zu attempts", *failures);
        return false;
    }
    size_t asked = 0;
    double seconds = read_window(reply, &asked) || read_size(reply->retry_after, '\0', &asked)
                         ? (double)size_min(asked, LONGEST_PAUSE_SECONDS)
                         : usual_pauses[*failures - 1];
    if (seconds > LONGEST_SILENT_PAUSE_SECONDS)
        fprintf(stderr, "Trying again in %g s: %s\n", seconds, error->message);
    poll(NULL, 0, (int)(seconds * 1000));
    return true;
}

/* ---- The listing --------------------------------------------------------------------------- */

static berth_status receive_text(void *context, const hub_reply *reply, const char *bytes,
                                 size_t count, berth_error *error) {
    (void)reply;
    buffer *text = context;
    if (text->length + count > LISTING_LIMIT)
        return fail(error, BERTH_INVALID, "the Hub's list of files is over the limit of %d bytes",
                    LISTING_LIMIT);
    buffer_append(text, bytes, count);
    return text->failed ? fail_memory(error, "a list of files") : BERTH_OK;
}

static berth_status read_listing(hub_remote *remote, json_object *model, json_object *listing,
                                 berth_error *error) {
    json_reader reader = {.source = "the Hub's reply", .error = error};
    reader_require(&reader, model, "siblings");
    const char *commit = reader_string(&reader, model, "sha", "");
    if (!hub_is_commit(commit))
        reader_fail(&reader, BERTH_INVALID, "sha is \"%.60s\", but must be 40 hexadecimal digits",
                    commit);
    if (hub_is_commit(remote->revision) && strcmp(commit, remote->revision) != 0)
        reader_fail(&reader, BERTH_INVALID, "sha is %s, but the request was for %s", commit,
                    remote->revision);
    json_object *siblings = reader_array(&reader, model, "siblings");
    for (size_t i = 0; i < json_length(siblings); i++) {
        json_object *sibling = json_object_array_get_idx(siblings, i);
        TRY(hub_listing_add(listing, reader_string(&reader, sibling, "rfilename", ""), error));
    }
    TRY(reader.status);
    memcpy(remote->commit, commit, sizeof remote->commit);
    return BERTH_OK;
}

berth_status hub_remote_list(hub_remote *remote, bool may_retry, json_object *listing,
                             berth_error *error) {
    buffer path = {0};
    buffer text = {0};
    buffer_format(&path, "/api/models/%s/revision/", remote->id);
    append_encoded(&path, remote->revision, "");
    hub_request request = {.path = path.data,
                           .timeout = remote->settings->lookup_timeout,
                           .receive = receive_text,
                           .context = &text};
    hub_reply reply = {0};
    berth_status status = BERTH_OK;
    size_t failures = 0;
    do {
        buffer_free(&text);
        status = path.failed ? fail_memory(error, "a request")
                             : attempt(remote, &request, &reply, error);
    } while (may_retry && try_again(&status, &failures, &reply, error));

    json_object *model = NULL;
    if (status == BERTH_OK)
        status = json_load_within(text.data, text.length, LISTING_LIMIT, "the Hub's reply", &model,
                                  error);
    if (status == BERTH_OK)
        status = read_listing(remote, model, listing, error);
    json_object_put(model);
    buffer_free(&text);
    buffer_free(&path);
    return status;
}

/* ---- Files --------------------------------------------------------------------------------- */

/* The caller frees it. NULL if memory ran out. */
static char *path_of_file(const hub_remote *remote, const char *name) {
    buffer path = {0};
    buffer_format(&path, "/%s/resolve/%s/", remote->id, remote->commit);
    append_encoded(&path, name, "/");
    return buffer_take(&path);
}

static berth_status read_description(hub_reply *reply, hub_file *file, berth_error *error) {
    char *etag = reply->linked_etag[0] ? reply->linked_etag : reply->etag;
    etag += strncmp(etag, "W/", 2) == 0 ? 2 : 0;
    etag += etag[0] == '"';
    etag[strcspn(etag, "\"")] = '\0';
    if (!hub_is_etag(etag))
        return fail(error, BERTH_INVALID, "the Hub gives the ETag \"%s\", but it must be a hash",
                    etag);
    memcpy(file->etag, etag, strlen(etag) + 1);

    const char *length = reply->linked_length[0] ? reply->linked_length : reply->length;
    file->size = HUB_UNKNOWN_SIZE;
    if (length[0] && !read_size(length, '\0', &file->size))
        return fail(error, BERTH_INVALID,
                    "the Hub gives the size \"%s\", but it must be a number of bytes", length);
    return BERTH_OK;
}

berth_status hub_remote_describe(const hub_remote *remote, const char *name, hub_file *file,
                                 berth_error *error) {
    char *path = path_of_file(remote, name);
    if (!path)
        return fail_memory(error, "a request");
    hub_request request = {.path = path, .timeout = remote->settings->lookup_timeout};
    hub_reply reply;
    berth_status status = BERTH_OK;
    size_t failures = 0;
    do
        status = attempt(remote, &request, &reply, error);
    while (try_again(&status, &failures, &reply, error));
    free(path);
    file->name = name;
    return status == BERTH_OK ? read_description(&reply, file, error) : status;
}

typedef struct reading {
    hub_sink sink;
    size_t size;
    size_t offset;
    bool has_begun; /* this attempt's body */
} reading;

static berth_status begin_body(reading *self, const hub_reply *reply, berth_error *error) {
    size_t start = 0;
    self->has_begun = true;
    if (reply->status != 206)
        self->offset = 0;
    else if (strncmp(reply->range, "bytes ", 6) != 0 || !read_size(reply->range + 6, '-', &start) ||
             start != self->offset)
        return fail(error, BERTH_INVALID,
                    "the Hub sent the range \"%s\", but the request was from byte %zu",
                    reply->range, self->offset);
    return BERTH_OK;
}

static berth_status receive_file(void *context, const hub_reply *reply, const char *bytes,
                                 size_t count, berth_error *error) {
    reading *self = context;
    if (!self->has_begun)
        TRY(begin_body(self, reply, error));
    if (count > self->size - self->offset)
        return fail(error, BERTH_INVALID, "the Hub sent more than the %zu bytes that it announced",
                    self->size);
    TRY(self->sink.write(self->sink.context, self->offset, bytes, count, error));
    self->offset += count;
    return BERTH_OK;
}

berth_status hub_remote_read(const hub_remote *remote, const hub_file *file, size_t offset,
                             hub_sink sink, berth_error *error) {
    if (offset == file->size)
        return BERTH_OK;
    char *path = path_of_file(remote, file->name);
    if (!path)
        return fail_memory(error, "a request");
    reading state = {.sink = sink, .size = file->size, .offset = offset};
    hub_request request = {.path = path,
                           .timeout = remote->settings->download_timeout,
                           .receive = receive_file,
                           .context = &state};
    hub_reply reply;
    berth_status status = BERTH_OK;
    size_t failures = 0;
    size_t furthest = offset;
    do {
        /* Each attempt starts at the Hub, because the address that it redirects to expires. */
        request.offset = state.offset;
        state.has_begun = false;
        status = attempt(remote, &request, &reply, error);
        /* Without a size, only the end of a reply, or a range past it, says that all is there. */
        if (file->size == HUB_UNKNOWN_SIZE &&
            (status == BERTH_OK || (reply.status == 416 && state.offset > 0))) {
            status = BERTH_OK;
            break;
        }
        if (status == BERTH_OK && state.offset < file->size) {
            status = fail(error, BERTH_BUSY, "the Hub sent %zu of the %zu bytes that it announced",
                          state.offset, file->size);
            /* These bytes may have been a proxy's error page. With no hash to show that later, the
             * file starts again. */
            if (!hub_is_sha256(file->etag))
                state.offset = 0;
        }
        if (status == BERTH_BUSY && state.offset == file->size)
            status = BERTH_OK;
        /* A long download may break any number of times, as long as it keeps getting further. */
        if (state.offset > furthest) {
            furthest = state.offset;
            failures = 0;
        }
    } while (try_again(&status, &failures, &reply, error));
    free(path);
    return status;
}
