#include "app/server/routes/generate/delta.h"

#include <math.h>

#include "app/server/routes/generate/reply_limit.h"

choice_delta delta_read(job *self, const task *owner, size_t sample, size_t index) {
    choice_delta delta = {.job = self,
                          .task = owner,
                          .written = &owner->choices[sample],
                          .index = index,
                          .reply.size = sizeof delta.reply,
                          .sample.size = sizeof delta.sample};
    /* In this order, the reply is never older than the sample. */
    berth_request_sample(owner->engine_request, sample, &delta.sample);
    berth_request_reply(owner->engine_request, &delta.reply);
    delta.first = !delta.written->begun;
    delta.last = delta.sample.finish != BERTH_UNFINISHED;
    return delta;
}

bool delta_fits(const choice_delta *delta, size_t bytes) {
    job *self = delta->job;
    if (self->write_error.status == BERTH_OK)
        self->write_error.status =
            bytes > reply_limit(self->served)
                ? refuse_long_reply(self->served, SHORTER_REPLY, &self->write_error)
                : http_reserve_reply(self->request, bytes, &self->write_error);
    return self->write_error.status == BERTH_OK;
}

bool delta_may_keep(const choice_delta *delta, size_t bytes) {
    job *self = delta->job;
    return self->write_error.status == BERTH_OK &&
           reservation_add(&self->kept, bytes, &self->write_error) == BERTH_OK;
}

static scored_token score(int32_t token, float logprob, uint32_t rank, const berth_token_value *top,
                          size_t most) {
    scored_token scored = {token, logprob, top, 0, rank};
    while (scored.top_count < most && top[scored.top_count].token >= 0)
        scored.top_count++;
    return scored;
}

scored_token output_score(const choice_delta *delta, size_t position, size_t most) {
    const berth_sample *sample = &delta->sample;
    most = delta->task->output.listed_tokens ? delta->task->output.listed_tokens : most;
    return score(sample->tokens[position], sample->logprobs[position], sample->ranks[position],
                 sample->top + position * delta->task->top_stride, most);
}

scored_token prompt_score(const choice_delta *delta, size_t position, size_t most) {
    const berth_reply *reply = &delta->reply;
    int32_t token = delta->task->prompt.tokens[position];
    if (position >= reply->scored_tokens)
        return (scored_token){.token = token, .logprob = NAN};
    return score(token, reply->prompt_logprobs[position], reply->prompt_ranks[position],
                 reply->prompt_top + position * delta->task->top_stride, most);
}
