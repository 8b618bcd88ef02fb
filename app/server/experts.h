/* Expert placements as JSON: {"physical_to_logical_map": [[expert, ...], ...]}. */
#ifndef BERTH_SERVER_EXPERTS_H
#define BERTH_SERVER_EXPERTS_H

#include "app/server/http.h"

/* The slots in the document's first row, or 0 if it has none. */
size_t placement_slots(json_object *document);

/* Makes the placement live. It has a row for every layer, or for those with experts alone.
 * `source` names the document in messages, and `slots_moved` may be NULL. */
berth_status placement_apply(const service *served, json_object *document, const char *source,
                             size_t *slots_moved, berth_error *error);

#endif
