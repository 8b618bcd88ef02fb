#include "text/jinja/number.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

void jinja_refuse_overflow(jinja_context *context) {
    jinja_refuse(context, "an integer of more than %d bits", 64);
}

static int digit_value(char digit) {
    if (digit >= '0' && digit <= '9')
        return digit - '0';
    int letter = digit | 0x20;
    return letter >= 'a' && letter <= 'z' ? letter - 'a' + 10 : INT8_MAX;
}

size_t jinja_digits_length(jinja_span text, int base) {
    size_t length = 0;
    for (size_t i = 0; i < text.length; i++) {
        if (digit_value(text.data[i]) < base)
            length = i + 1;
        else if (text.data[i] != '_' || i == 0 || length != i)
            break;
    }
    return length;
}

/* Takes one of the characters in `set` off the text and returns it, or returns NUL. */
static char take(jinja_span *text, const char *set) {
    if (text->length == 0 || !jinja_one_of(text->data[0], set))
        return '\0';
    char taken = text->data[0];
    *text = jinja_after(*text, 1);
    return taken;
}

bool jinja_parse_integer(jinja_context *context, jinja_span text, int base, int64_t *integer) {
    jinja_spend(context, text.length);
    int sign = take(&text, "+-") == '-' ? -1 : 1;
    if (text.length == 0 || jinja_digits_length(text, base) != text.length)
        return false;
    *integer = 0;
    for (size_t i = 0; i < text.length; i++)
        if (text.data[i] != '_' &&
            (__builtin_mul_overflow(*integer, base, integer) ||
             __builtin_add_overflow(*integer, sign * digit_value(text.data[i]), integer)))
            jinja_refuse_overflow(context);
    return true;
}

/* Moves leading digits from `text` to `digits`, and returns how many there were. */
static int64_t move_digits(jinja_context *context, jinja_span *text, jinja_writer *digits) {
    size_t length = jinja_digits_length(*text, 10), before = digits->length;
    for (size_t i = 0; i < length; i++)
        if (text->data[i] != '_')
            jinja_write(context, digits, jinja_cut(*text, i, i + 1));
    *text = jinja_after(*text, length);
    return (int64_t)(digits->length - before);
}

bool jinja_parse_real(jinja_context *context, jinja_span text, double *real) {
    double sign = take(&text, "+-") == '-' ? -1 : 1;
    if (text.length <= strlen("infinity")) {
        jinja_span word = jinja_change_case(context, text, JINJA_LOWER);
        if (jinja_is(word, "nan") || jinja_is(word, "inf") || jinja_is(word, "infinity")) {
            *real = jinja_is(word, "nan") ? NAN : sign * INFINITY;
            return true;
        }
    }
    /* strtod expects the locale's decimal point, so it is given "15e-1" for "1.5". */
    jinja_writer digits = {0};
    move_digits(context, &text, &digits);
    int64_t places = take(&text, ".") ? move_digits(context, &text, &digits) : 0;
    int64_t exponent = 0;
    if (digits.length == 0)
        return false;
    if (text.length && !(take(&text, "eE") && jinja_parse_integer(context, text, 10, &exponent)))
        return false;
    jinja_write_text(context, &digits, "e");
    jinja_write_integer(context, &digits, (exponent < INT32_MIN ? INT32_MIN : exponent) - places);
    *real = sign * strtod(jinja_copy(context, jinja_written(&digits)).data, NULL);
    return true;
}

void jinja_write_integer(jinja_context *context, jinja_writer *writer, int64_t integer) {
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, integer);
    jinja_spend(context, 8);
    jinja_write_text(context, writer, text);
}

/* Gives the shortest digits of a positive number, and returns the power of ten of the first. */
static int shortest_digits(jinja_context *context, double real, char digits[DBL_DECIMAL_DIG + 1]) {
    char text[48];
    for (int places = 0; places < DBL_DECIMAL_DIG; places++) {
        jinja_spend(context, 64);
        snprintf(text, sizeof text, "%.*e", places, real);
        /* Below a power of two the doubles lie twice as close, so the nearest decimal can miss
         * it where the one above does not. */
        char *last = strchr(text, 'e') - 1;
        if (strtod(text, NULL) < real && *last != '9')
            ++*last;
        if (strtod(text, NULL) == real)
            break;
    }
    const char *at = text;
    for (; *at != 'e'; at++)
        if (digit_value(*at) < 10)
            *digits++ = *at;
    *digits = '\0';
    return (int)strtol(at + 1, NULL, 10);
}

void jinja_write_real(jinja_context *context, jinja_writer *writer, double real) {
    if (signbit(real) && !isnan(real))
        jinja_write_text(context, writer, "-");
    if (!isfinite(real)) {
        jinja_write_text(context, writer, isnan(real) ? "nan" : "inf");
        return;
    }
    static const char zeros[] = "000000000000000";
    char digits[DBL_DECIMAL_DIG + 1], text[64];
    int power = shortest_digits(context, fabs(real), digits);
    int count = (int)strlen(digits), whole = power + 1;
    if (power < -4 || power >= 16)
        snprintf(text, sizeof text, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1,
                 power);
    else if (whole <= 0)
        snprintf(text, sizeof text, "0.%.*s%s", -whole, zeros, digits);
    else if (whole >= count)
        snprintf(text, sizeof text, "%s%.*s.0", digits, whole - count, zeros);
    else
        snprintf(text, sizeof text, "%.*s.%s", whole, digits, digits + whole);
    jinja_write_text(context, writer, text);
}
