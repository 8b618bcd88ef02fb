#include "testing.h"

#include <math.h>
#include <string.h>

#include "balance/packing.h"
#include "balance/planner.h"
#include "base/random.h"

enum { MOST = 96 };

typedef struct trial {
    balance_shape shape;
    planner *planner;
    uint64_t seed, draws;
    double load[MAX_SLOTS];
} trial;

static double fraction(trial *self) {
    return random_fraction(random_at(self->seed, self->draws++));
}

static size_t below(trial *self, size_t count) {
    return (size_t)(fraction(self) * (double)count);
}

/* Even, skewed, with many ties and zeros, or with one hot expert. */
static void draw_load(trial *self) {
    size_t kind = below(self, 4);
    for (size_t expert = 0; expert < self->shape.experts; expert++)
        self->load[expert] = kind == 1   ? exp(8 * fraction(self))
                             : kind == 2 ? (double)below(self, 3)
                                         : 100 + 100 * fraction(self);
    self->load[below(self, self->shape.experts)] += kind == 3 ? 5000 : 1;
}

static void start(trial *self, balance_shape shape) {
    self->shape = shape;
    assert_int_equal(planner_create(shape, &self->planner, NULL), BERTH_OK);
    draw_load(self);
}

/* One in three has nodes. Some have more slots on a rank than there are experts. */
static void start_any(trial *self, uint64_t seed) {
    self->seed = random_mix(seed + 1);
    self->draws = 0;
    size_t nodes = seed % 3 ? 1 : 2 + below(self, 2);
    size_t groups = nodes == 1 ? 1 : nodes * (1 + below(self, 3));
    size_t experts = groups * (1 + below(self, nodes == 1 ? 24 : 4));
    size_t ranks = nodes * (1 + below(self, nodes == 1 ? 8 : 3));
    size_t each = (experts + ranks - 1) / ranks + below(self, 4);
    start(self, (balance_shape){experts, each * ranks, ranks, nodes, groups});
}

/* Any lawful row: a rank may hold an expert twice, and a group may be on many nodes. */
static void draw_row(trial *self, int32_t *row) {
    for (size_t slot = 0; slot < self->shape.slots; slot++) {
        size_t other = below(self, slot + 1);
        row[slot] = other < slot ? row[other] : 0;
        row[other] =
            (int32_t)(slot < self->shape.experts ? slot : below(self, self->shape.experts));
    }
}

static size_t count_in(const int32_t *slots, size_t count, int32_t expert) {
    size_t found = 0;
    for (size_t i = 0; i < count; i++)
        found += slots[i] == expert;
    return found;
}

static size_t differences(const trial *self, const int32_t *a, const int32_t *b) {
    size_t count = 0;
    for (size_t slot = 0; slot < self->shape.slots; slot++)
        count += a[slot] != b[slot];
    return count;
}

static double peak_of(const trial *self, const int32_t *row) {
    size_t slots = self->shape.slots, each = slots / self->shape.ranks;
    double peak = 0, sum = 0;
    for (size_t slot = 0; slot < slots; slot++) {
        sum = slot % each ? sum : 0;
        sum += self->load[row[slot]] / (double)count_in(row, slots, row[slot]);
        peak = fmax(peak, sum);
    }
    return peak;
}

static bool keeps_groups(const trial *self, const int32_t *row) {
    balance_shape shape = self->shape;
    size_t size = shape.experts / shape.groups, span = shape.slots / shape.nodes;
    for (size_t a = 0; a < shape.slots; a++)
        for (size_t b = 0; b < a / span * span; b++)
            if ((size_t)row[a] / size == (size_t)row[b] / size)
                return false;
    return true;
}

/* An expert is twice on a rank only if it was before, or if the rank has room to spare. */
static void assert_lawful(const trial *self, const int32_t *row, const int32_t *present) {
    balance_shape shape = self->shape;
    size_t each = shape.slots / shape.ranks;
    assert_int_equal(placement_check(row, shape.slots, shape.experts, NULL), BERTH_OK);
    assert_true(keeps_groups(self, row));
    for (size_t slot = 0; slot < shape.slots; slot++) {
        size_t rank = slot / each * each, now = count_in(row + rank, each, row[slot]);
        size_t before = present ? count_in(present + rank, each, row[slot]) : 0;
        assert_true(now == 1 || now <= before || each > shape.experts / shape.nodes);
        /* What stays on a rank stays in its slot. */
        if (present && row[slot] != present[slot])
            assert_true(now > before);
    }
}

static void a_fresh_plan_is_lawful_and_depends_only_on_the_load(void **state) {
    trial *self = *state;
    for (uint64_t seed = 0; seed < 150; seed++) {
        int32_t row[MOST], other[MOST], again[MOST];
        start_any(self, seed);
        planner_plan(self->planner, self->load, NULL, false, row);
        assert_lawful(self, row, NULL);
        draw_row(self, other);
        planner_plan(self->planner, self->load, other, false, other);
        for (size_t expert = 0; expert < self->shape.experts; expert++)
            self->load[expert] *= 0x1p900;
        planner_plan(self->planner, self->load, NULL, false, again);
        assert_int_equal(differences(self, row, again), 0);
        planner_plan(self->planner, self->load, row, false, again);
        assert_int_equal(differences(self, row, again), 0);
        planner_destroy(self->planner);
    }
}

static void a_plan_from_any_row_is_near_a_fresh_one_never_worse_and_final(void **state) {
    trial *self = *state;
    for (uint64_t seed = 0; seed < 300; seed++) {
        int32_t present[MOST], fresh[MOST], row[MOST], again[MOST];
        start_any(self, seed);
        draw_row(self, present);
        if (seed % 2) {
            planner_plan(self->planner, self->load, NULL, false, present);
            draw_load(self);
        }
        planner_plan(self->planner, self->load, NULL, false, fresh);
        planner_plan(self->planner, self->load, present, false, row);
        assert_lawful(self, row, present);
        assert_true(peak_of(self, row) <= 1.01 * peak_of(self, fresh));
        if (keeps_groups(self, present) && differences(self, present, row) > 0)
            assert_true(peak_of(self, row) < 0.9995 * peak_of(self, present));
        planner_plan(self->planner, self->load, row, false, again);
        assert_int_equal(differences(self, row, again), 0);
        planner_destroy(self->planner);
    }
}

/* The least peak over all rows whose ranks list distinct experts in rising order. */
static double optimum(const trial *self, int32_t *row, size_t slot) {
    balance_shape shape = self->shape;
    size_t each = shape.slots / shape.ranks;
    if (slot == shape.slots) {
        for (int32_t expert = 0; expert < (int32_t)shape.experts; expert++)
            if (count_in(row, slot, expert) == 0)
                return INFINITY;
        return peak_of(self, row);
    }
    double least = INFINITY;
    int32_t from = slot % each ? row[slot - 1] + 1 : slot ? row[slot - each] : 0;
    for (row[slot] = from; row[slot] < (int32_t)shape.experts; row[slot]++)
        least = fmin(least, optimum(self, row, slot + 1));
    return least;
}

/* The search proves nothing: with other seeds, about one case in 300 falls short, by under 2%. */
static void tiny_plans_are_as_good_as_trying_every_row(void **state) {
    static const balance_shape shapes[] = {{8, 8, 2, 1, 1}, {6, 8, 2, 1, 1}, {6, 9, 3, 1, 1},
                                           {5, 8, 4, 1, 1}, {4, 9, 3, 1, 1}, {3, 7, 7, 1, 1}};
    trial *self = *state;
    for (size_t i = 0; i < 120; i++) {
        int32_t row[MOST], best[MOST];
        self->seed = i;
        start(self, shapes[i % 6]);
        planner_plan(self->planner, self->load, NULL, false, row);
        assert_true(peak_of(self, row) <= 1.001 * optimum(self, best, 0));
        planner_destroy(self->planner);
    }
}

static void one_hot_expert_gets_a_copy_on_every_rank(void **state) {
    trial *self = *state;
    int32_t row[MOST];
    start(self, (balance_shape){65, 72, 8, 1, 1});
    for (size_t slot = 0; slot < 72; slot++) {
        self->load[slot] = slot == 20 ? 6400 : 100;
        row[slot] = (int32_t)(slot % 65);
    }
    int32_t planned[MOST];
    planner_plan(self->planner, self->load, row, false, planned);
    assert_int_equal(count_in(planned, 72, 20), 8);
    assert_true(peak_of(self, planned) == 1600);
    /* Its seven new copies, and the five experts that they push out and that have no other. */
    assert_in_range(differences(self, row, planned), 7, 12);
    planner_destroy(self->planner);
}

/* The most even nodes come from pairing the first two groups, which puts the 9 beside the 1. */
static void groups_are_paired_for_even_ranks_and_not_only_even_nodes(void **state) {
    static const double load[] = {9, 1, 4.25, 4, 5, 4, 8.5, 0};
    trial *self = *state;
    int32_t row[MOST];
    start(self, (balance_shape){8, 8, 4, 2, 4});
    memcpy(self->load, load, sizeof load);
    planner_plan(self->planner, self->load, NULL, false, row);
    assert_true(peak_of(self, row) == 9.5);
    planner_destroy(self->planner);
}

static void draw_tokens(trial *self, size_t count, size_t favoured) {
    memset(self->load, 0, self->shape.experts * sizeof *self->load);
    for (size_t token = 0; token < count; token++)
        self->load[below(self, self->shape.experts + favoured) % self->shape.experts]++;
}

static void chance_moves_nothing_but_a_real_skew_does(void **state) {
    trial *self = *state;
    int32_t present[MOST], row[MOST];
    self->seed = 7;
    start(self, (balance_shape){64, 64, 8, 1, 1});
    for (size_t slot = 0; slot < 64; slot++)
        present[slot] = (int32_t)slot;
    size_t moved_if_exact = 0;
    for (size_t round = 0; round < 60; round++) {
        draw_tokens(self, (size_t)8 << round % 12, 0);
        planner_plan(self->planner, self->load, present, true, row);
        assert_int_equal(differences(self, present, row), 0);
        planner_plan(self->planner, self->load, present, false, row);
        moved_if_exact += differences(self, present, row) > 0;
    }
    assert_in_range(moved_if_exact, 50, 60);
    draw_tokens(self, 20000, 2); /* two busy experts on rank 0: parting them saves a tenth */
    planner_plan(self->planner, self->load, present, true, row);
    assert_true(peak_of(self, row) < 0.93 * peak_of(self, present));
    planner_destroy(self->planner);
}

/* Files from other engines often have them, and they do nothing for the balance. */
static void second_copies_on_a_rank_become_real_replicas(void **state) {
    trial *self = *state;
    int32_t present[MOST], row[MOST];
    self->seed = 1;
    start(self, (balance_shape){56, 64, 2, 1, 1});
    for (size_t slot = 0; slot < 64; slot++) {
        present[slot] = (int32_t)(slot < 16 ? slot / 2 : slot - 8);
        self->load[present[slot]] = 200 - 2 * (double)present[slot];
    }
    for (size_t expert = 0; expert < 8; expert++)
        self->load[expert] *= 2;
    planner_plan(self->planner, self->load, present, false, row);
    assert_lawful(self, row, NULL);
    planner_destroy(self->planner);
}

/* Effort is no limit here. Returns what a fresh plan and a drift from it spend for each slot. */
static double effort_per_slot(trial *self, size_t slots, size_t ranks) {
    static int32_t present[MAX_SLOTS];
    packing bins;
    size_t experts = slots / 8 * 7;
    assert_true(packing_create(&bins, experts, ranks, slots / ranks, SIZE_MAX / 2));
    for (size_t expert = 0; expert < experts; expert++)
        bins.load[expert] = (0.1 + 1.8 * fraction(self)) * (double)ranks / (double)experts;
    packing_plan(&bins);
    memcpy(present, bins.placement, slots * sizeof *present);
    double total = 0;
    for (size_t slot = 0; slot < slots / 2; slot += 8)
        bins.load[present[slot]] *= 1.3;
    for (size_t expert = 0; expert < experts; expert++)
        total += bins.load[expert];
    double goal = 1.008 * total / (double)ranks;
    packing_set(&bins, present);
    packing_descend(&bins, present, goal);
    assert_true(packing_peak(&bins) <= goal);
    packing_destroy(&bins);
    return (double)bins.spent / (double)slots;
}

/* A quadratic search would spend 8 times as much for each slot. */
static void effort_grows_with_the_slots_and_not_their_square(void **state) {
    trial *self = *state;
    self->seed = 2;
    self->draws = 0;
    assert_true(effort_per_slot(self, 8192, 8) < 4 * effort_per_slot(self, 1024, 8));
    assert_true(effort_per_slot(self, 8192, 1024) < 4 * effort_per_slot(self, 1024, 128));
}

/* The search must not run out of effort, and fall back on a fresh plan that moves nearly all. */
static void a_large_layer_is_balanced_by_rewriting_few_slots(void **state) {
    static int32_t present[MAX_SLOTS], row[MAX_SLOTS];
    trial *self = *state;
    for (size_t ranks = 8; ranks <= 512; ranks *= 8) {
        start(self, (balance_shape){7168, MAX_SLOTS, ranks, 1, 1});
        for (size_t slot = 0; slot < MAX_SLOTS; slot++) {
            present[slot] = (int32_t)(slot % 7168);
            self->load[present[slot]] = exp(4 * fraction(self));
        }
        planner_plan(self->planner, self->load, present, false, row);
        assert_true(planner_measure(self->planner, self->load, row, NULL) > 0.99);
        assert_in_range(differences(self, present, row), 1, MAX_SLOTS / 5);
        planner_destroy(self->planner);
    }
}

static void an_idle_layer_stays_as_it_is(void **state) {
    trial *self = *state;
    for (uint64_t seed = 0; seed < 60; seed++) {
        int32_t present[MOST], row[MOST];
        start_any(self, seed);
        memset(self->load, 0, sizeof self->load);
        draw_row(self, present);
        planner_plan(self->planner, self->load, present, seed % 2, row);
        assert_int_equal(differences(self, present, row), 0);
        assert_true(planner_measure(self->planner, self->load, row, NULL) == 1);
        planner_plan(self->planner, self->load, NULL, false, row);
        assert_lawful(self, row, NULL);
        planner_destroy(self->planner);
    }
}

static void the_largest_shapes_are_planned(void **state) {
    static const balance_shape shapes[] = {{MAX_SLOTS, MAX_SLOTS, 2, 1, 1},
                                           {4096, MAX_SLOTS, BERTH_MAX_RANKS, 1, 1},
                                           {9, MAX_SLOTS, BERTH_MAX_RANKS, 1, 1},
                                           {4096, MAX_SLOTS, BERTH_MAX_RANKS, 64, 4096}};
    static int32_t row[MAX_SLOTS];
    trial *self = *state;
    for (size_t i = 0; i < 4; i++) {
        self->seed = i;
        start(self, shapes[i]);
        draw_row(self, row);
        double before = planner_measure(self->planner, self->load, row, NULL);
        planner_plan(self->planner, self->load, row, false, row);
        assert_int_equal(placement_check(row, MAX_SLOTS, shapes[i].experts, NULL), BERTH_OK);
        assert_true(planner_measure(self->planner, self->load, row, NULL) >= before);
        planner_destroy(self->planner);
    }
}

int main(void) {
    static trial shared;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(a_fresh_plan_is_lawful_and_depends_only_on_the_load, &shared),
        cmocka_unit_test_prestate(a_plan_from_any_row_is_near_a_fresh_one_never_worse_and_final,
                                  &shared),
        cmocka_unit_test_prestate(tiny_plans_are_as_good_as_trying_every_row, &shared),
        cmocka_unit_test_prestate(one_hot_expert_gets_a_copy_on_every_rank, &shared),
        cmocka_unit_test_prestate(groups_are_paired_for_even_ranks_and_not_only_even_nodes,
                                  &shared),
        cmocka_unit_test_prestate(chance_moves_nothing_but_a_real_skew_does, &shared),
        cmocka_unit_test_prestate(second_copies_on_a_rank_become_real_replicas, &shared),
        cmocka_unit_test_prestate(effort_grows_with_the_slots_and_not_their_square, &shared),
        cmocka_unit_test_prestate(a_large_layer_is_balanced_by_rewriting_few_slots, &shared),
        cmocka_unit_test_prestate(an_idle_layer_stays_as_it_is, &shared),
        cmocka_unit_test_prestate(the_largest_shapes_are_planned, &shared),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
