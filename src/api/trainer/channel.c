/* The table of channels, and the public calls that join and leave a group. */
#include "api/trainer/channel.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/sized.h"

enum { MOST_WORLD_SIZE = 65536 };
static const double shortest_nap = 20e-6, longest_nap = 0.01;
static const double leaving_seconds = 30;

berth_status channel_table_create(channel_table **created, berth_error *error) {
    channel_table *self = *created = calloc(1, sizeof *self);
    if (!self)
        return fail_memory(error, "an engine");
    pthread_mutex_init(&self->lock, NULL);
    self->channels[IMPORT_CHANNEL].is_open = true;
    return BERTH_OK;
}

static void forget_lists(channel *self) {
    for (size_t i = 0; self->last_lists && i < self->senders; i++)
        manifest_free(&self->last_lists[i]);
    free(self->last_lists);
    self->last_lists = NULL;
}

void channel_table_destroy(channel_table *self) {
    if (!self)
        return;
    for (size_t i = 0; i < MOST_GROUPS; i++)
        forget_lists(&self->channels[i]);
    manifest_free(&self->chunks.cut);
    shared_tensors_free(&self->chunks.shared);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

void channel_call_init(channel_call *self, berth_engine *engine, berth_watch watch) {
    *self = (channel_call){.engine = engine, .watch = watch, .ranks = engine->config.peers.count};
}

/* ---- Waiting ------------------------------------------------------------------------------- */

static void nap(double since) {
    double seconds = fmin(fmax((clock_seconds() - since) / 16, shortest_nap), longest_nap);
    nanosleep(&(struct timespec){.tv_nsec = (long)(seconds * 1e9)}, NULL);
}

berth_status channel_linger(const channel_call *self, double since, berth_error *error) {
    if (self->held && atomic_load(&self->held->evicted))
        return fail(error, BERTH_CONFLICT,
                    "another call has left the trainer's group, or joined it anew");
    berth_error cause = {0};
    berth_status status =
        self->watch.check ? self->watch.check(self->watch.context, &cause) : BERTH_OK;
    if (status != BERTH_OK)
        return fail(error, status, "%s", cause.message);
    nap(since);
    return BERTH_OK;
}

/* ---- Taking turns -------------------------------------------------------------------------- */

/* These two are called under the table's lock. */
static channel *find_group(channel_table *table, const char *name) {
    for (channel *each = table->channels; each < table->channels + MOST_GROUPS; each++)
        if (each->is_open && (!name || strcmp(each->name, name) == 0))
            return each;
    return NULL;
}

static void hold(channel_call *self, channel *wanted) {
    wanted->is_held = true;
    atomic_store(&wanted->evicted, false);
    self->held = wanted;
    self->index = (size_t)(wanted - self->engine->channels->channels);
}

berth_status channel_take(channel_call *self, const char *name, berth_error *error) {
    channel_table *table = self->engine->channels;
    double since = clock_seconds();
    for (uint64_t serial = 0;;) {
        pthread_mutex_lock(&table->lock);
        channel *found = name ? find_group(table, name) : &table->channels[IMPORT_CHANNEL];
        if (found && serial && found->serial != serial)
            found = NULL;
        serial = found ? found->serial : 0;
        if (found && !found->is_held && !atomic_load(&found->evicted))
            hold(self, found);
        pthread_mutex_unlock(&table->lock);
        self->lacks_group = !found;
        if (!found)
            return fail(
                error, BERTH_CONFLICT,
                "the engine is not in a trainer's group called \"%.200s\": it never joined "
                "one, or left it after a failure. The trainer must make its init call again",
                name);
        if (self->held)
            return BERTH_OK;
        TRY(channel_linger(self, since, error));
    }
}

/* Takes the group from any call that holds it. False if there is no such group. */
static bool seize(channel_call *self, const char *name) {
    channel_table *table = self->engine->channels;
    for (double since = clock_seconds();; nap(since)) {
        pthread_mutex_lock(&table->lock);
        channel *found = find_group(table, name);
        if (found && found->is_held)
            atomic_store(&found->evicted, true);
        else if (found)
            hold(self, found);
        pthread_mutex_unlock(&table->lock);
        if (!found || self->held)
            return found != NULL;
    }
}

void channel_give_back(channel_call *self) {
    channel_table *table = self->engine->channels;
    pthread_mutex_lock(&table->lock);
    if (self->held)
        self->held->is_held = false;
    pthread_mutex_unlock(&table->lock);
    self->held = NULL;
}

/* ---- The ranks ----------------------------------------------------------------------------- */

berth_status channel_ask(channel_call *self, trainer_action action, port_query query,
                         berth_error *error) {
    query.message = (trainer_message){action, self->index};
    command cmd = {.kind = COMMAND_ASK_PORTS, .write = {.query = &query, .update = self->update}};
    return mailbox_post_command(&self->engine->mailbox, &cmd, error);
}

berth_status channel_stage(channel_call *self, size_t bytes, berth_error *error) {
    port_query query = {.body = &bytes,
                        .body_bytes = sizeof bytes,
                        .responses = (void *)self->staging,
                        .response_bytes = sizeof(char *)};
    return channel_ask(self, TRAINER_STAGE, query, error);
}

/* Gives the state of all ranks together, with the first one's failure. */
static berth_status ask_state(channel_call *self, trainer_action action, receiver_state *all,
                              berth_error *error) {
    receiver_state *states = calloc(self->ranks, sizeof *states);
    if (!states)
        return fail_memory(error, "the ranks' states");
    berth_status status = channel_ask(
        self, action, (port_query){.responses = states, .response_bytes = sizeof *states}, error);
    *all = (receiver_state){.is_ready = true, .has_ended = true};
    for (size_t rank = self->ranks; rank-- > 0;) {
        all->is_ready &= states[rank].is_ready;
        all->has_ended &= states[rank].has_ended;
        if (states[rank].failure.status == BERTH_OK)
            continue;
        all->failure = states[rank].failure;
        if (rank > 0)
            error_prefix(&all->failure, "rank %zu", rank);
    }
    free(states);
    return status;
}

berth_status channel_await(channel_call *self, berth_error *error) {
    receiver_state all;
    for (double since = clock_seconds();;) {
        TRY(ask_state(self, TRAINER_POLL, &all, error));
        if (all.failure.status != BERTH_OK)
            return fail(error, all.failure.status, "%s", all.failure.message);
        if (all.is_ready)
            return BERTH_OK;
        TRY(channel_linger(self, since, error));
    }
}

/* If NCCL's abort hangs, the channel stays held with no name, so that nothing uses it again. */
berth_status channel_leave(channel_call *self, berth_error *error) {
    channel_table *table = self->engine->channels;
    receiver_state all = {0};
    berth_status status = BERTH_OK;
    for (double since = clock_seconds();
         (status = ask_state(self, TRAINER_LEAVE, &all, error)) == BERTH_OK && !all.has_ended;
         nap(since))
        if (clock_seconds() > since + leaving_seconds) {
            status = fail(error, BERTH_IO, "NCCL has not let go of the group in %g seconds",
                          leaving_seconds);
            break;
        }
    forget_lists(self->held);
    pthread_mutex_lock(&table->lock);
    self->held->is_open = false;
    self->held->is_held = status != BERTH_OK;
    pthread_mutex_unlock(&table->lock);
    self->held = NULL;
    return status;
}

static char *address_in(const device_window *window, size_t place, size_t rank) {
    return window->bases[rank] + (window->offset + place - window->start);
}

static char *locate_in_window(const void *window, const tensor_source *source, size_t offset,
                              size_t rank) {
    return address_in(window, source->offset + offset, rank);
}

berth_status channel_write(update_part *part, device_window window) {
    staged_tensors where = {.locate = locate_in_window, .context = &window};
    return part_write(part, (stream_window){window.start, window.end, .staged = &where});
}

berth_status channel_copy(channel_call *self, device_window window, size_t first, size_t offset,
                          berth_error *error) {
    if (first >= window.end)
        return BERTH_OK;
    device_copy copies[BERTH_MAX_RANKS];
    for (size_t rank = 0; rank < self->ranks; rank++)
        copies[rank] = (device_copy){self->staging[rank] + offset, address_in(&window, first, rank),
                                     window.end - first};
    return channel_ask(
        self, TRAINER_COPY,
        (port_query){.body = copies, .body_bytes = sizeof *copies, .has_body_for_each = true},
        error);
}

/* ---- Joining and leaving ------------------------------------------------------------------- */

static berth_status copy_text(char *to, size_t capacity, const char *text, size_t length,
                              const char *what, berth_error *error) {
    if (length == 0 || length >= capacity)
        return fail(error, BERTH_INVALID, "%s must have 1 to %zu bytes", what, capacity - 1);
    memcpy(to, text, length);
    return BERTH_OK;
}

static berth_status read_store(const berth_group *group, group_address *address,
                               berth_error *error) {
    const char *host = group->host ? group->host : "";
    size_t length = strlen(host);
    bool has_brackets = length > 2 && host[0] == '[' && host[length - 1] == ']'; /* as in a URL */
    if (group->port < 1 || group->port > UINT16_MAX)
        return fail(error, BERTH_INVALID, "the trainer's port is %zu, but must be from 1 to %d",
                    group->port, UINT16_MAX);
    address->port = (unsigned)group->port;
    return copy_text(address->host, sizeof address->host, has_brackets ? host + 1 : host,
                     has_brackets ? length - 2 : length, "the trainer's address", error);
}

static berth_status read_address(const berth_group *group, const engine_config *config,
                                 group_address *address, berth_error *error) {
    *address = (group_address){.rendezvous = group->rendezvous,
                               .has_id = group->unique_id != NULL,
                               .rank_offset = group->rank_offset,
                               .world_size = group->world_size,
                               .seconds = config->options.update_idle_seconds};
    const char *name = group->name ? group->name : "";
    const char *library = group->nccl_library; /* without one, the back end takes its vendor's */
    TRY(copy_text(address->name, sizeof address->name, name, strlen(name), "a group's name",
                  error));
    if (library)
        TRY(copy_text(address->library, sizeof address->library, library, strlen(library),
                      "nccl_library", error));
    if (group->rendezvous != BERTH_VLLM_GROUP &&
        (group->rendezvous != BERTH_TORCH_GROUP || group->unique_id))
        return fail(error, BERTH_INVALID, "a group is vLLM's, or is torch's and has a store");
    if (group->rank_offset == 0 || group->world_size > MOST_WORLD_SIZE ||
        size_add(group->rank_offset, config->peers.count) > group->world_size)
        return fail(error, BERTH_INVALID,
                    "world_size is %zu and rank_offset %zu, but the sender comes first, and all of "
                    "this engine's %zu ranks must fit after the offset, within %d",
                    group->world_size, group->rank_offset, config->peers.count, MOST_WORLD_SIZE);
    if (!group->unique_id)
        return read_store(group, address, error);
    memcpy(address->id, group->unique_id, sizeof address->id);
    return BERTH_OK;
}

/* Holds no channel if another call has just opened a group of that name. */
static berth_status open_channel(channel_call *self, const char *name, berth_error *error) {
    channel_table *table = self->engine->channels;
    pthread_mutex_lock(&table->lock);
    channel *unused = table->channels, *end = unused + MOST_GROUPS;
    while (unused < end && (unused->is_open || unused->is_held))
        unused++;
    if (unused < end && !find_group(table, name)) {
        hold(self, unused);
        snprintf(unused->name, sizeof unused->name, "%s", name);
        unused->is_open = true;
        unused->serial = ++table->serials;
    }
    pthread_mutex_unlock(&table->lock);
    if (unused == end)
        return fail(error, BERTH_CONFLICT, "the engine is in %d groups already; leave one first",
                    MOST_GROUPS);
    return BERTH_OK;
}

static berth_status join(channel_call *self, const group_address *address, berth_error *error) {
    self->held->rendezvous = address->rendezvous;
    self->held->senders = address->rank_offset;
    self->held->last_update = 0;
    TRY(channel_ask(self, TRAINER_JOIN,
                    (port_query){.body = address, .body_bytes = sizeof *address}, error));
    return channel_await(self, error);
}

/* A second init comes from a trainer that has restarted. What the first left open would make its
 * first start a conflict. */
static berth_status replace(channel_call *self, const char *name, berth_error *error) {
    if (!seize(self, name))
        return BERTH_OK;
    berth_update left = {.size = sizeof left, .id = self->held->last_update};
    if (left.id)
        berth_update_cancel(self->engine, &left, "its trainer's group was joined anew", NULL);
    return channel_leave(self, error);
}

berth_status berth_group_join(berth_engine *engine, const berth_group *group, berth_error *error) {
    berth_group given;
    group_address address;
    TRY(sized_read(&given, sizeof given, group, "berth_group", error));
    TRY(read_address(&given, &engine->config, &address, error));
    channel_call call;
    channel_call_init(&call, engine, given.watch);
    while (!call.held) {
        TRY(replace(&call, address.name, error));
        TRY(open_channel(&call, address.name, error));
    }
    berth_status status = join(&call, &address, error);
    if (status != BERTH_OK)
        channel_leave(&call, NULL);
    channel_give_back(&call);
    return status;
}

berth_status berth_group_leave(berth_engine *engine, const char *name, berth_error *error) {
    channel_call call;
    channel_call_init(&call, engine, (berth_watch){0});
    while (seize(&call, name))
        TRY(channel_leave(&call, error));
    return BERTH_OK;
}
