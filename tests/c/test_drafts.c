/* Guesses from suffixes, and their price on pretend machines whose times are known. */
#include "testing.h"

#include <math.h>

#include "base/random.h"
#include "schedule/draft_price.h"
#include "schedule/suffixes.h"

enum { PROMPT = 40, OUTPUT = 4000, KEY = 7 };

typedef struct text {
    sequence sequence;
    int32_t tokens[PROMPT + OUTPUT];
} text;

/* The prompt counts from 0. */
static void begin(text *self) {
    for (int32_t i = 0; i < PROMPT; i++)
        self->tokens[i] = i;
    self->sequence = (sequence){self->tokens, self->tokens + PROMPT, PROMPT, .length = PROMPT};
}

static void append(suffix_table *table, text *self, int32_t token) {
    self->tokens[self->sequence.length++] = token;
    suffixes_add_token(table, KEY, &self->sequence);
}

static const draft *guess(const suffix_table *table, text *self, uint64_t key, size_t most) {
    suffixes_draft(table, (draft_request){.key = key, .most_tokens = most}, &self->sequence);
    return &self->sequence.draft;
}

static void a_draft_follows_the_longest_suffix_of_the_prompt_or_a_sibling(void **state) {
    (void)state;
    suffix_table table;
    text first, second;
    assert_int_equal(suffixes_create(&table, MIB, NULL), BERTH_OK);
    begin(&first);
    begin(&second);
    suffixes_add_prompt(&table, KEY, &first.sequence);
    assert_int_equal(guess(&table, &first, KEY, 3)->count, 0);
    append(&table, &first, 10);
    append(&table, &first, 11);
    const draft *made = guess(&table, &first, KEY, 3);
    assert_int_equal(made->count, 3);
    assert_memory_equal(made->tokens, ((int32_t[]){12, 13, 14}), 3 * sizeof(int32_t));
    assert_true(made->chances[0] < 1 && made->chances[2] < made->chances[1]);

    append(&table, &first, 99);
    made = guess(&table, &second, KEY, BERTH_MAX_DRAFT_TOKENS);
    assert_int_equal(made->count, 3);
    assert_memory_equal(made->tokens, ((int32_t[]){10, 11, 99}), 3 * sizeof(int32_t));
    assert_int_equal(guess(&table, &second, KEY + 1, 3)->count, 0);
    suffixes_destroy(&table);
}

/* The text goes round the prompt, but jumps within it after one token in ten. */
static void chances_come_to_say_how_often_guesses_are_right(void **state) {
    (void)state;
    suffix_table table;
    text self;
    assert_int_equal(suffixes_create(&table, MIB, NULL), BERTH_OK);
    begin(&self);
    double expected = 0, right = 0;
    for (int32_t at = 0, token = 0; at < OUTPUT; at++) {
        uint64_t bits = random_at(1, (uint64_t)at);
        token = (bits % 10 ? token + 1 : (int32_t)(bits >> 40)) % PROMPT;
        const draft *made = guess(&table, &self, KEY, 1);
        if (at >= OUTPUT / 2 && made->count > 0) {
            expected += made->chances[0];
            right += made->tokens[0] == token;
        }
        append(&table, &self, token);
    }
    assert_true(4 * right > OUTPUT && fabs(expected / right - 1) < 0.04);
    suffixes_destroy(&table);
}

/* The speed over plain decoding, where a step takes its rows to some power, and each token of a
 * draft is right with some chance. Times vary by a tenth, grow fivefold, and now and then stall. */
static double speed_up(double power, size_t sequences, double chance) {
    enum { STEPS = 1500 };
    draft_price price;
    draft_price_init(&price, 0.7);
    double tokens = 0, seconds = 0;
    for (uint64_t index = 0; index < STEPS; index++) {
        draft_offer offer = {.plain = {.sequences = sequences, .rows = sequences},
                             .spare_rows = 100000,
                             .has_queue = true};
        for (size_t row = 0; row < sequences * BERTH_MAX_DRAFT_TOKENS; row++)
            draft_offer_add(&offer, pow(chance, (double)(row % BERTH_MAX_DRAFT_TOKENS + 1)));
        double threshold =
            draft_price_needs_plain_step(&price) ? INFINITY : draft_price_threshold(&price, &offer);
        priced_step step = offer.plain;
        tokens++;
        for (int depth = 1; depth <= BERTH_MAX_DRAFT_TOKENS && pow(chance, depth) >= threshold;
             depth++) {
            step.draft_rows += sequences;
            tokens += pow(chance, depth);
        }
        double relative = pow(1 + (double)step.draft_rows / (double)sequences, power);
        uint64_t bits = random_at(sequences, index);
        seconds += relative;
        step.seconds = relative * (0.9 + 0.2 * random_fraction(bits)) *
                       (1 + 4 * (double)index / STEPS) * (bits % 50 ? 1 : 10);
        draft_price_learn(&price, step);
    }
    return tokens / seconds;
}

static double best_speed_up(double power, double chance) {
    double best = 1, tokens = 1;
    for (int depth = 1; depth <= BERTH_MAX_DRAFT_TOKENS; depth++) {
        tokens += pow(chance, depth);
        best = fmax(best, tokens / pow(1 + depth, power));
    }
    return best;
}

static void the_price_finds_nearly_the_best_length_of_draft_on_any_machine(void **state) {
    (void)state;
    const double powers[] = {0.1, 0.55, 1, 1.3}, chances[] = {0.3, 0.7, 0.95};
    for (size_t p = 0; p < COUNT_OF(powers); p++)
        for (size_t c = 0; c < COUNT_OF(chances); c++)
            for (size_t sequences = 1; sequences <= 6; sequences += 5) {
                double found = speed_up(powers[p], sequences, chances[c]);
                /* If rows look too dear from the start, nothing shows that they are cheap. */
                double best = chances[c] < 0.5 ? 1 : best_speed_up(powers[p], chances[c]);
                assert_in_range((size_t)(100 * found / best), best > 1 ? 93 : 98, 10000);
            }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_draft_follows_the_longest_suffix_of_the_prompt_or_a_sibling),
        cmocka_unit_test(chances_come_to_say_how_often_guesses_are_right),
        cmocka_unit_test(the_price_finds_nearly_the_best_length_of_draft_on_any_machine),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
