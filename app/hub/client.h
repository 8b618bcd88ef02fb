/* HTTP for the Hub: the only code that uses libcurl, and the only code that sends the token. */
#ifndef BERTH_APP_HUB_CLIENT_H
#define BERTH_APP_HUB_CLIENT_H

#include "app/hub/settings.h"

typedef struct hub_client hub_client;

/* The status and headers of a reply. A header that is absent or too long is empty. */
typedef struct hub_reply {
    long status;
    char etag[256];
    char linked_etag[256]; /* the file's own, when the reply only points to where it is stored */
    bool was_linked;       /* an earlier redirect gave that */
    char length[32];
    char linked_length[32];
    char range[96];
    char retry_after[32];
    char rate_limit[96];
    char error_code[64];
    char error_message[400];
} hub_reply;

/* Takes the next piece of a successful reply's body. A failure ends the request. */
typedef berth_status hub_receiver(void *context, const hub_reply *reply, const char *bytes,
                                  size_t count, berth_error *error);

typedef struct hub_request {
    const char *path;      /* what follows the endpoint, already percent-encoded */
    double timeout;        /* the longest silence, in seconds */
    size_t offset;         /* if not 0, asks for the bytes from here on */
    hub_receiver *receive; /* NULL for a HEAD request */
    void *context;
    bool anonymous; /* send no token */
} hub_request;

/* Makes no request yet. `settings` must outlive the client. */
berth_status hub_client_open(const hub_settings *settings, hub_client **client, berth_error *error);
void hub_client_close(hub_client *client);

/* For a token that the Hub has rejected: no later request carries it. */
void hub_client_drop_token(hub_client *client);
bool hub_client_has_token(const hub_client *client);

/* Makes one attempt, following redirects; a HEAD request stops at one that describes the file.
 * Any HTTP status is BERTH_OK. BERTH_BUSY is a failure that another attempt may not meet. */
berth_status hub_client_send(hub_client *client, const hub_request *request, hub_reply *reply,
                             berth_error *error);

#endif
