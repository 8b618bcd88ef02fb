/* A schema's `pattern` describes a string's value, but a grammar describes its JSON text. */
#ifndef BERTH_GRAMMAR_PATTERN_H
#define BERTH_GRAMMAR_PATTERN_H

#include "base/buffer.h"

/* Writes a regex that matches a whole text only if `pattern` finds a match in it, and that takes no
 * character which JSON would have to escape. Gives NULL, or what in the pattern prevents that. */
const char *pattern_rewrite(const char *pattern, buffer *out);

#endif
