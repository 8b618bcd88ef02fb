#include "app/cli/bench/limits.h"

#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "app/cli/bench/loops.h"
#include "app/common/output.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/sizes.h"

/* Large enough that memcpy takes its path for bulk copies, which bypasses the cache. */
#define PIECE_BYTES (32 * MIB)

static const double run_seconds = 0.06;

/* Machines differ in how many streams a core needs to keep memory busy, so each run of the read
 * tries another number. The other limits just run as many times. */
static const size_t stream_counts[] = {2, 4, 8};

typedef struct bench_thread bench_thread;

/* Does the worker's `index`th piece of work, and says how much that was. */
typedef size_t piece_runner(const bench_thread *self, size_t index);

typedef struct team {
    piece_runner *work;
    size_t streams, share_bytes;
    double seconds;
    _Atomic double start; /* 0 until every thread exists */
} team;

struct bench_thread {
    pthread_t thread;
    const team *team;
    char *share;
    size_t done;
    double end;
};

/* Each thread touches its own share, which places it on that thread's NUMA node. */
static size_t touch(const bench_thread *self, size_t index) {
    (void)index;
    memset(self->share, 1, self->team->share_bytes);
    return self->team->share_bytes;
}

static size_t multiply_add(const bench_thread *self, size_t index) {
    (void)self;
    (void)index;
    return widest_loops()->multiply_add(100000);
}

static size_t multiply_add_bytes(const bench_thread *self, size_t index) {
    (void)self;
    (void)index;
    return widest_integer_loop()->multiply_add(100000);
}

static size_t read_piece(const bench_thread *self, size_t index) {
    size_t streams = self->team->streams;
    /* Not a power of two, at which the streams would contend for the same cache sets. */
    size_t length = PIECE_BYTES / streams - 37 * LINE_BYTES;
    widest_loops()->read(self->share + index * PIECE_BYTES % self->team->share_bytes, streams,
                         length);
    return streams * length;
}

static size_t copy_piece(const bench_thread *self, size_t index) {
    size_t half = self->team->share_bytes / 2;
    char *source = self->share + index * PIECE_BYTES % half;
    memcpy(source + half, source, PIECE_BYTES);
    return PIECE_BYTES;
}

/* Until a deadline, not for a fixed amount, so that a slow core does not hold up the fast ones. */
static void *work_until_deadline(void *argument) {
    bench_thread *self = argument;
    while (self->team->start == 0)
        sched_yield();
    double deadline = self->team->start + self->team->seconds;
    for (size_t index = 0; index == 0 || self->end < deadline; index++) {
        self->done += self->team->work(self, index);
        self->end = clock_seconds();
    }
    return NULL;
}

static berth_status run_team(const limits *self, piece_runner *work, size_t streams, double seconds,
                             double *rate, berth_error *error) {
    bench_thread *bench_threads = calloc(self->threads, sizeof *bench_threads);
    if (!bench_threads)
        return fail_memory(error, "the threads that measure the machine");
    team shared = {
        .work = work, .streams = streams, .share_bytes = self->share_bytes, .seconds = seconds};
    size_t started = 0;
    for (; started < self->threads; started++) {
        bench_thread *next = &bench_threads[started];
        next->team = &shared;
        next->share = self->memory ? self->memory + started * self->share_bytes : NULL;
        if (pthread_create(&next->thread, NULL, work_until_deadline, next) != 0)
            break;
    }
    shared.start = clock_seconds();
    double done = 0, end = 0;
    for (size_t i = 0; i < started; i++) {
        pthread_join(bench_threads[i].thread, NULL);
        done += (double)bench_threads[i].done;
        end = fmax(end, bench_threads[i].end);
    }
    free(bench_threads);
    if (started < self->threads)
        return fail(error, BERTH_NO_MEMORY, "only %zu of %zu threads could be started", started,
                    self->threads);
    *rate = done / (end - shared.start);
    return BERTH_OK;
}

static size_t last_cache_bytes(void) {
#ifdef _SC_LEVEL3_CACHE_SIZE
    long bytes = sysconf(_SC_LEVEL3_CACHE_SIZE);
    if (bytes > 0)
        return (size_t)bytes;
#endif
    return 0;
}

static berth_status map_memory(limits *self, berth_error *error) {
    size_t wanted = size_max(GIB, 8 * last_cache_bytes());
    self->share_bytes = round_up(divide_up(wanted, self->threads), 2 * PIECE_BYTES);
    size_t bytes = self->share_bytes * self->threads;
    if (bytes > self->spare_bytes)
        return fail(error, BERTH_NO_MEMORY,
                    "measuring memory bandwidth takes %s, but the engine leaves only %s",
                    in_bytes(bytes).text, in_bytes(self->spare_bytes).text);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return fail_memory(error, "measuring memory bandwidth");
    madvise(memory, bytes, MADV_HUGEPAGE);
    self->memory = memory;
    double rate = 0;
    return run_team(self, touch, 0, 0, &rate, error);
}

berth_status limits_measure(limits *self, limit kind, double *rate, berth_error *error) {
    static piece_runner *const tasks[] = {[LIMIT_FMA] = multiply_add,
                                          [LIMIT_INT8] = multiply_add_bytes,
                                          [LIMIT_READ] = read_piece,
                                          [LIMIT_COPY] = copy_piece};
    if ((kind == LIMIT_READ || kind == LIMIT_COPY) && !self->memory)
        TRY(map_memory(self, error));
    *rate = 0;
    for (size_t i = 0; i < COUNT_OF(stream_counts); i++) {
        double found = 0;
        TRY(run_team(self, tasks[kind], stream_counts[i], run_seconds, &found, error));
        *rate = fmax(*rate, found);
    }
    return BERTH_OK;
}

void limits_close(limits *self) {
    if (self->memory)
        munmap(self->memory, self->share_bytes * self->threads);
    self->memory = NULL;
}

static int compare_reals(const void *left, const void *right) {
    double one = *(const double *)left, other = *(const double *)right;
    return (one > other) - (one < other);
}

double median_of(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_reals);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}
