/* Writes JSON values straight into a buffer, for replies that are too many to build as trees. */
#ifndef BERTH_BASE_JSON_TEXT_H
#define BERTH_BASE_JSON_TEXT_H

#include <stdint.h>

#include "base/buffer.h"

bool is_valid_utf8(const char *text, size_t length);

/* With its quotes. Bytes that are not UTF-8 become U+FFFD, so the result is always valid. */
void emit_string(buffer *out, const char *text, size_t length);

/* The same for a C string; NULL is null. */
void emit_text(buffer *out, const char *text);

void emit_integer(buffer *out, int64_t number);

/* Enough digits to read back the same float, and always a point or an exponent. What JSON can't
 * spell is null. */
void emit_float(buffer *out, float number);

/* A string of base64. */
void emit_base64(buffer *out, const void *bytes, size_t count);

/* A comma, unless this is the first item of a list or an object, or the value of a key. */
void emit_comma(buffer *out);

/* Starts a member, after a comma if it needs one. `key` must need no escapes. */
void emit_key(buffer *out, const char *key);

#endif
