/* The sampling kernel: logit bias, penalties, temperature, min-p, top-k and top-p, then a token and
 * its logprobs, by the rules of cpu/sampler.c. A row has one block or several; see relay.cuh. */
#include "backend/gpu/kernels/distribution.cuh"

DEVICE bool bans_stops(const sampling_job &work) {
    return work.length - work.prompt_length < work.params.min_tokens;
}

/* Repetition, frequency and presence penalties. A token of the history is counted as 1 plus its
 * occurrences in the output. The one thread that swaps the count for 0 applies the penalties. */
DEVICE void penalise(const sampling_job &work, float *logits, uint32_t *counts) {
    const berth_sampling &params = work.params;
    float repetition = params.repetition_penalty > 0 ? (float)params.repetition_penalty : 1;
    for (size_t at = thread_index(); at < work.length; at += block_threads())
        counts[work.history[at]] = 1;
    block_barrier();
    for (size_t at = work.prompt_length + thread_index(); at < work.length; at += block_threads())
        atomic_add(&counts[work.history[at]], 1U);
    block_barrier();
    for (size_t at = thread_index(); at < work.length; at += block_threads()) {
        uint32_t count = atomic_exchange(&counts[work.history[at]], 0);
        float &logit = logits[work.history[at]];
        if (count > 0)
            logit = logit > 0 ? logit / repetition : logit * repetition;
        if (count > 1)
            logit -= (float)(params.frequency_penalty * (count - 1) + params.presence_penalty);
    }
}

DEVICE float *edited_logits(const sampler_job &job) {
    return (float *)(row_workspace(job) + job.logits_offset);
}

/* Makes a copy of the row, with its mask, biases, bans and penalties. A thread changes only the
 * tokens that it copied, so a token that is listed twice gets both of its biases, in order. */
PASS void edit_logits(const sampler_job &job, const sampling_job &work) {
    const berth_sampling &params = work.params;
    float *logits = edited_logits(job);
    auto is_mine = [](int32_t token) {
        return (uint32_t)token % block_threads() == thread_index();
    };
    const float *__restrict__ from = work.logits;
    const uint32_t *__restrict__ allowed = work.allowed;
    UNROLLED_BY (8, uint32_t i = thread_index(); i < job.vocabulary; i += block_threads())
        logits[i] = !allowed || (allowed[i / 32] >> i % 32 & 1) ? from[i] : -INFINITY;
    for (size_t i = 0; i < params.logit_bias_count; i++)
        if (berth_token_value bias = params.logit_bias[i]; is_mine(bias.token))
            logits[bias.token] += bias.value;
    for (size_t i = 0; bans_stops(work) && i < params.stop_token_count; i++)
        if (is_mine(params.stop_tokens[i]))
            logits[params.stop_tokens[i]] = -INFINITY;
    if (work.history)
        penalise(work, logits, (uint32_t *)logits + job.vocabulary);
}

DEVICE bool is_valid(const distribution &self) {
    return fabsf(value_in_key(self.best)) <= FLT_MAX;
}

DEVICE void report_top(const sampling_job &work, distribution &from) {
    total_of(from);
    const berth_sampling &params = work.params;
    uint32_t room = (uint32_t)params.top_logprobs;
    if (room == 0)
        return;
    uint64_t last = params.logprob_token_count > 0 ? 0 : radix_select(from, false, room);
    take_alone([&] {
        if (params.logprob_token_count == 0)
            list_top(from, last, work.top, room);
        for (size_t i = thread_index(); params.logprob_token_count > 0 && i < room;
             i += block_threads()) {
            int32_t token = i < params.logprob_token_count ? params.logprob_tokens[i] : -1;
            work.top[i] = {token, token < 0 ? -INFINITY : logprob_of(from, (uint32_t)token)};
        }
        return 0U;
    });
}

DEVICE sampling_result score(const sampling_job &work, distribution raw, sampling_result result) {
    result.valid = is_valid(raw);
    if (result.valid) {
        report_top(work, raw);
        result.logprob = logprob_of(raw, (uint32_t)result.token);
        result.rank = rank_of(raw, (uint32_t)result.token);
    }
    return result;
}

DEVICE sampling_result score_given(const sampling_job &work, distribution raw) {
    return score(work, raw, {work.given, 0, 0, 0, false});
}

DEVICE void filter(distribution &self, const berth_sampling &params) {
    if (params.min_p > 0)
        drop_below(self, sort_key((float)log(params.min_p), UINT32_MAX));
    if (params.top_k > 0 && params.top_k < self.count)
        drop_below(self, radix_select(self, false, params.top_k));
    if (params.top_p > 0 && params.top_p < 1) {
        double goal = ceil(params.top_p * total_of(self) * MASS_UNITS);
        drop_below(self, radix_select(self, true, (uint64_t)goal));
    }
}

DEVICE sampling_result choose(const sampler_job &job, const sampling_job &work) {
    const berth_sampling &params = work.params;
    bool edits = work.allowed || params.logit_bias_count > 0 || bans_stops(work) || work.history;
    if (edits)
        take_alone([&] { return edit_logits(job, work), 0U; });
    distribution from = scan_logits(edits ? edited_logits(job) : work.logits, job.vocabulary);
    sampling_result result = {(int32_t)index_in_key(from.best), 0, 0, 0, is_valid(from)};
    if (!result.valid)
        return result;
    distribution raw = from;
    bool filters = params.min_p > 0 || (params.top_k > 0 && params.top_k < from.count) ||
                   (params.top_p > 0 && params.top_p < 1);
    if (params.temperature > 0 && (edits || filters || params.temperature != 1))
        from.temperature = (float)fmax(params.temperature, 1e-30);
    if (params.logprobs_mode == BERTH_LOGPROBS_TEMPERATURE)
        report_top(work, from);
    distribution unfiltered = from;

    if (params.temperature > 0) {
        filter(from, params);
        total_of(from);
        uint64_t bits =
            random_at(random_at(random_mix(params.seed), work.sample_index), work.length);
        result.token = (int32_t)take_alone([&] { return draw_token(from, random_fraction(bits)); });
        if (work.mask)
            result.mask_count = take_alone([&] { return list_possible(from, work.mask); });
    } else if (work.mask) {
        result.mask_count = take_alone([&] {
            if (thread_index() == 0)
                work.mask[0] = result.token;
            return 1U;
        });
    }

    if (params.logprobs_mode == BERTH_LOGPROBS_TEMPERATURE) {
        result.logprob = logprob_of(unfiltered, (uint32_t)result.token);
        result.rank = rank_of(unfiltered, (uint32_t)result.token);
        return result;
    }
    if (params.logprobs_mode == BERTH_LOGPROBS_RAW && (edits || from.temperature > 0))
        from = edits ? scan_logits(work.logits, job.vocabulary) : raw;
    return score(work, from, result);
}

/* Only one of a row's blocks, in one round, gets to the end. */
DEVICE void sample_row(const sampler_job &job) {
    await_inputs();
    if (!join_relay(job))
        return;
    const sampling_job &work = job.rows[block_index() / job.shares];
    sampling_result result = work.given >= 0
                                 ? score_given(work, scan_logits(work.logits, job.vocabulary))
                                 : choose(job, work);
    if (thread_index() == 0) /* by fields, since clang would keep its padding in memory */
        *work.result = {result.token, result.logprob, result.rank, result.mask_count, result.valid};
    if (thread_index() == 0 && work.next_input)
        *work.next_input = result.valid ? result.token : 0;
    end_relay();
}
