#include "text/jinja/text.h"

#include <utf8proc.h>

#include "base/utf8.h"

void jinja_check_length(jinja_context *context, size_t length) {
    if (length > context->limits.text)
        jinja_fail(context, "the template makes a text of more than %zu bytes",
                   context->limits.text);
}

void jinja_write(jinja_context *context, jinja_writer *writer, jinja_span text) {
    jinja_spend_bytes(context, text.length);
    jinja_check_length(context, writer->length + text.length);
    writer->data =
        jinja_reserve(context, writer->data, writer->length, text.length, &writer->capacity, 1);
    memcpy(writer->data + writer->length, text.data, text.length);
    writer->length += text.length;
}

void jinja_write_text(jinja_context *context, jinja_writer *writer, const char *text) {
    jinja_write(context, writer, jinja_span_of(text));
}

void jinja_write_code(jinja_context *context, jinja_writer *writer, int32_t code) {
    utf8proc_uint8_t bytes[4];
    size_t length = (size_t)utf8proc_encode_char(code, bytes);
    jinja_write(context, writer, (jinja_span){(const char *)bytes, length});
}

jinja_span jinja_copy(jinja_context *context, jinja_span text) {
    char *data = jinja_allocate(context, text.length + 1, 1);
    memcpy(data, text.data, text.length);
    data[text.length] = '\0';
    return (jinja_span){data, text.length};
}

static utf8proc_ssize_t decode(jinja_span text, size_t offset, int32_t *code) {
    return utf8proc_iterate((const utf8proc_uint8_t *)text.data + offset,
                            (utf8proc_ssize_t)(text.length - offset), code);
}

static bool starts_character(char byte) {
    return (byte & 0xc0) != 0x80;
}

size_t jinja_valid_prefix(jinja_span bytes) {
    return utf8_valid_length(bytes.data, bytes.length);
}

int32_t jinja_next(jinja_context *context, jinja_span text, size_t *offset) {
    int32_t code = 0;
    jinja_spend(context, 1);
    *offset += (size_t)decode(text, *offset, &code);
    return code;
}

int32_t jinja_previous(jinja_context *context, jinja_span text, size_t *offset) {
    do
        --*offset;
    while (!starts_character(text.data[*offset]));
    size_t start = *offset;
    return jinja_next(context, text, &start);
}

size_t jinja_count_characters(jinja_context *context, jinja_span text) {
    size_t count = 0;
    jinja_spend_bytes(context, text.length);
    for (size_t i = 0; i < text.length; i++)
        count += starts_character(text.data[i]);
    return count;
}

size_t jinja_offset_of(jinja_context *context, jinja_span text, size_t index) {
    size_t offset = 0;
    for (size_t passed = 0; offset < text.length; offset++)
        if (starts_character(text.data[offset]) && passed++ == index)
            break;
    jinja_spend_bytes(context, offset);
    return offset;
}

static bool ends_line(int32_t code) {
    return jinja_one_of(code, "\n\v\f\r\x1c\x1d\x1e") || code == 0x85 || code == 0x2028 ||
           code == 0x2029;
}

bool jinja_is_space(int32_t code) {
    return jinja_one_of(code, " \t\x1f") || ends_line(code) ||
           (code >= 0x80 && utf8proc_category(code) == UTF8PROC_CATEGORY_ZS);
}

size_t jinja_find(jinja_context *context, jinja_span text, jinja_span wanted) {
    const char *match = memmem(text.data, text.length, wanted.data, wanted.length);
    size_t offset = match ? (size_t)(match - text.data) : JINJA_NOWHERE;
    jinja_spend_bytes(context, size_min(offset, text.length) + wanted.length);
    return offset;
}

size_t jinja_find_last(jinja_context *context, jinja_span text, jinja_span wanted) {
    for (size_t end = text.length + 1; end-- > wanted.length;) {
        jinja_spend_bytes(context, wanted.length);
        if (jinja_ends_with(jinja_cut(text, 0, end), wanted))
            return end - wanted.length;
    }
    return JINJA_NOWHERE;
}

static bool is_stripped(jinja_context *context, int32_t code, const jinja_span *set) {
    if (!set)
        return jinja_is_space(code);
    for (size_t offset = 0; offset < set->length;)
        if (jinja_next(context, *set, &offset) == code)
            return true;
    return false;
}

jinja_span jinja_strip(jinja_context *context, jinja_span text, jinja_side side,
                       const jinja_span *set) {
    size_t start = 0, end = text.length;
    for (size_t at = start; (side & JINJA_LEFT) && at < end; start = at)
        if (!is_stripped(context, jinja_next(context, text, &at), set))
            break;
    for (size_t at = end; (side & JINJA_RIGHT) && at > start; end = at)
        if (!is_stripped(context, jinja_previous(context, text, &at), set))
            break;
    return jinja_cut(text, start, end);
}

jinja_span jinja_replace(jinja_context *context, jinja_span text, jinja_span old,
                         jinja_span replacement, int64_t count) {
    jinja_writer result = {0};
    size_t kept = 0; /* bytes at the start of `text` that a match of nothing has stepped over */
    for (int64_t done = 0; done != count; done++) {
        size_t match = jinja_find(context, jinja_after(text, kept), old);
        if (match == JINJA_NOWHERE)
            break;
        jinja_write(context, &result, jinja_cut(text, 0, kept + match));
        jinja_write(context, &result, replacement);
        text = jinja_after(text, kept + match + old.length);
        if (text.length == 0)
            break;
        kept = old.length ? 0 : jinja_offset_of(context, text, 1);
    }
    if (!result.data)
        return text;
    jinja_write(context, &result, text);
    return jinja_written(&result);
}

jinja_span jinja_take_line(jinja_context *context, jinja_span *text, bool keep_ending) {
    size_t end = 0, next = 0;
    while (next < text->length && !ends_line(jinja_next(context, *text, &next)))
        end = next;
    next += jinja_starts_with(jinja_after(*text, end), jinja_span_of("\r\n"));
    jinja_span line = jinja_cut(*text, 0, keep_ending ? next : end);
    *text = jinja_after(*text, next);
    return line;
}

jinja_span jinja_escape_html(jinja_context *context, jinja_span text) {
    static const char *const entities[][2] = {
        {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
    for (size_t i = 0; i < COUNT_OF(entities); i++)
        text = jinja_replace(context, text, jinja_span_of(entities[i][0]),
                             jinja_span_of(entities[i][1]), -1);
    return text;
}
