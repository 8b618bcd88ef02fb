/* Names from users and servers become paths in the cache. Each passes one of these first. */
#ifndef BERTH_APP_HUB_NAMES_H
#define BERTH_APP_HUB_NAMES_H

#include <stdbool.h>
#include <stdint.h>

enum { HUB_COMMIT_LENGTH = 40, HUB_ETAG_LIMIT = 128, HUB_ID_PART_LIMIT = 96 };

/* Of a file whose HEAD gives no length, as behind a proxy that compresses. */
#define HUB_UNKNOWN_SIZE SIZE_MAX

/* NAME or OWNER/NAME, by the Hub's rules. */
bool hub_is_repository_id(const char *text);

bool hub_is_commit(const char *text);
bool hub_is_sha256(const char *text);

/* A word that can name a blob. */
bool hub_is_etag(const char *text);

/* A printable relative path that stays below the folder that it starts from. */
bool hub_is_inner_path(const char *text);

#endif
