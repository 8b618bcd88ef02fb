/* Brings files from the Hub into a snapshot. */
#ifndef BERTH_APP_HUB_DOWNLOAD_H
#define BERTH_APP_HUB_DOWNLOAD_H

#include "app/hub/cache.h"
#include "app/hub/remote.h"

/* Downloads, in order, those of the listing `names` that the snapshot lacks, after checking that
 * they all exist and fit on the disk. A file joins the snapshot only once it is whole. */
berth_status hub_download(const hub_remote *remote, const hub_snapshot *snapshot,
                          json_object *names, berth_error *error);

#endif
