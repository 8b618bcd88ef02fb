#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <utf8proc.h>

/* Messages quote names from files and requests, and end up on terminals and in logs. */
static void keep_printable(char *message) {
    utf8proc_uint8_t *at = (utf8proc_uint8_t *)message;
    utf8proc_uint8_t *end = at + strlen(message);
    while (at < end) {
        utf8proc_int32_t code = 0;
        utf8proc_ssize_t length = utf8proc_iterate(at, end - at, &code);
        if (length < 1 || code < 0x20 || (code >= 0x7f && code < 0xa0)) {
            *at = code == '\n' || code == '\t' ? ' ' : '?';
            length = 1;
        }
        at += length;
    }
}

void error_set(berth_error *error, berth_status status, const char *format, ...) {
    if (!error)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    keep_printable(error->message);
    error->status = status;
}

void error_prefix(berth_error *error, const char *format, ...) {
    if (!error)
        return;
    char context[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    berth_error cause = *error;
    error_set(error, cause.status, "%s: %s", context, cause.message);
}

void error_set_errno(berth_error *error, const char *action, const char *path) {
    char reason[128];
    error_set(error, BERTH_IO, "can't %s %s: %s", action, path,
              strerror_r(errno, reason, sizeof reason));
}
