#include "app/cli/mpirun.h"

#include <dlfcn.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "app/common/flags.h"
#include "app/common/output.h"
#include "app/mpi/module.h"
#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"
#include "base/system.h"

enum {
    JOIN_SECONDS = 120,
    LEAVE_SECONDS = 10,
    GRACE_SECONDS = 3,  /* to answer clients, after a rank is lost */
    JOB_END_SECONDS = 2 /* longer than mpirun takes to end the job once a rank has exited */
};

static struct {
    uint64_t rank, count; /* as mpirun's environment has them; 0 without it */
    const mpi_module *module;
    berth_ranks direct, watched;
    size_t bound_cores;
    atomic_bool lost;
    char exit_message[sizeof(berth_error) + 16];
} job;

static void exit_on_alarm(int number) {
    (void)number;
    (void)!write(STDERR_FILENO, job.exit_message, strlen(job.exit_message));
    _exit(EXIT_FAILURE);
}

/* A watchdog. MPI_Init, MPI_Finalize and a read of the terminal have no timeout of their own. */
static void exit_after(unsigned seconds, const char *reason) {
    snprintf(job.exit_message, sizeof job.exit_message, "berth: %s\n", reason);
    signal(SIGALRM, exit_on_alarm);
    alarm(seconds);
}

static berth_status watched_exchange(void *context, const berth_transfer *sends, size_t send_count,
                                     berth_transfer *receives, size_t receive_count, double seconds,
                                     berth_error *error) {
    berth_error reason;
    berth_status status =
        job.direct.exchange(context, sends, send_count, receives, receive_count, seconds, &reason);
    if (status == BERTH_OK)
        return BERTH_OK;
    if (!atomic_exchange(&job.lost, true) && job.rank == 0)
        exit_after(GRACE_SECONDS, reason.message);
    return fail(error, status, "%s", reason.message);
}

static uint64_t number_from(const char *variable) {
    const char *text = getenv(variable);
    uint64_t number = 0;
    return text && read_digits(text, strlen(text), &number) ? number : 0;
}

static berth_status load_module(berth_error *error) {
    char folder[PATH_MAX], path[PATH_MAX];
    if (!realpath("/proc/self/exe", folder))
        return fail_errno(error, "read", "/proc/self/exe");
    *strrchr(folder, '/') = '\0';
    TRY(path_join(path, folder, "berth-mpi.so", error));
    if (access(path, F_OK) != 0)
        return fail(error, BERTH_UNSUPPORTED,
                    "mpirun started %zu ranks, but this build runs only one: there is no %s. "
                    "Install Open MPI's headers and build again",
                    (size_t)job.count, path);
    /* RTLD_GLOBAL, since the plug-ins that MPI loads need its symbols. */
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    job.module = library ? dlsym(library, "berth_mpi_module") : NULL;
    return job.module ? BERTH_OK : fail(error, BERTH_UNSUPPORTED, "can't load MPI: %s", dlerror());
}

static void give_up(const berth_error *failure) {
    mpirun_complain(failure);
    _exit(EXIT_FAILURE);
}

/* MPI's threads inherit the mask, which leaves signals to the main thread. */
static berth_status join_with_signals_blocked(berth_error *error) {
    sigset_t endings, before;
    sigemptyset(&endings);
    sigaddset(&endings, SIGTERM);
    sigaddset(&endings, SIGINT);
    pthread_sigmask(SIG_BLOCK, &endings, &before);
    exit_after(JOIN_SECONDS, "not every rank has started after two minutes");
    berth_status status = job.module->join(&job.direct, &job.bound_cores, give_up, error);
    alarm(0);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return status;
}

static void terminate(int number) {
    (void)number;
    kill(getpid(), SIGTERM);
}

/* A launcher signals every rank, and the others must outlast rank 0's last request, so they ignore
 * it. SIGUSR1 starts a graceful shutdown: mpirun passes it on and waits, whereas it follows SIGTERM
 * with SIGKILL within a second. */
static void arrange_signals(void) {
    if (job.rank == 0) {
        signal(SIGUSR1, terminate);
        return;
    }
    signal(SIGUSR1, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    signal(SIGINT, SIG_IGN);
}

berth_status mpirun_join(berth_error *error) {
    job.count = number_from("OMPI_COMM_WORLD_SIZE");
    if (job.count <= 1)
        return BERTH_OK;
    job.rank = number_from("OMPI_COMM_WORLD_RANK");
    TRY(load_module(error));
    TRY(join_with_signals_blocked(error));
    if (job.direct.count != job.count)
        return fail(error, BERTH_UNSUPPORTED,
                    "OMPI_COMM_WORLD_SIZE is %zu, but MPI finds %zu rank%s; unset it to run alone",
                    (size_t)job.count, job.direct.count, job.direct.count == 1 ? "" : "s");
    arrange_signals();
    job.watched = job.direct;
    job.watched.exchange = watched_exchange;
    return BERTH_OK;
}

const berth_ranks *mpirun_ranks(void) {
    return job.watched.exchange ? &job.watched : NULL;
}

berth_status mpirun_check_launcher(berth_error *error) {
    /* Slurm sets the first only under srun, and not for a batch script. */
    static const struct {
        const char *variable, *launcher;
    } others[] = {{"SLURM_STEP_NUM_TASKS", "srun"}, {"PMI_SIZE", "another MPI's launcher"}};
    for (size_t i = 0; job.count == 0 && i < COUNT_OF(others); i++)
        if (number_from(others[i].variable) > 1)
            return fail(error, BERTH_UNSUPPORTED,
                        "%s started %zu tasks, each of which would run the whole model alone. For "
                        "one job, start one task with --tensor-parallel-size, or use Open MPI's "
                        "mpirun; for separate engines, unset %s",
                        others[i].launcher, (size_t)number_from(others[i].variable),
                        others[i].variable);
    return BERTH_OK;
}

void mpirun_check_binding(size_t threads) {
    cpu_set_t own, launcher;
    if (job.count == 0 || (threads > 0 && threads <= usable_cores()) ||
        sched_getaffinity(0, sizeof own, &own) != 0 ||
        sched_getaffinity(getppid(), sizeof launcher, &launcher) != 0)
        return;
    size_t bound = mpirun_ranks() ? job.bound_cores : (size_t)CPU_COUNT(&own);
    if (bound < (size_t)CPU_COUNT(&launcher))
        notice("mpirun has bound the ranks on this host to %zu of its %d cores; to use them all, "
               "give it --bind-to none, or --map-by slot:PE=N for N cores a rank",
               bound, CPU_COUNT(&launcher));
}

void mpirun_complain(const berth_error *error) {
    /* So that the error is printed once, other ranks wait: rank 0 prints it and exits, and mpirun
     * ends them. If rank 0 has died, rank 1 prints it. */
    if (job.rank > 0) {
        signal(SIGTERM, SIG_DFL);
        sleep(GRACE_SECONDS + (job.rank > 1 ? JOB_END_SECONDS : 0));
    }
    notice("%s", error->message);
}

bool mpirun_has_lost_a_rank(void) {
    return job.lost;
}

void mpirun_leave(void) {
    if (!mpirun_ranks())
        return;
    exit_after(LEAVE_SECONDS, "not every rank has stopped after ten seconds");
    job.module->leave(&job.direct);
    alarm(0);
}
