/* Whether drafted rows are worth their time. Pure: it is told how long steps take.
 *
 * A step's time goes as its rows to some power. That is near 0 where every weight is read anyway
 * and there is arithmetic to spare, and near 1 where each row brings its own experts or arithmetic
 * is the limit. Each doubling of the rows has its own power, which a Kalman filter learns from the
 * ratios of consecutive steps. In such a ratio, the lengths of the contexts and the load on the
 * machine cancel. */
#ifndef BERTH_SCHEDULE_DRAFT_PRICE_H
#define BERTH_SCHEDULE_DRAFT_PRICE_H

#include <stdbool.h>
#include <stddef.h>

enum { DOUBLINGS = 26, CHANCE_BINS = 64 };

/* A step in which so many sequences get a token. Its `rows` may include prefills. */
typedef struct priced_step {
    size_t sequences, rows, draft_rows;
    double seconds;
} priced_step;

typedef struct draft_price {
    double powers[DOUBLINGS], covariances[DOUBLINGS][DOUBLINGS];
    double first_power;
    double noise;         /* the variance of the logarithm of a ratio of times */
    priced_step last;     /* with no seconds, if the next step can't be compared with it */
    size_t drafted_steps; /* in a row */
} draft_price;

/* The rows that a step could draft, by their chance of being accepted. It starts zeroed. */
typedef struct draft_offer {
    priced_step plain;
    size_t spare_rows;
    bool has_queue;  /* a sequence that ends makes room for one that waits */
    double overhead; /* of any drafting, as a share of the step's time */
    size_t rows[CHANCE_BINS];
    double tokens[CHANCE_BINS];
} draft_offer;

void draft_price_init(draft_price *self, double first_power);

void draft_offer_add(draft_offer *self, double chance);

/* The least chance of the rows that give the most tokens a second; INFINITY if that is none. */
double draft_price_threshold(const draft_price *self, const draft_offer *offer);

/* Whether the coming step should do without drafts even if they pay, to be compared with. */
bool draft_price_needs_plain_step(const draft_price *self);

/* Call after every step. One whose time says nothing has no seconds. */
void draft_price_learn(draft_price *self, priced_step step);

#endif
