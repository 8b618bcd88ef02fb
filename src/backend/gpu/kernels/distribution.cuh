/* Softmax over the vocabulary, top-k and top-p without sorting, and sampling by the inverse CDF.
 * All the threads of a row's blocks make each call, and relay.cuh shares the work out. Totals and
 * sampled tokens have the bits of cpu/distribution.c.
 *
 * The temperature and the filters are applied as a logit is read, so the row is never rewritten. A
 * filter only raises `floor`, and the tokens at or above that are called possible. */
#ifndef BERTH_BACKEND_GPU_KERNELS_DISTRIBUTION_CUH
#define BERTH_BACKEND_GPU_KERNELS_DISTRIBUTION_CUH

#include "backend/gpu/kernels/relay.cuh"

struct distribution {
    const float *values;
    uint32_t count;
    uint64_t best;     /* the highest sort key among the values as they lie */
    float temperature; /* 0 to leave them so; otherwise the peak comes off first */
    uint64_t floor;    /* the lowest sort key that is possible */
    double total;      /* 0 until it is needed */
};

DEVICE uint32_t vocab_block_count(const distribution &self) {
    return divide_up_32(self.count, VOCAB_BLOCK);
}

/* Also a barrier. */
template <typename Join> DEVICE uint64_t join_warps(uint64_t value, Join join) {
    if (lane_index() == 0)
        relay().warp_results[warp_index()] = value;
    block_barrier();
    value = relay().warp_results[0];
    for (uint32_t warp = 1; warp < block_warps(); warp++)
        value = join(value, relay().warp_results[warp]);
    block_barrier();
    return value;
}

DEVICE uint64_t block_max(uint64_t value) {
    return join_warps(warp_max(value), [](uint64_t a, uint64_t b) { return most(a, b); });
}

DEVICE uint64_t block_sum(uint64_t value) {
    return join_warps(lanes_sum(value), [](uint64_t a, uint64_t b) { return a + b; });
}

DEVICE float tempered(const distribution &self, float value) {
    return self.temperature > 0 ? (value - value_in_key(self.best)) / self.temperature : value;
}

DEVICE float peak_of(const distribution &self) {
    return self.temperature > 0 ? 0 : value_in_key(self.best);
}

/* No token of the vocab_block has a higher sort key. */
DEVICE uint64_t highest_key(const distribution &self, uint32_t index) {
    return sort_key(tempered(self, vocab_blocks()[index].peak), 0);
}

/* The token's logit after the temperature and the filters. */
DEVICE float logit_of(const distribution &self, float value, uint32_t token) {
    value = tempered(self, value);
    return sort_key(value, token) >= self.floor ? value : -INFINITY;
}

/* One pass over the block's share of the row. SUM_LANES threads take each vocab_block. They give
 * `visit` its values and tokens, with minus infinity past the row's end, unless no key in it can
 * reach `floor`; then they call `close`, as a whole warp, with an index that may be past the last.
 */
template <typename Visit, typename Close>
DEVICE void walk(const distribution &self, uint64_t floor, Visit visit, Close close) {
    constexpr uint32_t each = VOCAB_BLOCK / SUM_LANES;
    uint32_t end = relay().end;
    for (uint32_t first = relay().first; first < end; first += block_threads() / SUM_LANES) {
        uint32_t index = first + thread_index() / SUM_LANES;
        uint32_t token = index * VOCAB_BLOCK + thread_index() % SUM_LANES;
        if (index < end && (!floor || highest_key(self, index) >= floor)) {
            float values[each];
            UNROLLED (uint32_t i = 0; i < each; i++)
                values[i] = token + i * SUM_LANES < self.count ? self.values[token + i * SUM_LANES]
                                                               : -INFINITY;
            UNROLLED (uint32_t i = 0; i < each; i++)
                visit(values[i], token + i * SUM_LANES);
        }
        close(index, index < end && thread_index() % SUM_LANES == 0);
    }
}

template <typename Visit> DEVICE void walk(const distribution &self, uint64_t floor, Visit visit) {
    walk(self, floor, visit, [](uint32_t, bool) {});
}

PASS void find_peaks(distribution self) {
    uint64_t best = 0, here = 0;
    walk(
        self, 0, [&](float value, uint32_t token) { here = most(here, sort_key(value, token)); },
        [&](uint32_t index, bool writes) {
            float peak = value_in_key((uint64_t)lanes_max<SUM_LANES>((uint32_t)(here >> 32)) << 32);
            if (writes)
                vocab_blocks()[index].peak = peak;
            best = most(best, here);
            here = 0;
        });
    best = block_max(best);
    if (thread_index() == 0)
        relay().tally[FIRST_MAXIMUM] = best;
}

/* Finds the argmax, and each vocab_block's peak. The functions below need a finite peak, and work
 * only on the row that was scanned last, since there is one set of summaries. */
DEVICE distribution scan_logits(const float *values, uint32_t count) {
    distribution self = {values, count, 0, 0, sort_key(-FLT_MAX, UINT32_MAX), 0};
    step_result best = take_pass([&] { find_peaks(self); },
                                 [] { return step_result{{relay().tally[FIRST_MAXIMUM]}}; });
    self.best = best.word[0];
    return self;
}

DEVICE void find_totals(distribution self) {
    float sum = 0, peak = peak_of(self);
    walk(
        self, self.floor,
        [&](float value, uint32_t token) {
            sum += exponential(logit_of(self, value, token) - peak);
        },
        [&](uint32_t index, bool writes) {
            sum = lanes_sum<SUM_LANES>(sum);
            if (writes)
                vocab_blocks()[index].total = sum;
            sum = 0;
        });
}

PASS double add_up(distribution self) {
    auto conclude = [&] {
        if (thread_index() == 0) {
            double total = 0;
            UNROLLED_BY (8, uint32_t i = 0; i < vocab_block_count(self); i++)
                total += vocab_blocks()[i].total;
            memcpy(relay().tally, &total, sizeof total);
        }
        block_barrier();
        return step_result{{relay().tally[0]}};
    };
    step_result bits = take_pass([&] { find_totals(self); }, conclude);
    double total;
    memcpy(&total, bits.word, sizeof total);
    return total;
}

DEVICE double total_of(distribution &self) {
    if (self.total == 0)
        self.total = add_up(self);
    return self.total;
}

/* One thread may ask, once the total is known. */
DEVICE float logprob_of(const distribution &self, uint32_t token) {
    return (float)((double)(logit_of(self, self.values[token], token) - peak_of(self)) -
                   log(self.total));
}

/* 1 for the likeliest token. */
PASS uint32_t rank_of(distribution self, uint32_t token) {
    auto count_better = [&] {
        uint64_t own = sort_key(tempered(self, self.values[token]), token), better = 0;
        walk(self, own, [&](float value, uint32_t other) {
            better += sort_key(tempered(self, value), other) > own;
        });
        better = block_sum(better);
        if (thread_index() == 0)
            relay().tally[0] = better;
    };
    return (uint32_t)take_pass(count_better, [] { return step_result{{relay().tally[0]}}; })
               .word[0] +
           1;
}

DEVICE void drop_below(distribution &self, uint64_t key) {
    self.floor = most(self.floor, key);
    self.total = 0;
}

/* Probabilities are added as integers, in these units, so that the order can't matter. */
#define MASS_UNITS 0x1p40F

/* Tallies the keys from `low` to `high` in bins of 2^shift, with their highest and their lowest. */
DEVICE void fill_bins(const distribution &self, bool by_mass, uint64_t low, uint64_t high,
                      uint32_t shift) {
    uint64_t *bins = thread_bins() + thread_index(), lowest = high, highest = low;
    for (uint32_t bin = 0; bin < RADIX_BINS; bin++)
        bins[bin * block_threads()] = 0;
    walk(self, low, [&](float value, uint32_t token) {
        value = tempered(self, value);
        uint64_t key = sort_key(value, token);
        if (key < low || key > high)
            return;
        bins[(uint32_t)((key - low) >> shift) * block_threads()] +=
            by_mass ? (uint64_t)(exponential(value) * MASS_UNITS) : 1;
        lowest = least(lowest, key);
        highest = most(highest, key);
    });
    uint64_t maxima[2] = {block_max(highest), block_max(~lowest)};
    if (thread_index() == 0)
        memcpy(relay().tally + FIRST_MAXIMUM, maxima, sizeof maxima);
    for (uint32_t bin = warp_index(); bin < RADIX_BINS; bin += block_warps()) {
        uint64_t sum = 0;
        for (uint32_t i = lane_index(); i < block_threads(); i += WARP)
            sum += thread_bins()[bin * block_threads() + i];
        sum = lanes_sum(sum);
        if (lane_index() == 0)
            relay().tally[bin] = sum;
    }
}

/* Gives the range of keys in the bin that reaches the goal, and what is left of that. */
DEVICE step_result choose_bin(uint64_t low, uint32_t shift, uint64_t goal) {
    const uint64_t *tally = relay().tally;
    uint64_t highest = tally[FIRST_MAXIMUM], lowest = ~tally[FIRST_MAXIMUM + 1];
    uint32_t bin = RADIX_BINS;
    while (bin > 0 && tally[bin - 1] < goal)
        goal -= tally[--bin];
    if (bin == 0 || lowest == highest)
        return {{lowest, lowest, goal}};
    low += (uint64_t)(bin - 1) << shift;
    return {{most(low, lowest), least(highest, low + (((uint64_t)1 << shift) - 1)), goal}};
}

/* Radix select, for top-k (by count) and top-p (by mass): adds up the possible tokens from the best
 * down, and returns the key at which the sum reaches `goal`, or failing that the last. Each pass
 * narrows the range of keys to one bin. */
PASS uint64_t radix_select(distribution self, bool by_mass, uint64_t goal) {
    for (uint64_t low = self.floor, high = sort_key(peak_of(self), 0);;) {
        uint32_t shift = 0;
        while ((high - low) >> shift >= RADIX_BINS)
            shift++;
        step_result range = take_pass([&] { fill_bins(self, by_mass, low, high, shift); },
                                      [&] { return choose_bin(low, shift, goal); });
        low = range.word[0], high = range.word[1], goal = range.word[2];
        if (low == high)
            return low;
    }
}

/* ---- For one block alone ---- */

/* Samples by the inverse CDF, once the total is known. Rounding can leave the target past the sum,
 * and then it is the last possible token. */
PASS uint32_t draw_token(distribution self, double fraction) {
    double target = fraction * self.total, before = 0, sum = 0;
    uint32_t start = 0, token = 0;
    if (thread_index() == 0)
        UNROLLED_BY (8, uint32_t i = 0; i < vocab_block_count(self); i++) {
            float total = vocab_blocks()[i].total;
            if (total > 0 && sum <= target)
                start = i * VOCAB_BLOCK, before = sum;
            sum += total;
        }
    start = (uint32_t)block_max(start);
    float *weights = (float *)thread_bins();
    for (uint32_t i = thread_index(); i < VOCAB_BLOCK; i += block_threads())
        weights[i] =
            start + i < self.count
                ? exponential(logit_of(self, self.values[start + i], start + i) - peak_of(self))
                : 0;
    block_barrier();
    if (thread_index() == 0)
        UNROLLED_BY (8, uint32_t i = 0; i < VOCAB_BLOCK; i++) {
            token = weights[i] > 0 && before <= target ? start + i : token;
            before += weights[i];
        }
    return (uint32_t)block_max(token);
}

/* Lists the tokens down to the key `last`, once the total is known. */
PASS void list_top(distribution self, uint64_t last, berth_token_value *top, uint32_t room) {
    uint64_t *keys = thread_bins();
    uint32_t *found = (uint32_t *)relay().tally;
    if (thread_index() == 0)
        *found = 0;
    block_barrier();
    walk(self, last, [&](float value, uint32_t token) {
        if (uint64_t key = sort_key(tempered(self, value), token); key >= last)
            keys[atomic_add(found, 1U)] = key;
    });
    block_barrier();
    for (uint32_t i = thread_index(); i < room; i += block_threads()) {
        if (i >= *found) {
            top[i] = {-1, -INFINITY};
            continue;
        }
        uint32_t better = 0, token = index_in_key(keys[i]);
        for (uint32_t j = 0; j < *found; j++)
            better += keys[j] > keys[i];
        top[better] = {(int32_t)token, logprob_of(self, token)};
    }
    block_barrier();
}

/* Lists the possible tokens in order, and returns their number. It overwrites the summaries'
 * totals, which share their place with the counts. */
PASS uint32_t list_possible(distribution self, int32_t *tokens) {
    uint32_t here = 0, count = 0;
    walk(
        self, self.floor,
        [&](float value, uint32_t token) { here += logit_of(self, value, token) > -INFINITY; },
        [&](uint32_t index, bool writes) {
            here = lanes_sum<SUM_LANES>(here);
            if (writes)
                vocab_blocks()[index].possible = here;
            here = 0;
        });
    block_barrier();
    for (uint32_t first = 0; first < vocab_block_count(self); first += block_threads()) {
        uint32_t index = first + thread_index(), place = 0, left = 0;
        for (uint32_t i = first; i < least(first + block_threads(), vocab_block_count(self)); i++) {
            if (i == index)
                place = count, left = vocab_blocks()[i].possible;
            count += vocab_blocks()[i].possible;
        }
        for (uint32_t token = index * VOCAB_BLOCK; left > 0; token++)
            if (logit_of(self, self.values[token], token) > -INFINITY)
                tokens[place++] = (int32_t)token, left--;
    }
    return count;
}

#endif
