#include "schedule/draft_price.h"

#include <math.h>

#include "base/sizes.h"

/* A power is known to 0.25 at first, and is likely to be near its neighbours. What has been learnt
 * fades by so much in each step, which lets a power drift by 0.1 in a thousand. */
static const double first_variance = 0.25 * 0.25, neighbours_correlation = 0.75, fading = 1.6e-4;

/* Goes so much of the way back to the first beliefs, so that drafts that were once found too dear
 * are tried again. */
static void fade(draft_price *self, double share) {
    double first[DOUBLINGS] = {first_variance}, pull = 1 - sqrt(1 - share);
    for (size_t apart = 1; apart < DOUBLINGS; apart++)
        first[apart] = first[apart - 1] * neighbours_correlation;
    for (size_t i = 0; i < DOUBLINGS; i++) {
        self->powers[i] += pull * (self->first_power - self->powers[i]);
        for (size_t j = 0; j < DOUBLINGS; j++)
            self->covariances[i][j] +=
                share * (first[i > j ? i - j : j - i] - self->covariances[i][j]);
    }
}

void draft_price_init(draft_price *self, double first_power) {
    *self = (draft_price){.first_power = first_power, .noise = 0.01};
    fade(self, 1);
}

void draft_offer_add(draft_offer *self, double chance) {
    size_t bin = size_min((size_t)(chance * CHANCE_BINS), CHANCE_BINS - 1);
    self->rows[bin]++;
    self->tokens[bin] += chance;
}

static double clamp(double value, double least, double most) {
    return value < least ? least : value > most ? most : value;
}

/* What is expected of a change in a step's rows. */
typedef struct forecast {
    size_t first, end;        /* the doublings that the change touches, */
    double shares[DOUBLINGS]; /* and how much of each it goes up */
    double mean, variance;    /* of the log2 of the ratio of times */
} forecast;

static forecast forecast_for(const draft_price *self, size_t rows, size_t new_rows) {
    double from = log2((double)rows), to = log2((double)new_rows);
    forecast made = {.first = (size_t)fmin(from, to),
                     .end = size_min((size_t)fmax(from, to) + 1, DOUBLINGS)};
    for (size_t i = made.first; i < made.end; i++) {
        made.shares[i] = clamp(to - (double)i, 0, 1) - clamp(from - (double)i, 0, 1);
        made.mean += made.shares[i] * self->powers[i];
    }
    for (size_t i = made.first; i < made.end; i++)
        for (size_t j = made.first; j < made.end; j++)
            made.variance += made.shares[i] * made.shares[j] * self->covariances[i][j];
    return made;
}

/* How many times as long a step takes with more rows, at so many standard deviations above what is
 * expected. */
static double slowdown(const draft_price *self, size_t rows, size_t more, double deviations) {
    forecast change = forecast_for(self, rows, more);
    return exp2(fmax(change.mean + deviations * sqrt(fmax(change.variance, 0)), 0));
}

/* A batch that nothing refills lasts as long as its slowest sequence. A token of any other saves
 * only its own row, and no share of the step. Three in four are taken to be such. */
static double worth_of_a_token(const draft_price *self, const draft_offer *offer) {
    size_t sequences = offer->plain.sequences;
    if (sequences == 1 || offer->has_queue)
        return 1;
    return (1 + 3 * fmin(forecast_for(self, sequences, 2 * sequences).mean, 1)) / 4;
}

/* Doubt about a power counts in favour of drafts, since trying is the only way to find out. Nothing
 * is learnt beside a prefill, so there it counts against them. */
double draft_price_threshold(const draft_price *self, const draft_offer *offer) {
    size_t sequences = offer->plain.sequences, plain_rows = offer->plain.rows, rows = 0;
    double deviations = plain_rows == sequences ? -0.5 : 1;
    double plain = slowdown(self, sequences, plain_rows, 0); /* over a step with no prefill */
    double worth = worth_of_a_token(self, offer), tokens = 0;
    double best = 1 + offer->overhead, threshold = INFINITY;
    for (size_t bin = CHANCE_BINS; bin-- > 0 && rows < offer->spare_rows;) {
        size_t more = size_min(offer->rows[bin], offer->spare_rows - rows);
        if (more == 0)
            continue;
        rows += more;
        tokens += offer->tokens[bin] * (double)more / (double)offer->rows[bin];
        double time = 1 + plain * (slowdown(self, plain_rows, plain_rows + rows, deviations) - 1);
        double speed = (1 + worth * tokens / (double)sequences) / time;
        if (speed > best) {
            best = speed;
            threshold = (double)bin / CHANCE_BINS;
        }
    }
    return threshold;
}

/* One step in 33 is plain, and more while the price of the latest drafts is in doubt. */
bool draft_price_needs_plain_step(const draft_price *self) {
    if (self->drafted_steps == 0)
        return false;
    forecast drafted = forecast_for(self, self->last.rows, self->last.rows + self->last.draft_rows);
    return self->drafted_steps >= 32 || (double)self->drafted_steps * drafted.variance > 0.08;
}

static bool is_decode(priced_step step) {
    return step.seconds > 0 && step.sequences > 0 && step.rows == step.sequences;
}

/* A stall of the machine is no news about rows, so a surprise counts for two deviations at most. */
static void compare(draft_price *self, priced_step before, priced_step step) {
    fade(self, fading);
    forecast change =
        forecast_for(self, before.rows + before.draft_rows, step.rows + step.draft_rows);
    double variance = change.variance + self->noise, most = 2 * sqrt(variance);
    double surprise = clamp(log2(step.seconds / before.seconds) - change.mean, -most, most);
    double gains[DOUBLINGS] = {0};
    for (size_t i = 0; i < DOUBLINGS; i++)
        for (size_t j = change.first; j < change.end; j++)
            gains[i] += self->covariances[i][j] * change.shares[j] / variance;
    for (size_t i = 0; i < DOUBLINGS; i++) {
        self->powers[i] = clamp(self->powers[i] + gains[i] * surprise, 0, 2);
        for (size_t j = 0; j < DOUBLINGS; j++)
            self->covariances[i][j] -= gains[i] * gains[j] * variance;
    }
    self->noise = fmax(self->noise + (surprise * surprise - self->noise) / 32, 1e-4);
}

void draft_price_learn(draft_price *self, priced_step step) {
    size_t fewer = size_min(step.sequences, self->last.sequences),
           more = size_max(step.sequences, self->last.sequences);
    if (is_decode(self->last) && is_decode(step) && more - fewer <= fewer / 16)
        compare(self, self->last, step);
    self->last = step;
    self->drafted_steps = step.draft_rows > 0 ? self->drafted_steps + 1 : 0;
}
