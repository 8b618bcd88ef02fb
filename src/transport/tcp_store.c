/* A request is an opcode and its arguments, in the host's byte order. A string is a uint64_t length
 * and its bytes. */
#include "transport/tcp_store.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/error.h"

/* From torch's TCPStoreBackend.hpp. */
enum { QUERY_VALIDATE = 0, QUERY_GET = 3, QUERY_ADD = 4, QUERY_CHECK = 5 };
enum { CHECK_READY = 0, CHECK_NOT_READY = 1 };
static const uint32_t validation_number = 0x3C85F7CE;

static berth_status linger(const tcp_store *self, berth_error *error) {
    return self->linger.check(self->linger.context, error);
}

static berth_status transfer(tcp_store *self, bool sends, void *data, size_t bytes,
                             berth_error *error) {
    for (size_t done = 0; done < bytes;) {
        char *rest = (char *)data + done;
        ssize_t moved = sends ? send(self->socket, rest, bytes - done, MSG_NOSIGNAL)
                              : recv(self->socket, rest, bytes - done, 0);
        if (moved > 0)
            done += (size_t)moved;
        else if (moved < 0 && (errno == EAGAIN || errno == EINTR))
            TRY(linger(self, error));
        else
            return fail(error, BERTH_IO, "the trainer has died: its store closed the connection");
    }
    return BERTH_OK;
}

static void put_opcode(buffer *request, uint8_t opcode) {
    buffer_append(request, &opcode, sizeof opcode);
}

static void put_number(buffer *request, uint64_t number) {
    buffer_append(request, &number, sizeof number);
}

static void put_key(buffer *request, const char *prefix, const char *key) {
    put_number(request, strlen(prefix) + strlen(key));
    buffer_format(request, "%s%s", prefix, key);
}

/* Sends the request, frees it, and reads the start of its reply. */
static berth_status ask(tcp_store *self, buffer *request, void *reply, size_t reply_bytes,
                        berth_error *error) {
    berth_status status = request->failed
                              ? fail_memory(error, "a request to the trainer's store")
                              : transfer(self, true, request->data, request->length, error);
    buffer_free(request);
    return status == BERTH_OK ? transfer(self, false, reply, reply_bytes, error) : status;
}

/* While nothing listens on a local port, the system may choose that very port for this end. */
static bool is_connected_to_another(int socket) {
    struct sockaddr_storage own = {0}, peer = {0};
    socklen_t own_bytes = sizeof own, peer_bytes = sizeof peer;
    return getpeername(socket, (struct sockaddr *)&peer, &peer_bytes) == 0 &&
           getsockname(socket, (struct sockaddr *)&own, &own_bytes) == 0 &&
           memcmp(&own, &peer, own_bytes) != 0;
}

/* Leaves no socket if nothing listens there. */
static berth_status try_address(tcp_store *self, const struct addrinfo *address,
                                berth_error *error) {
    self->socket = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (self->socket < 0)
        return BERTH_OK; /* as on a host without IPv6 */
    if (connect(self->socket, address->ai_addr, address->ai_addrlen) != 0 && errno == EINPROGRESS)
        while (poll(&(struct pollfd){self->socket, POLLOUT, 0}, 1, 0) < 1)
            TRY(linger(self, error));
    if (is_connected_to_another(self->socket))
        setsockopt(self->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    else
        tcp_store_close(self);
    return BERTH_OK;
}

static berth_status try_addresses(tcp_store *self, const struct addrinfo *first,
                                  berth_error *error) {
    for (;;) {
        for (const struct addrinfo *address = first; address; address = address->ai_next) {
            TRY(try_address(self, address, error));
            if (self->socket >= 0)
                return BERTH_OK;
        }
        TRY(linger(self, error));
    }
}

berth_status tcp_store_connect(tcp_store *self, const char *host, unsigned port,
                               berth_error *error) {
    char service[16];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *addresses = NULL;
    int result =
        getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (result != 0)
        return fail(error, BERTH_IO, "the trainer's address, %s, can't be resolved: %s", host,
                    gai_strerror(result));
    berth_status status = try_addresses(self, addresses, error);
    freeaddrinfo(addresses);
    TRY(status);
    buffer request = {0};
    put_opcode(&request, QUERY_VALIDATE);
    buffer_append(&request, &validation_number, sizeof validation_number);
    put_opcode(&request, QUERY_ADD);
    put_key(&request, "", "init/"); /* the store's own count of workers */
    put_number(&request, 1);
    return ask(self, &request, &(int64_t){0}, sizeof(int64_t), error);
}

void tcp_store_close(tcp_store *self) {
    if (self->socket >= 0)
        close(self->socket);
    self->socket = -1;
}

berth_status tcp_store_has(tcp_store *self, const char *key, bool *present, berth_error *error) {
    buffer request = {0};
    put_opcode(&request, QUERY_CHECK);
    put_number(&request, 1);
    put_key(&request, "/", key);
    uint8_t reply = 0;
    TRY(ask(self, &request, &reply, sizeof reply, error));
    *present = reply == CHECK_READY;
    if (!*present && reply != CHECK_NOT_READY)
        return fail(error, BERTH_IO, "what listens at the trainer's address is not torch's store");
    return BERTH_OK;
}

berth_status tcp_store_get(tcp_store *self, const char *key, char *value, size_t capacity,
                           size_t *bytes, berth_error *error) {
    buffer request = {0};
    put_opcode(&request, QUERY_GET);
    put_key(&request, "/", key);
    uint64_t length = 0;
    TRY(ask(self, &request, &length, sizeof length, error));
    if (length > capacity)
        return fail(error, BERTH_IO, "the trainer's store has more than %zu bytes under %s",
                    capacity, key);
    *bytes = length;
    return transfer(self, false, value, length, error);
}

bool tcp_store_has_gone(const tcp_store *self) {
    return self->socket >= 0 && poll(&(struct pollfd){self->socket, POLLRDHUP, 0}, 1, 0) == 1;
}
