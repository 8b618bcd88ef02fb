#include "text/tokenizer/pattern.h"

#include "base/error.h"
#include "base/meter.h"
#include "base/sizes.h"

/* ---- Translation --------------------------------------------------------------------------- */

/* White_Space, spelled out because PCRE2's \s also matches U+180E. */
#define SPACES                                                                                     \
    "\\t-\\r \\x{85}\\x{a0}\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}"       \
    "\\x{3000}"
#define NOT_SPACES                                                                                 \
    "\\x{0}-\\x{8}\\x{e}-\\x{1f}!-\\x{84}\\x{86}-\\x{9f}\\x{a1}-\\x{167f}\\x{1681}-\\x{1fff}"      \
    "\\x{200b}-\\x{2027}\\x{202a}-\\x{202e}\\x{2030}-\\x{205e}\\x{2060}-\\x{2fff}"                 \
    "\\x{3001}-\\x{10ffff}"

#define DIGITS "0123456789"
#define HEX_DIGITS DIGITS "abcdefABCDEF"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_one_of(char character, const char *set) {
    return character != '\0' && strchr(set, character);
}

static size_t copy(buffer *out, const char *at, size_t length) {
    buffer_append(out, at, length);
    return length;
}

/* From 10.40 on, PCRE2 takes a script's bare name to include its extensions, such as punctuation.
 */
#define SCRIPT_PREFIX (PCRE2_MAJOR > 10 || PCRE2_MINOR >= 40 ? "sc:" : "")

/* Each of these translates the construct at `at` and returns its length, or 0 to refuse it. */

/* \p{..} or \P{..}, of a general category or of an East Asian script. */
static size_t translate_property(buffer *out, const char *at) {
    static const char *const scripts[] = {"Han}", "Hangul}", "Hiragana}", "Katakana}"};
    size_t letters = strspn(at + 3, LETTERS);
    if (letters <= 2)
        return at[3 + letters] == '}' ? copy(out, at, letters + 4) : 0;
    for (size_t i = 0; i < COUNT_OF(scripts); i++)
        if (starts_with(at + 3, scripts[i])) {
            buffer_format(out, "%.3s%s%s", at, SCRIPT_PREFIX, scripts[i]);
            return letters + 4;
        }
    return 0;
}

static bool is_property(const char *at) {
    return starts_with(at, "\\p{") || starts_with(at, "\\P{");
}

static size_t translate_escape(buffer *out, const char *at, bool in_class) {
    if (at[1] == 's' || at[1] == 'S') {
        const char *in = at[1] == 's' ? SPACES : NOT_SPACES;
        const char *alone = at[1] == 's' ? "[" SPACES "]" : "[^" SPACES "]";
        buffer_append_text(out, in_class ? in : alone);
        return 2;
    }
    if (at[1] == 'u' && strspn(at + 2, HEX_DIGITS) >= 4) {
        buffer_format(out, "\\x{%.4s}", at + 2);
        return 6;
    }
    if (starts_with(at, "\\x{")) {
        size_t digits = strspn(at + 3, HEX_DIGITS);
        return at[3 + digits] == '}' ? copy(out, at, digits + 4) : 0;
    }
    if (at[1] == 'x') /* from \x80 on, Oniguruma means a byte and PCRE2 a character */
        return is_one_of(at[2], "01234567") && is_one_of(at[3], HEX_DIGITS) ? copy(out, at, 4) : 0;
    if (is_property(at))
        return translate_property(out, at);
    if (is_one_of(at[1], LETTERS DIGITS) && !is_one_of(at[1], "dDfnrtAz"))
        return 0;
    return copy(out, at, at[1] ? 2 : 1);
}

static size_t translate_group(buffer *out, const char *at) {
    static const char *const openings[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    for (size_t i = 0; i < COUNT_OF(openings); i++)
        if (starts_with(at, openings[i]))
            return copy(out, at, strlen(openings[i]));
    return is_one_of(at[1], "?*") ? 0 : copy(out, at, 1);
}

/* To Oniguruma, {,n} is a count, and {n,m}+ and {n}? are two repetitions each. */
static size_t translate_count(buffer *out, const char *at) {
    size_t inside = strspn(at + 1, DIGITS ",");
    if (inside == 0 || at[1 + inside] != '}')
        return copy(out, at, 1);
    bool exact = strspn(at + 1, DIGITS) == inside;
    char after = at[inside + 2];
    return at[1] == ',' || after == '+' || (exact && after == '?') ? 0 : copy(out, at, inside + 2);
}

/* Unicode's general categories, of which each character is in exactly one. */
static const struct category_group {
    char major;
    const char *minors;
} category_groups[] = {{'C', "cfnos"},   {'L', "lmotu"}, {'M', "cen"}, {'N', "dlo"},
                       {'P', "cdefios"}, {'S', "ckmo"},  {'Z', "lps"}};

/* Adds the \p{X} or \p{Xx} at `at` to `listed`, which has a bit for each minor of each group. */
static size_t read_category(const char *at, unsigned *listed) {
    for (size_t i = 0; starts_with(at, "\\p{") && i < COUNT_OF(category_groups); i++) {
        const char *minors = category_groups[i].minors;
        if (at[3] != category_groups[i].major)
            continue;
        if (at[4] == '}') {
            listed[i] = ~0U;
            return 5;
        }
        if (is_one_of(at[4], minors) && at[5] == '}') {
            listed[i] |= 1U << (strchr(minors, at[4]) - minors);
            return 6;
        }
    }
    return 0;
}

/* These two write the items of a class that has all that an operand of && has not. */

static size_t complement_categories(buffer *out, const char *at) {
    unsigned listed[COUNT_OF(category_groups)] = {0};
    size_t length = 0;
    for (size_t taken; (taken = read_category(at + length, listed)) > 0;)
        length += taken;
    for (size_t i = 0; i < COUNT_OF(category_groups); i++) {
        struct category_group group = category_groups[i];
        if (listed[i] == 0)
            buffer_format(out, "\\p{%c}", group.major);
        for (size_t minor = 0; listed[i] != 0 && group.minors[minor]; minor++)
            if (!(listed[i] >> minor & 1))
                buffer_format(out, "\\p{%c%c}", group.major, group.minors[minor]);
    }
    return length;
}

static size_t complement_negated_class(buffer *out, const char *at) {
    size_t length = strlen("[^"), taken = 0;
    while (is_property(at + length) && (taken = translate_property(out, at + length)) > 0)
        length += taken;
    return taken > 0 && at[length] == ']' ? length + 1 : 0;
}

/* PCRE2 has no [A&&B], so it becomes [^ not-A not-B]. A lookahead would do too, but repeating a
 * group takes memory for each character of a word, and repeating a class takes none. */
static size_t translate_intersection(buffer *out, const char *at) {
    bool negated = at[1] == '^';
    size_t before = out->length, length = 1 + negated, operands = 0;
    buffer_append_text(out, negated ? "[" : "[^");
    size_t items = out->length;
    for (;; length += strlen("&&")) {
        size_t taken = starts_with(at + length, "[^") ? complement_negated_class(out, at + length)
                                                      : complement_categories(out, at + length);
        length += taken;
        operands = taken > 0 ? operands + 1 : 0;
        if (taken == 0 || !starts_with(at + length, "&&"))
            break;
    }
    if (operands > 1 && at[length] == ']' && out->length > items)
        return length + copy(out, "]", 1);
    buffer_truncate(out, before);
    return 0;
}

static size_t translate_next(buffer *out, const char *at, bool *in_class) {
    if (*at == '\\')
        return translate_escape(out, at, *in_class);
    if (*in_class) {
        *in_class = *at != ']';
        /* Oniguruma nests and intersects classes in more ways than are translated. */
        return *at == '[' || starts_with(at, "&&") ? 0 : copy(out, at, 1);
    }
    if (*at == '[') {
        size_t intersection = translate_intersection(out, at);
        if (intersection > 0)
            return intersection;
        *in_class = true;
        size_t opening = at[1] == '^' ? 2 : 1;
        return copy(out, at, opening + (at[opening] == ']'));
    }
    if (*at == '(')
        return translate_group(out, at);
    return *at == '{' ? translate_count(out, at) : copy(out, at, 1);
}

/* ---- Compiling ----------------------------------------------------------------------------- */

static pcre2_code *compile(json_reader *reader, span source, uint32_t options) {
    if (reader->status != BERTH_OK)
        return NULL;
    int problem = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *pattern = pcre2_compile((PCRE2_SPTR)source.data, source.length, options | PCRE2_UTF,
                                        &problem, &offset, NULL);
    if (!pattern) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(problem, reason, sizeof reason);
        reader_fail(reader, problem == PCRE2_ERROR_HEAP_FAILED ? BERTH_NO_MEMORY : BERTH_INVALID,
                    "pattern does not compile: %s", (const char *)reason);
        return NULL;
    }
    /* Where there is no JIT this fails, and the interpreter gives the same matches. */
    pcre2_jit_compile(pattern, PCRE2_JIT_COMPLETE);
    return pattern;
}

pcre2_code *pattern_compile_literal(json_reader *reader, span text) {
    return compile(reader, text, PCRE2_LITERAL);
}

pcre2_code *pattern_compile(json_reader *reader, span expression) {
    /* The copy ends in a NUL, which stops the translators' looking ahead. */
    buffer source = {0}, translated = {0};
    buffer_append(&source, expression.data, expression.length);
    buffer_append_text(&translated, "(*LF)");
    bool in_class = false;
    for (size_t at = 0, taken = 1; at < source.length && taken > 0; at += taken) {
        taken = translate_next(&translated, source.data + at, &in_class);
        if (taken == 0)
            reader_fail(reader, BERTH_UNSUPPORTED,
                        "pattern has syntax that Berth does not run at offset %zu: %.16s", at,
                        source.data + at);
    }
    if (source.failed || translated.failed)
        reader_fail(reader, BERTH_NO_MEMORY, "out of memory for a pattern");
    pcre2_code *pattern = compile(reader, span_of(&translated), PCRE2_UCP | PCRE2_MULTILINE);
    buffer_free(&source);
    buffer_free(&translated);
    return pattern;
}

/* ---- Matching ------------------------------------------------------------------------------ */

/* One search may walk back over the whole text a few times. Only a runaway pattern needs more. */
enum {
    STEPS_AT_LEAST = 1000000,
    STEPS_PER_BYTE = 32,
    FIRST_HEAP_KIB = 64,
    HEAP_LIMIT_KIB = 256 * 1024
};

void pattern_matcher_free(pattern_matcher *matcher) {
    pcre2_match_data_free(matcher->match);
    pcre2_match_context_free(matcher->limits);
    *matcher = (pattern_matcher){0};
}

static berth_status prepare(pattern_matcher *matcher, size_t length, berth_error *error) {
    if (!matcher->match)
        matcher->match = pcre2_match_data_create(1, NULL);
    if (!matcher->limits)
        matcher->limits = pcre2_match_context_create(NULL);
    if (!matcher->match || !matcher->limits)
        return fail_memory(error, "matching a pattern");
    size_t steps = size_add(STEPS_AT_LEAST, size_multiply(length, STEPS_PER_BYTE));
    pcre2_set_match_limit(matcher->limits, (uint32_t)size_min(steps, UINT32_MAX));
    pcre2_set_heap_limit(matcher->limits,
                         (uint32_t)size_max(matcher->charged / KIB, FIRST_HEAP_KIB));
    return BERTH_OK;
}

/* Finds the first match at or after `from`. Without one, `found[0]` is SIZE_MAX. */
static berth_status search(const pattern_scan *scan, size_t from, pattern_matcher *matcher,
                           size_t found[2], berth_error *error) {
    TRY(prepare(matcher, scan->text.length, error));
    /* The text is known to be valid; checking the rest of it on every call would be quadratic. */
    uint32_t options = PCRE2_NO_UTF_CHECK;
    PCRE2_SPTR text = (PCRE2_SPTR)scan->text.data;
    int result = pcre2_match(scan->pattern, text, scan->text.length, from, options, matcher->match,
                             matcher->limits);
    /* The interpreter backtracks on the heap instead, and gets more each time that it runs out. */
    while (result == PCRE2_ERROR_JIT_STACKLIMIT ||
           (result == PCRE2_ERROR_HEAPLIMIT && matcher->charged < HEAP_LIMIT_KIB * KIB)) {
        if (result == PCRE2_ERROR_HEAPLIMIT)
            TRY(meter_raise(matcher->meter, &matcher->charged,
                            4 * size_max(matcher->charged, FIRST_HEAP_KIB * KIB), error));
        TRY(prepare(matcher, scan->text.length, error));
        result = pcre2_match(scan->pattern, text, scan->text.length, from, options | PCRE2_NO_JIT,
                             matcher->match, matcher->limits);
    }
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(result, reason, sizeof reason);
        return fail(error, result == PCRE2_ERROR_NOMEMORY ? BERTH_NO_MEMORY : BERTH_INVALID,
                    "a pattern in tokenizer.json gave up on this text: %s", (const char *)reason);
    }
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(matcher->match);
    found[0] = result < 0 ? SIZE_MAX : bounds[0];
    found[1] = result < 0 ? SIZE_MAX : bounds[1];
    return BERTH_OK;
}

berth_status pattern_scan_next(pattern_scan *scan, pattern_matcher *matcher, berth_error *error) {
    size_t at = scan->start = scan->end;
    size_t found[2] = {SIZE_MAX, SIZE_MAX};
    if (scan->match_waits) {
        found[0] = at;
        found[1] = scan->match_end;
    } else if (at < scan->text.length) {
        TRY(search(scan, at, matcher, found, error));
        /* An empty match right after another match does not count, or the scan would never end. */
        if (scan->is_match && found[1] == at)
            TRY(search(scan, at + unicode_width((uint8_t)scan->text.data[at]), matcher, found,
                       error));
    }
    scan->is_match = found[0] == at;
    scan->match_waits = !scan->is_match && found[0] != SIZE_MAX;
    scan->match_end = found[1];
    scan->end = scan->is_match ? found[1] : size_min(found[0], scan->text.length);
    scan->finished = !scan->is_match && at == scan->text.length;
    return BERTH_OK;
}
