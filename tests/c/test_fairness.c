/* Who waits for whom, counted in steps. The schedulers run at their real sizes, with no model. */
#include "testing.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "schedule/dp_router.h"

enum { ROWS = 512, SEATS = 256, LONG = 32000, TABLE = LONG / PAGE_TOKENS + 1, ROOMY = 4 * TABLE };
enum { MOST_REQUESTS = 1024, MOST_OUTPUT = 512 };

typedef struct request {
    sequence *samples;
    int32_t *prompt;
    uint32_t *pages;
    size_t unfinished;
    size_t first_token, last_token; /* the steps that gave them */
} request;

typedef struct world {
    dp_router router;
    bool schedules_ahead, begun;
    uint64_t barrier;
    request requests[MOST_REQUESTS];
    size_t count, steps, full_steps;
    batch_counts counts;
    int32_t tokens[ROWS], output[MOST_OUTPUT];
    uint32_t positions[ROWS], slots[ROWS], tables[SEATS * TABLE];
    span spans[2 * SEATS];
} world;

/* One rank, one that schedules ahead, and two. */
enum { ALONE, AHEAD, ON_RANKS, WAYS };

static world *create(int way, size_t pages) {
    world *self = calloc(1, sizeof *self);
    assert_non_null(self);
    step_limits limits = {ROWS, SEATS, SEATS, TABLE};
    cache_layout cache = cache_layout_begin(BERTH_FLOAT32);
    cache.caches_prefixes = true;
    cache_layout_size(&cache, pages, &limits);
    assert_int_equal(dp_router_create(&self->router, way == ON_RANKS ? 2 : 1, limits, &cache, NULL),
                     BERTH_OK);
    self->schedules_ahead = way == AHEAD;
    self->barrier = UINT64_MAX;
    return self;
}

static void destroy(world *self) {
    for (request *each = self->requests; each < self->requests + self->count; each++) {
        free(each->samples);
        free(each->prompt);
        free(each->pages);
    }
    dp_router_destroy(&self->router);
    free(self);
}

static const request *submit(world *self, size_t samples, size_t prompt, size_t output) {
    assert_true(self->count < MOST_REQUESTS && output <= MOST_OUTPUT);
    size_t ticket = self->count++, pages = divide_up(prompt + output, PAGE_TOKENS);
    request *added = &self->requests[ticket];
    *added =
        (request){calloc(samples, sizeof *added->samples), calloc(prompt, sizeof *added->prompt),
                  calloc(samples * pages, sizeof *added->pages), .unfinished = samples};
    added->prompt[0] = (int32_t)ticket;
    for (size_t i = 0; i < samples; i++) {
        added->samples[i] = (sequence){.prompt = added->prompt,
                                       .output = self->output,
                                       .prompt_length = prompt,
                                       .length = prompt,
                                       .final_length = prompt + output,
                                       .logits_from = prompt - 1,
                                       .table = {added->pages + i * pages, .groups = 1},
                                       .ticket = ticket,
                                       .samples = samples};
        dp_router_add(&self->router, &added->samples[i]);
    }
    return added;
}

static void give_tokens(world *self, const scheduler *queue) {
    for (size_t row = 0; row < queue->logits.count; row++) {
        if (!row_ends_sequence(queue->logits.rows[row]))
            continue;
        sequence *owner = queue->logits.rows[row].owner;
        request *whole = &self->requests[owner->ticket];
        whole->first_token = whole->first_token ? whole->first_token : self->steps;
        whole->last_token = self->steps;
        if (++owner->length == owner->final_length) {
            scheduler_remove(owner);
            whole->unfinished--;
        }
    }
}

static bool step(world *self) {
    batch input = {&self->counts, self->tokens, self->positions, self->slots,
                   self->spans,   self->tables, .groups = 1};
    bool any = false;
    self->steps++;
    dp_router_assign(&self->router);
    for (size_t rank = 0; rank < self->router.ranks; rank++) {
        scheduler *queue = &self->router.schedulers[rank];
        if (!self->begun && !scheduler_schedule(queue, self->barrier))
            continue;
        if (!self->begun)
            scheduler_write_batch(queue, &input);
        any = true;
        self->full_steps += self->counts.rows == ROWS;
        self->begun =
            self->schedules_ahead && scheduler_schedule_ahead(queue, self->barrier, &input);
        give_tokens(self, queue);
        if (self->begun)
            scheduler_catch_up(queue);
    }
    return any;
}

static void run(world *self, size_t steps) {
    while (steps-- > 0 && step(self))
        continue;
}

static void finish(world *self) {
    run(self, 100000);
    for (size_t i = 0; i < self->count; i++)
        assert_int_equal(self->requests[i].unfinished, 0);
}

static uint64_t computed(const world *self) {
    uint64_t tokens = 0;
    for (size_t rank = 0; rank < self->router.ranks; rank++)
        tokens += self->router.schedulers[rank].computed_tokens;
    return tokens;
}

static void a_small_request_passes_long_prefills_and_all_prefill_once(void **state) {
    (void)state;
    for (int way = 0; way < WAYS; way++) {
        world *self = create(way, TABLE + 200);    /* so the last long one waits for pages */
        size_t siblings = way == ON_RANKS ? 0 : 3; /* ranks would share them out */
        for (int i = 0; i < 3; i++)
            submit(self, 1 + siblings, LONG, 1);
        run(self, 3);
        const request *small = submit(self, 4, 600, 20);
        finish(self);
        assert_in_range(small->first_token, 4, 7);
        assert_in_range(small->last_token, small->first_token + 19, small->first_token + 20);
        assert_in_range(self->requests[0].last_token, LONG / ROWS, LONG / ROWS + 3);
        assert_int_equal(computed(self),
                         3 * (LONG + siblings * PAGE_TOKENS) + 600 + 3 * 8 + 4 * 19);
        destroy(self);
    }
}

static void a_long_prefill_keeps_half_of_the_rows_in_a_flood(void **state) {
    (void)state;
    world *self = create(ALONE, ROOMY);
    const request *first = submit(self, 1, LONG, 1);
    while (first->unfinished) {
        submit(self, 1, 300, 2);
        submit(self, 1, 300, 2);
        step(self);
    }
    assert_in_range(first->last_token, LONG / ROWS * 3 / 2, 2 * LONG / ROWS);
    assert_int_equal(self->full_steps, self->steps);
    destroy(self);
}

/* In the tight cache, the large request's samples keep preempting each other. */
static void a_small_request_passes_1024_samples(void **state) {
    (void)state;
    for (int way = 0; way < WAYS; way++)
        for (int tight = 0; tight < 2; tight++) {
            world *self = create(way, tight ? 200 : ROOMY);
            submit(self, 1024, 40, 100);
            run(self, 50);
            const request *small = submit(self, 2, 300, 30);
            finish(self);
            assert_in_range(small->first_token, 51, tight ? 65 : 55);
            assert_in_range(small->last_token, small->first_token + 29, small->first_token + 33);
            assert_int_equal(small->samples[0].preemptions + small->samples[1].preemptions, 0);
            assert_int_equal(small->samples[1].first_hits, 300 / PAGE_TOKENS * PAGE_TOKENS);
            destroy(self);
        }
}

static void a_large_request_keeps_half_of_the_seats_in_a_flood(void **state) {
    (void)state;
    world *self = create(ALONE, ROOMY);
    const request *large = submit(self, 1024, 3, 50);
    size_t most_passed = 0;
    while (large->unfinished) {
        submit(self, 4, 3, 200);
        step(self);
        most_passed = size_max(most_passed, self->router.schedulers->passing.passed);
    }
    assert_int_equal(most_passed, SEATS / 2);
    assert_in_range(large->last_token, 0, 1024 / (SEATS / 2) * 50);
    destroy(self);
}

static void requests_of_one_size_keep_their_order_and_fill_every_step(void **state) {
    (void)state;
    const size_t shapes[][2] = {{1, 700}, {8, 1500}, {8, 5000}, {128, 100}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        world *self = create(ALONE, ROOMY);
        size_t samples = shapes[i][0], prompt = shapes[i][1];
        for (int count = 0; count < 20; count++)
            submit(self, samples, prompt, 2);
        while (step(self))
            assert_int_equal(self->router.schedulers->passing.passed, 0);
        size_t own = (prompt - 1) % PAGE_TOKENS + 1; /* a sibling's rows, past the shared pages */
        assert_int_equal(computed(self), 20 * (prompt + (samples - 1) * own + samples));
        assert_int_equal(self->full_steps, computed(self) / ROWS);
        destroy(self);
    }
}

static void nothing_passes_a_drain_or_holds_it_up(void **state) {
    (void)state;
    for (int way = 0; way < WAYS; way++) {
        world *self = create(way, ROOMY);
        const request *earlier[] = {submit(self, 1024, 3, 5), submit(self, 1024, 3, 5)};
        self->barrier = self->count;
        const request *small = submit(self, 1, 3, 1);
        run(self, 1000);
        assert_int_equal(earlier[0]->unfinished + earlier[1]->unfinished, 0);
        assert_int_equal(small->first_token, 0);
        self->barrier = UINT64_MAX;
        finish(self);
        destroy(self);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_small_request_passes_long_prefills_and_all_prefill_once),
        cmocka_unit_test(a_long_prefill_keeps_half_of_the_rows_in_a_flood),
        cmocka_unit_test(a_small_request_passes_1024_samples),
        cmocka_unit_test(a_large_request_keeps_half_of_the_seats_in_a_flood),
        cmocka_unit_test(requests_of_one_size_keep_their_order_and_fill_every_step),
        cmocka_unit_test(nothing_passes_a_drain_or_holds_it_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
