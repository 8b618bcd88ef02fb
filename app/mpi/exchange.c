/* berth_ranks.exchange over MPI's point-to-point calls. MPI's own waits spin and never time out, so
 * this polls, with a backoff from spinning to yielding to sleeping. */
#include <math.h>
#include <sched.h>
#include <string.h>

#include "app/mpi/tags.h"
#include "app/mpi/world.h"
#include "base/clock.h"
#include "base/error.h"

/* The backoff's stages, in time since a message last completed. */
static const double spin_seconds = 20e-6;
static const double yield_seconds = 100e-6; /* short: on a busy host a yield costs a time slice */
static const double in_transit_yield_seconds = 0.5;
static const double sleep_share = 1.0 / 16; /* so oversleeping adds little to any wait */
static const double longest_sleep = 5e-3;

static const double roll_call_seconds = 0.5;
static const double withdrawal_seconds = 0.5;
static const double answer_interval = 0.05;

/* Heartbeats put the timeout off, but only this many times, since a rank in an endless loop sends
 * them too. */
static const double timeouts_while_computing = 10;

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

static MPI_Request *add_message(world *self, message each) {
    self->messages[self->message_count] = each;
    self->requests[self->message_count] = MPI_REQUEST_NULL; /* in case it fails to start */
    return &self->requests[self->message_count++];
}

static berth_status start_receive(world *self, const berth_transfer *from, MPI_Request *request) {
    return check(self,
                 MPI_Irecv(from->data, (int)from->bytes, MPI_BYTE, (int)from->rank, TAG_DATA,
                           MPI_COMM_WORLD, request),
                 from->rank);
}

static berth_status send_from(world *self, const void *data, const berth_transfer *to,
                              MPI_Request *request) {
    return check(
        self,
        MPI_Isend(data, (int)to->bytes, MPI_BYTE, (int)to->rank, TAG_DATA, MPI_COMM_WORLD, request),
        to->rank);
}

static berth_status start_send(world *self, const berth_transfer *to) {
    if (to->bytes <= SMALL_BYTES)
        return send_from(self, memcpy(self->copies + to->rank * SMALL_BYTES, to->data, to->bytes),
                         to, add_message(self, (message){.rank = to->rank}));
    return check(self,
                 MPI_Issend(NULL, 0, MPI_BYTE, (int)to->rank, TAG_DATA, MPI_COMM_WORLD,
                            add_message(self, (message){.rank = to->rank, .announced = to})),
                 to->rank);
}

static berth_status complete_message(world *self, size_t index, const MPI_Status *status) {
    message *each = &self->messages[index];
    const berth_transfer *large = each->announced;
    if (large) {
        *each = (message){.rank = each->rank, .in_transit = true};
        return send_from(self, large->data, large, &self->requests[index]);
    }
    if (!each->receive)
        return BERTH_OK;
    int bytes = 0;
    MPI_Get_count(status, MPI_BYTE, &bytes);
    if (bytes > 0) {
        each->receive->bytes = (size_t)bytes;
        return BERTH_OK;
    }
    each->in_transit = true;
    return start_receive(self, each->receive, &self->requests[index]);
}

/* Lets MPI make progress, and says whether any request has ended. */
static berth_status poll_messages(world *self, bool *advanced) {
    int count = 0, code = MPI_SUCCESS;
    /* Open MPI tests the requests before it makes progress, so after one call a message that has
     * just completed would be seen only after the next sleep. */
    for (int call = 0; call < 2 && count == 0 && code == MPI_SUCCESS; call++)
        code = MPI_Testsome((int)self->message_count, self->requests, &count, self->ended,
                            self->statuses);
    if (code != MPI_ERR_IN_STATUS)
        TRY(check(self, code, self->messages[0].rank));
    for (int i = 0; i < count; i++) {
        size_t index = (size_t)self->ended[i];
        if (code == MPI_ERR_IN_STATUS)
            TRY(check(self, self->statuses[i].MPI_ERROR, self->messages[index].rank));
        TRY(complete_message(self, index, &self->statuses[i]));
    }
    *advanced = count > 0;
    return BERTH_OK;
}

/* NULL if all have ended. */
static const message *first_open(const world *self, bool only_in_transit) {
    for (size_t i = 0; i < self->message_count; i++)
        if (self->requests[i] != MPI_REQUEST_NULL &&
            (self->messages[i].in_transit || !only_in_transit))
            return &self->messages[i];
    return NULL;
}

/* A roll call is a synchronous send, which completes when it is received. That is the answer. */
static void answer_roll_calls(void) {
    receive_empty_messages(TAG_ROLL_CALL);
}

static bool is_silent(world *self, size_t rank) {
    int answered = 0;
    return MPI_Test(&self->roll_call[rank], &answered, MPI_STATUS_IGNORE) != MPI_SUCCESS ||
           !answered;
}

/* The rank that this one waits for may itself be waiting for another. Ranks that wait answer a roll
 * call, which leaves the one that has stopped. */
static size_t find_stalled_rank(world *self) {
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
    for (size_t i = 0; i < self->message_count; i++)
        if (self->requests[i] != MPI_REQUEST_NULL && is_silent(self, self->messages[i].rank))
            return self->messages[i].rank;
    for (size_t rank = 0; rank < self->count; rank++)
        if (is_silent(self, rank))
            return rank;
    return first_open(self, false)->rank;
}

static void back_off(const world *self, double quiet) {
    if (quiet < spin_seconds && !self->oversubscribed)
        return;
    if (quiet < (first_open(self, true) ? in_transit_yield_seconds : yield_seconds))
        sched_yield();
    else
        nap(fmin(quiet * sleep_share, longest_sleep));
}

static berth_status fail_stalled(world *self, const char *fault, double seconds) {
    size_t rank = find_stalled_rank(self);
    return fail(&self->failure, BERTH_RANK_LOST, "rank %zu on %s has been %s for %g s", rank,
                self->hosts[rank].text, fault, seconds);
}

static berth_status wait_for_messages(world *self, double seconds) {
    double waited = 0, last_advance = 0, last_answer = 0, last_heartbeat = 0,
           before = clock_seconds();
    while (first_open(self, false)) {
        bool advanced = false;
        TRY(poll_messages(self, &advanced));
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
            last_heartbeat = receive_empty_messages(TAG_HEARTBEAT) ? waited : last_heartbeat;
        }
        if (waited > last_heartbeat + seconds)
            return fail_stalled(self, "silent", seconds);
        if (waited > timeouts_while_computing * seconds)
            return fail_stalled(self, "computing without a word",
                                timeouts_while_computing * seconds);
        back_off(self, waited - last_advance);
    }
    return BERTH_OK;
}

static berth_status run_messages(world *self, const berth_transfer *sends, size_t send_count,
                                 berth_transfer *receives, size_t receive_count, double seconds) {
    self->message_count = 0;
    for (size_t i = 0; i < receive_count; i++) {
        message each = {.rank = receives[i].rank, .receive = &receives[i]};
        TRY(start_receive(self, each.receive, add_message(self, each)));
    }
    for (size_t i = 0; i < send_count; i++)
        TRY(start_send(self, &sends[i]));
    return wait_for_messages(self, seconds);
}

static bool has_callers_memory(world *self, size_t index) {
    const message *each = &self->messages[index];
    int has_ended = 0;
    if (each->receive || each->in_transit)
        MPI_Test(&self->requests[index], &has_ended, MPI_STATUS_IGNORE);
    return (each->receive || each->in_transit) && self->requests[index] != MPI_REQUEST_NULL;
}

/* After a failure, ends the requests that use the caller's memory: the network or another rank may
 * touch that at any time until they have. False if one is under way and doesn't finish. */
static bool withdraw(world *self) {
    for (size_t i = 0; i < self->message_count; i++)
        if (self->messages[i].receive && self->requests[i] != MPI_REQUEST_NULL)
            MPI_Cancel(&self->requests[i]);
    double deadline = clock_seconds() + withdrawal_seconds;
    for (size_t i = 0; i < self->message_count; i++)
        for (; has_callers_memory(self, i); nap(longest_sleep))
            if (clock_seconds() > deadline)
                return false;
    return true;
}

static bool run_or_withdraw(world *self, const berth_transfer *sends, size_t send_count,
                            berth_transfer *receives, size_t receive_count, double seconds) {
    if (run_messages(self, sends, send_count, receives, receive_count, seconds) == BERTH_OK)
        return true;
    if (!withdraw(self))
        self->give_up(&self->failure);
    return false;
}

berth_status world_exchange(void *context, const berth_transfer *sends, size_t send_count,
                            berth_transfer *receives, size_t receive_count, double seconds,
                            berth_error *error) {
    world *self = context;
    heartbeat_suspend(&self->heartbeat);
    bool done = self->failure.status == BERTH_OK &&
                run_or_withdraw(self, sends, send_count, receives, receive_count, seconds);
    heartbeat_resume(&self->heartbeat, !done);
    return done ? BERTH_OK : fail(error, self->failure.status, "%s", self->failure.message);
}
