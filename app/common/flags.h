/* Command-line flags as rows of tables. The same rows parse the arguments and print the help. */
#ifndef BERTH_COMMON_FLAGS_H
#define BERTH_COMMON_FLAGS_H

#include "base/parse.h"

typedef struct flag flag;

/* Stores the value `text` in `field`, which may keep the pointer. A switch gets NULL. */
typedef berth_status flag_parser(const flag *self, const char *text, void *field,
                                 berth_error *error);

struct flag {
    const char *name;  /* with its dashes; a zeroed row ends a table */
    const char *alias; /* another spelling, or NULL */
    const char *value; /* what the help calls its value; NULL for a switch */
    flag_parser *parse;
    size_t offset;            /* of its field, from the start of its group */
    double least, most;       /* for numbers */
    const char *help;         /* without one, the flag is taken but not listed */
    const char *default_text; /* printed after the help, or NULL */
    bool many; /* as in vLLM, it takes every word up to the next flag; `parse` gets each in turn */
    bool yields_to_operand; /* `many` holds only after the operand, so "--flag A MODEL" works */
    bool is_operand;        /* another way to give the operand; it needs no `parse` */
    /* `parse` also takes vLLM's "--no-NAME" for a switch, and "--NAME.KEY" for a JSON value. It
     * then gets a copy of the row with that name. */
    bool has_forms;
    /* Refuses a field that does not go with the operand, once all words are read. May be NULL. */
    berth_status (*check)(const void *field, const char *operand, berth_error *error);

    /* A row with this stands for flags that the library lists. It completes a copy of the row as
     * the flag numbered `index`, and is false past the last. A name of "" is skipped. */
    bool (*generate)(size_t index, flag *made);
    void (*release)(void *field); /* frees what `parse` has allocated, if anything */
};

/* A table, and where its fields begin in a command's settings. Commands share tables this way. */
typedef struct flag_group {
    const char *title; /* NULL ends a list of groups */
    const flag *flags;
    size_t offset;
} flag_group;

flag_parser parse_switch;  /* bool */
flag_parser parse_text;    /* const char * */
flag_parser parse_size;    /* size_t */
flag_parser parse_real;    /* double */
flag_parser parse_keyword; /* an int or an enum: the index of the word in a `value` like "a|b|c" */

typedef struct arguments {
    const char *operand; /* the one word that is not a flag, or NULL */
    bool wants_help;     /* parsing stopped at --help */
} arguments;

/* Parses NULL-terminated `words`, as "--flag value" or "--flag=value". "--" ends the flags.
 * It reads on after a problem: the last is left in `error`, and those before it go to stderr. */
berth_status flags_parse(const flag_group *groups, char **words, void *settings, arguments *found,
                         berth_error *error);

/* Call it once the settings are no longer needed, whether or not they were parsed. */
void flags_release(const flag_group *groups, void *settings);

void flags_print_help(const flag_group *groups);

#endif
