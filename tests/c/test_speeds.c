/* The estimate of the ranks' speeds, in a loop with the dispatch that it steers. Time is made up.
 */
#include "testing.h"

#include <math.h>

#include "balance/dispatch.h"
#include "balance/placement.h"
#include "balance/speeds.h"
#include "base/random.h"

enum {
    RANKS = 4,
    RANK_SLOTS = 3,
    SLOTS = RANKS * RANK_SLOTS,
    SHARED = 2,
    EXPERTS = SHARED + RANKS
};

/* Every rank has an expert of its own, and replicas of the first two. */
typedef struct cluster {
    dispatch *traffic;
    uint16_t map[EXPERTS * (SLOTS + 1)];
    uint32_t demand[RANKS][EXPERTS];
    double truth[RANKS], speeds[RANKS];
    double noise; /* a layer's time is off by up to this fraction */
    uint64_t draws;
} cluster;

static int set_up(void **state) {
    cluster *self = *state = test_calloc(1, sizeof *self);
    int32_t row[SLOTS];
    for (int32_t rank = 0; rank < RANKS; rank++) {
        for (int32_t i = 0; i < RANK_SLOTS; i++) {
            row[rank * RANK_SLOTS + i] = i < SHARED ? i : SHARED + rank;
            self->demand[rank][row[rank * RANK_SLOTS + i]] = 100;
        }
        self->truth[rank] = self->speeds[rank] = 1;
    }
    placement_invert(row, SLOTS, EXPERTS, self->map, SLOTS + 1);
    dispatch_shape shape = {0, RANKS, EXPERTS, RANK_SLOTS, SLOTS + 1, .incoming_rows = 2000};
    return dispatch_create(shape, &self->traffic, NULL) != BERTH_OK;
}

static int tear_down(void **state) {
    cluster *self = *state;
    dispatch_destroy(self->traffic);
    test_free(self);
    return 0;
}

/* Returns the last layer's time without its noise, over the least that the true speeds allow. */
static double run_layers(cluster *self, size_t layers) {
    double excess = 0;
    while (layers-- > 0) {
        rank_timing timings[RANKS];
        double slowest = 0, all_work = 0, all_speed = 0;
        dispatch_set_speeds(self->traffic, self->speeds);
        dispatch_plan(self->traffic, self->demand[0], EXPERTS, self->map);
        for (size_t rank = 0; rank < RANKS; rank++) {
            uint32_t work = dispatch_work(self->traffic, rank);
            double time = work / self->truth[rank];
            double error = self->noise * ((double)(random_at(1, self->draws++) % 2001) / 1000 - 1);
            timings[rank] = (rank_timing){work, (uint32_t)(50 * time * (1 + error))};
            slowest = fmax(slowest, time);
            all_work += work;
            all_speed += self->truth[rank];
        }
        speeds_update(self->speeds, timings, RANKS);
        excess = slowest / (all_work / all_speed);
    }
    return excess;
}

static void a_slow_rank_is_relieved_and_gets_its_rows_back(void **state) {
    cluster *self = *state;
    self->truth[2] = 0.5;
    assert_true(run_layers(self, 1) > 1.7);
    assert_true(run_layers(self, 100) < 1.02);
    self->truth[2] = 1;
    assert_true(run_layers(self, 100) < 1.02);
}

static void noise_of_a_third_costs_equal_ranks_a_few_percent(void **state) {
    cluster *self = *state;
    double sum = 0, worst = 0;
    self->noise = 0.33;
    for (size_t layer = 0; layer < 2000; layer++) {
        double excess = run_layers(self, 1);
        sum += excess;
        worst = fmax(worst, excess);
    }
    assert_true(sum / 2000 < 1.05 && worst < 1.15);
}

static void one_long_stall_changes_little(void **state) {
    cluster *self = *state;
    self->truth[1] = 0.001;
    run_layers(self, 1);
    self->truth[1] = 1;
    assert_true(run_layers(self, 1) < 1.07);
}

static void a_rank_that_was_too_slow_for_any_rows_is_tried_again(void **state) {
    cluster *self = *state;
    for (size_t rank = 0; rank < RANKS; rank++) {
        self->demand[rank][0] = self->demand[rank][1] = 8;
        self->demand[rank][SHARED + rank] = 0;
    }
    self->truth[3] = 0.01;
    for (size_t layer = 0; layer < 5000 && (layer == 0 || dispatch_work(self->traffic, 3)); layer++)
        run_layers(self, 1);
    assert_int_equal(dispatch_work(self->traffic, 3), 0);
    self->truth[3] = 1;
    run_layers(self, 5000);
    assert_true(fabs(self->speeds[3] - 1) < 0.05);
}

static void estimates_stay_in_their_range(void **state) {
    cluster *self = *state;
    self->truth[0] = 0.001;
    run_layers(self, 300);
    assert_true(self->speeds[0] == 1.0 / SPEED_RANGE);
}

static void a_layer_that_was_not_timed_changes_nothing(void **state) {
    (void)state;
    double speeds[] = {0.5, 1.5};
    speeds_update(speeds, (rank_timing[]){{100, 0}, {300, 0}}, 2);
    assert_true(speeds[0] == 0.5 && speeds[1] == 1.5);
}

#define ON_A_CLUSTER(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_A_CLUSTER(a_slow_rank_is_relieved_and_gets_its_rows_back),
        ON_A_CLUSTER(noise_of_a_third_costs_equal_ranks_a_few_percent),
        ON_A_CLUSTER(one_long_stall_changes_little),
        ON_A_CLUSTER(a_rank_that_was_too_slow_for_any_rows_is_tried_again),
        ON_A_CLUSTER(estimates_stay_in_their_range),
        cmocka_unit_test(a_layer_that_was_not_timed_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
