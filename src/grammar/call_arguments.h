/* A tool's arguments as a format of tag.h, in each of the syntaxes of text/markup.h. */
#ifndef BERTH_GRAMMAR_CALL_ARGUMENTS_H
#define BERTH_GRAMMAR_CALL_ARGUMENTS_H

#include "grammar/tag.h"

/* Writes one format: an object with its braces, the tagged values, or what Python's brackets hold.
 * The parser reads whatever it allows as arguments that fit the function's `parameters`. If that
 * can't be had, a strict function is refused, and any other gets any arguments. */
berth_status tag_write_arguments(buffer *out, const call_markup *row, json_object *function,
                                 schema_work *work, berth_error *error);

#endif
