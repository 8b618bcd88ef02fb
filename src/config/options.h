/* The one list of engine options. It gives berth_options its ranges and defaults, the command line
 * its engine flags and their help, and Python its keywords (both through api/args.c).
 * A new option is a field of berth_options and a row of options.c. Another engine's is a row of
 * foreign_options.c alone. */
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
    OPTION_JSON,       /* a string with a JSON object, into which each value is merged */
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
    bool inverted;  /* a switch that turns its field off */
    bool is_list;   /* another engine's, which takes several words */
    bool has_units; /* a size that may be written as vLLM allows: 32k is 32,000, and 32K 32,768 */
    bool is_capped; /* an upper limit, which a value above `most` sets to `most` */
    /* Of an object or a choice, to which other engines give more keys or words than Berth has. Such
     * a key is ignored. Such a word stands for the first, and `advice` is its note. */
    bool is_open;

    double least, most; /* `least` binds only a value given by name, since a field may be 0 */
    double fallback;    /* for a field that the caller and the back end have left at 0 */

    const struct synonym {
        const char *words, *meaning;
    } * synonyms; /* of values, such as "a|b" for "c"; a zeroed one ends them */
    const char *same_as[2];
    const char *harmless; /* values such as "a|b" that ask for nothing but the default */
    const char *advice;   /* why a value is refused, and Berth's way; or an ignored option's note */
} option;

extern const char other_speculation[]; /* a note that both tables have */
extern const option foreign_options[];
extern const size_t foreign_option_count;

/* Berth's own options, and then the foreign ones. */
size_t option_count(void);
const option *option_at(size_t index);

/* Takes `length` bytes of a flag or a keyword: "--max-num-seqs" or "max_num_seqs". */
bool option_find(const char *name, size_t length, size_t *index);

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
