#include "testing.h"

#include <string.h>

#include "balance/placement.h"
#include "base/random.h"

enum { MOST = 24 };

static void random_row(uint64_t seed, int32_t *row, size_t slots, size_t experts) {
    for (size_t slot = 0; slot < slots; slot++) {
        row[slot] = (int32_t)(slot < experts ? slot : random_at(seed, slot) % experts);
        size_t other = random_at(seed, MOST + slot) % (slot + 1);
        int32_t kept = row[other];
        row[other] = row[slot];
        row[slot] = kept;
    }
}

static size_t make_next_moves(int32_t *blocks, const int32_t *target, size_t slots,
                              size_t rank_slots, size_t experts) {
    block_move moves[MOST];
    size_t count = placement_moves(blocks, target, slots, rank_slots, moves, MOST);
    uint32_t busy = 0;
    for (const block_move *move = moves; move < moves + count; move++) {
        uint32_t ranks = 1U << move->to / rank_slots | 1U << move->from / rank_slots;
        assert_int_equal(busy & ranks, 0);
        busy |= ranks;
        assert_int_not_equal(blocks[move->to], target[move->to]);
        int32_t displaced = blocks[move->to];
        blocks[move->to] = blocks[move->from];
        if (move->swap)
            blocks[move->from] = displaced;
        assert_int_equal(placement_check(blocks, slots, experts, NULL), BERTH_OK);
    }
    return count;
}

static void moves_reach_any_placement_without_losing_an_expert(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 5000; seed++) {
        size_t experts = 1 + seed % 13, slots = experts + seed / 13 % 7, differing = 0;
        int32_t blocks[MOST], target[MOST];
        random_row(random_mix(2 * seed + 1), blocks, slots, experts);
        random_row(random_mix(2 * seed + 2), target, slots, experts);
        for (size_t slot = 0; slot < slots; slot++)
            differing += blocks[slot] != target[slot];
        size_t made = 0;
        for (size_t count;
             (count = make_next_moves(blocks, target, slots, 1 + seed % 3, experts));) {
            made += count;
            assert_in_range(made, 1, differing);
        }
        assert_memory_equal(blocks, target, slots * sizeof *blocks);
    }
}

static void a_map_is_padded_and_keeps_nothing_of_the_last(void **state) {
    (void)state;
    uint16_t map[2][4];
    placement_invert((int32_t[]){0, 0, 1, 0}, 4, 2, (uint16_t *)map, 4);
    placement_invert((int32_t[]){1, 0, 1, 1}, 4, 2, (uint16_t *)map, 4);
    const uint16_t expected[2][4] = {{1, 1, 0, 0}, {3, 0, 2, 3}};
    assert_memory_equal(map, expected, sizeof map);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(moves_reach_any_placement_without_losing_an_expert),
        cmocka_unit_test(a_map_is_padded_and_keeps_nothing_of_the_last),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
