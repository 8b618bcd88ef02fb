/* The names of a model's files: what the library opens, and so what a download must fetch. Of the
 * weights, and of the settings of quantization, the first that is there counts. */
#ifndef BERTH_CHECKPOINT_MODEL_FILES_H
#define BERTH_CHECKPOINT_MODEL_FILES_H

#include "berth.h"

/* Downloads go in this order, after the quantization files. So if a snapshot has the usual file of
 * a kind, an offline run knows that the optional ones before it were fetched, or don't exist. */
static const berth_model_file side_files[] = {
    {.name = "config.json", .kind = BERTH_FILE_CONFIG, .is_usual = true},
    {.name = "generation_config.json", .kind = BERTH_FILE_TEXT},
    {.name = "chat_template.jinja", .kind = BERTH_FILE_TEXT},
    {.name = "chat_template.json", .kind = BERTH_FILE_TEXT},
    {.name = "additional_chat_templates/", .kind = BERTH_FILE_TEXT},
    {.name = "special_tokens_map.json", .kind = BERTH_FILE_TEXT},
    {.name = "tokenizer_config.json", .kind = BERTH_FILE_TEXT},
    {.name = "tiktoken.model", .kind = BERTH_FILE_TEXT},
    {.name = "tokenizer.json", .kind = BERTH_FILE_TEXT, .is_usual = true}};

typedef struct weights_file {
    const char *name;
    bool is_index;
} weights_file;

/* All but the first two are Ascend's. */
static const weights_file weights_files[] = {
    {"model.safetensors", false},
    {"model.safetensors.index.json", true},
    {"quant_model_weights.safetensors", false},
    {"quant_model_weights.safetensors.index.json", true},
    {"quant_model_weight_w8a8.safetensors", false},
    {"quant_model_weight_w8a8.safetensors.index.json", true},
    {"quant_model_weight_w8a8_dynamic.safetensors", false},
    {"quant_model_weight_w8a8_dynamic.safetensors.index.json", true}};

typedef struct quantization_file {
    const char *name, *method;
    bool yields; /* config.json comes first, and so does the file's own quant_method */
} quantization_file;

static const quantization_file quantization_files[] = {
    {"hf_quant_config.json", "modelopt", false},
    {"quant_model_description.json", "ascend", false},
    {"quant_model_description_w8a8.json", "ascend", false},
    {"quant_model_description_w8a8_dynamic.json", "ascend", false},
    {"quantize_config.json", "gptq", true},
    {"quant_config.json", "awq", true}};

#endif
