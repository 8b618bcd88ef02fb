/* Launches sampling. Where rows are too few to fill the GPU, several blocks share each, in a round
 * of launches for each pass over it; see relay.cuh. */
#include "backend/gpu/kernels/queue.h"

#include "base/arithmetic.h"

enum { MOST_ROWS_AT_ONCE = 128 };

/* With its offsets, and nothing else. */
static sampler_job lay_out_row(size_t vocabulary) {
    sampler_job job = {.vocabulary = (uint32_t)vocabulary};
    carve(&job.row_bytes,
          sizeof(draw_record) + divide_up(vocabulary, VOCAB_BLOCK) * sizeof(uint64_t));
    job.logits_offset = carve(&job.row_bytes, vocabulary * (sizeof(float) + sizeof(uint32_t)));
    return job;
}

size_t gpu_sampler_workspace_bytes(size_t most_jobs, size_t vocabulary) {
    return size_min(most_jobs, MOST_ROWS_AT_ONCE) * lay_out_row(vocabulary).row_bytes;
}

/* An estimate of the rounds that a draw can use. It scans, adds up and ranks, and may do more. */
static size_t rounds_for(const sampling_job *job) {
    enum { RADIX_PASSES = 7 }; /* for a flat distribution over 150,000 tokens */
    const berth_sampling *params = &job->params;
    bool samples = job->given < 0 && params->temperature > 0;
    bool edits =
        job->allowed || job->history || params->logit_bias_count > 0 || params->min_tokens > 0;
    bool has_top_k = samples && params->top_k > 0;
    bool has_top_p = samples && params->top_p > 0 && params->top_p < 1;
    bool lists = params->top_logprobs > 0 && params->logprob_token_count == 0;
    bool changes = edits || has_top_k || has_top_p ||
                   (samples && (params->temperature != 1 || params->min_p > 0));
    size_t selects = (size_t)has_top_k + has_top_p + lists;
    return 3 + 2 * (size_t)edits + changes + has_top_p + selects * RADIX_PASSES;
}

static void launch_rows(launcher *self, sampler_job job, const sampling_job *on_host,
                        size_t count) {
    size_t vocab_blocks = divide_up(job.vocabulary, VOCAB_BLOCK);
    size_t threads = size_min(round_up(vocab_blocks * SUM_LANES, WARP), SAMPLER_THREADS);
    size_t wanted = size_min(size_max(2 * (size_t)self->queue->sm_count / count, 1), MOST_SHARES);
    job.share_blocks = (uint32_t)round_up(divide_up(vocab_blocks, wanted), threads / SUM_LANES);
    job.shares = (uint32_t)divide_up(vocab_blocks, job.share_blocks);
    size_t rounds = 1;
    for (size_t i = 0; job.shares > 1 && i < count; i++)
        rounds = size_max(rounds, size_min(rounds_for(&on_host[i]), MOST_ROUNDS));
    for (size_t round = 0; round < rounds; round++) {
        job.is_first_round = round == 0;
        job.is_last_round = round + 1 == rounds;
        LAUNCH(self, KERNEL_sampler, job, count * job.shares, threads,
               SAMPLER_COMMON_BYTES + RADIX_BINS_BYTES(threads) + vocab_blocks * sizeof(uint64_t));
    }
}

void gpu_launch_sampler(const gpu_queue *queue, const sampling_job *jobs,
                        const sampling_job *on_host, size_t count, size_t vocabulary,
                        void *workspace) {
    launcher self = {.queue = queue};
    sampler_job job = lay_out_row(vocabulary);
    job.workspace = workspace;
    for (size_t first = 0; first < count; first += MOST_ROWS_AT_ONCE) {
        job.rows = jobs + first;
        launch_rows(&self, job, on_host + first, size_min(count - first, MOST_ROWS_AT_ONCE));
    }
}
