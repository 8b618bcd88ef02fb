#include "app/common/output.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/sizes.h"

/* A path or an argument may hold any bytes; an error's message is always printable UTF-8. */
static berth_error printable(const char *text) {
    berth_error holder;
    error_set(&holder, BERTH_OK, "%s", text);
    return holder;
}

void notice(const char *format, ...) {
    char message[sizeof(berth_error)];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    fflush(stdout);
    fprintf(stderr, "berth: %s\n", printable(message).message);
}

berth_status output_flush(berth_error *error) {
    if (fflush(stdout) != 0)
        return fail_errno(error, "write to", "standard output");
    return ferror(stdout) ? fail(error, BERTH_IO, "can't write to standard output") : BERTH_OK;
}

void output_model_text(FILE *stream, const char *text, size_t length) {
    if (length == 0)
        return;
    if (!isatty(fileno(stream))) {
        fwrite(text, 1, length, stream);
        return;
    }
    const unsigned char *bytes = (const unsigned char *)text;
    for (size_t i = 0; i < length; i++) {
        /* U+0080 to U+009F are controls too: U+009B alone starts an escape sequence. */
        bool high_control = bytes[i] == 0xc2 && i + 1 < length && bytes[i + 1] < 0xa0;
        bool low_control = bytes[i] < ' ' && bytes[i] != '\n' && bytes[i] != '\t';
        if (!high_control && !low_control && bytes[i] != 0x7f)
            fputc(bytes[i], stream);
        else if (bytes[i] != '\r')
            fputs("\uFFFD", stream);
        i += high_control;
    }
}

/* Three significant digits, in the largest of `units` that leaves at least one before the point. */
static phrase scaled(double value, double step, const char *const *units) {
    bool whole = true;
    for (; value >= step && units[1]; units++) {
        value /= step;
        whole = false;
    }
    phrase result;
    int decimals = whole ? 0 : (value < 10) + (value < 100);
    snprintf(result.text, sizeof result.text, "%.*f%s", decimals, value, *units);
    return result;
}

phrase in_bytes(size_t bytes) {
    return scaled((double)bytes, 1024,
                  (const char *[]){" bytes", " KiB", " MiB", " GiB", " TiB", NULL});
}

phrase in_seconds(double seconds) {
    return scaled(seconds * 1e6, 1000, (const char *[]){" us", " ms", " s", NULL});
}

phrase in_words(size_t count) {
    return scaled((double)count, 1000,
                  (const char *[]){"", " thousand", " million", " billion", " trillion", NULL});
}

phrase in_hexadecimal(uint64_t hash) {
    phrase result;
    snprintf(result.text, sizeof result.text, "%016" PRIx64, hash);
    return result;
}

static json_object *put(json_object *parent, const char *key, json_object *value) {
    if (parent && (key ? json_object_object_add(parent, key, value)
                       : json_object_array_add(parent, value)) == 0)
        return value;
    json_object_put(value);
    return NULL;
}

json_object *put_object(json_object *parent, const char *key) {
    return put(parent, key, json_object_new_object());
}

json_object *put_list(json_object *parent, const char *key) {
    return put(parent, key, json_object_new_array());
}

void put_text(json_object *parent, const char *key, const char *text) {
    put(parent, key, text ? json_object_new_string(text) : NULL);
}

void put_size(json_object *parent, const char *key, size_t value) {
    put(parent, key, json_object_new_uint64(value));
}

void put_real(json_object *parent, const char *key, double value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.6g", value);
    put(parent, key, isfinite(value) ? json_object_new_double_s(value, digits) : NULL);
}

void put_boolean(json_object *parent, const char *key, bool value) {
    put(parent, key, json_object_new_boolean(value));
}

berth_status reply_start(bool wanted, const char *model, json_object **reply, berth_error *error) {
    *reply = wanted ? json_object_new_object() : NULL;
    if (wanted && !*reply)
        return fail_memory(error, "the reply");
    put_text(*reply, "model", printable(model).message);
    return BERTH_OK;
}

berth_status reply_print(json_object *reply, berth_error *error) {
    if (!reply)
        return BERTH_OK;
    const char *text = json_object_to_json_string_ext(
        reply, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE);
    if (!text)
        return fail_memory(error, "the reply");
    puts(text);
    return BERTH_OK;
}
