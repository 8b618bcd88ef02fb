#include "backend/cpu/latent.h"

#include "backend/cpu/matmul.h"

typedef struct per_head_work {
    const kernel_set *kernels;
    const per_head_op *job;
    size_t rows;
} per_head_work;

static void absorb_some(void *context, size_t task, void *workspace) {
    const per_head_work *work = context;
    size_t blocks = divide_up(work->rows, MAX_ABSORB_ROWS), first = task % blocks * MAX_ABSORB_ROWS;
    absorb_part part = {work->job, task / blocks, first,
                        size_min(MAX_ABSORB_ROWS, work->rows - first)};
    work->kernels->absorb(&part, workspace);
}

void run_absorb(pool *threads, const kernel_set *kernels, const per_head_op *job, size_t rows) {
    pool_for(threads, job->heads * divide_up(rows, MAX_ABSORB_ROWS), absorb_some,
             &(per_head_work){kernels, job, rows});
}

static size_t first_value_row(const per_head_op *job, size_t head) {
    return head * job->head_rows + job->first_row;
}

static void close_up_heads(void *context, size_t row, void *workspace) {
    (void)workspace;
    const per_head_op *job = ((const per_head_work *)context)->job;
    float *output = row_of(job->output, NULL, row);
    for (size_t head = 0; head < job->heads; head++)
        memmove(output + head * job->output_stride,
                output + head * expand_room(job->rows) + first_value_row(job, head) % OUT_TILE,
                job->rows * sizeof *output);
}

/* A matmul takes whole output tiles. Published models' heads start and end with a tile. Other heads
 * get the tiles that cover them, and are then moved into place. */
void run_expand(pool *threads, const kernel_set *kernels, const per_head_op *job, size_t rows,
                matmul *jobs) {
    bool is_tiled = (job->head_rows | job->first_row | job->rows) % OUT_TILE == 0;
    size_t stride = is_tiled ? job->output_stride : expand_room(job->rows);
    for (size_t head = 0; head < job->heads; head++) {
        size_t first = first_value_row(job, head), before = first % OUT_TILE;
        matrix tiles = job->weights;
        tiles.data = (const char *)tiles.data + (first - before) / PANEL * panel_bytes(&tiles);
        tiles.rows = before + job->rows;
        jobs[head] =
            (matmul){.weights = tiles,
                     .scale = 1,
                     .tokens = rows,
                     .input = {job->input.data + head * job->input_stride, job->input.stride},
                     .output = {job->output.data + head * stride, job->output.stride}};
    }
    run_matmuls(threads, kernels, jobs, job->heads);
    if (!is_tiled)
        pool_for(threads, rows, close_up_heads, &(per_head_work){.job = job});
}

/* ---- The indexer ---- */

enum { SCORED_AT_ONCE = 64 * PAGE_TOKENS };

/* As many rows as there is room for the scores of. */
typedef struct pick_round {
    const kernel_set *kernels;
    const pick_op *job;
    const batch *input;
    size_t first_row, rows;
} pick_round;

static void score_some(void *context, size_t task, void *workspace) {
    const pick_round *round = context;
    const pick_op *job = round->job;
    size_t index = task % round->rows, first = task / round->rows * SCORED_AT_ONCE;
    size_t row = round->first_row + index, seen = round->input->positions[row] + 1;
    if (seen <= job->picks.most || first >= seen)
        return;
    const span *own = round->input->spans;
    while (row < own->first_row || row >= own->first_row + own->rows)
        own++;
    score_part part = {.job = job,
                       .row = row,
                       .pages = round->input->pages + own->first_page,
                       .first = first,
                       .count = size_min(SCORED_AT_ONCE, seen - first),
                       .scores = row_of(job->scores, NULL, index) + first};
    round->kernels->score(&part, workspace);
}

/* An integer that is greater for a greater score. */
static uint32_t rank_of(float score) {
    return score < 0 ? ~float_bits(score) : float_bits(score) | 0x80000000;
}

/* Radix select, a byte at a time. Gives the rank of the worst score that is picked, and turns
 * `wanted` into the number of picks with just that rank. */
static uint32_t find_threshold(const float *scores, size_t count, size_t *wanted) {
    uint64_t prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        uint32_t bins[256] = {0}, digit = 255;
        for (size_t i = 0; i < count; i++) {
            uint64_t start = rank_of(scores[i]) >> shift;
            bins[start & 255] += start >> 8 == prefix;
        }
        for (; bins[digit] < *wanted; digit--)
            *wanted -= bins[digit];
        prefix = prefix << 8 | digit;
    }
    return (uint32_t)prefix;
}

static void pick_row(void *context, size_t index, void *workspace) {
    (void)workspace;
    const pick_round *round = context;
    const pick_op *job = round->job;
    size_t row = round->first_row + index, ties = job->picks.most;
    uint32_t *picks = job->picks.data + row * job->picks.most;
    uint32_t seen = round->input->positions[row] + 1;
    if (seen <= job->picks.most) {
        for (uint32_t at = 0; at < seen; at++)
            picks[at] = at;
        return;
    }
    const float *scores = row_of(job->scores, NULL, index);
    uint32_t threshold = find_threshold(scores, seen, &ties);
    for (uint32_t at = 0; at < seen; at++) {
        uint32_t rank = rank_of(scores[at]);
        if (rank > threshold || (rank == threshold && ties > 0)) {
            *picks++ = at;
            ties -= rank == threshold;
        }
        if (isnan(scores[at]))
            *row_of(job->spoiled, NULL, row) = NAN;
    }
}

void run_pick(pool *threads, const kernel_set *kernels, const pick_op *job, const batch *input) {
    pick_round round = {.kernels = kernels, .job = job, .input = input};
    for (; round.first_row < input->counts->rows; round.first_row += round.rows) {
        round.rows = size_min(job->score_rows, input->counts->rows - round.first_row);
        size_t longest = 0;
        for (size_t i = 0; i < round.rows; i++)
            longest = size_max(longest, input->positions[round.first_row + i] + 1);
        if (longest > job->picks.most)
            pool_for(threads, round.rows * divide_up(longest, SCORED_AT_ONCE), score_some, &round);
        pool_for(threads, round.rows, pick_row, &round);
    }
}
