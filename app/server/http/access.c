#include "app/server/http/access.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/sizes.h"

/* A constant-time comparison: the time taken depends on the length of `given` alone. */
static bool is_key(const char *given, const char *key) {
    if (!given || !key)
        return false;
    size_t given_length = strlen(given), key_length = strlen(key);
    volatile size_t difference = given_length ^ key_length;
    for (size_t i = 0; i < given_length; i++)
        difference |= (unsigned char)(given[i] ^ key[i % key_length]);
    return difference == 0;
}

static const char *after_prefix(const char *text, const char *prefix) {
    size_t length = strlen(prefix);
    return text && strncasecmp(text, prefix, length) == 0 ? text + length : NULL;
}

/* Anthropic's clients send X-Api-Key, and some a token of their own beside it. */
static bool has_key(const http_head *head, const char *key) {
    return is_key(after_prefix(head_header(head, "Authorization"), "Bearer "), key) ||
           is_key(head_header(head, "X-Api-Key"), key);
}

static berth_status check_key(const server_options *options, const http_head *head,
                              bool needs_admin, unsigned *code, berth_error *error) {
    bool is_user = has_key(head, options->key), is_admin = has_key(head, options->admin_key);
    if (is_admin || (is_user && !needs_admin))
        return BERTH_OK;
    *code = is_user ? HTTP_FORBIDDEN : HTTP_UNAUTHORIZED;
    return fail(error, BERTH_INVALID, "this route needs \"Authorization: Bearer KEY\" with the %s",
                needs_admin ? "--admin-api-key" : "--api-key");
}

/* DNS rebinding: a site can point a name of its own at 127.0.0.1, and its pages then count as this
 * server's. It can't make a browser send an address, or "localhost", as their host. */
static bool is_local_host(const char *host, const char *bound) {
    char name[256];
    struct in6_addr address;
    bool bracketed = host[0] == '[';
    host += bracketed;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(host, bracketed ? "]" : ":"), host);
    return inet_pton(bracketed ? AF_INET6 : AF_INET, name, &address) == 1 ||
           strcasecmp(name, "localhost") == 0 || strcasecmp(name, bound) == 0;
}

static bool is_own_origin(const char *origin, const char *host) {
    const char *plain = after_prefix(origin, "http://");
    const char *named = plain ? plain : after_prefix(origin, "https://");
    return named && host && strcasecmp(named, host) == 0;
}

static berth_status check_browser(const server_options *options, bool on_loopback,
                                  const http_head *head, bool admin_route, berth_error *error) {
    const char *host = head_header(head, "Host");
    const char *origin = head_header(head, "Origin");
    const char *site = head_header(head, "Sec-Fetch-Site");
    bool browser_agent = after_prefix(head_header(head, "User-Agent"), "Mozilla/");
    /* Beyond loopback, other clients reach the server by names that it can't know. */
    bool checks_host = on_loopback || origin || site || browser_agent;
    if (checks_host && host && !is_local_host(host, options->host))
        return fail(
            error, BERTH_INVALID,
            "the Host is %.100s, but must be localhost or an address unless --api-key is set",
            host);
    if (origin && !is_own_origin(origin, host))
        return fail(error, BERTH_INVALID, "a page from %.100s may not call this server", origin);
    if (site && strcmp(site, "same-origin") != 0 && strcmp(site, "none") != 0)
        return fail(error, BERTH_INVALID, "a page from another origin may not call this server");

    /* SGLang changes state on a GET, which any page can cause with an image. To a plain-HTTP host
     * other than localhost, a browser sends that with neither header above. */
    if (admin_route && !origin && !site && strcmp(head_method(head), "GET") == 0 && browser_agent)
        return fail(error, BERTH_INVALID,
                    "a browser may GET this route only if it says which page asked");
    return BERTH_OK;
}

/* The header by which a proxy has marked the request, or NULL. */
static const char *forwarding_header(const http_head *head) {
    static const char *const marks[] = {"Forwarded",         "Via",
                                        "X-Forwarded-For",   "X-Forwarded-Host",
                                        "X-Forwarded-Proto", "X-Real-IP"};
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        if (head_header(head, marks[i]))
            return marks[i];
    return NULL;
}

/* A proxy's own address says nothing of its client, and the client can write the headers that name
 * it. So a forwarded request may have come from anywhere. */
static berth_status check_network(const server_options *options, const http_head *head,
                                  berth_error *error) {
    const char *forwarded = forwarding_header(head);
    if (!forwarded && address_is_loopback(head->client.binary))
        return BERTH_OK;
    for (size_t i = 0; i < options->control_network_count; i++) {
        network allowed = options->control_networks[i];
        if (forwarded ? network_is_everyone(allowed)
                      : network_contains(allowed, head->client.binary))
            return BERTH_OK;
    }
    return fail(error, BERTH_INVALID,
                "this route changes state or reads weights, so without --api-key or "
                "--admin-api-key it answers only loopback and the networks of "
                "--allow-control-from; this request %s %s",
                forwarded ? "counts as remote, since it has a proxy's header" : "came from",
                forwarded ? forwarded : head->client.text);
}

berth_status access_check(const server_options *options, bool on_loopback, const http_head *head,
                          access_class needed, unsigned *code, berth_error *error) {
    if (needed == ACCESS_OPEN)
        return BERTH_OK;
    bool needs_admin = needed == ACCESS_ADMIN && options->admin_key;
    if (needs_admin || options->key)
        return check_key(options, head, needs_admin, code, error);
    *code = HTTP_FORBIDDEN;
    if (needed == ACCESS_ADMIN)
        TRY(check_network(options, head, error));
    return check_browser(options, on_loopback, head, needed == ACCESS_ADMIN, error);
}
