/* Times the MPI transport between ranks 0 and 1, and checks every byte that it carries.
 *
 *     mpirun -n 2 build/bench_exchange [ROUNDS]
 *
 * Prints a line of JSON for each size: half a round trip, and the same when the receiver has been
 * waiting, or the sender, for long enough to fall asleep. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "app/cli/bench/limits.h"
#include "app/cli/mpirun.h"
#include "app/common/flags.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"

enum { MOST_ROUNDS = 1001, NOBODY = 2 };
#define LARGEST (16 * MIB)

static const size_t sizes[] = {8, 8 * KIB, 64 * KIB, 64 * KIB + 8, MIB, LARGEST};

typedef struct trial {
    const berth_ranks *ranks;
    size_t rounds;
    uint64_t *outgoing, *incoming;
} trial;

static berth_status pass(const trial *self, size_t sender, size_t bytes, berth_error *error) {
    const berth_ranks *ranks = self->ranks;
    bool sends = ranks->rank == sender;
    berth_transfer out = {1 - ranks->rank, self->outgoing, bytes};
    berth_transfer in = {1 - ranks->rank, self->incoming, LARGEST};
    TRY(ranks->exchange(ranks->context, &out, sends, &in, !sends, 30, error));
    if (!sends && in.bytes != bytes)
        return fail(error, BERTH_IO, "%zu bytes arrived, but %zu were sent", in.bytes, bytes);
    return BERTH_OK;
}

/* Rank 0 holds the clock and comes late: as the first to send if `late` is 0, or to receive if 1.
 */
static berth_status time_trips(const trial *self, size_t bytes, size_t late, double *median,
                               berth_error *error) {
    double seconds[MOST_ROUNDS];
    size_t rank = self->ranks->rank;
    for (size_t round = 0; round < self->rounds; round++) {
        uint64_t seed = random_mix(bytes + round + (late << 32));
        for (size_t i = 0; i < bytes / 8; i++)
            self->outgoing[i] = seed + i;
        TRY(pass(self, 0, 8, error));
        TRY(pass(self, 1, 8, error));
        if (late != NOBODY && rank == 0)
            nanosleep(&(struct timespec){.tv_nsec = 20000000 + (long)(seed % 2000000)}, NULL);
        double start = clock_seconds();
        TRY(pass(self, late == 1, bytes, error));
        TRY(pass(self, late != 1, bytes, error));
        seconds[round] = (clock_seconds() - start) / 2;
        if (memcmp(self->incoming, self->outgoing, bytes) != 0)
            return fail(error, BERTH_IO, "a message of %zu bytes arrived changed", bytes);
    }
    *median = median_of(seconds, self->rounds);
    return BERTH_OK;
}

static berth_status run(const trial *self, berth_error *error) {
    for (size_t i = 0; i < COUNT_OF(sizes) && self->ranks->rank < 2; i++) {
        double seconds[3];
        for (size_t late = 0; late < COUNT_OF(seconds); late++)
            TRY(time_trips(self, sizes[i], late, &seconds[late], error));
        if (self->ranks->rank == 0)
            printf("{\"bytes\": %zu, \"seconds\": %.3g, \"receiver_asleep\": %.3g, "
                   "\"sender_asleep\": %.3g}\n",
                   sizes[i], seconds[NOBODY], seconds[0], seconds[1]);
    }
    return BERTH_OK;
}

int main(int count, char **words) {
    berth_error error;
    uint64_t rounds = 21;
    berth_status status = mpirun_join(&error);
    bool understood = count == 1 || read_digits(words[1], strlen(words[1]), &rounds);
    if (status == BERTH_OK && (!mpirun_ranks() || !understood || !rounds || rounds > MOST_ROUNDS))
        status = fail(&error, BERTH_INVALID, "usage: mpirun -n 2 bench_exchange [ROUNDS]");
    trial self = {mpirun_ranks(), rounds, malloc(LARGEST), malloc(LARGEST)};
    if (status == BERTH_OK)
        status = self.outgoing && self.incoming ? run(&self, &error)
                                                : fail_memory(&error, "the messages");
    free(self.outgoing);
    free(self.incoming);
    if (status != BERTH_OK) {
        mpirun_complain(&error);
        return EXIT_FAILURE;
    }
    mpirun_leave();
    return EXIT_SUCCESS;
}
