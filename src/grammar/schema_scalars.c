/* Numbers, strings, and the values of an enum. */
#include <math.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/sizes.h"
#include "grammar/pattern.h"
#include "grammar/schema_parts.h"

enum { SEARCH_STEPS = 2000 };

/* Beyond these xgrammar drops a multipleOf. */
enum { MOST_DIVISOR = 1024, MOST_DIVIDED_RANGE = 10000 };

bool pattern_finds(rewriter *self, const char *pattern, const char *text) {
    if (!rewriter_spend(self, SEARCH_STEPS + strlen(pattern) + strlen(text)))
        return false;
    int problem = 0, outcome = PCRE2_ERROR_NOMEMORY;
    size_t offset = 0;
    /* A grammar lets \s be any of Unicode's spaces, so a check of what it wrote must too. */
    uint32_t flags = PCRE2_UTF | (self->is_checking ? PCRE2_UCP : 0);
    pcre2_compile_context *dialect = pcre2_compile_context_create(NULL);
    pcre2_code *code = NULL;
    if (dialect) {
        /* JavaScript's escapes for a code point, with braces or without. */
        pcre2_set_compile_extra_options(dialect, PCRE2_EXTRA_ALT_BSUX);
        code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, flags, &problem, &offset,
                             dialect);
    }
    pcre2_compile_context_free(dialect);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    if (code && match && limits) {
        pcre2_set_match_limit(limits, SEARCH_STEPS);
        outcome = pcre2_match(code, (PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, 0, 0, match, limits);
    }
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    if (outcome < 0 && outcome != PCRE2_ERROR_NOMATCH)
        rewriter_refuse(self, "pattern", "with a regex that is malformed or slow");
    return outcome >= 0;
}

/* ---- Numbers. A long double holds every integer of 64 bits. -------------------------------- */

static bool is_number(json_object *value) {
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

static long double number_of(json_object *value) {
    return json_object_is_type(value, json_type_int) && json_object_get_int64(value) < INT64_MAX
               ? (long double)json_object_get_int64(value)
               : json_object_get_double(value);
}

/* From below, on the number times `sign`. */
typedef struct bound {
    long double value;
    bool is_open;
} bound;

static void tighten(bound *self, bound other) {
    if (other.value > self->value || (other.value == self->value && other.is_open))
        *self = other;
}

static bound bound_of(rewriter *self, const conjunction *all, int sign) {
    const char *names[] = {sign > 0 ? "minimum" : "maximum",
                           sign > 0 ? "exclusiveMinimum" : "exclusiveMaximum"};
    bound found = {-INFINITY, false};
    for (size_t i = 0; i < all->count; i++) {
        json_object *closed = json_member(all->parts[i], names[0]);
        json_object *open = json_member(all->parts[i], names[1]);
        bool is_flag = json_object_is_type(open, json_type_boolean); /* as in draft 4 */
        if ((closed && !is_number(closed)) || (open && !is_flag && !is_number(open)))
            reader_fail(&self->reader, BERTH_INVALID, "%s and %s must be numbers", names[0],
                        names[1]);
        if (closed)
            tighten(&found,
                    (bound){sign * number_of(closed), is_flag && json_object_get_boolean(open)});
        if (open && !is_flag)
            tighten(&found, (bound){sign * number_of(open), true});
    }
    return found;
}

static bool is_within(bound limit, long double value) {
    return limit.is_open ? value > limit.value : value >= limit.value;
}

/* The least common multiple of the parts' multipleOf; 0 if they have none. */
static int64_t divisor_of(rewriter *self, const conjunction *all, bool is_whole) {
    int64_t common = 0;
    for (size_t i = 0; i < all->count; i++) {
        double given = reader_number(&self->reader, all->parts[i], "multipleOf", 0, 1e-300, 1e300);
        if (given == 0 || (is_whole && fmod(1, given) == 0 && given < 1))
            continue;
        int64_t step = common ? common : 1;
        for (common = step; common <= MOST_DIVISOR && fmod((double)common, given) != 0;)
            common += step;
        if (given != floor(given) || common > MOST_DIVISOR)
            rewriter_refuse(self, "multipleOf", "unless it is a whole number up to 1024");
    }
    return common;
}

static json_object *rewrite_integer(rewriter *self, bound low, bound high, int64_t divisor) {
    const long double most = (long double)INT64_MAX;
    long double first = fmaxl(low.is_open ? floorl(low.value) + 1 : ceill(low.value), -most);
    long double last = -fmaxl(high.is_open ? floorl(high.value) + 1 : ceill(high.value), -most);
    bool has_low = isfinite(low.value), has_high = isfinite(high.value);
    if (first > last)
        return NULL;
    if (divisor > 1 && (has_low || has_high) && last - first >= MOST_DIVIDED_RANGE)
        rewriter_refuse(self, "multipleOf", "with bounds that are far apart, or with only one");
    json_object *made = rewriter_new(self, "type", json_object_new_string("integer"));
    if (has_low)
        rewriter_put(self, made, "minimum", json_object_new_int64((int64_t)first));
    if (has_high)
        rewriter_put(self, made, "maximum", json_object_new_int64((int64_t)last));
    if (divisor > 1)
        rewriter_put(self, made, "multipleOf", json_object_new_int64(divisor));
    return made;
}

json_object *rewrite_number(rewriter *self, const conjunction *all, bool is_whole) {
    bound low = bound_of(self, all, 1), high = bound_of(self, all, -1);
    int64_t divisor = divisor_of(self, all, is_whole);
    if (is_whole || divisor > 0)
        return rewrite_integer(self, low, high, divisor);
    if (!is_within(low, -high.value) || !is_within(high, -low.value))
        return NULL;
    /* A bounded number is written without an exponent, so a bound like 1e308 is drawn in. */
    json_object *made = rewriter_new(self, "type", json_object_new_string("number"));
    if (isfinite(low.value))
        rewriter_put(self, made, low.is_open ? "exclusiveMinimum" : "minimum",
                     json_object_new_double((double)fmaxl(low.value, -1e18L)));
    if (isfinite(high.value))
        rewriter_put(self, made, high.is_open ? "exclusiveMaximum" : "maximum",
                     json_object_new_double((double)-fmaxl(high.value, -1e18L)));
    return made;
}

/* ---- Strings ------------------------------------------------------------------------------- */

/* The format that xgrammar enforces for one of JSON Schema's. Any other name is an annotation. */
static const char *format_of(rewriter *self, json_object *schema) {
    static const char *const same[] = {"date",          "time",
                                       "date-time",     "duration",
                                       "email",         "hostname",
                                       "ipv4",          "ipv6",
                                       "uuid",          "uri",
                                       "uri-reference", "uri-template",
                                       "json-pointer",  "relative-json-pointer"};
    static const char *const narrower[][2] = {{"idn-email", "email"},
                                              {"idn-hostname", "hostname"},
                                              {"iri", "uri"},
                                              {"iri-reference", "uri-reference"}};
    const char *name = reader_string(&self->reader, schema, "format", "");
    for (size_t i = 0; i < COUNT_OF(same); i++)
        if (strcmp(name, same[i]) == 0)
            return name;
    for (size_t i = 0; i < COUNT_OF(narrower); i++)
        if (strcmp(name, narrower[i][0]) == 0)
            return narrower[i][1];
    if (strcmp(name, "regex") == 0)
        rewriter_refuse(self, "format", "with the value regex");
    return NULL;
}

static const char *only_one(rewriter *self, const char *keyword, const char *old,
                            const char *next) {
    if (old && next && strcmp(old, next) != 0)
        rewriter_refuse(self, keyword, "twice on one string");
    return next ? next : old;
}

static void put_pattern(rewriter *self, json_object *made, const char *pattern) {
    buffer regex = {0}, condition = {0};
    const char *problem =
        rewriter_spend(self, 200 * strlen(pattern)) ? pattern_rewrite(pattern, &regex) : "";
    if (problem) {
        buffer_format(&condition, "with %s", problem);
        rewriter_refuse(self, "pattern", condition.failed ? "" : condition.data);
    } else {
        rewriter_put(self, made, "pattern",
                     regex.failed ? NULL : json_object_new_string(regex.data));
    }
    buffer_free(&regex);
    buffer_free(&condition);
}

static size_t length_in(rewriter *self, json_object *schema, const char *key, size_t fallback) {
    return (size_t)fmin(reader_number(&self->reader, schema, key, (double)fallback, 0, INFINITY),
                        INT32_MAX);
}

json_object *rewrite_string(rewriter *self, const conjunction *all) {
    const char *pattern = NULL, *format = NULL;
    size_t least = 0, most = INT32_MAX;
    for (size_t i = 0; i < all->count; i++) {
        json_object *part = all->parts[i];
        pattern =
            only_one(self, "pattern", pattern, reader_string(&self->reader, part, "pattern", NULL));
        format = only_one(self, "format", format, format_of(self, part));
        least = size_max(least, length_in(self, part, "minLength", 0));
        most = size_min(most, length_in(self, part, "maxLength", INT32_MAX));
    }
    if (least > most)
        return NULL;
    if (least == 1 && pattern && !pattern_finds(self, pattern, ""))
        least = 0;
    if (pattern && format)
        rewriter_refuse(self, "pattern", "beside format");
    if ((pattern || format) && (least > 0 || most < INT32_MAX))
        rewriter_refuse(self, most < INT32_MAX ? "maxLength" : "minLength",
                        pattern ? "beside pattern" : "beside format");
    json_object *made = rewriter_new(self, "type", json_object_new_string("string"));
    if (pattern)
        put_pattern(self, made, pattern);
    if (format)
        rewriter_put(self, made, "format", json_object_new_string(format));
    if (least > 0)
        rewriter_put(self, made, "minLength", json_object_new_int64((int64_t)least));
    if (most < INT32_MAX)
        rewriter_put(self, made, "maxLength", json_object_new_int64((int64_t)most));
    self->work->bounds_strings |= least > 0 || most < INT32_MAX;
    return made;
}

/* ---- Values -------------------------------------------------------------------------------- */

static unsigned type_of(json_object *value) {
    static const unsigned types[] = {[json_type_null] = IS_NULL,
                                     [json_type_boolean] = IS_BOOLEAN,
                                     [json_type_object] = IS_OBJECT,
                                     [json_type_array] = IS_ARRAY,
                                     [json_type_string] = IS_STRING};
    if (is_number(value))
        return number_of(value) == floorl(number_of(value)) ? IS_INTEGER : IS_FRACTION;
    return types[json_object_get_type(value)];
}

static bool are_equal(json_object *a, json_object *b) {
    return is_number(a) && is_number(b) ? number_of(a) == number_of(b) : json_object_equal(a, b);
}

static bool is_listed(rewriter *self, json_object *list, json_object *value) {
    for (size_t i = 0; i < json_length(list) && rewriter_spend(self, 1); i++)
        if (are_equal(json_object_array_get_idx(list, i), value))
            return true;
    return false;
}

static bool string_is_ruled_out(rewriter *self, json_object *schema, json_object *value) {
    const char *text = json_object_get_string(value);
    size_t length = 0, bytes = (size_t)json_object_get_string_len(value);
    for (size_t i = 0; i < bytes; i++)
        length += (text[i] & 0xc0) != 0x80;
    const char *pattern = reader_string(&self->reader, schema, "pattern", NULL);
    return !rewriter_spend(self, bytes) || length < length_in(self, schema, "minLength", 0) ||
           length > length_in(self, schema, "maxLength", INT32_MAX) ||
           (pattern && !pattern_finds(self, pattern, text));
}

bool value_is_ruled_out(rewriter *self, json_object *schema, json_object *value) {
    json_object *constant = NULL, *list = reader_array(&self->reader, schema, "enum");
    if (!(types_allowed(self, schema) & type_of(value)) ||
        (list && !is_listed(self, list, value)) ||
        (json_object_object_get_ex(schema, "const", &constant) && !are_equal(constant, value)))
        return true;
    if (!is_number(value))
        return type_of(value) == IS_STRING && string_is_ruled_out(self, schema, value);
    const conjunction alone = {.parts = {schema}, .count = 1};
    int64_t divisor = divisor_of(self, &alone, false);
    return !is_within(bound_of(self, &alone, 1), number_of(value)) ||
           !is_within(bound_of(self, &alone, -1), -number_of(value)) ||
           (divisor > 0 && fmodl(number_of(value), (long double)divisor) != 0);
}
