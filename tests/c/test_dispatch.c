/* Plays every rank's part of a layer's exchange, with labels for rows. */
#include "testing.h"

#include <string.h>

#include "balance/dispatch.h"
#include "balance/placement.h"
#include "balance/speeds.h"
#include "base/random.h"
#include "base/sizes.h"

enum { RANKS = 6, EXPERTS = 12, SLOTS = 24, CHOICES = 90, DISPATCH_ROWS = 2 * CHOICES + RANKS };

typedef struct label {
    size_t rank, expert_choice; /* whose row it is */
    int32_t run_by;             /* an expert, or -1 */
} label;

typedef struct player {
    dispatch *traffic;
    expert_choice choices[CHOICES], slots[DISPATCH_ROWS];
    size_t count, dispatch_rows, rows_run;
    uint32_t places[CHOICES];
    label dispatched[DISPATCH_ROWS];
    row_range leaving[RANKS], incoming[RANKS];
} player;

typedef struct game {
    dispatch_shape shape;
    int32_t row[SLOTS];
    double speeds[RANKS]; /* all 0 to leave them equal */
    player players[RANKS];
} game;

static void carry(game *self, bool back) {
    for (size_t from = 0; from < self->shape.ranks; from++) {
        for (size_t to = 0; to < self->shape.ranks; to++) {
            player *owner = &self->players[from], *host = &self->players[to];
            label *home = owner->dispatched + owner->leaving[to].first;
            label *away = host->dispatched + host->incoming[from].first;
            assert_int_equal(owner->leaving[to].count, host->incoming[from].count);
            memmove(back ? home : away, back ? away : home,
                    owner->leaving[to].count * sizeof(label));
        }
    }
}

static void play_round(game *self, size_t round) {
    for (player *at = self->players; at < self->players + self->shape.ranks; at++) {
        at->dispatch_rows =
            dispatch_round(at->traffic, round, at->leaving, at->incoming, at->slots);
        assert_in_range(at->dispatch_rows, at->count, at->count + self->shape.incoming_rows);
    }
    carry(self, false);
    for (size_t rank = 0; rank < self->shape.ranks; rank++) {
        player *at = &self->players[rank];
        for (size_t row = 0; row < at->dispatch_rows; row++) {
            if (at->slots[row].slot == NO_SLOT)
                continue;
            assert_int_equal(at->dispatched[row].run_by, -1);
            at->dispatched[row].run_by =
                self->row[rank * self->shape.rank_slots + at->slots[row].slot];
            at->rows_run++;
        }
    }
    carry(self, true);
}

/* Checks that every choice came back to its place, run once by its expert. Returns the rounds. */
static size_t play(game *self) {
    dispatch_shape *shape = &self->shape;
    uint16_t map[EXPERTS * (SLOTS + 1)];
    uint32_t demand[RANKS][EXPERTS] = {0};
    shape->map_stride = SLOTS + 1;
    placement_invert(self->row, shape->ranks * shape->rank_slots, shape->experts, map, SLOTS + 1);
    for (size_t rank = 0; rank < shape->ranks; rank++)
        for (size_t i = 0; i < self->players[rank].count; i++)
            demand[rank][self->players[rank].choices[i].slot]++;
    size_t rounds = 0;
    for (shape->rank = 0; shape->rank < shape->ranks; shape->rank++) {
        player *at = &self->players[shape->rank];
        assert_int_equal(dispatch_create(*shape, &at->traffic, NULL), BERTH_OK);
        if (self->speeds[0] > 0)
            dispatch_set_speeds(at->traffic, self->speeds);
        size_t planned = dispatch_plan(at->traffic, demand[0], EXPERTS, map);
        assert_true(shape->rank == 0 || planned == rounds);
        rounds = planned;
        dispatch_place(at->traffic, at->choices, at->count, at->places);
        for (size_t i = 0; i < at->count; i++)
            at->dispatched[at->places[i]] = (label){shape->rank, i, -1};
    }
    for (size_t round = 0; round < rounds; round++)
        play_round(self, round);
    for (size_t rank = 0; rank < shape->ranks; rank++) {
        const player *at = &self->players[rank];
        for (size_t i = 0; i < at->count; i++) {
            label back = at->dispatched[at->places[i]];
            assert_true(back.rank == rank && back.expert_choice == i);
            assert_int_equal(back.run_by, at->choices[i].slot);
        }
        dispatch_destroy(at->traffic);
    }
    return rounds;
}

static void every_choice_is_run_once_by_its_expert(void **state) {
    (void)state;
    size_t most_rounds = 0;
    for (uint64_t seed = 0; seed < 3000; seed++) {
        uint64_t bits = random_mix(seed), drawn = 0;
        size_t ranks = 2 + seed % (RANKS - 1), rank_slots = 1 + seed / 5 % (SLOTS / RANKS);
        size_t slots = ranks * rank_slots, experts = 1 + bits % size_min(slots, EXPERTS);
        game self = {.shape = {.ranks = ranks,
                               .experts = experts,
                               .rank_slots = rank_slots,
                               .incoming_rows = ranks + 1 + random_at(bits, drawn++) % CHOICES}};
        for (size_t slot = 0; slot < slots; slot++) {
            self.row[slot] = (int32_t)(slot < experts ? slot : random_at(bits, drawn++) % experts);
            placement_make_move(self.row,
                                (block_move){slot, random_at(bits, drawn++) % (slot + 1), true});
        }
        for (size_t rank = 0; seed % 2 && rank < ranks; rank++)
            self.speeds[rank] = (double)(1 + random_at(bits, drawn++) % 16) / SPEED_RANGE;
        size_t popular = 1 + random_at(bits, drawn++) % experts;
        for (player *at = self.players; at < self.players + ranks; at++) {
            at->count = random_at(bits, drawn++) % (seed % 3 ? CHOICES + 1 : 3);
            for (size_t i = 0; i < at->count; i++)
                at->choices[i].slot = (uint32_t)(random_at(bits, drawn++) % popular);
        }
        most_rounds = size_max(most_rounds, play(&self));
    }
    assert_true(most_rounds > 3);
}

static void choose(player *who, uint32_t expert, size_t times) {
    while (times-- > 0)
        who->choices[who->count++].slot = expert;
}

static void replicas_level_a_chain_of_ranks(void **state) {
    (void)state;
    game self = {.shape = {.ranks = 3, .experts = 4, .rank_slots = 2, .incoming_rows = CHOICES},
                 .row = {0, 1, 1, 2, 2, 3}};
    choose(&self.players[0], 0, 40);
    choose(&self.players[1], 1, 60);
    choose(&self.players[2], 2, 80);
    play(&self);
    for (size_t rank = 0; rank < 3; rank++) /* even shares would give 70, 70 and 40 */
        assert_in_range(self.players[rank].rows_run, 59, 61);
}

static void rows_stay_at_home_where_they_can_and_few_are_not_split(void **state) {
    (void)state;
    game self = {.shape = {.ranks = 2, .experts = 1, .rank_slots = 1, .incoming_rows = CHOICES}};
    game few = self;
    choose(&self.players[0], 0, 30);
    choose(&self.players[1], 0, 30);
    play(&self);
    assert_int_equal(self.players[0].leaving[1].count + self.players[1].leaving[0].count, 0);
    choose(&few.players[1], 0, 6);
    play(&few);
    assert_int_equal(few.players[0].rows_run * few.players[1].rows_run, 0);
}

static void ranks_get_rows_in_proportion_to_their_speeds(void **state) {
    (void)state;
    game self = {.shape = {.ranks = 3, .experts = 4, .rank_slots = 2, .incoming_rows = CHOICES},
                 .row = {0, 1, 0, 2, 0, 3},
                 .speeds = {1.5, 0.5, 1}};
    for (uint32_t rank = 0; rank < 3; rank++) {
        choose(&self.players[rank], 0, 50);
        choose(&self.players[rank], 1 + rank, 10);
    }
    play(&self);
    assert_int_equal(self.players[0].rows_run, 90);
    assert_int_equal(self.players[1].rows_run, 30);
    assert_int_equal(self.players[2].rows_run, 60);
}

/* Rank 0 has 3 rows to rank 1's 6, but must read three experts for them. */
static void few_rows_go_to_the_rank_with_fewer_experts_to_read(void **state) {
    (void)state;
    game self = {.shape = {.ranks = 2, .experts = 7, .rank_slots = 4, .incoming_rows = CHOICES},
                 .row = {0, 1, 2, 3, 3, 4, 5, 6}};
    for (uint32_t expert = 0; expert < 4; expert++)
        choose(&self.players[0], expert, 1);
    choose(&self.players[1], 4, 6);
    play(&self);
    assert_int_equal(self.players[0].rows_run, 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_choice_is_run_once_by_its_expert),
        cmocka_unit_test(replicas_level_a_chain_of_ranks),
        cmocka_unit_test(ranks_get_rows_in_proportion_to_their_speeds),
        cmocka_unit_test(few_rows_go_to_the_rank_with_fewer_experts_to_read),
        cmocka_unit_test(rows_stay_at_home_where_they_can_and_few_are_not_split),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
