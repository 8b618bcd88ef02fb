/* Reads a model's config.json, with the help of its family's parts. */
#ifndef BERTH_MODEL_CONFIG_H
#define BERTH_MODEL_CONFIG_H

#include "model/model_config.h"

/* Refuses, by its key, anything that would make Berth compute something else than the model. Free
 * the config even if this fails. */
berth_status config_read(const berth_options *options, model_config *config, berth_error *error);
void config_free(model_config *config);

/* Refuses a folder whose config.json, if it has one, computes something else from its weights,
 * or whose codes mean something else than the running model's. Says whether it has a quantization
 * config. */
berth_status config_check_same(const char *folder, const model_config *running, bool *quantized,
                               berth_error *error);

/* Ignores a token that is already there, or that the model can't produce. */
void config_add_end_token(model_config *config, int64_t token);

#endif
