/* config.json, generation_config.json and Ascend's description. A model that can be described must
 * also open and generate, if it is small. */
#include <math.h>

#include "base/sizes.h"
#include "fuzz.h"

static void generate(const berth_options *options) {
    berth_engine *engine = NULL;
    berth_request *request = NULL;
    berth_error error;
    REQUIRE(berth_open(options, &engine, &error) == BERTH_OK);
    berth_sampling sampling = {
        .size = sizeof sampling, .max_tokens = 2, .temperature = 1, .has_seed = true};
    if (accepted(berth_submit(engine, (int32_t[3]){0}, 3, &sampling, &request, &error), &error)) {
        REQUIRE(berth_request_wait(request, INFINITY));
        berth_request_close(request);
    }
    berth_close(engine);
}

bool try_input(piece input) {
    put_file("config.json", next_part(&input));
    put_file("generation_config.json", next_part(&input));
    put_file("quant_model_description.json", input);
    berth_options options = small_options();
    berth_info info = {.size = sizeof info};
    berth_error error;
    if (!accepted(berth_inspect(&options, &info, &error), &error))
        return false;
    REQUIRE(info.active_parameters <= info.parameters && info.parameters / 2 <= info.weights_bytes);
    if (info.weights_bytes < MIB && info.kv_bytes < 4 * MIB && info.scratch_bytes < 64 * MIB)
        generate(&options);
    return true;
}
