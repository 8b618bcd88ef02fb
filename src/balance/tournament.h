/* A tournament tree: finds the least of some keys at once, and takes a change of one in logarithmic
 * time. Ties go to the lower index. Its owner gives it the arrays. */
#ifndef BERTH_BALANCE_TOURNAMENT_H
#define BERTH_BALANCE_TOURNAMENT_H

#include <stddef.h>
#include <stdint.h>

typedef struct tournament {
    size_t count;
    double *keys; /* [count] */
    uint16_t
        *winners; /* [count]: match i is between 2i and 2i + 1, and key k stands at count + k */
} tournament;

static inline size_t tournament_winner_at(const tournament *self, size_t at) {
    return at < self->count ? self->winners[at] : at - self->count;
}

static inline void tournament_play(tournament *self, size_t match) {
    size_t a = tournament_winner_at(self, 2 * match), b = tournament_winner_at(self, 2 * match + 1);
    double lead = self->keys[a], other = self->keys[b];
    self->winners[match] = (uint16_t)(lead < other || (lead == other && a < b) ? a : b);
}

/* Call after writing `keys` directly. */
static inline void tournament_play_all(tournament *self) {
    for (size_t match = self->count - 1; match > 0; match--)
        tournament_play(self, match);
}

static inline void tournament_set(tournament *self, size_t index, double key) {
    self->keys[index] = key;
    for (size_t match = (self->count + index) / 2; match > 0; match /= 2)
        tournament_play(self, match);
}

static inline size_t tournament_least(const tournament *self) {
    return tournament_winner_at(self, 1);
}

#endif
