#include "config/model_info.h"

#include "base/floats.h"

/* The values in the largest tensor of each sort so far, whose format stands for the model's. */
typedef struct largest_tensors {
    size_t codes, floats;
} largest_tensors;

/* The head, and the last layer's MLP or experts, run only for rows whose logits are wanted. */
static bool runs_only_for_logits(const model_config *model, tensor_key key) {
    const tensor_entry *entry = &model->tensors.entries[key.tensor];
    const layer_part *part = model->family->parts[entry->part].part;
    return part->stage == AFTER_LAYERS ||
           (key.layer + 1 == model->layers && part->is_feed_forward &&
            entry->spec->type != TYPE_STEERING_MATRIX);
}

static void count_tensor(const layout *weights, tensor_key key, largest_tensors *largest,
                         berth_info *info) {
    const model_config *model = weights->config;
    const tensor_place *place = layout_find(weights, key);
    bool is_head = key.tensor == model->tensors.head;
    bool is_embedding = key.tensor == model->tensors.embedding;
    size_t values = place->rows * place->columns;
    size_t stored = size_multiply(values, place->spec->per_expert ? model->experts : 1);
    size_t used = size_multiply(values, place->spec->per_expert ? model->per_token : 1);
    if (!is_head || !weights->tied) {
        info->parameters = size_add(info->parameters, stored);
        info->active_parameters = size_add(info->active_parameters, used);
    }
    if (place->format.codes && stored > largest->codes && !is_embedding && !is_head) {
        largest->codes = stored;
        info->quantization = place_format_name(place);
    }
    if (!place->format.codes && stored > largest->floats) {
        largest->floats = stored;
        info->dtype = place->format.dtype;
    }
    if (is_embedding || place->is_vector)
        return;
    info->decode_bytes +=
        place->format.codes ? used / values * place->bytes : used * dtype_size(place->format.dtype);
    *(runs_only_for_logits(model, key) ? &info->logits_flops : &info->token_flops) += 2 * used;
}

void describe_model(const layout *weights, berth_info *info) {
    const model_config *model = weights->config;
    info->family = model->family->model_type;
    info->quantization = "none";
    info->stored_dtype = weights->rounded_from;
    info->vocabulary = model->vocabulary;
    info->hidden_size = model->hidden;
    info->layers = model->layers;
    info->experts = model->experts;
    info->experts_per_token = model->per_token;
    info->expert_slots = weights->slots;
    info->weights_bytes = weights->bytes;
    info->trained_model_len = model->positions;
    info->position_flops = model->attending.flops;
    info->position_bytes = model->attending.cached_values * dtype_size(info->kv_dtype);
    info->reach = model->reach;
    info->reach_flops = model->reaching.flops;
    info->reach_bytes = model->reaching.cached_values * dtype_size(info->kv_dtype);
    info->token_flops = model->recurrence_flops;
    info->temperature = model->suggested.temperature;
    info->top_p = model->suggested.top_p;
    info->min_p = model->suggested.min_p;
    info->repetition_penalty = model->suggested.repetition_penalty;
    info->top_k = model->suggested.top_k;
    info->suggests_greedy = model->suggested.is_greedy;
    info->presence_penalty = model->suggested.presence_penalty;
    info->frequency_penalty = model->suggested.frequency_penalty;
    info->max_new_tokens = model->suggested.max_new_tokens;
    largest_tensors largest = {0};
    for (tensor_key key = {0}; key.layer < model->layers; key.layer++) {
        info->has_experts[key.layer] = model->has_experts[key.layer];
        info->expert_bytes = size_max(info->expert_bytes, weights->layers[key.layer].block_bytes);
        for (key.tensor = 0; key.tensor < model->tensors.count; key.tensor++)
            if (layout_find(weights, key))
                count_tensor(weights, key, &largest, info);
    }
}
