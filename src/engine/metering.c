#include "engine/metering.h"

#include "base/error.h"
#include "base/meter.h"
#include "engine/mailbox.h"

/* The memory behind a sample's arrays once it has `tokens`: whole pages of the system's, but no
 * more than an array has room for, since small arrays share a page. */
static size_t resident_bytes(const sample *self, size_t tokens, size_t mask_count) {
    const berth_sampling *params = &self->request->params;
    const result_shape *shape = &self->request->shape;
    size_t most = params->max_tokens, longest = self->sequence.final_length;
    size_t length = self->sequence.prompt_length + tokens;
    const struct {
        size_t used, room, size;
    } arrays[] = {
        {divide_up(length, PAGE_TOKENS), divide_up(longest, PAGE_TOKENS),
         self->sequence.table.groups * sizeof *self->sequence.table.pages},
        {tokens, most, sizeof *self->tokens},
        {tokens, most, sizeof *self->logprobs},
        {tokens, most, sizeof *self->ranks},
        {tokens, most, params->top_logprobs * sizeof *self->top},
        {self->text_end + shape->token_bytes, (most + 1) * shape->token_bytes, 1},
        {length, longest, shape->routing_bytes},
        {mask_count, most * shape->mask_tokens, sizeof *self->mask_tokens},
        {tokens + 1, most + 1, params->sampling_mask ? sizeof *self->mask_starts : 0},
    };
    size_t bytes = self->guide.bytes;
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        bytes += size_min(round_up(arrays[i].used * arrays[i].size, shape->page_bytes),
                          arrays[i].room * arrays[i].size);
    return bytes;
}

bool sample_charge(sample *self, size_t mask_count) {
    berth_request *request = self->request;
    if (!request->params.meter.charge)
        return true;
    size_t made = self->live.token_count;
    mask_count += request->params.sampling_mask ? self->mask_starts[made] : 0;
    size_t bytes = resident_bytes(self, made + 1, mask_count);
    if (!request->refused && bytes > self->charged) {
        berth_error error;
        pthread_mutex_lock(&request->lock);
        /* A closed request is about to be aborted, and its meter may be gone. */
        berth_status status =
            request->closed ? fail(&error, BERTH_CONFLICT, "the request was closed")
                            : meter_raise(request->params.meter, &self->charged, bytes, &error);
        pthread_mutex_unlock(&request->lock);
        if (status != BERTH_OK) {
            request->refused = true;
            sample_fail(self, status, error.message);
            mailbox_cancel_request(request);
        }
    }
    self->failed |= request->refused;
    return !request->refused;
}
