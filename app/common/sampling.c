#include "app/common/sampling.h"

bool sampling_field_at(size_t index, berth_sampling_field *field) {
    field->size = sizeof *field;
    return berth_sampling_field_describe(index, field);
}

void sampling_store(const berth_sampling_field *field, double value, berth_sampling *params) {
    void *member = (char *)params + field->offset;
    if (field->kind == BERTH_FIELD_SWITCH)
        *(bool *)member = (value != 0) != field->inverted;
    else if (field->kind == BERTH_FIELD_COUNT)
        *(size_t *)member = value > 0 ? (size_t)value : 0;
    else if (field->kind == BERTH_FIELD_REAL)
        *(double *)member = value;
}

double sampling_suggestion(const berth_sampling_field *field, const berth_info *info,
                           double otherwise) {
    const void *member = (const char *)info + field->suggestion;
    if (!field->suggestion)
        return otherwise;
    double value = field->kind == BERTH_FIELD_COUNT ? (double)*(const size_t *)member
                                                    : *(const double *)member;
    return value != 0 || (member == &info->temperature && info->suggests_greedy) ? value
                                                                                 : otherwise;
}
