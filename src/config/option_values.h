/* Reads the text of an option's value, in the forms that vLLM takes. `name` is for messages. */
#ifndef BERTH_CONFIG_OPTION_VALUES_H
#define BERTH_CONFIG_OPTION_VALUES_H

#include "config/options.h"

/* What `text` is a synonym of, or else `text`. */
const char *option_meaning(const option *row, const char *text);

/* True for what scripts pass to leave another engine's option off. */
bool option_asks_for_nothing(const option *row, const char *text);

berth_status option_read_size(const option *row, const char *name, const char *text, size_t *size,
                              berth_error *error);

/* For the keys "a.b", gives {"a": {"b": TEXT}}, with TEXT as a string unless it is JSON. The caller
 * frees `*nested`. */
berth_status option_nest(const char *keys, const char *text, char **nested, berth_error *error);

/* Merges the object in `text` into that in `earlier`, which may be NULL. The caller frees
 * `*merged`. */
berth_status option_merge(const char *name, const char *earlier, const char *text, char **merged,
                          berth_error *error);

#endif
