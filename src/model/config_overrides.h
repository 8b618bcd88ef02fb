/* What a launch changes in a model's files: vLLM's hf_overrides and override_generation_config. */
#ifndef BERTH_MODEL_CONFIG_OVERRIDES_H
#define BERTH_MODEL_CONFIG_OVERRIDES_H

#include "base/json.h"
#include "model/model_config.h"

/* Changes the tree of a config.json. `text` is a JSON object. */
berth_status config_override(json_object *config, const char *text, berth_error *error);

/* `text` is a JSON object. A key that would have no effect is refused. */
berth_status suggestions_override(suggested_sampling *suggested, const char *text,
                                  berth_error *error);

#endif
