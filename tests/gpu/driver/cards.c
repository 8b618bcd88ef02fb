/* The cards that the stand-in can be, with the limits that its maker gives for each. */
#include <string.h>

#include "base/sizes.h"
#include "parts.h"

/* The manual doesn't say how tensor cores add. These are the figures that others have measured. */
#define AMPERE_AND_ADA                                                                             \
    { .products = 8, .fraction_bits = 24 }
#define HOPPER_AND_BLACKWELL                                                                       \
    { .products = 16, .fraction_bits = 25 }

static const card cards[] = {
    {"h100", 90, 132, 227, .tensor_cores = HOPPER_AND_BLACKWELL},
    {"h200", 90, 132, 227, .tensor_cores = HOPPER_AND_BLACKWELL},
    {"t4", 75, 40, 64, .tensor_cores = {0}},
    {"a100", 80, 108, 163, .tensor_cores = AMPERE_AND_ADA},
    {"a10", 86, 72, 99, .tensor_cores = AMPERE_AND_ADA},
    {"rtx3090", 86, 82, 99, .tensor_cores = AMPERE_AND_ADA},
    {"l40s", 89, 142, 99, .tensor_cores = AMPERE_AND_ADA},
    {"rtx4090", 89, 128, 99, .tensor_cores = AMPERE_AND_ADA},
    {"b200", 100, 148, 227, .tensor_cores = HOPPER_AND_BLACKWELL},
    {"rtx5090", 120, 170, 99, .tensor_cores = HOPPER_AND_BLACKWELL},
    /* No such card exists. It is of a generation that the build has no machine code for. */
    {"future", 990, 200, 99, .tensor_cores = HOPPER_AND_BLACKWELL},
    {"mi100", 0, 120, 64, .chip_number = 0x30, "gfx908"},
    {"mi250x", 0, 110, 64, .chip_number = 0x3f, "gfx90a"},
    {"mi300x", 0, 304, 64, .chip_number = 0x4c, "gfx942"},
};

const card *card_named(const char *name) {
    for (const card *each = cards; each < cards + COUNT_OF(cards); each++)
        if (!name || strcmp(each->name, name) == 0)
            return each;
    break_rule("the card is one of those in tests/gpu/driver/cards.c");
}
