/* Checking that bytes are text. */
#ifndef BERTH_BASE_UTF8_H
#define BERTH_BASE_UTF8_H

#include <stddef.h>

#include <utf8proc.h>

/* How many of the first bytes are valid UTF-8. */
static inline size_t utf8_valid_length(const char *text, size_t length) {
    const utf8proc_uint8_t *bytes = (const utf8proc_uint8_t *)text;
    size_t at = 0;
    while (at < length) {
        utf8proc_int32_t code = 0;
        utf8proc_ssize_t left = (utf8proc_ssize_t)(length - at);
        utf8proc_ssize_t width = bytes[at] < 0x80 ? 1 : utf8proc_iterate(bytes + at, left, &code);
        if (width < 1)
            break;
        at += (size_t)width;
    }
    return at;
}

#endif
