#include "weights/admission.h"

#include <stdio.h>

#include "base/error.h"
#include "base/floats.h"
#include "base/sizes.h"
#include "checkpoint/safetensors.h"

static berth_status fail_unknown(const layout *model, const char *name, berth_status status,
                                 berth_error *error) {
    return fail(error, status, "%.300s is not a tensor of this %s model", name,
                model->config->family->model_type);
}

berth_status find_tensor(const layout *model, const char *name, tensor_key *key,
                         berth_error *error) {
    if (tensor_find(&model->config->tensors, name, key))
        return BERTH_OK;
    return fail_unknown(model, name, BERTH_NOT_FOUND, error);
}

enum { SHAPE_TEXT_BYTES = 128 };

static const char *spell_shape(const size_t *shape, size_t rank, char text[SHAPE_TEXT_BYTES]) {
    char *end = stpcpy(text, "[");
    for (size_t i = 0; i < size_min(rank, MAX_RANK); i++)
        end += snprintf(end, 24, "%s%zu", i ? ", " : "", shape[i]);
    stpcpy(end, rank > MAX_RANK ? ", ...]" : "]");
    return text;
}

/* Savers differ on whether a scale for each row is [N] or [N, 1], and a lone one [1] or []. */
static bool same_but_for_ones(const tensor_source *source, const size_t *shape, size_t rank) {
    for (size_t i = 0, j = 0; source->rank <= MAX_RANK; i++, j++) {
        while (i < source->rank && source->shape[i] == 1)
            i++;
        while (j < rank && shape[j] == 1)
            j++;
        if (i == source->rank || j == rank)
            return i == source->rank && j == rank;
        if (source->shape[i] != shape[j])
            break;
    }
    return false;
}

static berth_status check_shape(const tensor_source *source, const size_t *shape, size_t rank,
                                bool loosely, berth_error *error) {
    char found[SHAPE_TEXT_BYTES], expected[SHAPE_TEXT_BYTES];
    if (loosely ? !same_but_for_ones(source, shape, rank)
                : source->rank != rank || memcmp(source->shape, shape, rank * sizeof *shape) != 0)
        return fail(error, BERTH_INVALID, "%s has the shape %s, but config.json implies %s",
                    source->name, spell_shape(source->shape, source->rank, found),
                    spell_shape(shape, rank, expected));
    size_t bytes = element_size(source->dtype);
    for (size_t i = 0; i < rank; i++)
        bytes = size_multiply(bytes, shape[i]);
    if (source->bytes != bytes)
        return fail(error, BERTH_INVALID, "%s has %zu bytes, but its shape and dtype need %zu",
                    source->name, source->bytes, bytes);
    return BERTH_OK;
}

static bool takes_dtype(const tensor_place *place, const quant_tensor *quant, berth_dtype dtype) {
    if (quant->dtype != BERTH_DTYPE_AUTO)
        return dtype == quant->dtype;
    if (quant->use == USE_SCALES && (dtype == BERTH_FLOAT8_E8M0 || dtype == BERTH_UINT8))
        return place->format.codes == CODES_MXFP4 || place->format.codes == CODES_FP8;
    if (quant->use == USE_SCALES && place->format.dtype != BERTH_FLOAT32)
        return dtype == place->format.dtype; /* any other would be rounded */
    return dtype_is_float(dtype) || (quant->use == USE_DEQ_SCALES && dtype == BERTH_INT64);
}

/* Whether the tensor is the same quant tensor of each of its units, one after another. */
static bool divides_into_units(const layout *model, tensor_key key, const quant_tensor *quant) {
    const tensor_place *place = layout_find(model, key);
    if (key.orientation == AS_LINEAR)
        return true;
    if (place->stored->format->transposed ||
        (quant->span != PER_WEIGHT && quant->span != PER_GROUP && quant->span != PER_OUTPUT))
        return false;
    if (fused_matrices(key.orientation) == 1)
        return true;
    const tensor_place *up = layout_find(model, layout_unit_key(key, 1));
    size_t height =
        (size_t)place->stored->group_rows * (quant->packing == PACKED_DOWN ? WORD_VALUES : 1);
    return up->stored == place->stored && up->format.dtype == place->format.dtype &&
           (quant->span != PER_GROUP || (height > 0 && place->rows % height == 0));
}

static berth_status check_quant_tensor(const layout *model, const tensor_source *source,
                                       tensor_key key, const quant_tensor *quant,
                                       berth_error *error) {
    const tensor_place *place = layout_find(model, key);
    if (quant->use == USE_NONE)
        return BERTH_OK;
    if (!takes_dtype(place, quant, source->dtype))
        return fail(error, BERTH_UNSUPPORTED, "%s is %s, but its slot holds %s, and takes it as %s",
                    source->name, source->stored_type, place_format_name(place),
                    stored_type_name(quant->dtype ? quant->dtype : place->format.dtype));
    if (!divides_into_units(model, key, quant))
        return fail(error, BERTH_UNSUPPORTED,
                    "%s is fused, but this model's %s matrices can only come one by one",
                    source->name, place_format_name(place));
    quant_grid grid = scheme_grid(place->stored, quant, place->rows, place->columns);
    size_t shape[MAX_RANK] = {0}, rank = 0, stacked = fused_matrices(key.orientation);
    if (stacks_experts(key.orientation))
        shape[rank++] = model->config->experts;
    if (quant->span == PER_WEIGHT || quant->span == PER_GROUP) {
        shape[rank++] = stacked * grid.stored_rows;
        stacked = 1;
    }
    size_t block = quant->packing == PACKED_BLOCKS ? place->stored->group / 2 : 1;
    shape[rank++] = stacked * grid.stored_columns / block;
    if (block > 1)
        shape[rank++] = block;
    return check_shape(source, shape, rank, true, error);
}

berth_status admit_source(const layout *model, const tensor_source *source, tensor_key *key,
                          const quant_tensor **quant, berth_error *error) {
    char suffix[BERTH_NAME_BYTES];
    const tensor_place *place = layout_locate(model, source->name, key, suffix);
    if (!place)
        return fail_unknown(model, source->name, BERTH_INVALID, error);
    *quant = NULL;
    bool is_weight = strcmp(suffix, "weight") == 0;
    if (is_weight && dtype_is_float(source->dtype)) {
        size_t shape[MAX_RANK], rank = layout_shape(model, *key, shape);
        return check_shape(source, shape, rank, false, error);
    }
    if (place->stored && (key->tensor != model->config->tensors.head || !model->tied))
        *quant = scheme_tensor(place->stored, suffix);
    if (*quant)
        return check_quant_tensor(model, source, *key, *quant, error);
    if (is_weight)
        return fail(error, BERTH_UNSUPPORTED,
                    "%s is %s, but its slot holds %s, and takes it as BF16, F16 or F32",
                    source->name, source->stored_type, place_format_name(place));
    return fail(error, BERTH_INVALID,
                "%.300s is not a tensor of this %s model, whose slot for that matrix holds %s",
                source->name, model->config->family->model_type, place_format_name(place));
}

bool transpose_if_stacked(const layout *model, tensor_source *source) {
    tensor_key key;
    char suffix[BERTH_NAME_BYTES];
    if (source->rank != 3 || !layout_locate(model, source->name, &key, suffix) ||
        !stacks_experts(key.orientation) || key.orientation == AS_TRANSPOSED_EXPERTS)
        return false;
    size_t inputs = source->shape[1];
    source->shape[1] = source->shape[2];
    source->shape[2] = inputs;
    return true;
}

static bool is_admitted(const layout *model, const tensor_source *source) {
    const quant_tensor *quant = NULL;
    return admit_source(model, source, &(tensor_key){0}, &quant, NULL) == BERTH_OK;
}

bool has_transposed_experts(const layout *model, const tensor_source *sources, size_t count) {
    for (size_t i = 0; model->config->tensors.may_transpose_experts && i < count; i++) {
        tensor_source turned = sources[i];
        if (transpose_if_stacked(model, &turned) &&
            is_admitted(model, &turned) != is_admitted(model, &sources[i]))
            return is_admitted(model, &turned);
    }
    return false;
}
