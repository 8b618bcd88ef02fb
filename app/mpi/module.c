/* Joins the job, and finds out which ranks share this one's host and cores. MPI's own handler ends
 * the job if one of these calls fails. */
#include "app/mpi/world.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "app/mpi/module.h"
#include "base/error.h"

/* MPI leaks as it starts, and loses more as it ends. These weak symbols are set only under
 * LeakSanitizer. */
// NOLINTBEGIN(bugprone-reserved-identifier)
__attribute__((weak)) void __lsan_disable(void);
__attribute__((weak)) void __lsan_enable(void);
__attribute__((weak)) void __lsan_do_leak_check(void);
// NOLINTEND(bugprone-reserved-identifier)

static void world_free(world *self) {
    if (!self)
        return;
    free(self->hosts);
    free(self->messages);
    free(self->requests);
    free(self->statuses);
    free(self->ended);
    free(self->roll_call);
    free(self->copies);
    free(self);
}

static world *world_create(size_t rank, size_t count) {
    size_t messages = MESSAGES_PER_RANK * count;
    world *self = malloc(sizeof *self);
    if (!self)
        return NULL;
    *self = (world){.rank = rank,
                    .count = count,
                    .hosts = calloc(count, sizeof *self->hosts),
                    .messages = calloc(messages, sizeof *self->messages),
                    .requests = calloc(messages, sizeof(MPI_Request)),
                    .statuses = calloc(messages, sizeof *self->statuses),
                    .ended = calloc(messages, sizeof *self->ended),
                    .roll_call = calloc(count, sizeof(MPI_Request)),
                    .copies = calloc(count, SMALL_BYTES)};
    if (self->hosts && self->messages && self->requests && self->statuses && self->ended &&
        self->roll_call && self->copies)
        return self;
    world_free(self);
    return NULL;
}

static void find_neighbours(world *self, berth_ranks *ranks, cpu_set_t *masks,
                            size_t *bound_cores) {
    MPI_Comm host;
    int neighbours = 0, index = 0;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &neighbours);
    MPI_Comm_rank(host, &index);
    cpu_set_t own, both, all;
    if (sched_getaffinity(0, sizeof own, &own) != 0) /* more cores than the set has bits */
        memset(&own, 0xff, sizeof own);
    MPI_Allgather(&own, sizeof own, MPI_BYTE, masks, sizeof own, MPI_BYTE, host);
    MPI_Comm_free(&host);

    ranks->on_this_host = (size_t)neighbours;
    ranks->index_on_host = (size_t)index;
    CPU_ZERO(&all);
    for (int i = 0; i < neighbours; i++) {
        CPU_AND(&both, &own, &masks[i]);
        CPU_OR(&all, &all, &masks[i]);
        ranks->on_its_cores += CPU_COUNT(&both) > 0;
    }
    *bound_cores = (size_t)CPU_COUNT(&all);
    self->oversubscribed = ranks->on_its_cores > (size_t)CPU_COUNT(&own);
}

static void gather_names(world *self) {
    host_name own = {""};
    int length = 0;
    MPI_Get_processor_name(own.text, &length);
    MPI_Allgather(&own, sizeof own, MPI_BYTE, self->hosts, sizeof own, MPI_BYTE, MPI_COMM_WORLD);
}

static berth_status join(berth_ranks *ranks, size_t *bound_cores,
                         void (*give_up)(const berth_error *failure), berth_error *error) {
    int threading = 0, rank = 0, count = 0;
    if (__lsan_disable)
        __lsan_disable();
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threading);
    if (__lsan_enable)
        __lsan_enable();
    if (threading < MPI_THREAD_SERIALIZED)
        return fail(error, BERTH_UNSUPPORTED, "this MPI can't be called from more than one thread");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &count);

    world *self = world_create((size_t)rank, (size_t)count);
    cpu_set_t *masks = calloc((size_t)count, sizeof *masks);
    if (!self || !masks) {
        world_free(self);
        free(masks);
        return fail_memory(error, "the list of ranks");
    }
    *ranks = (berth_ranks){.size = sizeof *ranks,
                           .rank = self->rank,
                           .count = self->count,
                           .exchange = world_exchange,
                           .context = self};
    self->give_up = give_up;
    find_neighbours(self, ranks, masks, bound_cores);
    free(masks);
    gather_names(self);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    return heartbeat_start(&self->heartbeat, self->rank, self->count, error);
}

static void leave(berth_ranks *ranks) {
    world *self = ranks->context;
    heartbeat_stop(&self->heartbeat);
    world_free(self);
    ranks->context = NULL;
    if (__lsan_do_leak_check)
        __lsan_do_leak_check(); /* in place of the check at exit */
    MPI_Finalize();
}

const mpi_module berth_mpi_module = {join, leave};
