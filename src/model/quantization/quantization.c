#include "model/quantization/quantization.h"

#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"
#include "checkpoint/model_files.h"
#include "model/quantization/reading.h"

static void read_by_method(quant_reader *self, json_object *settings, const char *method) {
    static const struct {
        const char *name;
        method_reader *read;
    } methods[] = {{"fp8", read_fp8},       {"compressed-tensors", read_compressed_tensors},
                   {"gptq", read_gptq},     {"awq", read_awq},
                   {"ascend", read_ascend}, {"modelopt", read_modelopt},
                   {"mxfp4", read_mxfp4}};
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (strcasecmp(method, methods[i].name) == 0) {
            methods[i].read(self, settings);
            return;
        }
    refuse(self,
           "quantization_config has quant_method \"%.100s\", but only fp8, compressed-tensors, "
           "gptq, awq, ascend, modelopt and mxfp4 are supported",
           method);
}

berth_status quantization_read(quantization *self, const char *folder, json_object *config,
                               const tensor_table *tensors, berth_dtype dtype, berth_error *error) {
    char path[PATH_MAX];
    quant_reader state = {
        .reader = {.source = path, .error = error}, .result = self, .dtype = dtype};
    TRY(path_join(path, folder, "config.json", error));
    json_object *settings = reader_object(
        &state.reader, config, either_key(config, "quantization_config", "compression_config"));
    TRY(state.reader.status);
    const char *method = NULL;
    json_object *side = NULL;
    for (size_t i = 0; i < COUNT_OF(quantization_files) && !side; i++) {
        const quantization_file *file = &quantization_files[i];
        if (settings && file->yields)
            continue;
        char side_path[PATH_MAX];
        TRY(path_join(side_path, folder, file->name, error));
        berth_status status = json_load_file(side_path, 128 * MIB, &side, error);
        if (status == BERTH_NOT_FOUND)
            continue;
        TRY(status);
        memcpy(path, side_path, sizeof path);
        settings = side;
        if (!file->yields || !json_member(side, "quant_method"))
            method = file->method;
    }
    if (settings) {
        modules_list(&state.modules, &state.reader, tensors, self->chosen);
        read_by_method(&state, settings,
                       method ? method : text_of(&state, settings, "quant_method", ""));
        modules_free(&state.modules);
    }
    json_object_put(side);
    return state.reader.status;
}

const scheme *quantization_expected(const quantization *self, tensor_key key) {
    uint8_t mark = self->chosen[key.layer][key.tensor];
    return mark ? &self->schemes[mark - 1] : NULL;
}

const scheme *quantization_possible(const quantization *self, tensor_key key) {
    uint8_t mark = self->chosen[key.layer][key.tensor];
    return self->count > 0 ? &self->schemes[mark ? mark - 1 : 0] : NULL;
}
