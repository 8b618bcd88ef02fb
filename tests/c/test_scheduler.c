/* The scheduler drives a pretend model whose KV slot holds a hash of its whole prefix, its salt and
 * the weights that computed it. Any wrong page, stale hit or gap then shows in what a row reads. */
#include "testing.h"

#include <string.h>

#include "base/random.h"
#include "base/sizes.h"
#include "schedule/drafts.h"

enum { CLIENTS = 10, PAGES = 14, LONGEST = 96, TABLE = LONGEST / PAGE_TOKENS, MOST_ROWS = 128 };
enum { GROUPS = 3, GROUP_STRIDE = MOST_ROWS + CLIENTS * TABLE };

typedef struct client {
    sequence sequence;
    bool live;
    int32_t tokens[LONGEST];
    uint32_t pages[TABLE * GROUPS];
    size_t stop_length, next_logits; /* it may stop before its final length */
    uint64_t scored_on;
} client;

typedef struct world {
    scheduler queue;
    size_t window;      /* of the second cache group; 0 if there is none */
    size_t state_slots; /* of the last group; 0 if there is no recurrent one */
    client clients[CLIENTS];
    uint64_t kv[GROUPS][PAGES * PAGE_TOKENS];
    uint64_t seed, draws, tickets, weights, finished;
    bool schedules_ahead,
        begun;               /* the second: the current step has run, and is yet to be sampled */
    bool drafts, has_drafts; /* the second: the current step */
    bool next_has_priority, next_is_large;
    uint64_t barrier; /* 0 for none */
    size_t steps_ahead, rows_in_vain, passed, passed_as_small;
    batch_counts counts;
    int32_t tokens[MOST_ROWS];
    uint32_t positions[MOST_ROWS], tables[GROUPS * GROUP_STRIDE];
    span spans[2 * CLIENTS];
} world;

static size_t pick(world *self, size_t least, size_t most) {
    return least + random_at(self->seed, self->draws++) % (most - least + 1);
}

static int32_t token_at(const sequence *owner, size_t position) {
    return position < owner->length ? sequence_token(owner, position)
                                    : owner->draft.tokens[position - owner->length];
}

static uint64_t prefix_hash(const world *self, const sequence *owner, size_t position) {
    uint64_t hash = random_at(owner->salt, self->weights);
    for (size_t i = 0; i <= position; i++)
        hash = random_at(hash, (uint64_t)token_at(owner, i));
    return hash;
}

static void submit(world *self, client *who, size_t prompt, size_t output, size_t group) {
    *who = (client){.live = true, .stop_length = prompt + output, .next_logits = prompt - 1};
    for (size_t i = 0; i < prompt; i++) /* groups share their first page, then part ways */
        who->tokens[i] = (int32_t)(i < 20 ? i : i * (group + 1));
    who->sequence = (sequence){.prompt = who->tokens,
                               .output = who->tokens + prompt,
                               .prompt_length = prompt,
                               .length = prompt,
                               .final_length = prompt + output,
                               .logits_from = prompt - 1,
                               .table = {who->pages, .groups = self->queue.cache.groups},
                               .samples = self->next_is_large ? LARGE_SAMPLES : 1,
                               .ticket = self->tickets++};
    if (self->next_has_priority && scheduler_add_with_priority(&self->queue, &who->sequence))
        self->passed++;
    else
        scheduler_add(&self->queue, &who->sequence);
}

static void leave(client *who) {
    scheduler_remove(&who->sequence);
    who->live = false;
}

static const sequence *owner_of(const world *self, const span *rows) {
    uint32_t offset = 0;
    const chunk *part = self->queue.chunks;
    for (; offset < rows->first_page; part++)
        offset +=
            (uint32_t)divide_up(part->first + part->rows + part->owner->draft_rows, PAGE_TOKENS);
    return part->owner;
}

static void create(world *self, step_limits limits, size_t pages, bool caching) {
    cache_layout cache = cache_layout_begin(BERTH_FLOAT32);
    if (self->window)
        cache_layout_group(&cache, (cache_need){&sliding_window_cache, self->window}, &(size_t){0});
    if (self->state_slots) {
        cache_layout_group(&cache, (cache_need){&recurrent_cache, 0}, &(size_t){0});
        cache.state_slots = self->state_slots;
    }
    cache.caches_prefixes = caching;
    cache_layout_size(&cache, pages, &limits);
    assert_int_equal(scheduler_create(&self->queue, limits, &cache, NULL), BERTH_OK);
}

static batch batch_of(world *self) {
    return (batch){&self->counts,
                   self->tokens,
                   self->positions,
                   self->tables,
                   self->spans,
                   self->tables + MOST_ROWS,
                   self->queue.cache.groups,
                   GROUP_STRIDE};
}

/* As in a real layer, every row stores before any reads. */
static void run_layer(world *self, size_t group, size_t window) {
    batch input = batch_of_group(batch_of(self), group);
    uint64_t *kv = self->kv[group];
    for (int reading = 0; reading < 2; reading++) {
        for (const span *rows = self->spans; rows < self->spans + self->counts.spans; rows++) {
            const sequence *owner = owner_of(self, rows);
            const uint32_t *table = input.pages + rows->first_page;
            for (size_t i = 0; !reading && i < rows->rows; i++) {
                size_t row = rows->first_row + i, position = rows->first_position + i;
                assert_int_equal(self->positions[row], position);
                assert_int_equal(self->tokens[row], token_at(owner, position));
                kv[input.slot_mapping[row]] = prefix_hash(self, owner, position);
            }
            size_t first = rows->first_position + 1 - size_min(window, rows->first_position + 1);
            for (size_t at = first; reading && at < rows->first_position + rows->rows; at++)
                assert_int_equal(kv[table[at / 16] * 16 + at % 16], prefix_hash(self, owner, at));
        }
    }
}

/* A state is the hash of its prefix too. Sequences run at once, so none may touch a slot that
 * another writes. */
static void run_recurrence(world *self, size_t group) {
    batch input = batch_of_group(batch_of(self), group);
    static const sequence several;
    const sequence *readers[PAGES] = {0}, *writers[PAGES] = {0};
    for (const span *rows = self->spans; rows < self->spans + self->counts.spans; rows++) {
        const sequence *owner = owner_of(self, rows);
        uint32_t source = input.pages[rows->first_page];
        bool starts = rows == self->spans || rows[-1].first_page != rows->first_page;
        if (starts && rows->first_position == 0) {
            assert_int_equal(source, NO_STATE);
        } else if (starts) {
            assert_in_range(source, 0, self->state_slots - 1);
            assert_null(writers[source]);
            assert_int_equal(self->kv[group][source],
                             prefix_hash(self, owner, rows->first_position - 1));
            readers[source] = readers[source] ? &several : owner;
        }
        for (size_t i = 0; i < rows->rows; i++) {
            uint32_t slot = input.slot_mapping[rows->first_row + i];
            if (slot == NO_STATE)
                continue;
            assert_true(!writers[slot] && (!readers[slot] || readers[slot] == owner));
            writers[slot] = owner;
            self->kv[group][slot] = prefix_hash(self, owner, rows->first_position + i);
        }
    }
}

static void run_model(world *self) {
    if (self->state_slots)
        run_recurrence(self, self->queue.cache.groups - 1);
    run_layer(self, FULL_GROUP, SIZE_MAX);
    if (self->window)
        run_layer(self, 1, self->window);
}

/* Tokens are 1 or 2 at random, so half of these guesses are right. */
static bool schedule_with_drafts(world *self, uint64_t barrier, const batch *input) {
    scheduler *queue = &self->queue;
    if (!scheduler_schedule(queue, barrier))
        return false;
    for (sequence *next = queue->first; self->drafts && next && next->running; next = next->after) {
        if (!sequence_is_sampled(next))
            continue;
        size_t count = size_min(pick(self, 0, 4), drafts_most_tokens(queue, next));
        next->draft = (draft){.position = next->length, .count = count};
        for (size_t i = 0; i < count; i++) {
            next->draft.tokens[i] = (int32_t)pick(self, 1, 2);
            next->draft.chances[i] = 1;
        }
    }
    self->has_drafts = drafts_add(queue, 0.5) > 0;
    scheduler_write_batch(queue, input);
    return true;
}

static bool schedule(world *self, bool ahead) {
    batch input = batch_of(self);
    uint64_t barrier = self->barrier ? self->barrier : UINT64_MAX;
    if (ahead ? !scheduler_schedule_ahead(&self->queue, barrier, &input)
              : !schedule_with_drafts(self, barrier, &input))
        return false;
    assert_in_range(self->counts.rows, 1, self->queue.limits.rows);
    assert_in_range(self->counts.logits, 0, self->queue.limits.logits_rows);
    assert_in_range(self->queue.chunk_count, 1, self->queue.limits.sequences);
    assert_in_range(self->queue.running, 1,
                    self->queue.limits.sequences + (self->passed ? MAX_PRIORITY : 0));
    self->passed_as_small += self->queue.passing.passed;
    return true;
}

static void sample_row(world *self, client *who, size_t position) {
    if (position == 0)
        who->scored_on = self->weights;
    if (who->sequence.scoring)
        assert_int_equal(who->scored_on, self->weights);
    assert_true(position == who->next_logits || (position == 0 && who->sequence.scoring));
    who->next_logits = position + 1;
    if (position + 1 < who->sequence.length)
        return;
    bool awaited = sequence_is_awaited(&who->sequence);
    int32_t token = (int32_t)pick(self, 1, 2);
    if (awaited)
        self->tokens[who->sequence.awaiting_row] = token;
    who->sequence.scoring = false;
    who->tokens[who->sequence.length++] = token;
    assert_false(awaited && who->sequence.length == who->sequence.final_length);
    if (who->sequence.length == who->stop_length) {
        leave(who);
        self->finished++;
        self->rows_in_vain += awaited;
    }
}

static bool step(world *self) {
    if (!self->begun && !schedule(self, false))
        return false;
    if (!self->begun)
        run_model(self);
    const logits_list *logits = &self->queue.logits;
    for (size_t row = 0; row < logits->count; row++)
        assert_int_equal(logits->rows[row].position, self->positions[row]);
    uint64_t preemptions = self->queue.preemptions;
    self->begun = self->schedules_ahead && !self->has_drafts && schedule(self, true);
    assert_int_equal(self->queue.preemptions, preemptions);
    do {
        for (size_t row = 0; row < logits->count; row++)
            if (logits->rows[row].owner)
                sample_row(self, (client *)logits->rows[row].owner, logits->rows[row].position);
    } while (self->has_drafts && drafts_accept(&self->queue));
    if (self->begun) {
        scheduler_catch_up(&self->queue);
        run_model(self);
        self->steps_ahead++;
    }
    return true;
}

/* As before any command. */
static void finish_step(world *self) {
    bool schedules_ahead = self->schedules_ahead;
    self->schedules_ahead = false;
    if (self->begun)
        step(self);
    self->schedules_ahead = schedules_ahead;
}

static void act(world *self) {
    client *who = &self->clients[pick(self, 0, CLIENTS - 1)];
    size_t action = pick(self, 0, 99);
    if (action < 30 && !who->live) {
        size_t prompt = pick(self, 1, 60), output = pick(self, 1, LONGEST - prompt);
        self->next_has_priority = self->seed % 3 == 0 && pick(self, 0, 3) == 0;
        self->next_is_large = self->seed % 4 < 2 && pick(self, 0, 2) > 0;
        submit(self, who, prompt, output, pick(self, 0, 2));
        who->stop_length -= pick(self, 0, 1) * pick(self, 0, output - 1);
        who->sequence.salt = pick(self, 0, 3) == 0;
        who->sequence.scoring = pick(self, 0, 4) == 0;
        if (who->sequence.scoring)
            who->sequence.logits_from = who->next_logits = 0;
    } else if (action < 2) {
        leave(who);
    } else if (action == 99) {
        finish_step(self);
        scheduler_retract(&self->queue);
        kv_cache_advance_epoch(&self->queue.cache);
        self->weights++;
    } else {
        bool has_work = self->queue.running + self->queue.waiting > 0 || self->begun;
        assert_int_equal(step(self), has_work);
    }
}

static void every_row_reads_its_own_prefix_and_no_page_leaks(void **state) {
    (void)state;
    uint64_t state_hits = 0, passed_as_small = 0, accepted[2] = {0}, drafted[2] = {0};
    for (uint64_t seed = 1; seed <= 240; seed++) {
        world self = {
            .seed = random_mix(seed), .schedules_ahead = seed % 2, .drafts = seed % 7 < 3};
        step_limits limits = {.rows = pick(&self, 1, 48), .sequence_pages = TABLE};
        limits.sequences = pick(&self, 1, size_min(limits.rows, CLIENTS));
        limits.logits_rows = pick(&self, limits.sequences, limits.rows);
        size_t pages = pick(&self, TABLE, PAGES);
        self.window = (seed - 1) / 60 % 2 ? pick(&self, 1, 40) : 0;
        self.state_slots = seed > 120 ? pick(&self, 1, PAGES) : 0;
        create(&self, limits, pages, seed % 5);
        for (int i = 0; i < 1500; i++)
            act(&self);
        for (int steps = 0; step(&self); steps++)
            assert_in_range(steps, 0, CLIENTS * LONGEST * 4);
        assert_null(self.queue.first);
        assert_int_equal(self.queue.running + self.queue.waiting, 0);
        assert_null(self.queue.passing.first);
        assert_int_equal(self.queue.passing.large + self.queue.passing.passed, 0);
        passed_as_small += self.passed_as_small;
        accepted[self.state_slots > 0] += self.queue.accepted_tokens;
        drafted[self.state_slots > 0] += self.queue.draft_tokens;
        for (const page_pool *pool = self.queue.cache.pools;
             pool < self.queue.cache.pools + self.queue.cache.groups; pool++)
            assert_int_equal(pool->unused, pool->count);
        assert_true(self.finished > 0 && self.queue.preemptions > 0);
        assert_int_equal(self.steps_ahead > 0 && self.rows_in_vain > 0, self.schedules_ahead);
        assert_true(seed % 5 || self.queue.cached_tokens == 0);
        state_hits += self.state_slots ? self.queue.cached_tokens : 0;
        scheduler_destroy(&self.queue);
    }
    assert_true(state_hits > 10000 && passed_as_small > 1000);
    for (int recurrent = 0; recurrent < 2; recurrent++)
        assert_in_range(accepted[recurrent], 1000, drafted[recurrent] / 2);
}

static const step_limits roomy = {MOST_ROWS, CLIENTS, CLIENTS, TABLE};

static void samples_of_one_prompt_prefill_once_in_one_step(void **state) {
    (void)state;
    for (size_t window = 0; window <= 20; window += 20) {
        world self = {.window = window};
        create(&self, roomy, PAGES, true);
        for (size_t i = 0; i < 4; i++)
            submit(&self, &self.clients[i], 67, 5, 0);
        assert_true(step(&self));
        assert_int_equal(self.counts.rows, 67 + 3 * 3);
        assert_int_equal(self.counts.logits, 4);
        scheduler_destroy(&self.queue);
    }
}

static void a_sequence_holds_only_the_pages_that_its_window_and_its_step_touch(void **state) {
    (void)state;
    enum { WINDOW = 9, CHUNK = 20 };
    for (int ahead = 0; ahead < 2; ahead++) {
        world self = {.window = WINDOW, .schedules_ahead = ahead};
        create(&self, (step_limits){CHUNK, CLIENTS, CLIENTS, TABLE}, PAGES, true);
        submit(&self, &self.clients[0], 70, LONGEST - 70, 0);
        const page_pool *pool = &self.queue.cache.pools[1];
        while (step(&self) && self.clients[0].live) {
            const chunk *last = self.queue.chunks;
            size_t first_seen = last->first + 1 - size_min(WINDOW, last->first + 1);
            assert_int_equal(pool->count - pool->unused,
                             (last->first + last->rows - 1) / 16 - first_seen / 16 + 1);
        }
        assert_int_equal(self.clients[0].sequence.length, LONGEST);
        scheduler_destroy(&self.queue);
    }
}

static size_t cached_pages(const world *self, const client *who, size_t length) {
    sequence again = {.prompt = who->tokens, .prompt_length = length, .logits_from = length - 1};
    return scheduler_cached_pages(&self->queue, &again);
}

static void a_hit_needs_the_window_before_it_and_nothing_earlier(void **state) {
    (void)state;
    world self = {.window = PAGE_TOKENS};
    create(&self, (step_limits){PAGE_TOKENS, 1, 1, TABLE}, PAGES, true);
    while (self.queue.cache.pools[1].unused > 4)
        pages_take(&self.queue.cache.pools[1]);
    client *who = &self.clients[0];
    submit(&self, who, LONGEST - 1, 1, 0);
    while (step(&self))
        continue;
    /* Its six pages of the window group went through a pool of four. */
    assert_int_equal(cached_pages(&self, who, 5 * PAGE_TOKENS + 1), 5);
    assert_int_equal(cached_pages(&self, who, 3 * PAGE_TOKENS + 1), 3);
    assert_int_equal(cached_pages(&self, who, 2 * PAGE_TOKENS + 1), 0);
    scheduler_destroy(&self.queue);
}

static void samples_of_one_prompt_wait_a_step_for_its_snapshot(void **state) {
    (void)state;
    world self = {.state_slots = 8};
    create(&self, roomy, PAGES, true);
    for (size_t i = 0; i < 4; i++)
        submit(&self, &self.clients[i], 75, 5, 0);
    assert_true(step(&self));
    assert_int_equal(self.counts.rows, 75);
    assert_true(step(&self));
    assert_int_equal(self.counts.rows, 1 + 3 * 11);
    scheduler_destroy(&self.queue);
}

/* With async scheduling, the row of its last token may already have replaced the snapshot before.
 */
static void an_answer_leaves_one_snapshot_at_its_last_page_wherever_it_stops(void **state) {
    (void)state;
    for (size_t length = 62; length < 67; length++)
        for (int ahead = 0; ahead < 2; ahead++) {
            world self = {.state_slots = 5, .schedules_ahead = ahead};
            create(&self, roomy, PAGES, true);
            client *who = &self.clients[0];
            submit(&self, who, 5, LONGEST - 5, 0);
            who->stop_length = length;
            while (step(&self))
                continue;
            size_t pages = (length - !ahead) / PAGE_TOKENS;
            assert_int_equal(cached_pages(&self, who, length + 1), pages);
            assert_int_equal(cached_pages(&self, who, pages * PAGE_TOKENS), 0);
            scheduler_destroy(&self.queue);
        }
}

static void a_sequence_carried_across_an_update_publishes_nothing(void **state) {
    (void)state;
    world self = {0};
    create(&self, roomy, PAGES, true);
    submit(&self, &self.clients[0], 10, 60, 0);
    assert_true(step(&self));
    kv_cache_advance_epoch(&self.queue.cache);
    while (step(&self))
        continue;
    for (size_t i = 0; i < PAGES; i++)
        assert_int_equal(self.queue.cache.pools[FULL_GROUP].pages[i].serial, 0);
    scheduler_destroy(&self.queue);
}

static void scheduling_ahead_publishes_the_same_pages(void **state) {
    (void)state;
    for (int ahead = 0; ahead < 2; ahead++) {
        world self = {.schedules_ahead = ahead};
        create(&self, roomy, PAGES, true);
        client *who = &self.clients[0];
        submit(&self, who, 10, 2 * PAGE_TOKENS + 1 - 10, 0);
        while (step(&self))
            continue;
        assert_int_equal(cached_pages(&self, who, who->stop_length), 2);
        scheduler_destroy(&self.queue);
    }
}

static void a_sequence_with_priority_starts_at_once_unless_a_drain_came_first(void **state) {
    (void)state;
    world self = {0};
    step_limits two_seats = {MOST_ROWS, 2, 2, TABLE};
    create(&self, two_seats, PAGES, true);
    for (size_t i = 0; i < 4; i++)
        submit(&self, &self.clients[i], 3, 20, 0);
    assert_true(step(&self));
    self.next_has_priority = true;
    client *short_one = &self.clients[4];
    submit(&self, short_one, 3, 2, 0);

    self.barrier = short_one->sequence.ticket;
    assert_true(step(&self));
    assert_false(short_one->sequence.running);
    self.barrier = 0;
    assert_true(step(&self) && step(&self));
    assert_false(short_one->live);
    assert_int_equal(self.queue.preemptions, 0);
    assert_int_equal(self.queue.waiting, 2);
    scheduler_destroy(&self.queue);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_row_reads_its_own_prefix_and_no_page_leaks),
        cmocka_unit_test(samples_of_one_prompt_prefill_once_in_one_step),
        cmocka_unit_test(a_sequence_holds_only_the_pages_that_its_window_and_its_step_touch),
        cmocka_unit_test(a_hit_needs_the_window_before_it_and_nothing_earlier),
        cmocka_unit_test(samples_of_one_prompt_wait_a_step_for_its_snapshot),
        cmocka_unit_test(an_answer_leaves_one_snapshot_at_its_last_page_wherever_it_stops),
        cmocka_unit_test(a_sequence_carried_across_an_update_publishes_nothing),
        cmocka_unit_test(scheduling_ahead_publishes_the_same_pages),
        cmocka_unit_test(a_sequence_with_priority_starts_at_once_unless_a_drain_came_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
