/* What is new in one choice since it was last written. A stream's event is written from one of
 * these. So is a whole reply, in which everything is new, so that the two can't differ. */
#ifndef BERTH_SERVER_ROUTES_GENERATE_DELTA_H
#define BERTH_SERVER_ROUTES_GENERATE_DELTA_H

#include "app/server/routes/generate/job.h"

/* The new tokens and text are those of `sample` beyond what `written` counts. */
struct choice_delta {
    job *job;
    const task *task;
    choice *written;
    size_t index; /* among all choices, by prompt and then by sample */
    berth_reply reply;
    berth_sample sample;
    bool first, last;
};

choice_delta delta_read(job *self, const task *owner, size_t sample, size_t index);

/* Whether a reply of `bytes` is within its limit and the server's budget, where it is then
 * reserved, and its client is still there. After a false, the job fails once the current choice is
 * written, so a writer only has to stop. */
bool delta_fits(const choice_delta *delta, size_t bytes);

/* The same for memory beside the reply, which is added to the job's `kept`. */
bool delta_may_keep(const choice_delta *delta, size_t bytes);

/* A token, its logprob, and the top logprobs at its position, best first. */
typedef struct scored_token {
    int32_t token;
    float logprob;
    const berth_token_value *top;
    size_t top_count;
    uint32_t rank; /* 0 if it has no logprob */
} scored_token;

/* `most` cuts the list of top logprobs. */
scored_token output_score(const choice_delta *delta, size_t position, size_t most);
scored_token prompt_score(const choice_delta *delta, size_t position, size_t most);

#endif
