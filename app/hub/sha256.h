/* SHA-256, by which the Hub names its large files. */
#ifndef BERTH_APP_HUB_SHA256_H
#define BERTH_APP_HUB_SHA256_H

#include <stddef.h>
#include <stdint.h>

enum { HUB_SHA256_BLOCK = 64, HUB_SHA256_TEXT = 65 };

typedef void hub_sha256_step(uint32_t state[8], const uint8_t block[HUB_SHA256_BLOCK]);

typedef struct hub_sha256 {
    uint32_t state[8];
    uint64_t length;
    uint8_t block[HUB_SHA256_BLOCK];
    hub_sha256_step *step;
} hub_sha256;

void hub_sha256_start(hub_sha256 *hash);
void hub_sha256_add(hub_sha256 *hash, const void *bytes, size_t count);

/* Writes the digest in lowercase hexadecimal. `hash` must be started again before another use. */
void hub_sha256_finish(hub_sha256 *hash, char digest[HUB_SHA256_TEXT]);

#endif
