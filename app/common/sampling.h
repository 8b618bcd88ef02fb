/* Access to a berth_sampling by the rows of the library's table of sampling fields. */
#ifndef BERTH_APP_COMMON_SAMPLING_H
#define BERTH_APP_COMMON_SAMPLING_H

#include "berth.h"

/* False past the last row. */
bool sampling_field_at(size_t index, berth_sampling_field *field);

/* Sets a switch, a count or a real number, as a request would give it. Other kinds are left. */
void sampling_store(const berth_sampling_field *field, double value, berth_sampling *params);

/* What the model's generation_config.json suggests for the field, or else `otherwise`. */
double sampling_suggestion(const berth_sampling_field *field, const berth_info *info,
                           double otherwise);

#endif
