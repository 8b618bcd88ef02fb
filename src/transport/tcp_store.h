/* A client of torch.distributed's TCPStore, where a trainer leaves the id of its NCCL group. */
#ifndef BERTH_TRANSPORT_TCP_STORE_H
#define BERTH_TRANSPORT_TCP_STORE_H

#include "berth.h"

typedef struct tcp_store {
    int socket; /* -1 while there is none */
    /* Called whenever the store has not answered yet. It lets some time pass, or ends the call. */
    berth_watch linger;
} tcp_store;

/* Tries until the trainer listens. Then it counts as one of the workers that the trainer's store
 * waits for. Close it even if this fails. */
berth_status tcp_store_connect(tcp_store *self, const char *host, unsigned port,
                               berth_error *error);
void tcp_store_close(tcp_store *self);

/* Keys are as a program gives them to the store itself, with any PrefixStore's prefix. */
berth_status tcp_store_has(tcp_store *self, const char *key, bool *present, berth_error *error);
berth_status tcp_store_get(tcp_store *self, const char *key, char *value, size_t capacity,
                           size_t *bytes, berth_error *error);

/* Whether the other end has closed the connection, as it does when its process ends. */
bool tcp_store_has_gone(const tcp_store *self);

#endif
