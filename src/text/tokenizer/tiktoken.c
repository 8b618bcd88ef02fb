#include "text/tokenizer/tiktoken.h"

#include <utf8proc.h>

#include "base/error.h"
#include "base/file.h"
#include "base/parse.h"
#include "base/sizes.h"
#include "text/tokenizer/pipeline.h"

#define FILE_LIMIT (16 * MIB) /* Kimi's has less than 3 */

typedef struct line_reader {
    span rest;
    size_t number; /* of the last line that was taken, from 1 */
} line_reader;

static bool is_blank(char byte) {
    return byte == ' ' || byte == '\t';
}

static span skip_blanks(span text) {
    while (text.length > 0 && is_blank(text.data[0]))
        text = span_cut(text, 1, text.length);
    return text;
}

/* The next line that is not blank. A line ends in LF, CRLF or CR, or with the file. */
static bool next_line(line_reader *self, span *line) {
    while (self->rest.length > 0) {
        span rest = self->rest;
        size_t end = 0;
        while (end < rest.length && rest.data[end] != '\n' && rest.data[end] != '\r')
            end++;
        bool has_both = span_starts_with(span_cut(rest, end, rest.length), (span){"\r\n", 2});
        self->rest = span_cut(rest, size_min(end + 1 + has_both, rest.length), rest.length);
        self->number++;
        *line = skip_blanks(span_cut(rest, 0, end));
        if (line->length > 0)
            return true;
    }
    return false;
}

static span take_word(span *line) {
    size_t end = 0;
    while (end < line->length && !is_blank(line->data[end]))
        end++;
    span word = span_cut(*line, 0, end);
    *line = skip_blanks(span_cut(*line, end, line->length));
    return word;
}

/* False unless `text` is padded base64 of at least one byte. */
static bool decode_base64(span text, buffer *out) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    size_t length = text.length, held = 0;
    while (length > 0 && text.length - length < 2 && text.data[length - 1] == '=')
        length--;
    uint32_t bits = 0;
    buffer_truncate(out, 0);
    for (size_t i = 0; i < length; i++) {
        const char *digit = memchr(digits, text.data[i], sizeof digits - 1);
        if (!digit)
            return false;
        bits = (bits << 6 | (uint32_t)(digit - digits)) & 0xffff;
        held += 6;
        if (held >= 8) {
            held -= 8;
            buffer_append(out, &(uint8_t){(uint8_t)(bits >> held)}, 1);
        }
    }
    return length > 0 && text.length % 4 == 0;
}

static berth_status read_line(vocabulary *tokens, span line, buffer *bytes, buffer *spelling,
                              berth_error *error) {
    span token = take_word(&line), number = take_word(&line);
    uint64_t rank = 0;
    if (line.length > 0 || !decode_base64(token, bytes) ||
        !read_digits(number.data, number.length, &rank))
        return fail(error, BERTH_INVALID, "expected a token in base64, a space, and its rank");
    if (rank >= tokens->model_count)
        return fail(error, BERTH_INVALID,
                    "the rank is %llu, but with %zu tokens it must be from 0 to %zu",
                    (unsigned long long)rank, tokens->model_count, tokens->model_count - 1);
    if (tokens->entries[rank].present)
        return fail(error, BERTH_INVALID, "an earlier line has the rank %zu too", (size_t)rank);
    if (bytes->length > LONGEST_TOKEN / 2)
        return fail(error, BERTH_UNSUPPORTED, "the token has %zu bytes; the limit is %d",
                    bytes->length, LONGEST_TOKEN / 2);
    buffer_truncate(spelling, 0);
    if (bytes->failed || !buffer_reserve(spelling, 2 * bytes->length))
        return fail_memory(error, "a token");
    pipeline_spell_bytes(span_of(bytes), spelling);
    int32_t earlier = vocabulary_find(tokens, span_of(spelling));
    if (earlier != NO_TOKEN)
        return fail(error, BERTH_INVALID, "an earlier line has this token too, with the rank %d",
                    earlier);
    json_reader reader = {.source = "the token", .error = error};
    vocabulary_add(tokens, &reader, span_of(spelling), (int32_t)rank, true);
    return reader.status;
}

/* BPE starts from single bytes, so text with one that has no token could not be encoded. */
static berth_status require_every_byte(const vocabulary *tokens, const char *path,
                                       berth_error *error) {
    for (unsigned byte = 0; byte <= UINT8_MAX; byte++) {
        utf8proc_uint8_t spelling[4];
        size_t length = (size_t)utf8proc_encode_char(unicode_from_byte((uint8_t)byte), spelling);
        if (vocabulary_find(tokens, (span){(const char *)spelling, length}) == NO_TOKEN)
            return fail(error, BERTH_INVALID, "%s has no token for the byte 0x%02X", path, byte);
    }
    return BERTH_OK;
}

berth_status tiktoken_read(vocabulary *tokens, const char *path, size_t added_count,
                           berth_error *error) {
    buffer text = {0}, bytes = {0}, spelling = {0};
    TRY(file_read_text(path, FILE_LIMIT, &text, error));
    span line;
    size_t count = 0;
    for (line_reader lines = {.rest = span_of(&text)}; next_line(&lines, &line);)
        count++;
    berth_status status = vocabulary_create(tokens, count, count, added_count, error);
    for (line_reader lines = {.rest = span_of(&text)};
         status == BERTH_OK && next_line(&lines, &line);) {
        status = read_line(tokens, line, &bytes, &spelling, error);
        if (status != BERTH_OK)
            error_prefix(error, "%s, line %zu", path, lines.number);
    }
    buffer_free(&text);
    buffer_free(&bytes);
    buffer_free(&spelling);
    TRY(status);
    return require_every_byte(tokens, path, error);
}
