/* quant_method "fp8": scales for blocks, as DeepSeek, GLM, MiniMax and Qwen publish. */
#include "model/quantization/reading.h"

void read_fp8(quant_reader *self, json_object *settings) {
    scheme chosen = {.format = format_at(FORMAT_FP8_BLOCK)};
    if (!says(self, settings, "fmt", "float8_e4m3fn"))
        allow_only(self, settings, "fmt", "e4m3");
    if (!says(self, settings, "scale_fmt", "float"))
        allow_only(self, settings, "scale_fmt", "ue8m0");
    allow_only(self, settings, "expert_dtype", "fp8");
    refuse_if_set(self, settings, "kv_cache_scheme");
    read_block(self, settings, "weight_block_size", &chosen);
    modules_mark(&self->modules, PATTERN_LAYERS, "", add_scheme(self, chosen));
    mark_exceptions(self, settings,
                    either_key(settings, "modules_to_not_convert", "ignored_layers"));
}
