/* Shows one file's download on stderr: a bar on a terminal, and one line anywhere else. */
#ifndef BERTH_APP_HUB_PROGRESS_H
#define BERTH_APP_HUB_PROGRESS_H

#include <stdbool.h>
#include <stddef.h>

typedef struct hub_progress {
    const char *name;
    size_t size;
    size_t first; /* bytes that an earlier run left, which do not count towards the speed */
    double started;
    double drawn;
    bool has_bar;
} hub_progress;

typedef struct hub_size_text {
    char text[24];
} hub_size_text;

/* Such as "269.1 MB", in the decimal units that the Hub's pages use. */
hub_size_text hub_size(size_t bytes);

/* `name` must last until the finish. Small files show nothing. */
hub_progress hub_progress_start(const char *name, size_t size, size_t done, bool quiet);
void hub_progress_update(hub_progress *progress, size_t done);
void hub_progress_finish(hub_progress *progress, size_t done);

#endif
