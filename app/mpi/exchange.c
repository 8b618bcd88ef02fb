/* berth_ranks.exchange over MPI's point-to-point calls. MPI's own waits spin and never time out, so
 * this polls, and sleeps for longer the longer nothing has happened. */
#include <math.h>
#include <sched.h>

#include "app/mpi/world.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/sizes.h"

/* Over TCP, or shared memory without single copy, a large message moves only while both ends poll,
 * and MPI doesn't say when one is under way. So an empty message goes first, and the receiver's
 * match of it tells both ends to stay awake. */
#define LARGE_BYTES (64 * KIB)

/* All of these count from the last thing that happened. */
static const double spin_seconds = 20e-6;
static const double yield_seconds = 100e-6; /* no longer: on a busy host, a yield loses a turn */
static const double flowing_yield_seconds = 0.5;
static const double sleep_share = 1.0 / 16; /* so oversleeping adds little to any wait */
static const double longest_sleep = 5e-3;

static const double roll_call_seconds = 0.5;
static const double answer_interval = 0.05;

/* Times the timeout, while some rank has a pulse: one in an endless loop has that too. */
static const double computing_patience = 10;

/* A longer gap between two polls means that this process was stopped, as by Ctrl-Z. That is no
 * other rank's fault. */
static const double longest_gap = 1;

static void nap(double seconds) {
    nanosleep(&(struct timespec){.tv_nsec = (long)(seconds * 1e9)}, NULL);
}

static berth_status check(world *self, int code, size_t rank) {
    if (code == MPI_SUCCESS)
        return BERTH_OK;
    char reason[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(code, reason, &length);
    return fail(&self->failure, BERTH_RANK_LOST, "an exchange with rank %zu on %s failed: %s", rank,
                self->hosts[rank].text, reason);
}

static MPI_Request *add_errand(world *self, errand task) {
    self->errands[self->errand_count] = task;
    return &self->requests[self->errand_count++];
}

static berth_status start_receive(world *self, const berth_transfer *from, MPI_Request *request) {
    return check(self,
                 MPI_Irecv(from->data, (int)from->bytes, MPI_BYTE, (int)from->rank, TAG_DATA,
                           MPI_COMM_WORLD, request),
                 from->rank);
}

static berth_status start_send(world *self, const berth_transfer *to) {
    if (to->bytes > LARGE_BYTES)
        TRY(check(self,
                  MPI_Issend(NULL, 0, MPI_BYTE, (int)to->rank, TAG_DATA, MPI_COMM_WORLD,
                             add_errand(self, (errand){.rank = to->rank, .announces = true})),
                  to->rank));
    return check(self,
                 MPI_Isend(to->data, (int)to->bytes, MPI_BYTE, (int)to->rank, TAG_DATA,
                           MPI_COMM_WORLD, add_errand(self, (errand){.rank = to->rank})),
                 to->rank);
}

static berth_status conclude(world *self, size_t index, const MPI_Status *status) {
    errand *task = &self->errands[index];
    if (task->announces)
        task[1].flowing = true;
    if (!task->receive)
        return BERTH_OK;
    int bytes = 0;
    MPI_Get_count(status, MPI_BYTE, &bytes);
    if (bytes > 0) {
        task->receive->bytes = (size_t)bytes;
        return BERTH_OK;
    }
    task->flowing = true;
    return start_receive(self, task->receive, &self->requests[index]);
}

/* Lets MPI work, and says whether any request has ended. */
static berth_status poll_errands(world *self, bool *advanced) {
    int count = 0, code = MPI_SUCCESS;
    /* Open MPI looks before it works, so one call would leave its news until after a sleep. */
    for (int call = 0; call < 2 && count == 0 && code == MPI_SUCCESS; call++)
        code = MPI_Testsome((int)self->errand_count, self->requests, &count, self->ended,
                            self->statuses);
    if (code != MPI_ERR_IN_STATUS)
        TRY(check(self, code, self->errands[0].rank));
    for (int i = 0; i < count; i++) {
        size_t index = (size_t)self->ended[i];
        if (code == MPI_ERR_IN_STATUS)
            TRY(check(self, self->statuses[i].MPI_ERROR, self->errands[index].rank));
        TRY(conclude(self, index, &self->statuses[i]));
    }
    *advanced = count > 0;
    return BERTH_OK;
}

/* NULL if all have ended. */
static const errand *first_open(const world *self, bool only_flowing) {
    for (size_t i = 0; i < self->errand_count; i++)
        if (self->requests[i] != MPI_REQUEST_NULL && (self->errands[i].flowing || !only_flowing))
            return &self->errands[i];
    return NULL;
}

bool world_take_signs(int tag) {
    int found = 0;
    bool any = false;
    MPI_Message sign;
    while (MPI_Improbe(MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, &found, &sign, MPI_STATUS_IGNORE) ==
               MPI_SUCCESS &&
           found)
        any |= MPI_Mrecv(NULL, 0, MPI_BYTE, &sign, MPI_STATUS_IGNORE) == MPI_SUCCESS;
    return any;
}

/* The call is a synchronous send, so to receive it is to answer. */
static void answer_roll_calls(void) {
    world_take_signs(TAG_ROLL_CALL);
}

static bool is_silent(world *self, size_t rank) {
    int answered = 0;
    return MPI_Test(&self->roll_call[rank], &answered, MPI_STATUS_IGNORE) != MPI_SUCCESS ||
           !answered;
}

/* The rank that this one waits for may itself be waiting for another. Ranks that wait answer a roll
 * call, which leaves the one that has stopped. */
static size_t find_culprit(world *self) {
    for (size_t rank = 0; rank < self->count; rank++) {
        self->roll_call[rank] = MPI_REQUEST_NULL;
        if (rank != self->rank)
            MPI_Issend(NULL, 0, MPI_BYTE, (int)rank, TAG_ROLL_CALL, MPI_COMM_WORLD,
                       &self->roll_call[rank]);
    }
    for (double end = clock_seconds() + roll_call_seconds; clock_seconds() < end;) {
        answer_roll_calls();
        nap(longest_sleep);
    }
    for (size_t i = 0; i < self->errand_count; i++)
        if (self->requests[i] != MPI_REQUEST_NULL && is_silent(self, self->errands[i].rank))
            return self->errands[i].rank;
    for (size_t rank = 0; rank < self->count; rank++)
        if (is_silent(self, rank))
            return rank;
    return first_open(self, false)->rank;
}

static void rest(const world *self, double quiet) {
    if (quiet < spin_seconds && !self->crowded)
        return;
    if (quiet < (first_open(self, true) ? flowing_yield_seconds : yield_seconds))
        sched_yield();
    else
        nap(fmin(quiet * sleep_share, longest_sleep));
}

static berth_status blame(world *self, const char *fault, double seconds) {
    size_t rank = find_culprit(self);
    return fail(&self->failure, BERTH_RANK_LOST, "rank %zu on %s has been %s for %g s", rank,
                self->hosts[rank].text, fault, seconds);
}

static berth_status wait_for_errands(world *self, double seconds) {
    double waited = 0, last_advance = 0, last_answer = 0, last_pulse = 0, before = clock_seconds();
    while (first_open(self, false)) {
        bool advanced = false;
        TRY(poll_errands(self, &advanced));
        double now = clock_seconds();
        waited += fmin(now - before, longest_gap);
        before = now;
        if (advanced) {
            last_advance = waited;
            continue;
        }
        if (waited > last_answer + answer_interval) {
            answer_roll_calls();
            last_answer = waited;
            last_pulse = world_take_signs(TAG_PULSE) ? waited : last_pulse;
        }
        if (waited > last_pulse + seconds)
            return blame(self, "silent", seconds);
        if (waited > computing_patience * seconds)
            return blame(self, "computing without a word", computing_patience * seconds);
        rest(self, waited - last_advance);
    }
    return BERTH_OK;
}

static berth_status run_errands(world *self, const berth_transfer *sends, size_t send_count,
                                berth_transfer *receives, size_t receive_count, double seconds) {
    self->errand_count = 0;
    for (size_t i = 0; i < receive_count; i++) {
        errand task = {.rank = receives[i].rank, .receive = &receives[i]};
        TRY(start_receive(self, task.receive, add_errand(self, task)));
    }
    for (size_t i = 0; i < send_count; i++)
        TRY(start_send(self, &sends[i]));
    return wait_for_errands(self, seconds);
}

/* A transfer that has begun can't be cancelled. But MPI moves data only inside its calls, so after
 * a failure none is made again. */
berth_status world_exchange(void *context, const berth_transfer *sends, size_t send_count,
                            berth_transfer *receives, size_t receive_count, double seconds,
                            berth_error *error) {
    world *self = context;
    pulse_hold(&self->heart);
    bool done = self->failure.status == BERTH_OK &&
                run_errands(self, sends, send_count, receives, receive_count, seconds) == BERTH_OK;
    pulse_release(&self->heart, !done);
    return done ? BERTH_OK : fail(error, self->failure.status, "%s", self->failure.message);
}
