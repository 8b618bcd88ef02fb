#include <ctype.h>
#include <string.h>

#include "base/random.h"
#include "base/sizes.h"
#include "fuzz.h"

/* clang-format off */
static const char *const awkward[] = {
    "", "0", "1", "-1", "2", "3", "8.0", "0.5", "1e-320", "1e39", "1e400", "NaN", "33", "1025",
    "65536", "2147483647", "4294967296", "9007199254740993", "9223372036854775807",
    "-9223372036854775808", "18446744073709551616", "null", "true", "false", "[]", "{}", "[[]]",
    "[null]", "\"\"", "\"x\"", "\\u0000", "\\ud800", "\\n", "\xf0\x9f\x8c\x8d", "\xff", "%s", "..",
    "*", "(", "\t"};
/* clang-format on */

static bool is_letter(char byte) {
    return isalnum((unsigned char)byte) || byte == '_' || byte == '.';
}

/* The run of letters at some place, or else the mark there; now and then with its quotes. */
static piece choose_word(const char *text, size_t length, uint64_t bits) {
    size_t start = (bits >> 2) % length, end = start + 1;
    if (is_letter(text[start])) {
        while (start > 0 && is_letter(text[start - 1]))
            start--;
        while (end < length && is_letter(text[end]))
            end++;
    }
    if (bits % 4 == 0 && start > 0 && end < length && text[start - 1] == '"' && text[end] == '"')
        start--, end++;
    return (piece){text + start, end - start};
}

size_t mutate_words(char *text, size_t length, size_t capacity, uint64_t seed) {
    if (length == 0)
        return 0;
    piece old = choose_word(text, length, random_at(seed, 0));
    /* Most of JSON is its keys and marks, but what matters more is its values. */
    for (size_t i = 1; i < 8 && seed % 4 != 0 && (!is_letter(*old.data) || old.length > 5); i++)
        old = choose_word(text, length, random_at(seed, i));
    uint64_t bits = random_at(seed, 8);
    piece word = bits % 2 ? piece_of(awkward[bits / 2 % COUNT_OF(awkward)])
                          : choose_word(text, length, bits / 2);
    char copy[256];
    if (word.length > sizeof copy || length - old.length + word.length > capacity)
        return length;
    memcpy(copy, word.data, word.length);
    size_t start = (size_t)(old.data - text);
    memmove(text + start + word.length, text + start + old.length, length - start - old.length);
    memcpy(text + start, copy, word.length);
    return length - old.length + word.length;
}
