#include "backend/cpu/distribution.h"

#include "base/arithmetic.h"
#include "base/sizes.h"

/* The two loops that see every logit are built for each vector width, with the same bits. The
 * thread sanitizer can't start a program that chooses functions while it is loaded. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__) &&                  \
    !defined(__clang__)
#define WIDEST __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST
#endif

/* Floats as integers in the same order. Any NaN is above infinity. */
static int32_t ordered(float value) {
    uint32_t bits = float_bits(value);
    return (int32_t)choose_bits(value < 0, bits ^ 0x7fffffff, bits & 0x7fffffff);
}

WIDEST static float highest(const float *values, size_t count) {
    int32_t peak = ordered(-INFINITY);
    for (size_t i = 0; i < count; i++)
        peak = ordered(values[i]) > peak ? ordered(values[i]) : peak;
    return float_from_bits(peak < 0 ? (uint32_t)peak ^ 0x7fffffff : (uint32_t)peak);
}

WIDEST static float block_total(const float *values, size_t count, float peak) {
    float weights[VOCAB_BLOCK], lanes[SUM_LANES] = {0};
    for (size_t i = 0; i < count; i++)
        weights[i] = exponential(values[i] - peak);
    memset(weights + count, 0, (VOCAB_BLOCK - count) * sizeof *weights);
    for (size_t at = 0; at < VOCAB_BLOCK; at += SUM_LANES)
        for (size_t lane = 0; lane < SUM_LANES; lane++)
            lanes[lane] += weights[at + lane];
    return lanes_total(lanes);
}

static size_t block_end(const distribution *self, size_t start) {
    return size_min(start + VOCAB_BLOCK, self->count);
}

distribution scan_logits(const float *values, size_t count, vocab_block *blocks) {
    distribution self = {values, count, blocks, .peak = -INFINITY};
    for (size_t at = 0; at < count; at += VOCAB_BLOCK) {
        float peak = blocks[at / VOCAB_BLOCK].peak =
            highest(values + at, block_end(&self, at) - at);
        self.peak = ordered(peak) > ordered(self.peak) ? peak : self.peak;
    }
    return self;
}

double total_of(distribution *self) {
    if (self->total > 0)
        return self->total;
    for (size_t at = 0; at < self->count; at += VOCAB_BLOCK) {
        vocab_block *part = &self->blocks[at / VOCAB_BLOCK];
        part->total = exponential(part->peak - self->peak) > 0
                          ? block_total(self->values + at, block_end(self, at) - at, self->peak)
                          : 0;
        self->total += part->total;
    }
    return self->total;
}

/* The peak comes off in float, as it does before a temperature, so that at 1 the modes agree. */
float logprob_of(distribution *self, size_t token) {
    return (float)((double)(self->values[token] - self->peak) - log(total_of(self)));
}

uint32_t rank_of(const distribution *self, size_t token) {
    float own = self->values[token];
    uint32_t rank = 1;
    for (size_t at = 0; at < self->count; at += VOCAB_BLOCK) {
        if (self->blocks[at / VOCAB_BLOCK].peak < own)
            continue;
        uint32_t end = (uint32_t)block_end(self, at);
        for (uint32_t i = (uint32_t)at; i < end; i++)
            rank += (self->values[i] > own) | ((self->values[i] == own) & (i < (uint32_t)token));
    }
    return rank;
}

/* A sort key is greater for a greater logit, and then for a lower id. */
static uint64_t sort_key(float logit, size_t token) {
    uint32_t bits = float_bits(logit + 0.0F); /* -0 ties with 0 */
    return (uint64_t)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | (uint32_t)~token;
}

/* Puts `key` at or below `at`, in a min-heap. */
static void sink(uint64_t *heap, size_t count, size_t at, uint64_t key) {
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= key)
            break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

static void make_heap(uint64_t *keys, size_t count) {
    for (size_t at = count / 2; at-- > 0;)
        sink(keys, count, at, keys[at]);
}

/* Puts the best first. */
static void sort_heap(uint64_t *heap, size_t count) {
    while (count-- > 1) {
        uint64_t least = heap[0];
        sink(heap, count, 0, heap[count]);
        heap[count] = least;
    }
}

size_t top_tokens(const distribution *self, size_t most, uint64_t *keys) {
    size_t count = 0;
    float floor = most > 0 ? -INFINITY : INFINITY;
    for (size_t at = 0; at < self->count; at += VOCAB_BLOCK) {
        if (self->blocks[at / VOCAB_BLOCK].peak <= floor)
            continue;
        for (size_t token = at; token < block_end(self, at); token++) {
            if (self->values[token] <= floor)
                continue;
            if (count == most) {
                sink(keys, count, 0, sort_key(self->values[token], token));
            } else {
                keys[count++] = sort_key(self->values[token], token);
                if (count < most)
                    continue;
                make_heap(keys, count);
            }
            floor = self->values[token_in_key(keys[0])];
        }
    }
    if (count < most)
        make_heap(keys, count);
    sort_heap(keys, count);
    return count;
}

void drop_below(distribution *self, float *logits, float floor, size_t ties_end) {
    for (size_t at = 0; at < self->count; at += VOCAB_BLOCK) {
        uint32_t end = (uint32_t)block_end(self, at);
        for (uint32_t i = (uint32_t)at; i < end; i++)
            logits[i] = float_from_bits(choose_bits(
                (logits[i] < floor) | ((logits[i] == floor) & (i >= (uint32_t)ties_end)),
                float_bits(-INFINITY), float_bits(logits[i])));
        float *peak = &self->blocks[at / VOCAB_BLOCK].peak;
        if (*peak <= floor)
            *peak = *peak < floor ? -INFINITY : highest(logits + at, end - at);
    }
    self->total = 0;
}

/* The first of the sorted tokens that brings `sum` to `goal`, or failing that the last. */
static uint32_t token_reaching(const float *logits, const uint64_t *keys, size_t count, double sum,
                               double goal) {
    size_t last = 0;
    while ((sum += exponential(logits[token_in_key(keys[last])])) < goal && last + 1 < count)
        last++;
    return token_in_key(keys[last]);
}

uint32_t last_of_top_k(const distribution *self, uint64_t *keys, size_t top_k, double top_p) {
    size_t kept = top_tokens(self, top_k, keys);
    double total = 0;
    for (size_t i = 0; i < kept; i++)
        total += exponential(self->values[token_in_key(keys[i])]);
    return token_reaching(self->values, keys, kept, 0, top_p < 1 ? top_p * total : INFINITY);
}

enum { BINS_IN_A_NAT = 32, BINS = 64 * BINS_IN_A_NAT };

static size_t bin_of(float logit) {
    return (size_t)(int32_t)(-logit * BINS_IN_A_NAT);
}

/* A flat distribution leaves most of the vocabulary in the running. So tokens are weighed in narrow
 * bins, and only the bin in which the sum is reached is sorted. */
uint32_t last_of_top_p(distribution *self, uint64_t *keys, double top_p) {
    /* Tokens below this floor can't add up to what top-p leaves out. */
    float floor = (float)log((1 - top_p) * total_of(self) / (double)self->count) - 1;
    size_t count = 0;
    for (size_t at = 0; at < self->count; at += VOCAB_BLOCK) {
        if (self->blocks[at / VOCAB_BLOCK].peak <= floor)
            continue;
        for (size_t token = at; token < block_end(self, at); token++) {
            keys[count] = token;
            count += self->values[token] > floor;
        }
    }
    double weights[BINS] = {0}, before = 0, goal = top_p * self->total;
    size_t bin = 0, last_bin = 0, in_bin = 0;
    for (size_t i = 0; i < count; i++) {
        float logit = self->values[keys[i]];
        weights[bin_of(logit)] += exponential(logit);
        last_bin = size_max(last_bin, bin_of(logit));
    }
    while (bin < last_bin && before + weights[bin] < goal)
        before += weights[bin++];
    for (size_t i = 0; i < count; i++)
        if (bin_of(self->values[keys[i]]) == bin)
            keys[in_bin++] = sort_key(self->values[keys[i]], keys[i]);
    make_heap(keys, in_bin);
    sort_heap(keys, in_bin);
    return token_reaching(self->values, keys, in_bin, before, goal);
}

/* Rounding can leave the target past the sum; then it is the last possible token. */
int32_t draw_token(distribution *self, double fraction) {
    double target = fraction * total_of(self), before = 0, sum = 0;
    size_t start = 0, token = 0;
    for (size_t at = 0; at < self->count && sum <= target; at += VOCAB_BLOCK) {
        float total = self->blocks[at / VOCAB_BLOCK].total;
        if (total > 0) {
            start = at;
            before = sum;
        }
        sum += total;
    }
    for (size_t at = start; at < block_end(self, start) && before <= target; at++) {
        float weight = exponential(self->values[at] - self->peak);
        token = weight > 0 ? at : token;
        before += weight;
    }
    return (int32_t)token;
}

size_t list_possible(const distribution *self, int32_t *tokens) {
    size_t count = 0;
    for (size_t at = 0; at < self->count; at += VOCAB_BLOCK)
        if (self->blocks[at / VOCAB_BLOCK].peak > -INFINITY)
            for (size_t token = at; token < block_end(self, at); token++)
                if (self->values[token] > -INFINITY)
                    tokens[count++] = (int32_t)token;
    return count;
}

/* With the peak at 0, no temperature is small enough to overflow upward. */
void temper(distribution *self, float *logits, float temperature) {
    float peak = self->peak;
    for (size_t i = 0; i < self->count; i++)
        logits[i] = (logits[i] - peak) / temperature;
    for (size_t i = 0; i < divide_up(self->count, VOCAB_BLOCK); i++)
        self->blocks[i].peak = (self->blocks[i].peak - peak) / temperature;
    self->peak = 0;
    self->total = 0;
}
