/* What berth-mpi.so offers. It is the only code that links to MPI, and is loaded only under mpirun,
 * so the command starts as fast without it, and also where MPI is not installed. */
#ifndef BERTH_APP_MPI_MODULE_H
#define BERTH_APP_MPI_MODULE_H

#include "berth.h"

typedef struct mpi_module {
    /* Waits for every rank, and fills in `ranks`. `bound_cores` gets the number of cores that the
     * ranks of this host may use between them. Once an exchange has failed, all later ones do.
     * One that fails in the middle of a large message can't give its caller's memory back, so it
     * calls `give_up`, which must end the process. */
    berth_status (*join)(berth_ranks *ranks, size_t *bound_cores,
                         void (*give_up)(const berth_error *failure), berth_error *error);

    /* Waits for every rank, so after a failed exchange the process must exit without it. */
    void (*leave)(berth_ranks *ranks);
} mpi_module;

BERTH_API extern const mpi_module berth_mpi_module;

#endif
