/* The clock of the tests' copy of the thread transport. It stands still until a test lets time
 * pass, so a busy machine can't make a rank look silent. The threads' CPU clocks are the real ones.
 */
#include <pthread.h>
#include <time.h>

enum { SECOND = 1000 * 1000 * 1000, LONGEST_WAIT_NANOSECONDS = 2 * 1000 * 1000 };

void let_time_pass(double seconds);
/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names */
__typeof__(clock_gettime) __real_clock_gettime, __wrap_clock_gettime;
__typeof__(pthread_cond_timedwait) __wrap_pthread_cond_timedwait;
/* NOLINTEND(bugprone-reserved-identifier) */

static pthread_mutex_t stepping = PTHREAD_MUTEX_INITIALIZER;
static double now, next_step;

/* The step shows at the next reading. Steps that nobody has read don't add up. */
void let_time_pass(double seconds) {
    pthread_mutex_lock(&stepping);
    next_step = seconds;
    pthread_mutex_unlock(&stepping);
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
    if (clock != CLOCK_MONOTONIC)
        return __real_clock_gettime(clock, time);
    pthread_mutex_lock(&stepping);
    now += next_step;
    next_step = 0;
    time->tv_sec = (time_t)now;
    time->tv_nsec = (long)((now - (double)time->tv_sec) * SECOND);
    pthread_mutex_unlock(&stepping);
    return 0;
}

/* The kernel knows nothing of this clock, so a waiter wakes often to read it. */
int __wrap_pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *lock,
                                  const struct timespec *deadline) {
    (void)deadline;
    struct timespec soon;
    __real_clock_gettime(CLOCK_MONOTONIC, &soon);
    soon.tv_sec += (soon.tv_nsec + LONGEST_WAIT_NANOSECONDS) / SECOND;
    soon.tv_nsec = (soon.tv_nsec + LONGEST_WAIT_NANOSECONDS) % SECOND;
    return pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &soon);
}
