/* The server sends the relay a line of JSON for each order. The relay answers in frames, each an
 * int64_t and so many bytes. A frame of no bytes ends an answer; one with a negative count holds
 * the message of a failure, after which the relay is of no more use. */
#include "app/server/routes/sync/relay.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "app/common/output.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/sizes.h"

enum { TICK_MILLISECONDS = 20, MOST_WORLD_SIZE = 65536 };
static const size_t piece_bytes = MIB;
static const double starting_seconds = 300; /* to import torch, from a slow disk */

/* ---- Processes ----------------------------------------------------------------------------- */

/* The relay has a process group of its own, so that Ctrl-C reaches only the server, which then ends
 * it. What torch prints is dropped: failures come as frames. */
static int spawn(const char *python, int socket, pid_t *process) {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
    char *words[] = {(char *)python, "-m", "berth._gloo_relay", NULL};
    int result = posix_spawnp(process, python, &files, &attributes, words, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return result;
}

static berth_status start(relay *self, const char *python, const char *name, berth_error *error) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return fail_errno(error, "start", "the gloo relay");
    pid_t process = 0;
    int result = spawn(python, ends[1], &process);
    close(ends[1]);
    if (result != 0) {
        close(ends[0]);
        errno = result;
        return fail_errno(error, "run", python);
    }
    *self = (relay){.process = process, .socket = ends[0], .is_held = true};
    snprintf(self->name, sizeof self->name, "%s", name);
    return BERTH_OK;
}

/* This and the next two are called under the table's lock. */
static void end(relay *self) {
    kill(self->process, SIGKILL);
    close(self->socket);
    waitpid(self->process, NULL, 0);
    *self = (relay){0};
}

static relay *find(relay_table *self, const char *name) {
    for (relay *each = self->relays; each < self->relays + MOST_RELAYS; each++)
        if (each->process && (!name || strcmp(each->name, name) == 0))
            return each;
    return NULL;
}

static void leave(relay_table *self, const char *name) {
    for (relay *found; (found = find(self, name));) {
        if (!found->is_held) {
            end(found);
            continue;
        }
        found->evicted = true;
        shutdown(found->socket, SHUT_RDWR);
        pthread_cond_wait(&self->released, &self->lock);
    }
}

void relay_leave(relay_table *self, const char *name) {
    pthread_mutex_lock(&self->lock);
    leave(self, name);
    pthread_mutex_unlock(&self->lock);
}

bool relay_has_group(relay_table *self, const char *name) {
    pthread_mutex_lock(&self->lock);
    bool has = find(self, name) != NULL;
    pthread_mutex_unlock(&self->lock);
    return has;
}

/* A relay that has failed is ended. */
static berth_status release(relay_table *self, relay *held, berth_status status,
                            berth_error *error) {
    pthread_mutex_lock(&self->lock);
    if (status != BERTH_OK && held->evicted)
        status = fail(error, BERTH_CONFLICT,
                      "another call has left the trainer's group, or joined it anew");
    held->is_held = false;
    if (status != BERTH_OK || held->evicted)
        end(held);
    pthread_cond_broadcast(&self->released);
    pthread_mutex_unlock(&self->lock);
    return status;
}

/* ---- Talking to one ------------------------------------------------------------------------ */

typedef struct conversation {
    int socket;
    berth_watch watch;
    double seconds;      /* that the relay may be silent */
    const char *overdue; /* what that would mean */
    berth_upload *upload;
    berth_error *refusal; /* of the upload, after which the stream is dropped */
    char *piece;
} conversation;

/* With no bytes, this keeps the update from timing out. */
static void pass_on(conversation *self, size_t bytes) {
    if (self->upload && self->refusal->status == BERTH_OK)
        berth_upload_write(self->upload, self->piece, bytes, self->refusal);
}

static berth_status transfer(conversation *self, bool sends, void *data, size_t bytes,
                             berth_error *error) {
    double since = clock_seconds();
    for (size_t done = 0; done < bytes;) {
        char *rest = (char *)data + done;
        ssize_t moved = sends ? send(self->socket, rest, bytes - done, MSG_NOSIGNAL | MSG_DONTWAIT)
                              : recv(self->socket, rest, bytes - done, MSG_DONTWAIT);
        if (moved > 0) {
            done += (size_t)moved;
            since = clock_seconds();
            continue;
        }
        if (moved == 0 || (errno != EAGAIN && errno != EINTR))
            return fail(error, BERTH_IO,
                        "the gloo relay has ended. gloo ends it if the trainer sends other counts "
                        "than it announced");
        if (clock_seconds() > since + self->seconds)
            return fail(error, BERTH_IO, "after %g seconds, %s", self->seconds, self->overdue);
        TRY(self->watch.check(self->watch.context, error));
        pass_on(self, 0);
        poll(&(struct pollfd){self->socket, sends ? POLLOUT : POLLIN, 0}, 1, TICK_MILLISECONDS);
    }
    return BERTH_OK;
}

/* Releases `order`. */
static berth_status send_order(conversation *self, json_object *order, berth_error *error) {
    size_t length = 0;
    const char *text =
        order ? json_object_to_json_string_length(order, JSON_C_TO_STRING_PLAIN, &length) : NULL;
    berth_status status = text ? transfer(self, true, (char *)text, length, error)
                               : fail_memory(error, "an order to the gloo relay");
    json_object_put(order);
    return status == BERTH_OK ? transfer(self, true, "\n", 1, error) : status;
}

static berth_status read_answer(conversation *self, berth_error *error) {
    for (;;) {
        int64_t count = 0;
        TRY(transfer(self, false, &count, sizeof count, error));
        if (count == 0)
            return BERTH_OK;
        if (count < 0 || !self->piece) {
            char message[sizeof error->message] = "";
            TRY(transfer(self, false, message, size_min(0 - (size_t)count, sizeof message - 1),
                         error));
            return fail(error, BERTH_IO, "%s", message);
        }
        for (size_t left = (size_t)count, some; left > 0; left -= some) {
            TRY(transfer(self, false, self->piece, some = size_min(left, piece_bytes), error));
            pass_on(self, some);
        }
    }
}

/* ---- Joining ------------------------------------------------------------------------------- */

static berth_status check_group(const service *served, const berth_group *group,
                                berth_error *error) {
    if (!served->transfer.python)
        return fail(error, BERTH_UNSUPPORTED,
                    "gloo needs PyTorch, so start the server with the Python package's `berth "
                    "serve`, or name a Python that has that package in BERTH_PYTHON");
    if (!group->name[0] || strlen(group->name) >= BERTH_NAME_BYTES)
        return fail(error, BERTH_INVALID, "a group's name must have 1 to %d bytes",
                    BERTH_NAME_BYTES - 1);
    if (group->rank_offset == 0 || group->world_size > MOST_WORLD_SIZE ||
        group->rank_offset + served->info.ranks > group->world_size)
        return fail(error, BERTH_INVALID,
                    "world_size is %zu and rank_offset %zu, but the sender comes first, and all of "
                    "this engine's %zu ranks must fit after the offset, within %d",
                    group->world_size, group->rank_offset, served->info.ranks, MOST_WORLD_SIZE);
    return BERTH_OK;
}

static berth_status meet(const relay *held, const service *served, const berth_group *group,
                         berth_error *error) {
    conversation talk = {held->socket, group->watch, starting_seconds,
                         .overdue = "the gloo relay has not started"};
    if (read_answer(&talk, error) != BERTH_OK) {
        error_prefix(error, "%s -m berth._gloo_relay", served->transfer.python);
        return error->status;
    }
    talk.seconds = served->transfer.seconds;
    talk.overdue = "the gloo group has not formed: the trainer has not answered, or not all of its "
                   "ranks have come";
    json_object *order = json_object_new_object();
    put_text(order, "name", group->name);
    put_text(order, "host", group->host);
    put_size(order, "port", group->port);
    put_size(order, "rank_offset", group->rank_offset);
    put_size(order, "ranks", served->info.ranks);
    put_size(order, "world_size", group->world_size);
    put_real(order, "seconds", talk.seconds);
    TRY(send_order(&talk, order, error));
    return read_answer(&talk, error);
}

berth_status relay_join(relay_table *self, const service *served, const berth_group *group,
                        berth_error *error) {
    TRY(check_group(served, group, error));
    pthread_mutex_lock(&self->lock);
    leave(self, group->name);
    relay *unused = self->relays;
    while (unused < self->relays + MOST_RELAYS && unused->process)
        unused++;
    berth_status status =
        unused < self->relays + MOST_RELAYS
            ? start(unused, served->transfer.python, group->name, error)
            : fail(error, BERTH_CONFLICT,
                   "the server is in %d gloo groups already; leave one first", MOST_RELAYS);
    pthread_mutex_unlock(&self->lock);
    TRY(status);
    return release(self, unused, meet(unused, served, group, error), error);
}

/* ---- Receiving ----------------------------------------------------------------------------- */

/* Waits for its turn, which the holder's own time limit bounds. NULL if the group has gone. */
static relay *take(relay_table *self, const char *name) {
    pthread_mutex_lock(&self->lock);
    relay *found = find(self, name);
    pid_t process = found ? found->process : 0;
    while (found && found->process == process && found->is_held)
        pthread_cond_wait(&self->released, &self->lock);
    found = found && found->process == process ? found : NULL;
    if (found)
        found->is_held = true;
    pthread_mutex_unlock(&self->lock);
    return found;
}

static json_object *order_to_receive(const berth_broadcast *broadcast) {
    json_object *order = json_object_new_object(), *tensors = put_list(order, "tensors");
    put_boolean(order, "flattened", broadcast->framing == BERTH_FLATTENED);
    for (const berth_sent_tensor *each = broadcast->tensors;
         each < broadcast->tensors + broadcast->count; each++) {
        json_object *entry = put_list(tensors, NULL);
        put_text(entry, NULL, each->name);
        put_text(entry, NULL, each->dtype);
        json_object *shape = put_list(entry, NULL);
        for (size_t axis = 0; axis < each->rank; axis++)
            put_size(shape, NULL, each->shape[axis]);
    }
    return order;
}

static berth_status receive(conversation *talk, const berth_broadcast *broadcast,
                            berth_error *error) {
    if (!talk->piece)
        return fail_memory(error, "the gloo relay's stream");
    TRY(send_order(talk, order_to_receive(broadcast), error));
    return read_answer(talk, error);
}

berth_status relay_receive(relay_table *self, const service *served, const berth_update *update,
                           const berth_broadcast *broadcast, berth_error *error) {
    relay *held = take(self, broadcast->group);
    berth_error refusal = *broadcast->refusal;
    conversation talk = {
        held ? held->socket : -1, broadcast->watch,
        served->transfer.seconds, "a broadcast has not come: the trainer has stalled",
        .refusal = &refusal,      .piece = malloc(piece_bytes)};
    if (held && refusal.status == BERTH_OK)
        berth_update_upload(served->engine, update, SIZE_MAX, &talk.upload, &refusal);
    berth_status status = held ? release(self, held, receive(&talk, broadcast, error), error)
                               : fail(error, BERTH_CONFLICT, "the trainer's group has been left");
    if (status == BERTH_OK && refusal.status == BERTH_OK)
        berth_upload_finish(talk.upload, NULL, &refusal);
    if (status == BERTH_OK && (status = refusal.status) != BERTH_OK)
        *error = refusal;
    /* Before the upload's close, which would only say that it broke off. */
    if (status != BERTH_OK &&
        (refusal.status == BERTH_OK || broadcast->refusal->status != BERTH_OK))
        berth_update_fail(served->engine, update, error->message);
    berth_upload_close(talk.upload);
    free(talk.piece);
    return status;
}
