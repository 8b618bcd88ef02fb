#include "worker/sampling.h"

static sampling_job read_job(worker *self) {
    message_buffer *inbox = &self->inbox, *response = &self->response;
    const sampling_row *asked = message_take(inbox, sizeof *asked);
    area logits = self->config->scratch.logits;
    sampling_job job = {.params = asked->params,
                        .logits = (float *)(self->scratch.base + logits.offset) +
                                  asked->row * logits.stride,
                        .prompt_length = asked->prompt_length,
                        .length = asked->length,
                        .sample_index = asked->sample_index,
                        .given = asked->given};
    if (asked->next_row >= 0)
        job.next_input =
            batch_in(self->scratch.base, &self->config->scratch).tokens + asked->next_row;
    berth_sampling *params = &job.params;
    params->logit_bias = message_take(inbox, params->logit_bias_count * sizeof *params->logit_bias);
    params->stop_tokens = message_take(inbox, params->stop_token_count * sizeof(int32_t));
    params->logprob_tokens = message_take(inbox, params->logprob_token_count * sizeof(int32_t));
    if (asked->history_length > 0)
        job.history = message_take(inbox, asked->history_length * sizeof(int32_t));
    if (asked->allowed_bytes > 0)
        job.allowed = message_take(inbox, asked->allowed_bytes);
    job.result = message_add(response, sizeof *job.result);
    job.top = message_add(response, params->top_logprobs * sizeof *job.top);
    if (params->sampling_mask)
        job.mask = message_add(response, mask_capacity(params, self->config->model.vocabulary) *
                                             sizeof(int32_t));
    return job;
}

berth_status handle_sample(worker *self, berth_error *error) {
    (void)error;
    const sample_message *asked = message_take(&self->inbox, sizeof *asked);
    size_t count = 0, start = self->response.length;
    while (message_has_more(&self->inbox))
        self->sampling_jobs[count++] = read_job(self);
    self->ahead = asked->starts_next_step;
    self->device.sample(self->forward, self->sampling_jobs, count,
                        self->ahead ? &self->counts : NULL);
    /* Each mask had room for its most tokens. Close the gaps, so that those do not travel. */
    self->response.length = start;
    for (const sampling_job *job = self->sampling_jobs; job < self->sampling_jobs + count; job++) {
        size_t bytes = sampling_result_bytes(&job->params, job->result->mask_count);
        memmove(message_add(&self->response, bytes), job->result, bytes);
    }
    return BERTH_OK;
}
