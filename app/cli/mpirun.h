/* This process's part in a job of several ranks: joining it, its signals, and ending it. */
#ifndef BERTH_CLI_MPIRUN_H
#define BERTH_CLI_MPIRUN_H

#include "berth.h"

/* Joins the other ranks, if mpirun started several. */
berth_status mpirun_join(berth_error *error);

/* NULL in a process on its own. Once an exchange through this table has failed, rank 0 has a
 * few seconds to say so and exit, and is then ended, whatever it is doing. */
const berth_ranks *mpirun_ranks(void);

/* Refuses to be one of several tasks of a launcher whose tasks can't be joined. */
berth_status mpirun_check_launcher(berth_error *error);

/* Says so on stderr if mpirun's binding leaves cores idle that `threads` (0: all) could use. */
void mpirun_check_binding(size_t threads);

/* Prints why this process fails, unless a rank that fails for the same reason does so first. */
void mpirun_complain(const berth_error *error);

/* True if an exchange has failed. The process must then exit with a failure, which ends the job. */
bool mpirun_has_lost_a_rank(void);

/* Waits until every rank has called it. */
void mpirun_leave(void);

#endif
