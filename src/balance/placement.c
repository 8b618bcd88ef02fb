#include "balance/placement.h"

#include <string.h>

#include "base/error.h"

berth_status placement_check(const int32_t *row, size_t slots, size_t experts, berth_error *error) {
    bool placed[MAX_SLOTS] = {false};
    for (size_t slot = 0; slot < slots; slot++) {
        if (row[slot] < 0 || (size_t)row[slot] >= experts)
            return fail(error, BERTH_INVALID, "slot %zu holds expert %d, but there are %zu experts",
                        slot, row[slot], experts);
        placed[row[slot]] = true;
    }
    for (size_t expert = 0; expert < experts; expert++)
        if (!placed[expert])
            return fail(error, BERTH_INVALID, "expert %zu has no slot", expert);
    return BERTH_OK;
}

void placement_invert(const int32_t *row, size_t slots, size_t experts, uint16_t *map,
                      size_t stride) {
    memset(map, 0, experts * stride * sizeof *map);
    for (size_t slot = 0; slot < slots; slot++) {
        uint16_t *entry = map + (size_t)row[slot] * stride;
        entry[++entry[0]] = (uint16_t)slot;
    }
}

size_t placement_moves(const int32_t *row, const int32_t *target, size_t slots, block_move *moves) {
    int32_t held[MAX_SLOTS];
    uint16_t blocks[MAX_SLOTS] = {0}; /* of each expert */
    for (size_t slot = 0; slot < slots; slot++) {
        held[slot] = row[slot];
        blocks[row[slot]]++;
    }
    for (size_t count = 0;; count++) {
        size_t to = slots;
        for (size_t slot = 0; slot < slots && (to == slots || blocks[held[to]] == 1); slot++)
            if (held[slot] != target[slot])
                to = slot;
        if (to == slots)
            return count;
        size_t from = 0;
        while (from + 1 < slots && held[from] != target[to])
            from++;
        /* If every wrong slot holds a last block, then those slots only trade experts. */
        moves[count] = (block_move){to, from, .swap = blocks[held[to]] == 1};
        if (moves[count].swap) {
            held[from] = held[to];
        } else {
            blocks[held[to]]--;
            blocks[target[to]]++;
        }
        held[to] = target[to];
    }
}
