#include "app/hub/client.h"

#include "base/error.h"

#ifdef BERTH_HAVE_CURL

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include <curl/curl.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/sizes.h"

enum { MOST_REDIRECTS = 20, LONGEST_CONNECT_SECONDS = 30, ORIGIN_SIZE = 320 };

struct hub_client {
    const hub_settings *settings;
    CURL *curl; /* one handle, so that connections are reused */
    struct curl_slist *authorization;
    char origin[ORIGIN_SIZE];
    char problem[CURL_ERROR_SIZE];
    bool has_connected;
};

/* One request, as libcurl's callbacks see it. */
typedef struct attempt_state {
    CURL *curl;
    const hub_request *request;
    hub_reply *reply;
    double last_heard;
    berth_status status; /* from the receiver */
    berth_error *error;
} attempt_state;

#define HEADER(name, field)                                                                        \
    { name, offsetof(hub_reply, field), sizeof(((hub_reply *)0)->field) }

static const struct {
    const char *name;
    size_t offset;
    size_t size;
} headers[] = {
    HEADER("ETag:", etag),
    HEADER("X-Linked-Etag:", linked_etag),
    HEADER("Content-Length:", length),
    HEADER("X-Linked-Size:", linked_length),
    HEADER("Content-Range:", range),
    HEADER("Retry-After:", retry_after),
    HEADER("RateLimit:", rate_limit),
    HEADER("X-Error-Code:", error_code),
    HEADER("X-Error-Message:", error_message),
};

static void keep_value(char *field, size_t size, const char *start, const char *end) {
    while (start < end && isspace((unsigned char)*start))
        start++;
    while (start < end && isspace((unsigned char)end[-1]))
        end--;
    size_t length = (size_t)(end - start) < size ? (size_t)(end - start) : 0;
    memcpy(field, start, length);
    field[length] = '\0';
}

static size_t on_header(char *line, size_t unit, size_t count, void *context) {
    attempt_state *self = context;
    size_t length = unit * count;
    self->last_heard = clock_seconds();
    curl_easy_getinfo(self->curl, CURLINFO_RESPONSE_CODE, &self->reply->status);
    for (size_t i = 0; i < COUNT_OF(headers); i++) {
        size_t name_length = strlen(headers[i].name);
        if (length > name_length && strncasecmp(line, headers[i].name, name_length) == 0)
            keep_value((char *)self->reply + headers[i].offset, headers[i].size, line + name_length,
                       line + length);
    }
    return length;
}

static size_t on_body(char *bytes, size_t unit, size_t count, void *context) {
    attempt_state *self = context;
    const hub_request *request = self->request;
    if (request->receive && self->reply->status / 100 == 2)
        self->status =
            request->receive(request->context, self->reply, bytes, unit * count, self->error);
    /* Taken afterwards, so that a slow disk is not mistaken for a silent server. */
    self->last_heard = clock_seconds();
    return self->status == BERTH_OK ? unit * count : 0;
}

/* libcurl's own low-speed limit averages over several seconds, so it can't keep a short timeout. */
static int on_tick(void *context, curl_off_t to_receive, curl_off_t received, curl_off_t to_send,
                   curl_off_t sent) {
    (void)to_receive, (void)received, (void)to_send, (void)sent;
    const attempt_state *self = context;
    return clock_seconds() - self->last_heard > self->request->timeout;
}

/* Writes "scheme://host:port". Messages show only this, since the rest of a URL may be a password
 * or a signature. False unless `url` is HTTP or HTTPS. */
static bool find_origin(const char *url, char origin[ORIGIN_SIZE]) {
    char *scheme = NULL, *host = NULL, *port = NULL;
    CURLU *parts = curl_url();
    bool found = parts && curl_url_set(parts, CURLUPART_URL, url, 0) == CURLUE_OK &&
                 curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
                 curl_url_get(parts, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
                 curl_url_get(parts, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) == CURLUE_OK &&
                 (strcmp(scheme, "https") == 0 || strcmp(scheme, "http") == 0) &&
                 snprintf(origin, ORIGIN_SIZE, "%s://%s:%s", scheme, host, port) < ORIGIN_SIZE;
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parts);
    return found;
}

static bool is_encrypted(const char *origin) {
    return strncmp(origin, "https:", 6) == 0;
}

static bool is_public_hub(const char *origin) {
    return strcasecmp(origin, "https://huggingface.co:443") == 0 ||
           strcasecmp(origin, "https://hf.co:443") == 0;
}

/* The public Hub has two names, and the short one redirects to the long one. */
static bool may_see_token(const hub_client *client, const char *origin) {
    return strcasecmp(origin, client->origin) == 0 ||
           (is_public_hub(client->origin) && is_public_hub(origin));
}

static berth_status configure(hub_client *client, berth_error *error) {
    const hub_settings *settings = client->settings;
    if (!find_origin(settings->endpoint, client->origin))
        return fail(error, BERTH_INVALID, "HF_ENDPOINT must be an http:// or https:// address");
    CURL *curl = client->curl = curl_easy_init();
    if (!curl)
        return fail(error, BERTH_IO, "libcurl failed to start");
    char text[HUB_TOKEN_LIMIT + 32];
    if (settings->token[0]) {
        snprintf(text, sizeof text, "Authorization: Bearer %s", settings->token);
        client->authorization = curl_slist_append(NULL, text);
        if (!client->authorization)
            return fail_memory(error, "a request");
    }
    if (settings->certificates)
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->certificates);
    snprintf(text, sizeof text, "berth/%s", berth_version());
    curl_easy_setopt(curl, CURLOPT_USERAGENT, text);
    /* Lengths and ranges must count the file's own bytes. */
    curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)LONGEST_CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)(512 * KIB));
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->problem);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    return BERTH_OK;
}

berth_status hub_client_open(const hub_settings *settings, hub_client **client,
                             berth_error *error) {
    hub_client *opened = calloc(1, sizeof *opened);
    if (!opened)
        return fail_memory(error, "a request");
    opened->settings = settings;
    berth_status status = configure(opened, error);
    if (status == BERTH_OK)
        *client = opened;
    else
        hub_client_close(opened);
    return status;
}

void hub_client_close(hub_client *client) {
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->authorization);
    free(client);
}

void hub_client_drop_token(hub_client *client) {
    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER, NULL);
    curl_slist_free_all(client->authorization);
    client->authorization = NULL;
}

bool hub_client_has_token(const hub_client *client) {
    return client->authorization != NULL;
}

static berth_status explain(const hub_client *client, CURLcode code, const char *origin,
                            double timeout, berth_error *error) {
    /* A machine with no network should hear so at once, not after a round of retries. */
    berth_status status = client->has_connected ? BERTH_BUSY : BERTH_IO;
    const char *problem = client->problem[0] ? client->problem : curl_easy_strerror(code);
    if (code == CURLE_ABORTED_BY_CALLBACK)
        return fail(error, status, "%s sent nothing for %g s", origin, timeout);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return fail(error, BERTH_IO,
                    "can't trust %s (%s); CURL_CA_BUNDLE can name a file of trusted certificates",
                    origin, problem);
    return fail(error, status, "%s %s (%s)",
                client->has_connected ? "lost the connection to" : "can't reach", origin, problem);
}

static berth_status perform(hub_client *client, const hub_request *request, const char *url,
                            const char *origin, hub_reply *reply, berth_error *error) {
    CURL *curl = client->curl;
    attempt_state state = {.curl = curl,
                           .request = request,
                           .reply = reply,
                           .last_heard = clock_seconds(),
                           .error = error};
    char range[32];
    snprintf(range, sizeof range, "%zu-", request->offset);
    bool with_token = !request->anonymous && may_see_token(client, origin);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, with_token ? client->authorization : NULL);
    curl_easy_setopt(curl, request->receive ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_RANGE, request->offset ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, &state);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &state);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &state);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    CURLcode code = curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L); /* no tick may see `state` after this call */

    long sent = 0;
    curl_easy_getinfo(curl, CURLINFO_REQUEST_SIZE, &sent);
    client->has_connected |= sent > 0;
    TRY(state.status);
    return code == CURLE_OK ? BERTH_OK : explain(client, code, origin, request->timeout, error);
}

/* Redirects are followed here because, before 7.83, libcurl passes the token on to another port or
 * scheme of the same host. */
static berth_status follow(hub_client *client, const hub_request *request, buffer *url,
                           hub_reply *reply, berth_error *error) {
    for (int hop = 0; hop <= MOST_REDIRECTS; hop++) {
        char origin[ORIGIN_SIZE];
        if (url->failed)
            return fail_memory(error, "a request");
        if (!find_origin(url->data, origin) ||
            (is_encrypted(client->origin) && !is_encrypted(origin)))
            return fail(error, BERTH_INVALID, "%s redirects to an address that is not %s",
                        client->origin, is_encrypted(client->origin) ? "HTTPS" : "HTTP or HTTPS");

        /* The file's hash is the Hub's X-Linked-Etag. The CDN that it redirects to has an ETag of
         * its own. */
        hub_reply next = {.was_linked = reply->linked_etag[0] != '\0'};
        memcpy(next.linked_etag, reply->linked_etag, sizeof next.linked_etag);
        *reply = next;
        TRY(perform(client, request, url->data, origin, reply, error));

        const char *location = NULL;
        curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &location);
        bool describes_file = reply->linked_length[0] && (reply->linked_etag[0] || reply->etag[0]);
        if (!location || (!request->receive && describes_file))
            return BERTH_OK;
        buffer_truncate(url, 0);
        buffer_append_text(url, location);
    }
    return fail(error, BERTH_IO, "%s redirects more than %d times", client->origin, MOST_REDIRECTS);
}

berth_status hub_client_send(hub_client *client, const hub_request *request, hub_reply *reply,
                             berth_error *error) {
    buffer url = {0};
    buffer_format(&url, "%s%s", client->settings->endpoint, request->path);
    *reply = (hub_reply){0};
    berth_status status = follow(client, request, &url, reply, error);
    buffer_free(&url);
    /* The redirect was followed only for the file's size, which a download can do without. An
     * address that is signed for GET refuses HEAD. */
    if (!request->receive && status == BERTH_OK && reply->was_linked && reply->status >= 400) {
        reply->status = 200;
        reply->length[0] = reply->linked_length[0] = '\0';
    }
    return status;
}

#else

static berth_status refuse(berth_error *error) {
    return fail(error, BERTH_IO,
                "this build can't download, because libcurl was not found when it was made");
}

berth_status hub_client_open(const hub_settings *settings, hub_client **client,
                             berth_error *error) {
    (void)settings, (void)client;
    return refuse(error);
}

void hub_client_close(hub_client *client) {
    (void)client;
}

void hub_client_drop_token(hub_client *client) {
    (void)client;
}

bool hub_client_has_token(const hub_client *client) {
    (void)client;
    return false;
}

berth_status hub_client_send(hub_client *client, const hub_request *request, hub_reply *reply,
                             berth_error *error) {
    (void)client, (void)request, (void)reply;
    return refuse(error);
}

#endif
