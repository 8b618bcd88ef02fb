/* The engine flags, and the way from them and a MODEL to a running engine. */
#ifndef BERTH_CLI_LAUNCH_H
#define BERTH_CLI_LAUNCH_H

#include <limits.h>

#include "app/common/flags.h"
#include "app/hub/hub.h"
#include "base/json.h"

/* The caches of the commands that measure memory: small ones can't hide a second copy. */
enum { MEASURING_KV_TOKENS = 4096, MEASURING_STATES = 16 };

/* A zeroed struct holds the library's defaults, and a command may put its own in `options`. */
typedef struct launch {
    berth_options options;
    berth_args *args; /* fills in `options`; flags_release closes it */
    const char *revision, *tokenizer;
    char folder[PATH_MAX];
} launch;

/* The flags that fill a `launch`. Nearly all are rows of the library's src/config/options.c. */
extern const flag engine_flags[];

/* For a row that stands for the options which only a server offers. Its field is the `launch`. */
bool generate_serving_flag(size_t index, flag *made);

/* Finds or downloads `files` of the model, but never weights that would not be read, and completes
 * `options`, which from then on point into `self`. They get mpirun's ranks, unless they have some.
 */
berth_status launch_resolve(launch *self, const char *model, hub_files files, berth_error *error);

/* Opens the engine, and says so on stderr if the longest sequence was lowered to fit. */
berth_status launch_open(const launch *self, berth_engine **engine, berth_info *info,
                         berth_error *error);

/* Says what is running: in `reply`, or without one as a line on stdout. */
void launch_describe(const launch *self, const berth_info *info, json_object *reply);

/* Says on stderr which default sampling is not vLLM's, if any. */
void launch_announce_sampling(const launch *self, const berth_info *info);

bool is_quantized(const berth_info *info);

/* Their quantization if they have one, or else their dtype. */
const char *weights_format(const berth_info *info);

#endif
