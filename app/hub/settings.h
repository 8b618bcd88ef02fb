/* The environment variables that Hugging Face's own client reads, with the same meanings. */
#ifndef BERTH_APP_HUB_SETTINGS_H
#define BERTH_APP_HUB_SETTINGS_H

#include <limits.h>

#include "berth.h"

enum { HUB_TOKEN_LIMIT = 4096 };

typedef struct hub_settings {
    char cache[PATH_MAX];
    char endpoint[PATH_MAX];         /* without a trailing slash */
    char token[HUB_TOKEN_LIMIT + 1]; /* empty if there is none */
    const char *certificates;        /* a file of trusted authorities; NULL for the system's */
    const char *offline;             /* the variable that forbids requests; NULL if none does */
    double lookup_timeout;           /* seconds of silence before a request counts as failed */
    double download_timeout;
    bool quiet;
} hub_settings;

berth_status hub_settings_read(hub_settings *settings, berth_error *error);

/* Copies `text`, with the user's home folder for a leading "~". */
berth_status hub_expand_home(char path[PATH_MAX], const char *text, berth_error *error);

#endif
