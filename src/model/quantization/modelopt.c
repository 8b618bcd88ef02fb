/* NVIDIA's ModelOpt: NVFP4 and FP8, for all the layers or module by module. Its settings are in
 * hf_quant_config.json, or under other keys in config.json. */
#include "model/quantization/reading.h"

static uint8_t read_algorithm(quant_reader *self, json_object *settings) {
    static const char key[] = "quant_algo";
    const stored_format *fp8 = format_at(FORMAT_MODELOPT_FP8);
    if (says(self, settings, key, "FP8"))
        return add_scheme(self, (scheme){.format = fp8});
    if (says(self, settings, key, "FP8_PER_CHANNEL_PER_TOKEN"))
        return add_scheme(self, (scheme){fp8, .group_rows = 1});
    if (says(self, settings, key, "FP8_PB_WO"))
        return add_scheme(self, (scheme){fp8, .group = 128, .group_rows = 128});
    if (!says(self, settings, key, "NVFP4") && !says(self, settings, key, "W4A16_NVFP4"))
        refuse(self,
               "modelopt's quant_algo is \"%.100s\", but only NVFP4, W4A16_NVFP4, FP8, "
               "FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO and MIXED_PRECISION are supported",
               text_of(self, settings, key, ""));
    return add_scheme(self, read_fp4(self, settings, FORMAT_MODELOPT_NVFP4));
}

void read_modelopt(quant_reader *self, json_object *settings) {
    json_object *inner = reader_object(&self->reader, settings, "quantization");
    settings = inner ? inner : settings;
    self->result->has_kv_scales =
        is_set(settings, "kv_cache_quant_algo") || is_set(settings, "kv_cache_scheme");
    if (says(self, settings, "quant_algo", "MIXED_PRECISION")) {
        reader_require(&self->reader, settings, "quantized_layers");
        json_object *layers = reader_object(&self->reader, settings, "quantized_layers");
        if (!layers)
            return;
        json_object_iter layer;
        json_object_object_foreachC(layers, layer) {
            modules_mark(&self->modules, PATTERN_PIECE, layer.key, read_algorithm(self, layer.val));
        }
    } else {
        modules_mark(&self->modules, PATTERN_LAYERS, "", read_algorithm(self, settings));
    }
    mark_exceptions(self, settings, either_key(settings, "exclude_modules", "ignore"));
}
