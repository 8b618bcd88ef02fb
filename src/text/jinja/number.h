/* Numbers as Python reads and writes them, whatever the process's locale is. */
#ifndef BERTH_TEXT_JINJA_NUMBER_H
#define BERTH_TEXT_JINJA_NUMBER_H

#include "text/jinja/text.h"

/* The length of the digits in that base at the start of `text`, with single underscores between. */
size_t jinja_digits_length(jinja_span text, int base);

/* False unless all of `text` is one number, which may have a sign. */
bool jinja_parse_integer(jinja_context *context, jinja_span text, int base, int64_t *integer);
bool jinja_parse_real(jinja_context *context, jinja_span text, double *real);

void jinja_write_integer(jinja_context *context, jinja_writer *writer, int64_t integer);

/* Writes the fewest digits that read back as the same number. */
void jinja_write_real(jinja_context *context, jinja_writer *writer, double real);

/* Python's integers have no bound. */
_Noreturn void jinja_refuse_overflow(jinja_context *context);

#endif
