/* mpirun -n 2 mpi_audit leaves|small|large|receive
 *
 * Holds app/mpi to two rules of the MPI standard, through MPI's profiling interface: every send is
 * received before MPI_Finalize, and no request outlives the exchange that lent it memory. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <mpi.h>

#include "app/mpi/module.h"
#include "app/mpi/tags.h"

static char lent[1 << 20];
static MPI_Request *borrower; /* the latest request, if that was on `lent` */
static atomic_long beats[2];  /* sent and received */

static void note(const void *data, int tag, MPI_Request *request) {
    beats[0] += tag == TAG_HEARTBEAT;
    if (data == lent)
        borrower = request;
}

int MPI_Isend(const void *buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm,
              MPI_Request *request) {
    note(buf, tag, request);
    return PMPI_Isend(buf, count, datatype, dest, tag, comm, request);
}

int MPI_Issend(const void *buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm,
               MPI_Request *request) {
    note(buf, tag, request);
    return PMPI_Issend(buf, count, datatype, dest, tag, comm, request);
}

int MPI_Irecv(void *buf, int count, MPI_Datatype datatype, int source, int tag, MPI_Comm comm,
              MPI_Request *request) {
    note(buf, tag, request);
    return PMPI_Irecv(buf, count, datatype, source, tag, comm, request);
}

/* Where no rank fails there is no roll call, so these are all heartbeats. */
int MPI_Mrecv(void *buf, int count, MPI_Datatype type, MPI_Message *message, MPI_Status *status) {
    beats[1]++;
    return PMPI_Mrecv(buf, count, type, message, status);
}

int MPI_Finalize(void) {
    long own[2] = {beats[0], beats[1]}, all[2];
    PMPI_Allreduce(own, all, 2, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    printf("%ld sent, %ld received\n", all[0], all[1]);
    return PMPI_Finalize();
}

static void give_up(const berth_error *failure) {
    puts(failure->message);
    exit(EXIT_FAILURE);
}

/* Rank 1 computes after its last exchange, while rank 0 is already leaving. */
static int leave_under_heartbeats(berth_ranks *ranks) {
    berth_transfer byte = {1 - ranks->rank, lent, 1};
    if (ranks->exchange(ranks->context, &byte, ranks->rank, &byte, 1 - ranks->rank, 60, NULL))
        return EXIT_FAILURE;
    while (ranks->rank == 1 && beats[0] < 2)
        usleep(10000);
    berth_mpi_module.leave(ranks);
    return EXIT_SUCCESS;
}

/* Rank 1 never comes. Rank 0's exit ends the job. */
static int fail_alone(const berth_ranks *ranks, const char *kind) {
    if (ranks->rank == 1)
        pause();
    size_t receives = strcmp(kind, "receive") == 0;
    berth_transfer transfer = {1, lent, strcmp(kind, "small") == 0 ? 60000 : sizeof lent};
    berth_status status =
        ranks->exchange(ranks->context, &transfer, 1 - receives, &transfer, receives, 0.1, NULL);
    printf("%s, and its memory is %s\n", status == BERTH_OK ? "it ended" : "it failed",
           borrower && *borrower != MPI_REQUEST_NULL ? "in use" : "free");
    fflush(stdout);
    _exit(EXIT_FAILURE);
}

int main(int count, char **words) {
    berth_ranks ranks;
    size_t cores = 0;
    if (count != 2 || berth_mpi_module.join(&ranks, &cores, give_up, NULL) != BERTH_OK)
        return EXIT_FAILURE;
    return strcmp(words[1], "leaves") == 0 ? leave_under_heartbeats(&ranks)
                                           : fail_alone(&ranks, words[1]);
}
