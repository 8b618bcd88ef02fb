/* What the commands print. Results go to stdout, and everything else to stderr. */
#ifndef BERTH_COMMON_OUTPUT_H
#define BERTH_COMMON_OUTPUT_H

#include <stdio.h>

#include "base/json.h"
#include "berth.h"

/* Prints the line "berth: MESSAGE" on stderr, without any control character in it. */
__attribute__((format(printf, 1, 2))) void notice(const char *format, ...);

/* Fails if anything that was printed on stdout has been lost. */
berth_status output_flush(berth_error *error);

/* Prints whole UTF-8 characters that a model wrote. A terminal gets no control character but
 * newline and tab, so that a model can't send it commands; a pipe gets every byte. */
void output_model_text(FILE *stream, const char *text, size_t length);

/* Returned by value, so that a call can be an argument of printf. */
typedef struct phrase {
    char text[32];
} phrase;

phrase in_bytes(size_t bytes);     /* "2.49 GiB" */
phrase in_seconds(double seconds); /* "12.3 ms" */
phrase in_words(size_t count);     /* "1.33 billion" */
phrase in_hexadecimal(uint64_t hash);

/* These build the reply of --json. Each adds a member to an object, or with a NULL key an element
 * to a list. Each does nothing to a NULL parent, which is how a command runs without --json. */
json_object *put_object(json_object *parent, const char *key);
json_object *put_list(json_object *parent, const char *key);
void put_text(json_object *parent, const char *key, const char *text); /* NULL is null */
void put_size(json_object *parent, const char *key, size_t value);
void put_real(json_object *parent, const char *key, double value); /* null unless finite */
void put_boolean(json_object *parent, const char *key, bool value);

/* Starts a reply about `model` if one is `wanted`, and otherwise gives NULL. The caller releases it
 * with json_object_put. */
berth_status reply_start(bool wanted, const char *model, json_object **reply, berth_error *error);
berth_status reply_print(json_object *reply, berth_error *error);

#endif
