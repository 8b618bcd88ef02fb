#include "base/json.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <utf8proc.h>

#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"
#include "base/system.h"

static size_t line_at(const char *text, size_t offset) {
    size_t line = 1;
    for (size_t i = 0; i < offset; i++)
        line += text[i] == '\n';
    return line;
}

static bool is_blank(const char *text, size_t length) {
    for (size_t i = 0; i < length; i++)
        if (text[i] != ' ' && text[i] != '\t' && text[i] != '\r' && text[i] != '\n')
            return false;
    return true;
}

/* json-c would cut a key short at an escaped NUL, and so take it for another. */
static bool has_key_with_nul(const char *text, size_t length) {
    static const char nul[] = "\\u0000";
    const char *end = text + length;
    char quote = 0; /* of the string that is open; json-c takes both kinds */
    bool string_has_nul = false;
    for (const char *at = memmem(text, length, nul, strlen(nul)) ? text : end; at < end; at++) {
        if (quote && *at == '\\') {
            string_has_nul |= (size_t)(end - at) > strlen(nul) && memcmp(at, nul, strlen(nul)) == 0;
            at++;
        } else if (quote && *at == quote) {
            quote = 0;
        } else if (!quote && (*at == '"' || *at == '\'')) {
            quote = *at;
            string_has_nul = false;
        } else if (!quote && *at == ':' && string_has_nul) {
            return true;
        }
    }
    return false;
}

/* The value of an escape of one UTF-16 unit, or 0. */
static unsigned long escaped_unit(const char *at, const char *end) {
    char digits[5] = "";
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u')
        return 0;
    memcpy(digits, at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtoul(digits, NULL, 16) : 0;
}

/* json-c takes an escaped character whose low 16 bits look like a surrogate, such as U+2D800, for
 * one, and gives U+FFFD. If the text has any, `plain` gets a copy with those in UTF-8. */
static void unescape_lookalikes(const char *text, size_t length, buffer *plain) {
    enum { PAIR_BYTES = 12 };
    const char *end = text + length, *copied = text;
    for (const char *at = text;
         (at = memchr(at, '\\', (size_t)(end - at))) && end - at >= PAIR_BYTES;) {
        unsigned long high = escaped_unit(at, end);
        unsigned long low = (high & 0xfc3e) == 0xd836 ? escaped_unit(at + PAIR_BYTES / 2, end) : 0;
        if ((low & 0xfc00) != 0xdc00) {
            at += 2;
            continue;
        }
        utf8proc_uint8_t bytes[4];
        utf8proc_encode_char((utf8proc_int32_t)(0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff))),
                             bytes);
        buffer_append(plain, copied, (size_t)(at - copied));
        buffer_append(plain, bytes, sizeof bytes);
        copied = at += PAIR_BYTES;
    }
    if (copied > text)
        buffer_append(plain, copied, (size_t)(end - copied));
}

static bool would_be_clamped(const char *number, size_t length) {
    const char *limit = *number == '-' ? "-9223372036854775808" : "18446744073709551615";
    for (size_t i = 1; i < length; i++)
        if (number[i] < '0' || number[i] > '9')
            return false;
    return length == strlen(limit) ? memcmp(number, limit, length) > 0 : length > strlen(limit);
}

/* json-c clamps an integer beyond 64 bits without a word. With an empty exponent it reads one as a
 * float, and keeps the digits as its spelling. If the text has any, `marked` gets such a copy. */
static void mark_wide_integers(const char *text, size_t length, buffer *marked) {
    size_t copied = 0;
    char quote = 0;
    for (size_t at = 0; at < length && (quote || text[at] != '/'); at++) {
        if (quote) {
            if (text[at] == quote)
                quote = 0;
            at += text[at] == '\\';
        } else if (text[at] == '"' || text[at] == '\'') {
            quote = text[at];
        } else if (text[at] == '-' || (text[at] >= '0' && text[at] <= '9')) {
            size_t start = at;
            while (at + 1 < length && text[at + 1] && strchr("0123456789.eE+-", text[at + 1]))
                at++;
            if (would_be_clamped(text + start, at + 1 - start)) {
                buffer_append(marked, text + copied, at + 1 - copied);
                buffer_append_text(marked, "e");
                copied = at + 1;
            }
        }
    }
    if (copied > 0)
        buffer_append(marked, text + copied, length - copied);
}

static berth_status parse(const char *text, size_t length, const char *source, json_object **object,
                          berth_error *error) {
    if (length > INT_MAX)
        return fail(error, BERTH_INVALID, "%s has %zu bytes, too many for JSON", source, length);
    if (is_blank(text, length))
        return fail(error, BERTH_INVALID, "%s is empty", source);
    json_tokener *tokener = json_tokener_new_ex(JSON_MAX_DEPTH);
    if (!tokener)
        return fail_memory(error, source);
    json_tokener_set_flags(tokener, JSON_TOKENER_VALIDATE_UTF8);
    errno = 0;
    json_object *root = json_tokener_parse_ex(tokener, text, (int)length);
    bool starved = errno == ENOMEM; /* before 0.17, json-c has no error for that */
    enum json_tokener_error problem = json_tokener_get_error(tokener);
    size_t end = json_tokener_get_parse_end(tokener);
    json_tokener_free(tokener);

    const char *reason = NULL;
    if (problem == json_tokener_continue)
        reason = "it ends too early";
    else if (problem != json_tokener_success)
        reason = json_tokener_error_desc(problem);
    else if (end < length && !is_blank(text + end, length - end))
        reason = "more follows the first value";
    else if (!json_object_is_type(root, json_type_object))
        reason = "it is another kind of value";
    else if (has_key_with_nul(text, length))
        reason = "a key holds a NUL character";
    if (reason) {
        json_object_put(root);
        if (starved)
            return fail_memory(error, source);
        return fail(error, BERTH_INVALID, "%s is not a JSON object: %s (line %zu)", source, reason,
                    line_at(text, end < length ? end : length));
    }
    *object = root;
    return BERTH_OK;
}

/* When an allocation fails, json-c may drop a member, cut a string short or crash. So a large
 * tree's memory is asked for first, with room for the tables and the string that are being doubled.
 */
static bool has_room_for(size_t tree_bytes, size_t text_bytes) {
    size_t bytes = tree_bytes + tree_bytes / 2 + 2 * text_bytes;
    if (bytes < MIB)
        return true;
    void *trial = bytes <= available_memory() ? map_sparsely(bytes) : NULL;
    return trial && munmap(trial, bytes) == 0;
}

berth_status json_load_within(const char *text, size_t length, size_t limit, const char *source,
                              json_object **object, berth_error *error) {
    size_t needed = json_tree_bytes(text, length), budget = json_tree_budget(limit);
    if (needed > budget)
        return fail(error, BERTH_INVALID,
                    "%s has too many values: they would take %zu MiB, and the limit is %zu", source,
                    divide_up(needed, MIB), budget / MIB);
    if (!has_room_for(needed, length))
        return fail_memory(error, source);
    buffer plain = {0}, marked = {0};
    mark_wide_integers(text, length, &marked);
    if (marked.length > 0) {
        text = marked.data;
        length = marked.length;
    }
    if (length > 0)
        unescape_lookalikes(text, length, &plain);
    berth_status status = plain.failed || marked.failed ? fail_memory(error, source)
                          : plain.length ? parse(plain.data, plain.length, source, object, error)
                                         : parse(text, length, source, object, error);
    buffer_free(&marked);
    buffer_free(&plain);
    return status;
}

berth_status json_load_text(const char *text, size_t length, const char *source,
                            json_object **object, berth_error *error) {
    return json_load_within(text, length, SIZE_MAX, source, object, error);
}

berth_status json_load_file(const char *path, size_t limit, json_object **object,
                            berth_error *error) {
    buffer text = {0};
    TRY(file_read_text(path, limit, &text, error));
    berth_status status = json_load_within(text.data, text.length, limit, path, object, error);
    buffer_free(&text);
    return status;
}

size_t json_tree_bytes(const char *text, size_t length) {
    /* What json-c and malloc take. An object starts with a table of 16 members, and a number that
     * is not whole keeps its spelling. */
    enum { VALUE = 80, OBJECT = 736, MEMBER = 112, ARRAY = 128, SPELLING = 32 };
    static const uint16_t weights[UINT8_MAX + 1] = {
        [','] = VALUE,    ['{'] = OBJECT + VALUE, [':'] = MEMBER,  ['['] = ARRAY + VALUE,
        ['.'] = SPELLING, ['e'] = SPELLING,       ['E'] = SPELLING};
    size_t bytes = 0, at = 0;
    for (char quote = 0; at < length && (quote || text[at] != '/'); at++) {
        bytes += quote ? 1 : weights[(uint8_t)text[at]];
        if (quote && text[at] == '\\')
            at++;
        else if (quote && text[at] == quote)
            quote = 0;
        else if (!quote && (text[at] == '"' || text[at] == '\''))
            quote = text[at];
    }
    /* json-c takes comments, where a quote opens no string. So after one, everything counts. */
    for (; at < length; at++)
        bytes += 1 + (size_t)weights[(uint8_t)text[at]];
    return bytes;
}

size_t json_tree_budget(size_t text_bytes) {
    return size_max(size_multiply(text_bytes, 12), MIB);
}

json_object *json_member(json_object *object, const char *key) {
    json_object *value = NULL;
    return json_object_object_get_ex(object, key, &value) ? value : NULL;
}

size_t json_length(json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

static bool is_number(json_object *value) {
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

bool json_is_word(json_object *value, const char *word) {
    return json_object_is_type(value, json_type_string) &&
           strcmp(json_object_get_string(value), word) == 0;
}

bool json_whole_number(json_object *value, int64_t *number) {
    if (!is_number(value))
        return false;
    double real = json_object_get_double(value);
    if (!(fabs(real) < 0x1p53) || real != floor(real))
        return false;
    *number = (int64_t)real;
    return true;
}

void reader_fail(json_reader *reader, berth_status status, const char *format, ...) {
    if (reader->status != BERTH_OK)
        return;
    char message[sizeof reader->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    reader->status = fail(reader->error, status, "%s: %s", reader->source, message);
}

void reader_require(json_reader *reader, json_object *object, const char *key) {
    if (!json_member(object, key))
        reader_fail(reader, BERTH_INVALID, "%s is missing", key);
}

static json_object *next(const json_reader *reader, json_object *object, const char *key) {
    return reader->status == BERTH_OK ? json_member(object, key) : NULL;
}

static const char *spelling(json_object *value) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    return text ? text : "something else";
}

int64_t reader_integer(json_reader *reader, json_object *object, const char *key, int64_t fallback,
                       int64_t least, int64_t most) {
    json_object *value = next(reader, object, key);
    int64_t number = 0;
    if (!value)
        return fallback;
    if (json_whole_number(value, &number) && number >= least && number <= most)
        return number;
    reader_fail(reader, BERTH_INVALID, "%s is %.60s, but must be a whole number from %lld to %lld",
                key, spelling(value), (long long)least, (long long)most);
    return fallback;
}

double reader_number(json_reader *reader, json_object *object, const char *key, double fallback,
                     double least, double most) {
    json_object *value = next(reader, object, key);
    if (!value)
        return fallback;
    double number = is_number(value) ? json_object_get_double(value) : (double)NAN;
    if (number >= least && number <= most)
        return number;
    reader_fail(reader, BERTH_INVALID, "%s is %.60s, but must be a number from %g to %g", key,
                spelling(value), least, most);
    return fallback;
}

static json_object *typed(json_reader *reader, json_object *object, const char *key, json_type type,
                          const char *expected) {
    json_object *value = next(reader, object, key);
    if (!value || json_object_is_type(value, type))
        return value;
    reader_fail(reader, BERTH_INVALID, "%s is %.60s, but must be %s", key, spelling(value),
                expected);
    return NULL;
}

bool reader_boolean(json_reader *reader, json_object *object, const char *key, bool fallback) {
    json_object *value = typed(reader, object, key, json_type_boolean, "true or false");
    return value ? json_object_get_boolean(value) != 0 : fallback;
}

const char *reader_string(json_reader *reader, json_object *object, const char *key,
                          const char *fallback) {
    json_object *value = typed(reader, object, key, json_type_string, "a string");
    if (!value)
        return fallback;
    const char *text = json_object_get_string(value);
    if (strlen(text) == (size_t)json_object_get_string_len(value))
        return text;
    reader_fail(reader, BERTH_INVALID, "%s holds a NUL character", key);
    return fallback;
}

json_object *reader_object(json_reader *reader, json_object *object, const char *key) {
    return typed(reader, object, key, json_type_object, "an object");
}

json_object *reader_array(json_reader *reader, json_object *object, const char *key) {
    return typed(reader, object, key, json_type_array, "a list");
}
