/* Reporting a failure to the caller. */
#ifndef BERTH_BASE_ERROR_H
#define BERTH_BASE_ERROR_H

#include "berth.h"

/* Fills `error`, which may be NULL. The message is always valid UTF-8 without control characters,
 * whatever a file or a request put into it. */
__attribute__((format(printf, 3, 4))) void error_set(berth_error *error, berth_status status,
                                                     const char *format, ...);

/* Puts "context: " before the message that `error` already holds. */
__attribute__((format(printf, 2, 3))) void error_prefix(berth_error *error, const char *format,
                                                        ...);

/* Says what `action` on `path` met, from errno. */
void error_set_errno(berth_error *error, const char *action, const char *path);

/* These are macros so that compilers and analyzers can see that a failure is never BERTH_OK. */
#define fail(error, status, ...) (error_set((error), (status), __VA_ARGS__), (berth_status)(status))
#define fail_memory(error, what) fail((error), BERTH_NO_MEMORY, "out of memory for %s", (what))
#define fail_errno(error, action, path)                                                            \
    (error_set_errno((error), (action), (path)), (berth_status)BERTH_IO)

/* Returns from the calling function unless `call` gives BERTH_OK. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        berth_status tried_ = (call);                                                              \
        if (tried_ != BERTH_OK)                                                                    \
            return tried_;                                                                         \
    } while (0)

#endif
