#include "app/hub/progress.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "app/hub/names.h"
#include "base/clock.h"
#include "base/sizes.h"

enum { SMALLEST_SHOWN = 1000000, BAR_CELLS = 20 };

hub_size_text hub_size(size_t bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double value = (double)bytes;
    size_t unit = 0;
    while (value >= 999.95) {
        value /= 1000;
        unit++;
    }
    hub_size_text result;
    snprintf(result.text, sizeof result.text, "%.*f %s", unit > 0, value, units[unit]);
    return result;
}

static int terminal_columns(void) {
    struct winsize window;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80;
}

static void draw(hub_progress *progress, size_t done) {
    progress->drawn = clock_seconds();
    double share = (double)done / (double)progress->size;
    double fetched = (double)(done - size_min(done, progress->first));
    double speed = fetched / fmax(progress->drawn - progress->started, 1e-3);
    char bar[BAR_CELLS + 1] = "";
    memset(bar, '=', (size_t)(share * BAR_CELLS));
    char figures[96];
    int length =
        snprintf(figures, sizeof figures, " [%-*s] %3d%% of %s %8s/s", BAR_CELLS, bar,
                 (int)(share * 100), hub_size(progress->size).text, hub_size((size_t)speed).text);

    /* A line that wraps can't be drawn over, so the name is cut first, and then the figures. */
    int columns = terminal_columns() - 1;
    fprintf(stderr, "\r%.*s%.*s\033[K", columns > length ? columns - length : 0, progress->name,
            columns, figures);
}

hub_progress hub_progress_start(const char *name, size_t size, size_t done, bool quiet) {
    hub_progress progress = {.name = name, .size = size, .first = done, .started = clock_seconds()};
    if (quiet || size < SMALLEST_SHOWN)
        return progress;
    progress.has_bar = size != HUB_UNKNOWN_SIZE && isatty(STDERR_FILENO);
    if (progress.has_bar)
        draw(&progress, done);
    else
        fprintf(stderr, "%s %s (%s)\n", done ? "Resuming" : "Downloading", name,
                size == HUB_UNKNOWN_SIZE ? "size unknown" : hub_size(size).text);
    return progress;
}

void hub_progress_update(hub_progress *progress, size_t done) {
    if (progress->has_bar && clock_seconds() - progress->drawn >= 0.1)
        draw(progress, done);
}

void hub_progress_finish(hub_progress *progress, size_t done) {
    if (!progress->has_bar)
        return;
    draw(progress, done);
    fputc('\n', stderr);
}
