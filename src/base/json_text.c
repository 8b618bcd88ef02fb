#include "base/json_text.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include <utf8proc.h>

#include "base/sizes.h"
#include "base/utf8.h"

bool is_valid_utf8(const char *text, size_t length) {
    return utf8_valid_length(text, length) == length;
}

/* The width of the character at `text` if it may stand in a string as it is, or else 0. */
static size_t plain_width(const char *text, size_t length) {
    uint8_t lead = (uint8_t)text[0];
    if (lead < 0x80)
        return lead >= 0x20 && lead != '"' && lead != '\\';
    utf8proc_int32_t code;
    utf8proc_ssize_t width =
        utf8proc_iterate((const utf8proc_uint8_t *)text, (utf8proc_ssize_t)length, &code);
    /* Some clients cut a stream into lines at every line break that Unicode has. */
    return width < 1 || code == 0x85 || code == 0x2028 || code == 0x2029 ? 0 : (size_t)width;
}

/* Returns how many bytes the escape stands for. */
static size_t emit_escape(buffer *out, const char *text, size_t length) {
    utf8proc_int32_t code;
    utf8proc_ssize_t width =
        utf8proc_iterate((const utf8proc_uint8_t *)text, (utf8proc_ssize_t)length, &code);
    if (width < 1)
        buffer_append_text(out, "\\ufffd");
    else if (code == '"' || code == '\\' || code == '\n')
        buffer_append(out, (char[]){'\\', (char)(code == '\n' ? 'n' : code)}, 2);
    else
        buffer_format(out, "\\u%04x", (unsigned)code);
    return width < 1 ? 1 : (size_t)width;
}

void emit_string(buffer *out, const char *text, size_t length) {
    buffer_append(out, "\"", 1);
    for (size_t at = 0; at < length;) {
        size_t start = at;
        for (size_t width; at < length && (width = plain_width(text + at, length - at)) > 0;)
            at += width;
        buffer_append(out, text + start, at - start);
        if (at < length)
            at += emit_escape(out, text + at, length - at);
    }
    buffer_append(out, "\"", 1);
}

void emit_text(buffer *out, const char *text) {
    if (text)
        emit_string(out, text, strlen(text));
    else
        buffer_append_text(out, "null");
}

void emit_integer(buffer *out, int64_t number) {
    char digits[20], *start = digits + sizeof digits;
    uint64_t rest = number < 0 ? 0 - (uint64_t)number : (uint64_t)number;
    do
        *--start = (char)('0' + rest % 10);
    while (rest /= 10);
    if (number < 0)
        *--start = '-';
    buffer_append(out, start, (size_t)(digits + sizeof digits - start));
}

void emit_float(buffer *out, float number) {
    char digits[32] = "null";
    if (isfinite(number))
        snprintf(digits, sizeof digits, "%.9g", (double)number);
    buffer_append_text(out, digits);
    if (!strpbrk(digits, ".en"))
        buffer_append_text(out, ".0");
}

void emit_base64(buffer *out, const void *bytes, size_t count) {
    static const char alphabet[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    if (!buffer_reserve(out, size_add(size_multiply(divide_up(count, 3), 4), 2)))
        return;
    const uint8_t *in = bytes;
    char *end = out->data + out->length;
    *end++ = '"';
    for (size_t at = 0; at < count; at += 3) {
        size_t left = count - at;
        uint32_t group = (uint32_t)in[at] << 16 | (left > 1 ? (uint32_t)in[at + 1] << 8 : 0) |
                         (left > 2 ? in[at + 2] : 0);
        for (size_t i = 0; i < 4; i++)
            *end++ = (char)(i <= left ? alphabet[group >> (18 - 6 * i) & 63] : '=');
    }
    *end++ = '"';
    *end = '\0';
    out->length = (size_t)(end - out->data);
}

void emit_comma(buffer *out) {
    if (out->length == 0)
        return;
    char last = out->data[out->length - 1];
    if (last != '{' && last != '[' && last != ':')
        buffer_append(out, ",", 1);
}

void emit_key(buffer *out, const char *key) {
    emit_comma(out);
    buffer_append(out, "\"", 1);
    buffer_append_text(out, key);
    buffer_append(out, "\":", 2);
}
