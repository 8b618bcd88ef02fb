/* The one table of engine options. It gives berth_options its ranges and defaults, the command line
 * its engine flags and their help, and Python its keywords (both through api/args.c).
 * A new option is a field of berth_options and a row; another spelling is a row alone. */
#ifndef BERTH_CONFIG_OPTIONS_H
#define BERTH_CONFIG_OPTIONS_H

#include "berth.h"

typedef enum option_kind {
    OPTION_SWITCH,     /* a bool */
    OPTION_SIZE,       /* a size_t */
    OPTION_REAL,       /* a double */
    OPTION_CHOICE,     /* an enum or a bool: the word's position in a `value` such as "a|b|c" */
    OPTION_TEXT,       /* a string */
    OPTION_TEXTS,      /* an array of strings, with its count in the next field */
    OPTION_OBJECT,     /* JSON, each of whose keys is the option "NAME.KEY" */
    OPTION_ALIAS,      /* passes its value on to the options in `same_as` */
    OPTION_IGNORED,    /* another engine's, which asks for nothing that Berth does not do anyway */
    OPTION_UNSUPPORTED /* another engine's, which is refused unless it is off, empty or `harmless`
                        */
} option_kind;

typedef struct option {
    const char *name; /* as a flag */
    option_kind kind;
    berth_option_scope scope;
    const char *value, *help, *default_text; /* as in berth_option */

    const char *field; /* of berth_options; NULL if api/args.c acts on the option itself */
    size_t offset, bytes;
    bool inverted; /* a switch that turns its field off */

    double least, most; /* `least` binds only a value given by name, since a field may be 0 */
    double fallback;    /* for a field that the caller and the back end have left at 0 */

    const struct synonym {
        const char *word, *meaning;
    } * synonyms; /* of choices; a NULL word ends them */
    const char *same_as[2];
    const char *harmless, *advice; /* values such as "a|b"; and what to do in place of others */
} option;

extern const option option_table[];
extern const size_t option_count;

/* Takes a flag or a keyword: "--max-num-seqs" or "max_num_seqs". NULL if there is none. */
const option *option_find(const char *name);

/* Refuses options that are wrong whatever the device and the model. */
berth_status options_check(const berth_options *options, berth_error *error);

/* Has `peers` count the ranks that the options ask for in this process, as yet with no exchange.
 * `local` gets how many of them are in this process. */
berth_status options_count_ranks(const berth_options *options, berth_ranks *peers, size_t *local,
                                 berth_error *error);

/* Gives its default to each field that the back end left at zero, but for the two that follow from
 * the model: max_total_tokens and max_model_len. */
berth_status options_fill_defaults(berth_options *options, const berth_ranks *peers,
                                   berth_error *error);

#endif
