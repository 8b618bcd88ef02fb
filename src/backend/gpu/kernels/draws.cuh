/* From a row of logits to a token and its logprobs, by the rules of rank/sampler.c. A block makes
 * one draw at a time. */
#include "backend/gpu/kernels/distribution.cuh"

DEVICE bool bans_stops(const draw &work) {
    return work.length - work.prompt_length < work.rules.min_tokens;
}

/* A token's count is one more than its count in the output, until a thread claims it. */
DEVICE void penalise(const draw &work, float *logits, uint32_t *counts) {
    const berth_sampling &rules = work.rules;
    float repetition = rules.repetition_penalty > 0 ? (float)rules.repetition_penalty : 1;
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
            logit -= (float)(rules.frequency_penalty * (count - 1) + rules.presence_penalty);
    }
}

/* The block's own copy of the row, with biases, bans and penalties. A thread changes only the
 * tokens that it copied, so a token that is listed twice gets both of its biases, in order. */
PASS const float *edit_logits(const draws_job &job, const draw &work) {
    const berth_sampling &rules = work.rules;
    float *logits = job.logits + (size_t)block_index() * job.vocabulary;
    auto is_mine = [](int32_t token) {
        return (uint32_t)token % block_threads() == thread_index();
    };
    const float *__restrict__ from = work.logits;
    UNROLLED_BY (8, uint32_t i = thread_index(); i < job.vocabulary; i += block_threads())
        logits[i] = from[i];
    for (size_t i = 0; i < rules.logit_bias_count; i++)
        if (berth_token_value bias = rules.logit_bias[i]; is_mine(bias.token))
            logits[bias.token] += bias.value;
    for (size_t i = 0; bans_stops(work) && i < rules.stop_token_count; i++)
        if (is_mine(rules.stop_tokens[i]))
            logits[rules.stop_tokens[i]] = -INFINITY;
    if (work.history)
        penalise(work, logits, job.counts + (size_t)block_index() * job.vocabulary);
    return logits;
}

DEVICE bool is_sound(const distribution &self) {
    return fabsf(ranked_value(self.best)) <= FLT_MAX;
}

DEVICE void report_top(const draw &work, distribution &from) {
    total_of(from);
    if (work.rules.top_logprobs > 0)
        list_top(from, work.top, (uint32_t)work.rules.top_logprobs);
}

/* Only the first thread's answer is whole. */
DEVICE draw_answer score(const draw &work, distribution raw, draw_answer answer) {
    answer.sound = is_sound(raw);
    if (answer.sound) {
        report_top(work, raw);
        answer.logprob = logprob_of(raw, (uint32_t)answer.token);
    }
    return answer;
}

DEVICE draw_answer score_given(const draw &work, distribution raw) {
    uint64_t given = rank_of(raw.values[work.given], (uint32_t)work.given), better = 0;
    walk(raw, given, [&](float value, uint32_t token) { better += rank_of(value, token) > given; });
    return score(work, raw, {work.given, 0, (uint32_t)block_sum(better) + 1, 0, false});
}

DEVICE void filter(distribution &self, const berth_sampling &rules) {
    if (rules.min_p > 0)
        drop_below(self, rank_of((float)log(rules.min_p), UINT32_MAX));
    if (rules.top_k > 0 && rules.top_k < self.count)
        drop_below(self, rank_reaching(self, false, rules.top_k));
    if (rules.top_p > 0 && rules.top_p < 1) {
        double goal = ceil(rules.top_p * total_of(self) * MASS_UNITS);
        drop_below(self, rank_reaching(self, true, (uint64_t)goal));
    }
}

DEVICE draw_answer choose(const draws_job &job, const draw &work) {
    const berth_sampling &rules = work.rules;
    bool edits = rules.logit_bias_count > 0 || bans_stops(work) || work.history;
    distribution from = survey(edits ? edit_logits(job, work) : work.logits, job.vocabulary);
    draw_answer answer = {(int32_t)ranked_index(from.best), 0, 0, 0, is_sound(from)};
    if (!answer.sound)
        return answer;
    distribution raw = from;
    bool filters = rules.min_p > 0 || (rules.top_k > 0 && rules.top_k < from.count) ||
                   (rules.top_p > 0 && rules.top_p < 1);
    if (rules.temperature > 0 && (edits || filters || rules.temperature != 1))
        from.temperature = (float)fmax(rules.temperature, 1e-30);
    if (rules.logprobs_mode == BERTH_LOGPROBS_TEMPERATURE)
        report_top(work, from);
    distribution unfiltered = from;

    if (rules.temperature > 0) {
        filter(from, rules);
        total_of(from);
        uint64_t bits =
            random_at(random_at(random_mix(rules.seed), work.sample_index), work.length);
        answer.token = (int32_t)draw_token(from, random_fraction(bits));
        if (work.mask)
            answer.mask_count = list_possible(from, work.mask);
    } else if (work.mask && thread_index() == 0) {
        work.mask[answer.mask_count++] = answer.token;
    }

    if (rules.logprobs_mode == BERTH_LOGPROBS_TEMPERATURE) {
        answer.logprob = logprob_of(unfiltered, (uint32_t)answer.token);
        return answer;
    }
    if (rules.logprobs_mode == BERTH_LOGPROBS_RAW && (edits || from.temperature > 0))
        from = edits ? survey(work.logits, job.vocabulary) : raw;
    return score(work, from, answer);
}

DEVICE void make_draws(const draws_job &job) {
    await_inputs();
    for (uint32_t i = block_index(); i < job.count; i += grid_blocks()) {
        const draw &work = job.draws[i];
        draw_answer answer = work.given >= 0
                                 ? score_given(work, survey(work.logits, job.vocabulary))
                                 : choose(job, work);
        if (thread_index() == 0)
            *work.answer = answer;
        if (thread_index() == 0 && work.next_input)
            *work.next_input = answer.sound ? answer.token : 0;
        block_barrier();
    }
}
